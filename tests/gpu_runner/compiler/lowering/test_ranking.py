"""Sorting and top-k."""

import pytest
import torch

from gpu_runner.compiler.lowering.ops import ranking
from tests.support.generating import generate, problem
from tests.support.gpu_lowering import check_emulated, for_a_gpu
from tests.support.sweeps import swept

SETS = ("normal", "whole numbers", "NaNs", "infinities")
ROUTER = problem(
    "x: w, e = x.softmax(-1).topk(6, -1); w = w / w.sum(-1, keepdim=True); "
    "return w.bfloat16(), e, w.new_zeros(40).index_add(0, e.flatten(), w.flatten())",
    "torch.randn(6, 40)",
)


@torch.no_grad()
def test_results_are_those_of_a_stable_sort_bit_for_bit():
    body = "x, i: return *x.sort(stable=True), *x.topk(5), *x.topk(60, largest=False), *x.topk(130), "
    body += "*x[:, :33].sort(stable=True, descending=True), *i.sort(dim=0, stable=True)"
    generated = generate(problem(body, "torch.randn(4, 700), torch.ones(70, 3).int()"))
    assert not generated.program.partition().delegated
    special = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan, -torch.nan, 1e-42, -1e-42, 3e38])
    x = torch.stack(
        [torch.randn(700), torch.randn(700).round(), torch.arange(700.0), special[torch.randint(9, (700,))]]
    )
    i = torch.tensor([-(2**31), 2**31 - 1, 0, -1, 5], dtype=torch.int32)[torch.randint(5, (70, 3))]
    up, down = x.sort(stable=True), x.sort(stable=True, descending=True)
    expected = [*up, *(t[:, :5] for t in down), *(t[:, :60] for t in up), *(t[:, :130] for t in down)]
    expected += [*x[:, :33].sort(stable=True, descending=True), *i.sort(dim=0, stable=True)]
    for ours, eagers in zip(generated.model()(x, i), expected, strict=True):
        torch.testing.assert_close(ours, eagers, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(ours.signbit(), eagers.signbit())


def test_a_router_reads_its_scores_once():
    generated = generate(ROUTER)
    assert [nest.ranks for nest in generated.program.nests if any(b.name == "x" for b in nest.reads)] == [True]
    generated.check(SETS)


@pytest.mark.parametrize("returned", ["i, x.gather(1, i) * 2", *swept("v * 2")])
def test_an_unsorted_top_may_come_sorted_but_must_be_the_top(returned):
    source = problem(f"x: v, i = x.sigmoid().topk(6, sorted=False); return {returned}", "torch.randn(5, 70)")
    generated = generate(source)
    generated.check(SETS[:2])
    generated.check(SETS[:1], model=generated.module().Model())
    wrong = generate(source.replace("x.sigmoid()", "x.sigmoid().clamp(max=0.7)"))
    with pytest.raises(AssertionError, match="should be"):
        generated.check(SETS[:1], model=wrong.model())


@pytest.mark.toolchains
@pytest.mark.needs("triton")
def test_a_router_in_triton():
    check_emulated(for_a_gpu(ROUTER), SETS)


@pytest.mark.toolchains
@pytest.mark.needs("triton")
def test_a_gpu_takes_a_long_rows_top_from_its_chunks(monkeypatch):
    monkeypatch.setattr(ranking, "LONGEST_ON_A_GPU", 32)
    generated = for_a_gpu(problem("x: v, i = (x * 2).topk(3); return v.flip(1)[:, 1:], i", "torch.randn(3, 417)"))
    assert sum(nest.ranks for nest in generated.program.nests) >= 3
    check_emulated(generated, SETS)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "source",
    [ROUTER, problem("x: return *x.topk(50), *x[:, :999].sort()", "torch.randn(4, 50257)")],
    ids=["router", "long"],
)
def test_on_a_gpu(source):
    generate(source, "triton", device="cuda").check(SETS)


def test_a_gpu_leaves_a_long_sort_to_the_library():
    (left,) = (
        for_a_gpu(problem("x: return (x * 2).sort().values", "torch.randn(2, 5000)")).program.partition().delegated
    )
    assert left.op == "aten.sort.default"


@pytest.mark.parametrize("lengths", [(1, 4, 9), *swept((2, 3, 5, 6, 7, 8), (11, 16))])
@torch.no_grad()
def test_a_short_median_is_eagers_bit_for_bit(lengths):
    medians = ", ".join(f"*x[:, :{length}].median(1)" for length in lengths)
    generated = generate(problem(f"x: return {medians}", "torch.randn(500, 32)"))
    assert not generated.program.partition().delegated
    x = torch.randn(500, 32, generator=torch.Generator().manual_seed(0))
    x[:250].round_()
    x[::7, 1], x[::11, 2], x[::13, 0] = torch.nan, torch.nan, torch.inf
    for ours, eagers in zip(generated.model()(x), generated.reference.model(x), strict=True):
        torch.testing.assert_close(ours, eagers, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(ours.nan_to_num().signbit(), eagers.nan_to_num().signbit())


def test_distances_fuse_with_their_top_unless_eager_multiplies():
    body = "x, y: return torch.cdist(x, y, p=1), torch.cdist(x[..., :3], y[:9, :3]).topk(2, largest=False).values"
    generated = generate(problem(body, "torch.randn(2, 20, 19), torch.randn(30, 19)"))
    assert not generated.program.partition().delegated
    generated.check(SETS, other_batches=False)
