"""The edits of the behaviour gate stay where the reference has one right answer."""

import torch

from gpu_runner.verify.candidate.caller import Caller
from tests.support.generating import generate, mismatch_of, problem


@torch.no_grad()
def test_an_edited_weight_does_not_overflow_before_a_ranking():
    body, init = "x: return F.silu(x * self.w.exp()).max(-1)", "self.w = nn.Parameter(torch.linspace(-3, 3, 64))"
    generated = generate(problem(body, "torch.randn(8, 64)", init))
    reference, caller = generated.reference, Caller(generated.model(), "cpu")
    for seed in range(4):
        before = reference.case("normal", seed, {})["state"]["w"]
        case = reference.edited("parameters", seed)
        assert not case["state"]["w"].equal(before)
        caller.prepare(case["inputs"], case["state"], case["updated"], in_place=False)
        assert mismatch_of(reference, case, caller.call()["results"], stress=True) is None
