"""The rules of linearity, which take a sum before the matmul or convolution that feeds it."""

import re

import pytest
import torch

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler.ir.index import Sym, of
from gpu_runner.compiler.passes import algebra
from gpu_runner.compiler.passes.rewriting import NotApplicableError
from gpu_runner.compiler.passes.sums import Part, reshaped
from tests.support.generating import generate, problem

ALGEBRA = Schedule(algebra=True)
SETS = ("own inputs", "normal", "+100", "edges", "NaNs", "infinities")
LAYERS = (
    "self.a, self.b = nn.Linear(40, 50), nn.Linear(40, 50); "
    "self.point, self.wide = nn.Conv2d(24, 40, 1), nn.Conv2d(24, 40, 3, padding=1)"
)
INPUTS = "torch.randn(3, 36, 40), torch.randn(3, 24, 24, 36)"
MOVED = {
    "over tokens": ["self.a(x).mean(1)", "(self.a(x) - 2 * self.b(x)).transpose(1, 2).sum(2)"],
    "through views": [
        "self.a(x).view(-1, 36, 5, 10).sum(3)",
        "self.a(x).view(-1, 4, 9, 50).mean(2)",
        "(x.transpose(0, 1) @ self.b.weight.T).sum(0)",
        "self.b(x.transpose(0, 1)).sum(0)",
        "self.a(x).sum(0).mean(0)",
        "torch.add(x[..., :1], self.a(x), alpha=3).mean(1)",
        "(x @ x.mT).mean((0, 2))",
    ],
    "pools": [
        "F.avg_pool1d(self.a(x).transpose(1, 2), 7, 5)",
        "F.avg_pool2d(self.point(image) * 3, 3)",
        "F.adaptive_avg_pool2d(self.wide(image), (6, 9))",
        "self.point(image).flatten(2).mean(2)",
        "self.wide(image).permute(0, 2, 3, 1).mean(2)",
        "F.avg_pool2d(self.wide(image), (24, 4), divisor_override=5)",
    ],
}


def made_of(results, schedule=ALGEBRA):
    """Each result has its own line, and so its own description, and its own input, so that no two share a layer's."""
    results = [re.sub(r"\((x|image)\)", rf"(\1 + {k})", result) for k, result in enumerate(results)]
    body = "x, image: return (\n" + "".join(f"{result},\n" for result in results) + ")"
    return generate(problem(body, INPUTS, LAYERS), schedule=schedule)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n == "over tokens" else pytest.mark.sweep) for n in MOVED]
)
def test_a_sum_passes_whatever_is_linear(name):
    generated = made_of(MOVED[name])
    assert len(generated.program.rewrites) == len(MOVED[name]), generated.program.rewrites
    generated.check(SETS)


@torch.no_grad()
def test_an_infinite_weight_gives_nan_where_the_tokens_differ_in_sign():
    generated = made_of(MOVED["over tokens"])
    model, x = generated.model(), torch.rand(3, 36, 40, generator=torch.Generator().manual_seed(0)) + 1
    x[1, 5, 7] = -1
    model.a.weight[2, 7] = torch.inf
    got = model(x, torch.zeros(3, 24, 24, 36))[0]
    assert got[:, 2].isnan().tolist() == [False, True, False]
    torch.testing.assert_close(got, model.a(x).mean(1), equal_nan=True)


def test_a_sum_stays_where_moving_it_would_cost_more():
    body = "x, y: return self.l(x).mean(1), self.l(y).sum(1)"
    source = problem(body, "torch.randn(9, 2, 600), torch.randn(1, 600)", "self.l = nn.Linear(600, 600)")
    graph = generate(source).program.graph
    assert algebra.simplified(graph) == (graph, ())


def test_each_node_is_tried_once(monkeypatch):
    graph = made_of(MOVED["over tokens"], Schedule()).program.graph
    tried, usual = [], algebra._Linearity.rewritten
    monkeypatch.setattr(algebra._Linearity, "rewritten", lambda self, node: tried.append(id(node)) or usual(self, node))
    algebra.simplified(graph.model_copy(update={"variants": ()}))
    assert tried and len(tried) == len(set(tried))


def test_sums_follow_a_reshape_unless_it_cuts_across_them():
    batch = of(Sym("batch", 3))
    sums = ((Part.kept(batch),), (Part.summed(of(6)),), (Part.kept(of(10)),))
    assert reshaped(sums, (batch * 2, of(30))) == (
        (Part.kept(batch), Part.summed(of(2))),
        (Part.summed(of(3)), Part.kept(of(10))),
    )
    with pytest.raises(NotApplicableError):
        reshaped(sums, (batch * 15, of(4)))
