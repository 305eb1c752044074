"""Sizes that vary are PyTorch's own symbols, and its guards on them decide which graph serves a call."""

import itertools
import re

import pytest
import torch

from agent_runtime.contracts.graph import Graph
from agent_runtime.contracts.problem import Problem
from gpu_runner.compiler import compile_graph
from gpu_runner.problem.hints import Family
from gpu_runner.problem.loading import load_problem, run_module
from gpu_runner.problem.source import embeddable
from gpu_runner.service.inspector import Inspector
from tests.support.generating import generate, problem
from tests.support.sweeps import swept


def hinted(body, inputs, *hints, init="pass"):
    source = problem(body, inputs, init).replace("__init__(self)", "__init__(self, n, m)")
    source += "\nn, m = 32, 24\n\ndef get_init_inputs():\n    return [n, m]\n"
    return source + "".join(f"# @hint: {hint}\n" for hint in hints)


@torch.no_grad()
def exported(source, folder):
    inspector = Inspector("cpu", str(folder))
    inspector.run_once(Problem(source=source).model_dump_json(), "cpu")
    text, obstacle = inspector.export(2**32, emulated=False)
    return Graph.model_validate_json(text), obstacle


# Each has its problem, the number of graphs that it needs, and the values of n and m to run it at.
RANGES = {
    "a branch": (
        hinted("x: return x.exp() if x.shape[1] != 300 else x.sin()", "torch.randn(2, n)", "n in range(8, 512)"),
        2,
        ([8, 299, 300, 301], [24]),
    ),
    "divisibility": (
        hinted("x: return x * 0.5 if x.shape[-1] % 128 == 5 else x + 1", "torch.randn(2, n)", "n in range(8, 512)"),
        2,
        ([8, 133, 134, 389], [24]),
    ),
    "a branch on a setting": (
        hinted(
            "x: return x * self.w if self.width > 99 else x + self.w",
            "torch.randn(2, n)",
            "n in range(8, 512)",
            init="self.width, self.w = n, nn.Parameter(torch.randn(n))",
        ),
        2,
        ([8, 99, 100, 512], [24]),
    ),
    "a stride that rounds": (
        hinted("x: return F.max_pool1d(x, 3, 2).relu()[..., ::3] + 1", "torch.randn(2, 3, n)", "n in range(20, 99)"),
        1,
        ([20, 21, 22, 23, 99], [24]),
    ),
    "a product in a weight": (
        hinted(
            "x: return self.fc(x.view(len(x), -1)).relu()",
            "torch.randn(3, n, m)",
            "n in range(2, 40)",
            "m in range(2, 30)",
            init="self.fc = nn.Linear(n * m, 5)",
        ),
        1,
        ([2, 7], [2, 30]),
    ),
    "a product alone": (
        hinted("x: return x.softmax(0)", "torch.randn(n * m, 4)", "n in range(1, 40)", "m in range(1, 30)"),
        2,
        ([1, 40], [1, 7]),
    ),
    "a global and an argument": (
        hinted(
            "x, k: return x.view(-1, n)[:, : int(k)].sum(-1) if isinstance(k, int) else x",
            "torch.randn(2, 3 * n), n - 2",
            "n in range(8, 64)",
        ),
        1,
        ([8, 33, 64], [24]),
    ),
    "a plain tensor and a buffer that is updated": (
        hinted(
            "x: self.total.add_(x.sum(0)); return x @ self.mask + self.total",
            "torch.randn(4, n)",
            "n in range(2, 64)",
            init="self.mask = torch.ones(n, n).tril(); self.register_buffer('total', torch.zeros(n))",
        ),
        1,
        ([2, 33], [24]),
    ),
    "heads of a fixed size": (
        hinted(
            "x: y = x.view(x.shape[0], self.heads, -1); return (y * y.shape[-1] ** -0.5).softmax(-1)",
            "torch.randn(3, 12 * n)",
            "n in range(2, 64)",
            init="self.heads = n",
        ),
        1,
        ([2, 37], [24]),
    ),
    "a transposed input, and a view of it": (
        hinted("x: return x.exp().sum(0), x[1:]", "torch.randn(n, m + 1)[:, :m].t()", "m in range(4, 64)"),
        1,
        ([32], [4, 33]),
    ),
    "a float from a short list": (
        hinted(
            "x: return x.sum(-1) * self.scale",
            "torch.randn(2, n, m)",
            "n in range(2, 64)",
            "m in [24, 40]",
            init="self.scale = m**-0.5",
        ),
        2,
        ([2, 33], [24, 40]),
    ),
    "tied weights and a config": (
        hinted(
            "x: return self.b(self.a(x).tanh()).view(-1, 2, self.config.sizes[1]).amax(1)",
            "torch.randn(3, 2 * n)",
            "n in range(2, 64)",
            init="self.a, self.b = nn.Linear(2 * n, 2 * n), nn.Linear(2 * n, 2 * n); self.b.weight = self.a.weight; "
            "self.config = __import__('types').SimpleNamespace(sizes=(7, n))",
        ),
        1,
        ([2, 33], [24]),
    ),
    "an own size of 1": (
        hinted("x: return x.cumsum(1).squeeze(1)", "torch.randn(2, n, 3)", "n in range(1, 64)").replace("32,", "1,"),
        2,
        ([1, 2, 64], [24]),
    ),
    "a weight after a pool": (
        hinted(
            "x: return self.fc(F.max_pool2d(x, 2).flatten(1))",
            "torch.randn(2, 3, n, n)",
            "n in range(8, 64)",
            init="self.fc = nn.Linear(3 * (n // 2) ** 2, 4)",
        ),
        1,
        ([8, 9, 35], [24]),
    ),
    "channels and an image's size": (
        hinted(
            "x: return self.norm(self.conv(x)).relu()",
            "torch.randn(2, m, n, n)",
            "n in range(8, 200)",
            "m in range(2, 32)",
            init="self.conv, self.norm = nn.Conv2d(m, 2 * m, 3, 2), nn.BatchNorm2d(2 * m)",
        ),
        1,
        ([8, 41], [2, 5]),
    ),
}


