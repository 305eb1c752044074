"""The compiler as a library: a graph goes in, and a module comes out."""

import subprocess
import sys

import pytest
import torch

from agent_runtime.errors import InputError
from gpu_runner.compiler import compile_graph
from gpu_runner.compiler.frontend.capture import capture
from tests.support.paths import ROOT

COMPILE_ALONE = """
import sys
from agent_runtime.contracts.graph import Graph
from gpu_runner.compiler import BACKENDS, compile_graph
graph = Graph.model_validate_json(sys.stdin.read())
assert all("class ModelNew" in compile_graph(graph, backend).source for backend in BACKENDS)
print(*sys.modules)
"""
UNNEEDED = (
    *("torch.", "triton.", "redis.", "autogen", "orchestrator", "fusewright"),
    *(f"agent_runtime.{name}" for name in ("builtin", "bus", "core", "custom", "llm", "service", "tools")),
    *(f"gpu_runner.{name}" for name in ("measure", "sandbox", "service", "toolchains", "verify")),
)


@pytest.fixture(scope="module")
def graph():
    return capture(torch.nn.Softmax(1), [torch.randn(4, 9)], "cpu")


@torch.no_grad()
def test_a_graph_becomes_a_module_that_runs(graph):
    mixin, x = compile_graph(graph, "cpp").load().ModelNew, torch.randn(7, 9)
    model = type("Fused", (mixin, torch.nn.Softmax), {})(1)
    torch.testing.assert_close(model(x), x.softmax(1))


def test_compiling_imports_no_agent_sandbox_toolchain_or_benchmark(graph):
    command = [sys.executable, "-c", COMPILE_ALONE]
    imported = subprocess.check_output(command, input=graph.model_dump_json(), cwd=ROOT, text=True).split()
    assert "gpu_runner.compiler.passes.fuse" in imported
    assert [name for name in imported if name.startswith(UNNEEDED)] == []


def test_an_unknown_backend_is_refused_with_the_known_ones(graph):
    with pytest.raises(InputError, match="cpp and triton, not cuda"):
        compile_graph(graph, "cuda")
