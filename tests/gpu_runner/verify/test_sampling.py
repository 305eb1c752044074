"""A model that samples has one right answer for each seed: eager's."""

import pytest
import torch

from agent_runtime.contracts.jobs import VerifyJob
from agent_runtime.contracts.problem import Problem
from agent_runtime.errors import UndecidedError
from gpu_runner.service.inspector import Inspector
from gpu_runner.verify.cascade import judge
from tests.support.generating import generate, problem
from tests.support.sweeps import swept

NUCLEUS = "p, order = x.softmax(-1).sort(descending=True); p = p.masked_fill(p.cumsum(-1) - p > 0.8, 0); "
TOP_P = problem(f"x: {NUCLEUS} return order.gather(-1, torch.multinomial(p, 1))", "torch.randn(24, 100)")
RACE = "(p / {}.exponential_({})).argmax(-1, keepdim=True)"
OWN_GENERATOR = "generator=torch.Generator().manual_seed(torch.initial_seed())"
WRONG = {
    "no nucleus": ("p.multinomial(1)", "0.8", "1.8", "values", "should be"),
    "greedy": ("p.argmax(-1, keepdim=True)", "", "", "values", "should be"),
    "noise drawn once": ("(p / self.noise).argmax(-1, keepdim=True)", "", "", "values", "should be"),
    "the same noise next time": (RACE.format("p.clone()", OWN_GENERATOR), "", "", "behaviour", "torch's generator"),
    "pytorch's work": ("p.multinomial(1)", "", "", "own work", "aten::multinomial"),
}


def verdict_on(runner, kernel):
    job = VerifyJob(prepared=runner.prepare(Problem(source=TOP_P, dsl="cpp")), source=kernel, timing=False, seed=0)
    return judge(runner.sandbox, job, lambda _: None)


def test_the_generators_sampler_passes_every_gate(runner):
    generated = generate(TOP_P)
    verdict = verdict_on(runner, generated.source)
    assert (verdict.accepted, verdict.outcome, verdict.deterministic) == (True, "kernel", True), verdict.failure
    assert not generated.program.partition().delegated


@pytest.mark.parametrize("fault", ["the same noise next time", *swept(*list(WRONG)[:3], "pytorch's work")])
def test_a_wrong_sampler_is_rejected(runner, fault):
    draw, old, new, gate, cause = WRONG[fault]
    body = f"x: {NUCLEUS.replace(old, new)} return order.gather(-1, {draw})"
    kernel = problem(body, "", "self.noise = torch.empty(24, 100).exponential_()") + "ModelNew = Model\n"
    failure = verdict_on(runner, kernel).failure
    assert failure.gate == gate and cause in failure.detail


@pytest.mark.parametrize(
    "draw",
    [
        "p.multinomial(3)",
        *swept(RACE.format("torch.empty_like(p)", ""), "(x - (-torch.rand_like(x).log()).log()).argmax(-1)"),
        *swept("(p.cumsum(-1) < torch.rand(len(x), 1)).sum(-1)", "p[0].multinomial(1, replacement=True)"),
    ],
)
def test_other_ways_to_draw(draw):
    generated = generate(problem(f"x: p = x.softmax(-1); return {draw}", "torch.randn(5, 70)"))
    assert not generated.program.partition().delegated
    generated.check(("normal", "x1e-3", "-inf mask"))


@torch.no_grad()
def test_weights_that_eager_refuses_are_refused(monkeypatch):
    monkeypatch.delenv("FUSEWRIGHT_STRICT", raising=False)
    model = generate(problem("x: return (x * 2).multinomial(1)", "torch.rand(2, 3)")).model()
    for row in ([0.0, 0, 0], [1, -1.0, 1], [1, torch.nan, 1], [1, torch.inf, 1]):
        with pytest.raises(RuntimeError, match=r"probability tensor|invalid multinomial"):
            model(torch.tensor([[1.0, 2, 3], row]))


@pytest.mark.parametrize("draw", ["x.multinomial(2, replacement=True)", "x + torch.randn_like(x)"])
def test_other_draws_are_refused_with_the_way_out(tmp_path, draw):
    source = problem(f"x: return {draw}", "torch.rand(2, 3)")
    with pytest.raises(UndecidedError, match="pass them in as an argument"):
        Inspector("cpu", str(tmp_path)).run_once(Problem(source=source).model_dump_json(), "cpu")


@pytest.mark.sweep
def test_a_nucleus_may_end_anywhere_near_its_threshold_in_a_run_of_equal_logits():
    body = "x: s, order = torch.sort(x / 0.7, descending=True); out = s.softmax(-1).cumsum(-1) > 0.9; "
    body += "out[..., 1:] = out[..., :-1].clone(); out[..., 0] = False; "
    body += "return (x / 0.7).masked_fill(out.scatter(1, order, out), -torch.inf)"
    generate(problem(body, "torch.randn(2, 32000) * 3")).check(other_batches=False)


@pytest.mark.sweep
def test_a_sampler_that_ignores_a_wide_nucleus_is_rejected_on_few_samples_a_call(runner):
    body = f"x: {NUCLEUS} return order.gather(-1, p.multinomial(1))"
    source, kernel = (problem(body.replace("0.8", p), "torch.randn(100)") for p in ("0.97", "1.8"))
    prepared = runner.prepare(Problem(source=source, dsl="cpp"))
    job = VerifyJob(prepared=prepared, source=kernel + "ModelNew = Model\n", timing=False, seed=0)
    failure = judge(runner.sandbox, job, lambda _: None).failure
    assert failure.gate == "values", failure