@pytest.mark.parametrize(
    "name", ["a branch on a setting", *swept(*(n for n in RANGES if n != "a branch on a setting"))]
)
@torch.no_grad()
def test_a_kernel_gives_eagers_answer_all_over_its_range(name, tmp_path):
    source, count, sizes = RANGES[name]
    graph, obstacle = exported(source, tmp_path)
    assert (obstacle, 1 + len(graph.variants)) == (None, count)
    compiled = compile_graph(graph, "cpp", None, embeddable(source))
    assert all(op.library for op in compiled.program.partition().delegated)
    kernel = run_module(compiled.source, "kernel.py", str(tmp_path))
    for n, m in itertools.product(*sizes):
        there = Family.of(source, "p.py").at({"n": n, "m": m})
        loaded = load_problem(Problem(source=there), "cpu", str(tmp_path))
        model, fast = loaded.model(), kernel.ModelNew(n, m)
        fast.load_state_dict(model.state_dict())
        torch.testing.assert_close(fast(*loaded.inputs(0)), model(*loaded.inputs(0)), rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(fast.state_dict(), model.state_dict(), rtol=1e-4, atol=1e-4)
    if name == "a branch on a setting":
        fast.width = 50
        with pytest.raises(RuntimeError, match="falling back is off"):
            fast(*loaded.inputs(0))


PINNED = {
    "a scalar argument": problem(
        "x, heads: y = x.view(len(x), heads, -1); return (y * y.shape[-1] ** -0.5).softmax(-1)",
        "torch.randn(64, 96 * 8000), 8000",
    ),
    "a global": "WIDTH = 8_000_000\n" + problem("x: return x.view(-1, WIDTH).exp().sum(0)", "torch.randn(4, WIDTH)"),
    "beside a hint": problem("x: return x.softmax(-1)", "torch.randn(2, n, 4_000_000)")
    + "n = 4  # @hint: n in range(2, 5)\n",
    "beside listed cases": "WIDTH = 8_000_000\n"
    + problem("x: return x.softmax(-1)", "torch.randn(1, 4, WIDTH)")
    + "def get_inputs_dyn_list():\n    return [[torch.randn(1, k, WIDTH)] for k in (2, 3)]\n",
}


@pytest.mark.parametrize("name", swept(*PINNED))
def test_a_size_is_pinned_wherever_it_goes(name):
    generated = generate(PINNED[name], pins=True)
    assert any(symbol.pinned for symbol in generated.program.graph.symbols)
    generated.check(["normal"], other_batches=False)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("body", "init", "cause"),
    [
        ("x: return x * x.shape[1] ** -0.5", "pass", "line 12.*is no integer formula"),
        ("x: return x * self.scale", "self.scale = n**-0.5", r"self\.scale.*depends on the size"),
    ],
)
def test_a_range_that_no_graph_serves_is_outlined_with_the_reason(body, init, cause, tmp_path):
    graph, obstacle = exported(hinted(body, "torch.randn(2, n)", "n in range(8, 512)", init=init), tmp_path)
    assert re.search(f"no one graph serves n in range.8, 512.*{cause}", obstacle)
    assert graph.inputs[0].value.shape == (2, "n_size") and "scale" not in str(graph.assumptions)


@pytest.mark.parametrize(
    ("body", "batches"),
    [
        ("x: return x.view(-1, 4, 5).sum(1)", ({0: 8}, {0: 16})),
        pytest.param("x: return x[::2].exp()", ({0: 1}, {0: 13}), marks=pytest.mark.sweep),
    ],
)
def test_a_batch_that_is_divided_stays_free(body, batches):
    generated = generate(problem(body, "torch.randn(12, 5)"))
    assert generated.program.graph.other_batches() == batches
    generated.check(["normal"])


def test_a_slice_that_a_batch_of_one_cuts_short_gets_its_own_graph():
    generated = generate(problem("x: return torch.cat([x, x[:2] * 3])", "torch.randn(5, 3)"))
    assert {0: 1} in generated.program.graph.other_batches()
    generated.check(["normal"])
