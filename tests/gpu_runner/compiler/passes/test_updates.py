"""Inputs that the graph updates whole are written by nests, and every reader sees the values that it would in eager."""

import random

import pytest
import torch

from tests.support.generating import SCHEDULES, generate, problem
from tests.support.gpu_lowering import check_emulated, for_a_gpu
from tests.support.sweeps import sampled, swept

INPUTS = "torch.randn(3, 21, 21), torch.randn(3, 21, 21).mT, torch.randn(3, 21, 21), torch.tensor([[2, 7]])"
STEPS = [
    "x.add_(y)",
    "y.mul_(z).tanh_()",
    "z.copy_(x)",
    "t = x.clone(); x.copy_(y); y.copy_(t)",
    "x.copy_(x.flip(1))",
    "y.copy_(y.mT * 2)",
    "z.copy_(z.softmax(-1))",
    "x.sub_(x.mean(1, keepdim=True))",
    "y[:, 2:9] += z[:, 3:10]",
    "z.index_copy_(1, i, x[:, :2])",
    "x[1].relu_()",
    "y.zero_()",
    "z.add_(x @ y)",
    "kept = kept + x @ z",
    "kept = kept + y[:, i].sum(1, keepdim=True)",
    "kept = kept * z",
]


def updating(*steps, returned="kept + x"):
    return problem(f"x, y, z, i: i = i[0]; kept = 1; {'; '.join(steps)}; return {returned}", INPUTS)


def random_updates(seed):
    draw = random.Random(seed)
    return updating(
        *draw.sample(STEPS, 5), returned=draw.choice(["kept + x", "y, kept * z", "x.clone(), z[1], kept + y"])
    )


def is_native(program):
    return all(target.name == value.buffer.name for target, value in program.updates)


@pytest.mark.parametrize("seed", sampled(range(30), 2))
def test_reads_see_the_values_that_eager_would(seed):
    generated = generate(
        random_updates(seed), schedule=SCHEDULES[seed % 3].model_copy(update={"products": seed % 2 == 1})
    )
    assert is_native(generated.program)
    generated.check(["normal"])


@pytest.mark.toolchains
@pytest.mark.needs("triton")
@pytest.mark.parametrize("seed", sampled(range(100, 112), 1))
def test_reads_see_the_values_that_eager_would_in_triton(seed):
    check_emulated(for_a_gpu(random_updates(seed), SCHEDULES[seed % 3]), ["normal"])


def test_an_optimizers_step_is_one_pass():
    body = "p, m, v, g: m.lerp_(g, 0.1); v.mul_(0.9).add_(g * g); p.sub_(m / (v.abs().sqrt() + 1)); return p * 2"
    generated = generate(problem(body, ", ".join(["torch.randn(5, 77)"] * 4)))
    (region,) = generated.program.partition().regions
    assert is_native(generated.program) and region.bytes_read == region.bytes_written == 4 * 5 * 77 * 4
    generated.check(["normal"])


@torch.no_grad()
def test_a_bad_index_raises_after_just_the_updates_that_eager_makes():
    generated = generate(updating("x.add_(1)", "kept = y[:, i].sum()", "z.mul_(2)"))
    ours, eagers = ([t.clone() for t in generated.reference.inputs[:3]] for _ in range(2))
    for model, tensors in ((generated.model(), ours), (generated.reference.model, eagers)):
        with pytest.raises(IndexError):
            model(*tensors, torch.tensor([[2, 21]]))
    assert all(map(torch.equal, ours, eagers))


@pytest.mark.parametrize("update", ["cache.index_copy_(1, at, k)", *swept("cache[:, 3:8] = k")])
def test_interleaved_pairs_reach_a_cache_with_no_gather(update):
    turn = "a, b = k[..., ::2], k[..., 1::2]; k = torch.stack([a * c - b, b * c + a], -1).flatten(-2)"
    inputs = "torch.randn(2, 5, 44), torch.randn(5, 22), torch.tensor([4, 0, 8, 2, 3]), torch.randn(2, 9, 44)"
    generated = generate(problem(f"k, c, at, cache: {turn}; {update}; return c * 2", inputs))
    assert "interleave(cache" in generated.source and "gather(k," not in generated.source
    generated.check(("normal", "infinities"), other_batches=False)
