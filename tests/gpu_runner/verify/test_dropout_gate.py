"""Problems with dropout are judged under `backward`, however the kernel draws its masks."""

import pytest
import torch

from agent_runtime.contracts.jobs import VerifyJob
from agent_runtime.contracts.problem import Problem
from gpu_runner.verify.context import RejectedError
from gpu_runner.verify.dropout.masks import Found
from gpu_runner.verify.gates.dropout import _check_masks
from tests.support.generating import problem
from tests.support.sweeps import swept
from tests.support.timings import fewest_repeats, time_briefly

OWN = """
def mask_of(x, p, seed):
    return (torch.rand(x.shape, generator=torch.Generator().manual_seed(seed)) >= p) / (1 - p)

class Drop(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, p):
        ctx.p, ctx.seed = p, int(torch.randint(2**31, ()))
        return (x * mask_of(x, p, ctx.seed)).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        return (dy * mask_of(dy, ctx.p, ctx.seed)).to(dy.dtype), None
"""
OTHER_IN_BACKWARD = OWN.replace("ctx.p, ctx.seed))", "ctx.p, ctx.seed + 1))")
ONE_ROW = OWN.replace("torch.rand(x.shape", "torch.rand(x.shape[-1]")
X, QKV = "torch.randn(10, 48)", ", ".join(["torch.randn(2, 2, 12, 8)"] * 3)
LAYERS = "self.up, self.down = nn.Linear(48, 96), nn.Linear(96, 48)"
PROBLEMS = {
    "norm": problem("x, y: return self.norm(F.dropout(x, 0.1) + y)", f"{X}, {X}", "self.norm = nn.LayerNorm(48)"),
    "mlp": problem("x: return F.dropout(self.down(F.dropout(self.up(x).relu(), 0.3)), 0.1) + x", X, LAYERS),
    "attention": problem(
        "q, k, v: return F.dropout((q @ k.mT / 3 + torch.full((12, 12), -torch.inf).triu(1)).softmax(-1), 0.2) @ v", QKV
    ),
    "sdpa": problem("q, k, v: return F.scaled_dot_product_attention(q, k, v, dropout_p=0.2)", QKV),
    "bfloat16": problem("x: return F.dropout(F.silu(x), 0.5)", f"{X}.bfloat16()"),
    "narrow": problem("x: return F.dropout(x.expand(40, 10, 48).sin(), 0.2).sum(0)", X),
}


def verdict_on(runner, name, generator, **options):
    reference = PROBLEMS[name]
    kernel = reference.replace("class Model", "class ModelNew")
    kernel = kernel.replace("F.dropout", "Drop.apply") + generator if generator else kernel
    prepared = runner.prepare(Problem(source=reference, dsl="cpp", backward=True))
    options = {"timing": False, "seed": 1} | options
    return runner.verify(VerifyJob(prepared=prepared, source=kernel, allow_ops=("*",), **options))


def detail_of(verdict):
    assert (verdict.failure, verdict.undecided) == (None, None)
    return next(gate.detail for gate in verdict.gates if gate.gate == "dropout")


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    fewest_repeats(monkeypatch)


@pytest.mark.parametrize("name", ["norm", *swept("mlp", "sdpa", "narrow")])
def test_a_kernel_may_draw_as_eager_does(runner, name):
    assert "eager's dropout" in detail_of(verdict_on(runner, name, None))


@pytest.mark.parametrize("name", swept("norm", "mlp", "attention", "bfloat16"))
def test_the_masks_of_a_kernels_own_generator_are_recovered(runner, name):
    assert "recovered from its outputs" in detail_of(verdict_on(runner, name, OWN))


@pytest.mark.sweep
def test_masks_are_recovered_again_at_another_batch_size_and_serve_the_timing(runner, monkeypatch):
    time_briefly(monkeypatch)
    verdict = verdict_on(runner, "bfloat16", OWN, timing=True, other_batches=({0: 3},))
    assert "recovered" in detail_of(verdict) and verdict.timing


@pytest.mark.parametrize(
    "case",
    swept(
        ("norm", OTHER_IN_BACKWARD, "the gradient of input 0"),
        ("attention", OTHER_IN_BACKWARD, "the gradient of input 0"),
        ("narrow", OTHER_IN_BACKWARD, "not those of its own forward pass"),
        ("bfloat16", ONE_ROW, "repeat after 48 elements"),
    ),
    ids=lambda case: case[0],
)
def test_wrong_masks_are_rejected(runner, case):
    name, generator, says = case
    verdict = verdict_on(runner, name, generator)
    assert verdict.failure and says in verdict.failure.detail, verdict


@pytest.mark.sweep
def test_masks_that_hardly_show_decide_nothing(runner):
    verdict = verdict_on(runner, "narrow", OWN)
    assert not verdict.accepted and not verdict.failure
    assert "could not be recovered" in verdict.undecided and "agrees with finite differences" in verdict.undecided


@pytest.mark.parametrize("p", [0.01, 0.1, 0.5, 0.9])
def test_fair_masks_of_any_size_pass_and_two_dropouts_may_not_share_one(p):
    generator = torch.Generator().manual_seed(0)
    for size in (1, 7, 200, 1500, 20_000) * 10:
        mask = torch.rand(size, generator=generator) >= p
        assert _check_masks(Found([mask]), [p]).endswith(f"of {size:,}")
    with pytest.raises(RejectedError, match="repeat after 20,000"):
        _check_masks(Found([mask, mask]), [p, p])
