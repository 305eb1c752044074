"""What follows a discrete choice is right given any valid choice, and wrong given none."""

import pytest
import torch
import torch.nn.functional as F

from agent_runtime.contracts.jobs import VerifyJob
from agent_runtime.contracts.problem import Problem
from gpu_runner.measure.bursts import sample_places
from gpu_runner.problem.cases import INPUT_SETS
from gpu_runner.verify.cascade import judge
from gpu_runner.verify.gates.timing import check_sample
from gpu_runner.verify.reference.reference import Reference
from tests.support.generating import mismatch_of, problem

SETS = ("normal", "x100", "zero rows", "whole numbers", "pairs", "constant")


def top(x, k):
    """A valid top-k that breaks ties in an order of its own."""
    order = torch.randperm(x.shape[-1], generator=torch.Generator().manual_seed(5))
    return order[x[..., order].argsort(dim=-1, descending=True, stable=True)[..., :k]]


def top_with_repeats(x, k):
    """Looks each of the k largest values up, and so finds the same place for equal ones."""
    return (x[:, None, :] == x.topk(k).values[:, :, None]).int().argmax(-1)


def counts(indices):
    return torch.zeros(10).index_add(0, indices.flatten(), torch.ones(indices.numel()))


def spread(indices, y):
    return torch.zeros(10, 10).index_add(0, indices.flatten(), y.repeat_interleave(2, 0))


def routed(x, y, indices):
    return (x.softmax(-1).gather(1, indices)[..., None] * y[:10][indices]).sum(1)


def softly(x):
    """Within rounding of x, and on either side of it."""
    return (x.double() * (1 + 2e-7 * torch.randn(x.shape, generator=torch.Generator().manual_seed(5)))).float()


# The reference's expression, a right computation, and wrong ones.
FOLLOWERS = {
    "index_add of rows": (
        "x.new_zeros(10, 10).index_add(0, x.topk(2)[1].flatten(), y.repeat_interleave(2, 0))",
        lambda x, y: spread(top(x, 2), y),
        [lambda x, y: spread(top(x, 3)[:, ::2], y), lambda x, y: spread(top(x, 2), y) * 1.001],
    ),
    "counts": (
        "x.new_zeros(10).index_add(0, x.topk(3)[1].flatten(), x.new_ones(72))",
        lambda x, y: counts(top(x, 3)),
        [lambda x, y: (x >= x.topk(3).values[:, -1:]).sum(0).float()],
    ),
    "gather": (
        "y.gather(1, x.topk(3)[1])",
        lambda x, y: y.gather(1, top(x, 3)),
        [lambda x, y: y.gather(1, top_with_repeats(x, 3)), lambda x, y: y.gather(1, top(x, 3).flip(1))],
    ),
    "one_hot": (
        "F.one_hot(x.topk(3)[1], 10).sum(1)",
        lambda x, y: F.one_hot(top(x, 3), 10).sum(1),
        [lambda x, y: F.one_hot(top_with_repeats(x, 3), 10).sum(1)],
    ),
    "a router": (
        "(lambda w, i: (w[..., None] * y[:10][i]).sum(1))(*x.softmax(-1).topk(2))",
        lambda x, y: routed(x, y, top(softly(x.softmax(-1)), 2)),
        [lambda x, y: routed(x, y, top_with_repeats(x, 2)), lambda x, y: routed(x, y, top(x.bfloat16().round(), 2))],
    ),
    "indices that are returned too": (
        "(lambda i: (i, y.gather(1, i)))(x.topk(3)[1])",
        lambda x, y: (top(x, 3), y.gather(1, top(x, 3))),
        [lambda x, y: (top(x, 3), y.gather(1, 9 - top(x.flip(1), 3)))],
    ),
    "argmax of computed scores": (
        "y.gather(1, x.sigmoid().argmax(1, keepdim=True))",
        lambda x, y: y.gather(1, softly(x.sigmoid()).argmax(1, keepdim=True)),
        [lambda x, y: y.gather(1, x.sigmoid().half().argmax(1, keepdim=True).roll(1, 0))],
    ),
    "argmax of an input, where the first must win": (
        "y.gather(1, x.argmax(1, keepdim=True))",
        lambda x, y: y.gather(1, x.argmax(1, keepdim=True)),
        [lambda x, y: y.gather(1, top(x, 1))],
    ),
    "a computed threshold": (
        "torch.where(x - x.mean(1, keepdim=True) > 0, y, -y)",
        lambda x, y: torch.where(x - softly(x.mean(1, keepdim=True)) > 0, y, -y),
        [lambda x, y: torch.where(x - x.mean(1, keepdim=True) > 0.05, y, -y)],
    ),
    "a threshold on an input": (
        "torch.where(x > 1, y, -y)",
        lambda x, y: torch.where(x <= 1, -y, y),
        [lambda x, y: torch.where(x >= 1, y, -y)],
    ),
    "a threshold at the k-th largest": (
        "y * (x.tanh() >= x.tanh().topk(3)[0][:, -1:])",
        lambda x, y: y * (x.double().tanh() >= x.double().tanh().topk(3)[0][:, -1:]),
        [lambda x, y: y * (x.tanh() > x.tanh().topk(3)[0][:, -1:])],
    ),
    "rounding": (
        "(x / x.abs().amax(1, keepdim=True).clamp(min=1) * 7).round() + y",
        lambda x, y: softly(x * (7 / x.abs().amax(1, keepdim=True).clamp(min=1))).round() + y,
        [lambda x, y: (x / x.abs().amax(1, keepdim=True).clamp(min=1) * 7 + 0.1).round() + y],
    ),
}


@torch.no_grad()
def first_mismatch(reference, cases, compute):
    for name, case in cases.items():
        returned = compute(*case["inputs"])
        results = returned if isinstance(returned, tuple) else [returned]
        named = {expected["name"]: result for expected, result in zip(case["expected"], results, strict=True)}
        if mismatch := mismatch_of(reference, case, named, INPUT_SETS[name].stress):
            return f"{name}: {mismatch}"
    return None


@pytest.mark.parametrize("follower", FOLLOWERS)
@torch.no_grad()
def test_any_valid_choice_passes_and_no_other(tmp_path, follower):
    body, right, wrong = FOLLOWERS[follower]
    reference = Reference("cpu", str(tmp_path))
    source = problem(f"x, y: return {body}", "torch.randn(24, 10), torch.randn(24, 10)")
    reference.load(Problem(source=source).model_dump_json())
    cases = {name: reference.case(name, k, {}) for k, name in enumerate(SETS)}
    assert first_mismatch(reference, cases, right) is None
    assert None not in [first_mismatch(reference, cases, compute) for compute in wrong]


def test_a_timed_calls_sample_is_judged_given_any_valid_choice(runner):
    class Sampling:
        name = "sampling"

        def applies(self, context):
            return True

        def run(self, context):
            for choose, label in ((top, "valid"), (top_with_repeats, "repeated")):
                case = context.ask_reference("case", "pairs", 0, {})
                x, y = case["inputs"]
                result = y.gather(1, choose(x, 3))
                check_sample(context, case, [result.take(sample_places(result.numel(), 1, x.device))], 1, label)
            return ""

    source = problem("x, y: return y.gather(1, x.topk(3)[1])", "torch.randn(400, 10), torch.randn(400, 10)")
    job = VerifyJob(prepared=runner.prepare(Problem(source=source, dsl="cpp")), source="")
    verdict = judge(runner.sandbox, job, lambda _: None, [Sampling()])
    assert verdict.failure.detail.startswith("on repeated, in a sample of 512")
