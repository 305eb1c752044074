"""FP8 results may fall on either side of a rounding boundary within the arithmetic's error, and nowhere else."""

import tempfile

import pytest
import torch

from agent_runtime.contracts.problem import Problem
from gpu_runner.problem.feed import Feed
from gpu_runner.problem.loading import load_problem
from gpu_runner.verify.reference.reference import Reference
from tests.support.generating import Generated, problem

E4, E5 = "torch.float8_e4m3fn", "torch.float8_e5m2"
SCALED = "x: s = x.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448; return ({}).clamp(-448, 448).to(" + E4 + "), s"
FAKE = "x: return ({}).clamp(-400, 400){}.float() * 2"
CACHE = "c, k: c[:, 3] = ({}).to(" + E4 + "); return c[:, :3].float().sum(1)"
X, HALVES = "torch.randn(40, 512)", "torch.randn(40, 512).bfloat16()"
TOWARDS_ZERO = "((x / s).view(torch.int32) & -(1 << 20)).view(torch.float32)"
CASES = {
    "a scale for each row": (
        SCALED.format("x / s"),
        X,
        [SCALED.format("x * (1.000002 / s)")],
        [
            SCALED.format(TOWARDS_ZERO),
            SCALED.format("x / s * 1.001"),
            SCALED.format("(x / s).bfloat16().float()"),
            SCALED.format("x / s * ((x / s).abs() > 0.1)"),
        ],
    ),
    "overflow, from bfloat16": (
        f"x: return (x * x * 3).to({E5})",
        HALVES,
        [f"x: return (x.float() * x * 3).to({E5})"],
        [f"x: return (x * x * 3).clamp(max=57344).to({E5})", f"x: return (x * x * 3).to({E4}).to({E5})"],
    ),
    "quantised and read back": (
        FAKE.format("x / 3", f".to({E4})"),
        X,
        [FAKE.format("x * 0.3333339", f".to({E4})")],
        [FAKE.format("x / 3", ""), FAKE.format("x / 3", f".to({E5})")],
    ),
    "an FP8 cache": (
        CACHE.format("k.tanh() * 9"),
        f"torch.randn(8, 5, 64).to({E4}), torch.randn(8, 64)",
        [CACHE.format("k.tanh() * 9.00001")],
        [CACHE.format("k.tanh() * 9.1"), CACHE.format("k.tanh() * 9").replace("c[:, 3] =", "c[:, 3] = c[:, 4] =")],
    ),
}


def check(reference_body, inputs, kernel_body):
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        reference = Reference("cpu", folder)
        reference.load(Problem(source=problem(reference_body, inputs)).model_dump_json())
        model = load_problem(Problem(source=problem(kernel_body, inputs)), "cpu", folder).model()
        Generated("", None, reference).check(model=model, other_batches=False)
        return reference


@pytest.mark.parametrize("name", CASES)
def test_other_arithmetic_passes_and_other_rounding_does_not(name):
    body, inputs, right, wrong = CASES[name]
    for kernel in right:
        check(body, inputs, kernel)
    for kernel in wrong:
        with pytest.raises(AssertionError, match=r"should be|it changed"):
            check(body, inputs, kernel)


def test_fp8_inputs_are_edited_and_varied():
    body, inputs = "x: return x.float().sum(1)", f"torch.randn(8, 64).to({E5})"
    reference = check(body, inputs, body)
    with torch.no_grad():
        before = reference.case("normal", 0, {})["inputs"][0].float()
        assert 0 < (reference.edited("input 0", 1)["inputs"][0].float() != before).sum() <= 3
    (feed := Feed(reference.inputs, 0.1)).fill(1)
    assert 0 < feed.inputs[0].float().abs().sum() < reference.inputs[0].float().abs().sum()
