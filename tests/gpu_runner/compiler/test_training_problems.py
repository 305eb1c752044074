"""Problem files under --backward: their sizes, their refusals, and the guard around an LLM's kernel."""

import pytest
import torch

from agent_runtime.contracts.graph import Graph
from agent_runtime.contracts.jobs import AssembleJob, DesignRequest
from agent_runtime.contracts.problem import Machine, Prepared, Problem
from agent_runtime.contracts.schedule import Partition
from agent_runtime.errors import InputError, UndecidedError
from gpu_runner.compiler import compile_graph, load_source
from gpu_runner.compiler.tuning.kernels import graph_schedule
from gpu_runner.compiler.tuning.space import schedules_for
from gpu_runner.problem.source import embeddable
from gpu_runner.service.assembly import assemble
from gpu_runner.service.inspector import Inspector
from tests.support.generating import problem
from tests.support.training_kernels import steps_agree

MACHINE = Machine(device="cpu", name="any", target="avx2", threads=2, toolchain={})


@pytest.fixture(autouse=True)
def strictly(monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_STRICT", "1")
    torch.manual_seed(0)


def inspected(source, folder):
    inspector = Inspector("cpu", str(folder))
    with torch.no_grad():
        inspector.run_once(Problem(source=source, backward=True).model_dump_json(), "cpu")
    return inspector


def graph_of(source, folder, emulated=False):
    text, obstacle = inspected(source, folder).export(8 << 30, emulated)
    assert obstacle is None
    return Graph.model_validate_json(text)


def test_dropout_is_accepted_and_other_randomness_is_not(tmp_path):
    inspected(problem("x: return F.dropout(x, 0.5)", "torch.randn(4, 8)"), tmp_path)
    with pytest.raises(UndecidedError, match="only the dropout of single elements"):
        inspected(problem("x: return x * torch.rand_like(x)", "torch.randn(4, 8)"), tmp_path)


def test_a_problem_with_nothing_to_differentiate_is_bad_input(tmp_path):
    with pytest.raises(InputError, match="nothing to differentiate"):
        inspected(problem("x: return x.argmax(1)", "torch.randn(4, 8)"), tmp_path)


def test_tuning_starts_from_the_back_ends_schedule():
    request = DesignRequest(partition=Partition(regions=(), delegated=(), trains=True), machine=MACHINE)
    assert schedules_for(request)[0] == graph_schedule("cpp", 2, freeze=False, autotune=False)


HINTED = """import torch
from torch import nn

width = 24  # @hint: width in range(8, 64)
length = 5  # @hint: length in range(1, 40)


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.width, self.norm = width, nn.LayerNorm(width)

    def forward(self, x):
        return (self.norm(x).tanh() / self.width).mean(1)


def get_inputs():
    return [torch.randn(3, length, width)]


def get_init_inputs():
    return [width]
"""


@pytest.mark.sweep
def test_one_kernel_trains_over_hinted_ranges(tmp_path):
    graph = graph_of(HINTED, tmp_path)
    module = load_source(compile_graph(graph, "cpp", reference=embeddable(HINTED)).source)
    for shape in ((3, 5, 24), (2, 40, 9), (4, 1, 64)):
        steps_agree(module.ModelNew(shape[2]), module.Model(shape[2]), torch.randn(shape))


@pytest.mark.sweep
def test_sizes_are_pinned_for_an_emulator(tmp_path):
    source = problem(
        "x, y: return self.norm(x) * y.sigmoid()",
        "torch.randn(64, 2048, 1024), torch.randn(64, 2048, 1024)",
        "self.norm = nn.RMSNorm(1024)",
    )
    graph = graph_of(source, tmp_path, emulated=True)
    assert any(symbol.pinned for symbol in graph.backward.symbols)
    assert sum(symbol.is_batch for symbol in graph.symbols) == 1
    assert not compile_graph(graph.on("cuda"), "triton").partition.delegated


WRITTEN = """import torch


class ModelNew({base}):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(8))
        self.shift = torch.nn.Parameter(torch.ones(8), requires_grad=False)

    def forward(self, x):
        return x * self.scale + self.shift.detach()
"""


def test_an_llms_kernel_gets_the_calls_that_need_the_checked_gradients(tmp_path):
    init = "self.scale, self.shift = nn.Parameter(torch.ones(8)), nn.Parameter(torch.ones(8), requires_grad=False)"
    source = problem("x: return x * self.scale + self.shift", "torch.randn(4, 8)", init)
    prepared = Prepared(problem=Problem(source=source, backward=True, dsl="cpp"), machine=MACHINE)
    graph, x = graph_of(source, tmp_path), torch.randn(4, 8, requires_grad=True)
    for base in ("Model", "torch.nn.Module"):
        job = AssembleJob(prepared=prepared, graph=graph, code=WRITTEN.format(base=base))
        model = load_source(assemble(job).source).ModelNew()
        with torch.enable_grad():
            assert model(x).requires_grad
            model.shift.requires_grad_()
            with pytest.raises(RuntimeError, match="falling back is off"):
                model(x)
