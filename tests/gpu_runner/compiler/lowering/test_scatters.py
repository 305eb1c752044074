"""Updates of some elements of a tensor: right in any order of reads and writes, and in place where that is safe."""

import random

import pytest
import torch

from tests.support.generating import SCHEDULES, generate, problem
from tests.support.gpu_lowering import check_emulated, for_a_gpu
from tests.support.sweeps import sampled, swept

SETS = ("own inputs", "normal", "NaNs")
CACHE = "torch.randn(3, 90, 20), torch.tensor([[2, 7]]), torch.randn(3, 2, 20)"
REPEATS = "torch.randn(3, 9), torch.randint(0, 9, (3, 12)), torch.randn(3, 12)"
STEPS = [
    "c.index_copy_(1, i, k * 2)",
    "c.index_add_(1, i, k, alpha=-2)",
    "c.index_fill_(1, i - 9, 0.5)",
    "c[:, i] += k",
    "c[1].index_copy_(0, i, k[0])",
    "c[2, i] = k[1]",
    "c[:, 3:5] = k.relu()",
    "c[:, 5] = c[:, 2]",
    "c[:, 1:].scatter_add_(1, i[None, :, None].expand(k.shape), k)",
    "c[0].index_put_((i, i + 1), k[0, :, 0], accumulate=True)",
    "c.mul_(2)",
    "k = k + c[:, i]",
    "k = k * c.amax(1, keepdim=True)",
    "kept = kept + c",
    "kept = kept + c.clone()[:, :1]",
]


def updating(*steps, returned="k * 2"):
    return problem(f"c, i, k: i = i[0]; kept = 0; {'; '.join(steps)}; return {returned}", CACHE)


def moved(generated):
    return sum(r.bytes_read + r.bytes_written for r in generated.program.partition().regions)


@pytest.mark.parametrize("step", sampled(STEPS[:10], 3))
def test_an_update_in_place_touches_only_its_rows(step):
    generated = generate(updating(step))
    assert not generated.program.partition().delegated and moved(generated) < 3 * 90 * 20 * 4 / 4
    generated.check(SETS)


def random_updates(seed):
    draw = random.Random(seed)
    return updating(*draw.sample(STEPS, 4), returned=draw.choice(["k + 1, kept + c", "c", "c.clone(), k + c.sum()"]))


@pytest.mark.parametrize("seed", sampled(range(24), 2))
def test_reads_see_the_values_that_eager_would(seed):
    generate(random_updates(seed), schedule=SCHEDULES[seed % 3]).check(SETS)


@pytest.mark.toolchains
@pytest.mark.needs("triton")
@pytest.mark.parametrize("seed", sampled(range(100, 112), 2))
def test_reads_see_the_values_that_eager_would_in_triton(seed):
    check_emulated(for_a_gpu(random_updates(seed), SCHEDULES[seed % 3]), SETS[:2])


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(200, 206))
def test_updates_on_a_gpu(seed):
    generate(random_updates(seed), "triton", SCHEDULES[seed % 3], "cuda").check(SETS)


def test_repeated_indices_add_up_and_the_last_write_wins():
    results = "c.scatter(1, i, k), c.scatter_add(1, i, k), c.bfloat16().index_add(1, i[0], k.bfloat16())"
    generated = generate(
        problem(f"c, i, k: return {results}, c.long().index_put((i[0] % 3,), i[:1, :9], True)", REPEATS)
    )
    assert not generated.program.partition().delegated
    generated.check(SETS)


@pytest.mark.parametrize(
    "update",
    [
        "self.c[self.i] = x",
        *swept(
            "self.c.index_copy_(0, self.i, x)",
            "self.c.index_add_(0, self.i, x)",
        ),
    ],
)
@torch.no_grad()
def test_a_batch_that_does_not_fit_the_indices_is_left_to_eager(update, monkeypatch):
    buffers = "self.register_buffer('c', torch.randn(6, 8)); self.register_buffer('i', torch.tensor([4, 1, 2]))"
    generated = generate(problem(f"x: {update}; return x + 1", "torch.randn(3, 8)", buffers))
    assert not generated.program.partition().delegated
    generated.check(SETS[:2])
    monkeypatch.setenv("FUSEWRIGHT_STRICT", "1")
    for rows in (1, 2):
        with pytest.raises(RuntimeError, match="falling back is off"):
            generated.model()(torch.randn(rows, 8))


@torch.no_grad()
def test_a_bad_index_raises_after_just_the_updates_that_eager_makes():
    generated = generate(updating("c.index_add_(1, i * 0, k)", "c.index_copy_(1, i, k)"))
    (c, _, k), bad = generated.reference.inputs, torch.tensor([[90, 1]])
    ours, eagers = c.clone(), c.clone()
    for model, cache in ((generated.model(), ours), (generated.reference.model, eagers)):
        with pytest.raises(IndexError):
            model(cache, bad, k)
    assert torch.equal(ours[:, 0], eagers[:, 0]) and not torch.equal(ours, c)


def test_autograd_hears_of_an_update_in_place():
    generated = generate(updating(STEPS[0]))
    (c, i, k), weight = generated.reference.inputs, torch.ones((), requires_grad=True)
    loss = (weight * (c := c.clone())).sum()
    with torch.no_grad():
        generated.model()(c, i, k)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_gpu_checks_bounds_where_it_looks_indices_up_unless_it_skips_some():
    inputs = "torch.randn(50, 8), torch.randint(0, 50, (6, 4))"
    whole, part = (for_a_gpu(problem(f"w, i: return F.embedding(i, w){cut} * 2", inputs)) for cut in ("", "[:, 1:]"))
    assert [nest.can_fail for nest in whole.program.nests] == [True]
    assert [nest.can_fail for nest in part.program.nests] == [True, True]
