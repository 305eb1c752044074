"""Dynamic shapes, and numbers that become symbolic."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters

from fusewright.backend.records import records_of
from tests.support.backend import agree, built, compiled, left, randn
from tests.support.sweeps import sampled


def test_a_second_size_makes_one_graph_for_all_later_ones():
    ours = agree(lambda x: x.softmax(-1) + 1, *(randn(3, n) for n in (5, 8, 33, 2, 700)))
    assert [record.calls for record in built(ours)] == [1, 4]


def test_a_marked_size_is_dynamic_from_the_first_call():
    ours, x = compiled(lambda x: x.softmax(-1) + 1), randn(3, 5)
    torch._dynamo.mark_dynamic(x, 1)
    ours(x)
    torch.testing.assert_close(ours(randn(3, 40)), randn(3, 40).softmax(-1) + 1)
    assert len(built(ours)) == 1


SIZED = {
    "floor divisions": lambda x: x[:, : x.shape[1] // 2].sum(1, keepdim=True) + x[:, (x.shape[1] + 2) // 3 :: 2],
    "negative ends": lambda x: (x[:, -6:] + 1, x[:, 1:-2] * 2, x[:, -2] + 1),
    "a size that can be zero": lambda x: (x[:, 3:].sum(1), x[:, 3:].flatten().softmax(0)),
    "sizes as numbers": lambda x: (x / math.sqrt(x.shape[1]) + x.shape[1], x.shape[1] // 2, x.shape[1] / 2),
    "a float that no tensor can stand for": lambda x: x.clamp(max=1 / x.shape[1]),
    "padding to a multiple": lambda x: F.pad(x, (0, -x.shape[1] % 4)).view(2, -1, 4).amax(2),
    "rolling by a size": lambda x: x.roll(x.shape[1] // 2, 1) + torch.arange(x.shape[1]),
    "pooling": lambda x: F.max_pool1d(x, 3, 2, 1, ceil_mode=True) + 1,
    "resampling": lambda x: F.interpolate(x[None], scale_factor=1.5, mode="linear"),
    "a mask": lambda x: (x[:, None] + x[:, :, None]).tril(1 - x.shape[1] // 2),
    "the top half": lambda x: x.topk(x.shape[1] // 2).values,
}


@pytest.mark.parametrize("name", sampled(list(SIZED), 4))
def test_arithmetic_on_sizes(name):
    agree(SIZED[name], *(randn(2, n) for n in (11, 12, 37, 5, 3)), dynamic=True)


@pytest.mark.parametrize(("mode", "factor"), [("nearest", 1.1), ("nearest", 2.1), ("bilinear", 1.1)])
def test_a_scale_factor_that_eager_ignores_only_at_small_sizes(mode, factor):
    def forward(x):
        return F.interpolate(x, scale_factor=factor, mode=mode)

    ours = agree(forward, randn(2, 3, 30, 40), randn(2, 3, 31, 42), randn(2, 3, 9, 8))
    assert [record.calls for record in built(ours)] == [1, 2]


def test_an_integer_argument_may_take_either_sign_and_pass_the_end():
    def forward(x, n):
        return x[n:] + n, x[:n] * 2

    agree(forward, *((randn(8), n) for n in (3, 5, 2, -3, -5, -11, 11)), dynamic=True)


def test_a_float_argument_is_compiled_once_and_splits_no_native_call():
    ours = agree(lambda x, scale: x.softmax(0) * (scale + 1), *((randn(9), s) for s in (0.5, 0.25, 3.0, -1.5)))
    assert [record.calls for record in built(ours)] == [1, 3]
    assert len(built(ours)[1].executable.compiled.program.nests) == 1


def test_strides_may_be_symbolic():
    agree(lambda x: x.sum(0) + x, *(randn(n, 2 * n + k)[:, :n] for n, k in ((4, 0), (6, 1), (5, 7))), dynamic=True)


def test_a_warm_cache_serves_no_size_that_its_guards_exclude():
    def forward(x):
        return x[-6:] + 1

    def hits_of(n):
        before = counters["aot_autograd"]["autograd_cache_hit"]
        ours = agree(forward, randn(n), dynamic=True)
        return counters["aot_autograd"]["autograd_cache_hit"] - before, ours

    assert hits_of(10)[0] == 0
    hits, warm = hits_of(12)
    assert hits == 1
    agree(forward, randn(4), randn(20), ours=warm)
    assert hits_of(3)[1]


@pytest.mark.sweep
def test_a_warm_cache_forgets_no_upper_bound():
    def forward(x):
        return x.softmax(0)

    bounded = randn(8)
    torch._dynamo.mark_dynamic(bounded, 0, min=2, max=16)
    with torch.no_grad():
        compiled(forward)(bounded)
    free, ours = randn(8), compiled(forward)
    torch._dynamo.maybe_mark_dynamic(free, 0)
    with torch.no_grad():
        ours(free)
    agree(forward, randn(300_000), ours=ours)


def test_a_growing_cache_takes_three_graphs():
    def step(keys, new):
        keys = torch.cat([keys, new], 1)
        return keys, (keys * new[:, -1:]).sum(-1).softmax(-1)

    calls = [(torch.tensor([]), randn(2, 5, 8)), *((randn(2, n, 8), randn(2, 1, 8)) for n in range(5, 12))]
    ours = agree(step, *calls)
    assert len(records_of(ours)) <= 3 and not left(ours)


@pytest.mark.sweep
def test_an_integer_argument_may_set_an_operator():
    def forward(x, k):
        return x.diagonal(k) + 1, x.unfold(1, k, k).sum(-1), x.pow(k), x.var(0, correction=k)

    agree(forward, *((randn(8, 8), k) for k in (2, 3, 4)), tolerance=1e-4)
