"""A float64 run in slices gives what a whole one does, whether or not the model couples its rows."""

import pytest
import torch

from agent_runtime.contracts.problem import Problem
from gpu_runner.problem.precision import widened
from gpu_runner.verify.reference import slicing
from gpu_runner.verify.reference.reference import Reference
from gpu_runner.verify.reference.slicing import Sliced
from gpu_runner.verify.tolerance import compare
from tests.support.generating import problem

X, HEADS = "torch.randn(67, 96)", "*torch.randn(3, 1, 2, 64, 8)"
CAUSAL = "(q @ k.mT).masked_fill(torch.arange(64)[:, None] < torch.arange(64), -torch.inf).softmax(-1) @ v"
SLICED = {
    "a mean loss": ("x, y: return F.cross_entropy(x.float(), y, ignore_index=3)", f"{X}.bfloat16(), torch.arange(67)"),
    "attention, one sample": (f"q, k, v: return {CAUSAL}", HEADS),
    "the library's attention": (
        "q, k, v: return F.scaled_dot_product_attention(q, k, v, is_causal=True)",
        "*torch.randn(3, 16, 2, 24, 8)",
    ),
    "the same as a GPU computes it in float64": (
        "q, k: return torch._scaled_dot_product_attention_math(q, k, k, is_causal=True, enable_gqa=True)[0]",
        "torch.randn(2, 8, 32, 4), torch.randn(2, 2, 32, 4)",
    ),
    "an operator with in-place parts": ("x: return F.rms_norm(x + 1, (96,), None, 1e-6)", X),
    "statistics of the columns": ("x: return (x - x.mean(0)) / x.var(0)", X),
    "the whole tensor's maximum": ("x: return x / x.abs().amax() + x.square().mean()", X),
    "rows, then columns": ("x: return (x.softmax(1) * x.logsumexp(0)).cumsum(1).flip(1)", X),
    "a tensor and its transpose": ("x: return (x + x.t()).tanh() * (x.diagonal() + 1)", "torch.randn(64, 64)"),
    "a gated layer": (
        "x: return F.silu(self.a(x)) * self.a(x.roll(1, 2))",
        "torch.randn(4, 16, 8)",
        "self.a = nn.Linear(8, 96)",
    ),
    "halves and a norm": (
        "x: a, b = x.chunk(2, -1); return F.layer_norm(torch.cat([b, -a], -1), (96,)), a[:, 3] * 2",
        X,
    ),
    "a cache": (
        "c, v, at: c.index_copy_(1, at, v * 2); return v + 1",
        "torch.randn(16, 40, 8), torch.randn(16, 1, 8), torch.tensor([7])",
    ),
    "a convolution": (
        "x: return F.max_pool2d(self.c(x).relu(), 2)",
        "torch.randn(16, 2, 10, 10)",
        "self.c = nn.Conv2d(2, 8, 3)",
    ),
    "heads moved and merged": (
        "x: return x.view(8, 12, 4, 16).transpose(1, 2).reshape(32, 192).softmax(-1)",
        "torch.randn(96, 64)",
    ),
    "a table": (
        "i: return F.pad(self.e(i), (1, 2)).exp()",
        "torch.randint(9, (64, 4))",
        "self.e = nn.Embedding(9, 24)",
    ),
}
WHOLE = {
    "no rule": ("x: return torch.fft.rfft(x.sin()).abs() + x.tril().sum()", X),
    "running statistics": ("x: return self.n(x)", X, "self.n = nn.BatchNorm1d(96)"),
    "constants": ("x: return (x * self.t).sin() + torch.tensor([2.0])", X, "self.t = torch.rand(96)"),
    "strides": ("x: return (x.t() * 2).as_strided((5, 7), (3, 2)) + 1", X),
    "a branch on values": ("x: return x * 2 if x.sum().item() else x", X),
}


def loaded(source, folder):
    reference = Reference("cpu", str(folder))
    reference.load(Problem(source=source).model_dump_json())
    return reference


@pytest.mark.parametrize("name", [*SLICED, *WHOLE])
@torch.no_grad()
def test_slices_give_the_whole_runs_results(name, tmp_path):
    reference = loaded(problem(*(SLICED | WHOLE)[name]), tmp_path)
    case = reference.case("normal", 0, {})
    exact = {expected["name"]: expected["exact"] for expected in case["expected"]}
    sliced = Sliced.trace(reference.model, case["inputs"], case["state"], case["updated"], slice_bytes=6000)
    assert sliced or name in WHOLE
    if sliced:
        results, _ = sliced.run(case["inputs"], case["state"], widened, False, exact)
        torch.testing.assert_close(results, exact, rtol=1e-11, atol=1e-11)
    if name in SLICED:
        whole = Sliced.trace(reference.model, case["inputs"], case["state"], case["updated"], slice_bytes=10**9)
        assert sliced.peak_bytes < 0.6 * whole.peak_bytes


@torch.no_grad()
def test_a_large_problem_is_judged_as_a_small_one_is(tmp_path, monkeypatch):
    source = problem(f"q, k, v: return {CAUSAL}", f"{HEADS}.bfloat16()")
    whole = loaded(source, tmp_path)
    monkeypatch.setattr(slicing, "LARGE_BYTES", 4000)
    large = loaded(source, tmp_path)
    placing = next(p for p in whole.special_placings(0) if p.name == "NaNs" and 2 in p.targets)
    large.special_placings(0)
    for case_of in (lambda r: r.special_case(placing, 0), lambda r: r.case("normal", 1, {})):
        (ours,), (theirs,) = (case_of(reference)["expected"] for reference in (large, whole))
        assert (ours["exact"].dtype, "sparing" in ours) == (torch.float32, "sparing" in theirs)
        torch.testing.assert_close(ours["exact"], theirs["exact"].float(), equal_nan=True)
        torch.testing.assert_close(ours["room"], theirs["room"], rtol=0.05, atol=0)
    wrong = theirs["exact"].bfloat16()
    assert not compare(wrong, ours, True).mismatch
    wrong[0, 1, 40] = wrong[0, 0, 40]
    assert "output[0, 1, 40" in compare(wrong, ours, True).mismatch
