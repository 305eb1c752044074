"""Kernels that LLMs won earlier, in the back end and in whole models."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

import fusewright
from fusewright.backend.records import records_of
from gpu_runner.live import problem_from
from tests.support.backend import compiled, randn
from tests.support.generating import problem
from tests.support.kept import ROUTER_CODE, blocks, keep, keep_for
from tests.support.paths import ROOT
from tests.support.whole_models import load, optimized, script_times

ALLOWED = {"allow_model_code": True}
x = randn(2, 5, 16)


@pytest.fixture(autouse=True)
def calls(monkeypatch, tmp_path):
    """The batch size of each call of a kept kernel."""
    monkeypatch.setenv("FUSEWRIGHT_HOME", str(tmp_path / "home"))
    monkeypatch.setattr("gpu_runner.measure.roofline._CPU_GEMM_SIDE", 64)
    monkeypatch.setattr(torch, "kernel_calls", seen := [], raising=False)
    return seen


def notes(fast):
    return "\n".join(line for record in records_of(fast) for line in record.kept.lines())


@torch.no_grad()
def run(model, *inputs, **options):
    fast = compiled(model, options=options)
    for given in inputs or (x,):
        torch.testing.assert_close(fast(given), model(given))
    return fast


@torch.no_grad()
def test_a_kernel_serves_every_place_with_its_computation_and_follows_the_weights(calls):
    folder, model = keep(), blocks()
    fast = run(model, x, x, **ALLOWED)
    calls.clear()
    model[0].scorer.weight.data.mul_(-1)
    model[1].scorer.weight = nn.Parameter(randn(8, 16))
    torch.testing.assert_close(fast(x), model(x))
    assert calls == [10, 10]
    (graph,) = fusewright.explain(fast).graphs
    assert {k.name: k.calls for k in graph.kernels}[f"kept_{folder.name}"] == 2
    assert "is used in 2 places" in graph.kept[0] and "topk" not in str([k.operators for k in graph.kernels])


def test_by_default_none_of_its_code_runs_and_explain_says_that_it_exists(calls):
    folder = keep(code=f"torch.kernel_calls.append('imported')\n{ROUTER_CODE}")
    explanation = fusewright.explain(run(blocks()))
    for text in (str(explanation), explanation.html()):
        assert folder.name in text and "allow_model_code" in text
    assert calls == []


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("stored", "reason"),
    [({"freeze": True}, "--freeze"), ({"tf32": True}, "--tf32"), ({"target": "another"}, "verified on another")],
)
def test_a_kernel_is_not_used_without_the_promise_or_the_target_that_it_was_verified_with(calls, stored, reason):
    keep(**stored)
    assert reason in notes(run(blocks(), **ALLOWED)) and calls == []


@pytest.mark.parametrize("file", ["kernel.py", "graph.json", "receipt.json", "hashes.json"])
def test_an_edited_file_is_never_run(calls, file, cli):
    path = keep() / file
    path.write_text(path.read_text().replace("a", "b", 1) + "#")
    with pytest.warns(RuntimeWarning, match=f"never run, because its {file}"):
        run(blocks(), **ALLOWED)
    assert calls == [] and file in cli("kernels", "--json").json["damaged"][0]["fault"]


@pytest.mark.sweep
def test_the_command_lists_and_removes_and_a_removed_kernel_does_not_come_back_from_a_cache(calls, cli):
    path = (folder := keep()) / "kernel.py"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    run(blocks(), **ALLOWED)
    assert calls and folder.name in cli("kernels").out
    assert cli("kernels", "--remove", folder.name, "..").code == 2 and folder.exists()
    assert cli("kernels", "--remove", folder.name).code == 0 and cli("kernels", "--json").json["kernels"] == []
    calls.clear()
    assert notes(run(blocks(), **ALLOWED)) == "" and calls == []


@pytest.mark.parametrize(
    ("edit", "fault"),
    [
        ("scores.softmax(-1).flip(-1)", "its first call disagreed"),
        ("scores.softmax(-1) * 1.0004", "with it the graph disagrees with eager"),
        ("self.absent", "it fails here: AttributeError"),
    ],
)
def test_a_kernel_that_is_wrong_here_is_switched_off_and_the_graph_stays_compiled(calls, lenient, edit, fault):
    keep(code=ROUTER_CODE.replace("scores.softmax(-1)", edit))
    with pytest.warns(RuntimeWarning, match=fault):
        fast = run(blocks(), x, x, x, **ALLOWED)
    (record,) = records_of(fast)
    assert (record.reason, record.fallbacks, "switched off" in notes(fast)) == ("", 0, True) and len(calls) <= 4


@pytest.mark.sweep
def test_only_the_verified_sizes_are_served(calls):
    source = problem("x: return x.cummax(-1).values", "torch.randn(4, 33)")
    keep(
        source,
        "class ModelNew(Model):\n def forward(self, x):\n"
        "  torch.kernel_calls.append(x.shape)\n  return super().forward(x)",
    )
    fast = compiled(lambda x: x.cummax(1).values, options=ALLOWED, dynamic=True)
    with pytest.warns(RuntimeWarning, match=r"not used at the sizes \[5, 34\]"):
        for given in (randn(5, 34), randn(7, 33), randn(9, 35), randn(33, 6).T):
            assert torch.equal(fast(given), given.cummax(1).values)
    assert set(calls) == {(7, 33), (6, 33)}
    assert "it was verified for float32[batch, 33]" in notes(run(lambda x: x.cummax(1).values, randn(4, 9), **ALLOWED))


@pytest.mark.sweep
@torch.no_grad()
def test_a_frozen_kernel_holds_a_copy_for_each_place_until_the_weight_is_updated(calls):
    packing = "self.packed = self.packed if hasattr(self, 'packed') else self.gate.weight.T.clone()\n        scores,"
    keep(code=ROUTER_CODE.replace("self.gate.weight.T", "self.packed").replace("scores,", packing), freeze=True)
    fast = run(model := blocks(), x, x, freeze=True, **ALLOWED)
    model[1].scorer.weight.mul_(-1)
    calls.clear()
    torch.testing.assert_close(fast(x), model(x))
    assert calls == [10, 10]


COUNTING = (
    "class ModelNew(Model):\n def forward(self, *a):\n  torch.kernel_calls.append(1)\n  return super().forward(*a)"
)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("body", "other", "is_found"),
    [
        ("a, b = x.view(-1, 2, 8).transpose(0, 1); return a - b", lambda x: x.view(-1, 2, 8).transpose(0, 1), True),
        ("return x.exp() * x.sin()", lambda x: (x.sin().clone(), x.exp()), True),
        ("return x.exp() - x.sin()", lambda x: (x.sin(), x.exp()), False),
        ("return x.exp() * x.sin()", lambda x: (x.exp(), (x + 1).sin()), False),
        ("return x.cumsum(0) * (x + 1)", lambda x: (x.cumsum(1), x + 1), False),
        ("return x.cumsum(0) * (x + 1)", lambda x: (x.cumsum(0), x + 1.00001), False),
    ],
)
def test_only_the_same_mathematics_is_found(calls, body, other, is_found):
    def function(x):
        parts = other(x)
        return parts[0] - parts[1] if " - " in body else parts[0] * parts[1]

    keep(problem(f"x: {body}", "torch.randn(6, 16)"), COUNTING)
    run(function, randn(5, 16), **ALLOWED)
    assert bool(calls) == is_found


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.top = nn.Linear(16, 8, bias=False), 2

    def forward(self, x):
        share, expert = self.gate(x).softmax(-1).topk(self.top)
        return share / share.sum(-1, keepdim=True), expert


def test_a_live_modules_kernel_is_kept_with_its_settings_and_without_its_weights(calls, tmp_path):
    live = problem_from(router := Router(), randn(6, 16), tmp_path)
    folder = keep_for(live, live.live.graph, ROUTER_CODE.replace("x, k", "x").replace("(k)", "(self.top)"))
    run(blocks(), **ALLOWED)
    assert calls and f"{router.gate.weight[0, 0]:.4f}"[:-1] not in (folder / "graph.json").read_text()


TRAINING_CODE = """class Route(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scores, k):
        top, chosen = scores.topk(k)
        ctx.save_for_backward(share := top.softmax(-1), chosen)
        return share, chosen

    @staticmethod
    def backward(ctx, upstream, _):
        torch.kernel_calls.append("backward")
        share, chosen = ctx.saved_tensors
        inner = share * (upstream - (upstream * share).sum(-1, keepdim=True))
        return inner.new_zeros(len(inner), 8).scatter(1, chosen, inner), None


class ModelNew(Model):
    def forward(self, x, k):
        torch.kernel_calls.append("forward")
        return Route.apply(self.gate(x), k)
"""


def gradients(model, forward=None):
    model.zero_grad()
    (forward or model)(x).square().sum().backward()
    return [weight.grad for weight in model.parameters()]


def test_a_kernel_that_trains_gives_its_own_gradients(calls):
    keep(code=TRAINING_CODE, backward=True)
    model = blocks()
    fast = compiled(model, options=ALLOWED)
    for _ in range(3):
        calls.clear()
        torch.testing.assert_close(gradients(model, fast), gradients(copy.deepcopy(model)), rtol=1e-4, atol=1e-4)
    assert calls == ["forward", "forward", "backward", "backward"]
    assert "is used in 2 places" in str(fusewright.explain(fast))


@pytest.mark.sweep
def test_a_kernel_that_trains_is_mentioned_where_it_is_not_allowed_and_where_nothing_trains(calls):
    keep(code=TRAINING_CODE, backward=True)
    gradients(model := blocks(), fast := compiled(model))
    assert "allow_model_code" in notes(fast) and "needs no gradients" in notes(run(model, **ALLOWED)) and calls == []


@pytest.mark.sweep
def test_a_kernel_with_a_wrong_gradient_is_switched_off(lenient):
    keep(code=TRAINING_CODE.replace("1, chosen, inner", "1, chosen, inner * 1.02"), backward=True)
    with pytest.warns(RuntimeWarning, match="its first call disagreed"):
        found = gradients(model := blocks(), compiled(model, options=ALLOWED))
    torch.testing.assert_close(found, gradients(copy.deepcopy(model)), rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_a_whole_model_uses_and_exports_a_kernel_only_if_that_is_allowed(calls, tmp_path, monkeypatch):
    script_times(monkeypatch)
    folder = keep()
    _, receipt = optimized(blocks(), x, tmp_path / "out")
    assert "allow_model_code" in receipt.notes[-1] and calls == [] and not list(tmp_path.glob("out/kept_*/"))
    _, receipt = optimized(blocks(), x, tmp_path / "out", allow_model_code=True)
    assert "is used in 2 places" in receipt.notes[-1] and f"kept_{folder.name}/kernel.py" in receipt.files
    model = load(tmp_path / "out").apply(blocks())
    for _ in range(2):
        calls.clear()
        torch.testing.assert_close(model(x), blocks()(x))
    assert calls == [10, 10] and fusewright.kernel_counts(model) == {"": (2, 0)}


@pytest.mark.sweep
def test_an_exported_training_step_runs_the_kernel_without_fusewright(tmp_path, monkeypatch):
    script_times(monkeypatch)
    keep(code=TRAINING_CODE, backward=True)
    optimized(blocks(), x, tmp_path / "out", run=lambda model, x: model(x).sum().backward(), allow_model_code=True)
    script = f"""import sys, torch, out
from torch import nn
torch.kernel_calls = []
text = open({str(ROOT / "tests/support/kept.py")!r}).read()
exec(text[text.index("class Block") : text.index("@functools")])
ours, theirs, x = out.apply(blocks()), blocks(), torch.randn(2, 5, 16)
for model in (ours, theirs) * 2:
    model(x).sum().backward()
torch.testing.assert_close(*([w.grad for w in model.parameters()] for model in (ours, theirs)), rtol=1e-4, atol=1e-4)
assert torch.kernel_calls[-4:] == ["forward"] * 2 + ["backward"] * 2 and "fusewright" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
