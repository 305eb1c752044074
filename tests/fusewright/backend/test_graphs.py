"""Graph breaks, updates, views, layouts, dtypes, modes and operators of every kind give eager's results."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.backend.records import records_of
from tests.support.backend import agree, built, compiled, left, randn
from tests.support.sweeps import sampled, swept


def test_each_side_of_a_graph_break_is_compiled():
    def forward(x):
        y = x + 1
        return y * 2 if y.sum() > 0 else y - 2

    assert len(built(agree(forward, randn(8).abs(), -3 - randn(8).abs()))) == 3


def _swap(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)


def _assign(a, b):
    a[1:, ::2] = b[:-1, :3]
    a[a > 1] = 0
    return a.sum(0)


def _fill_later(a, b):
    made = torch.empty(4, 6)
    torch._dynamo.graph_break()
    return made.copy_(a)


PAIRS = {
    "an update that is returned": lambda a, b: a.add_(b),
    "an update through a view": lambda a, b: (a.t()[1].mul_(2), a + b),
    "old values beside new": lambda a, b: (a + 1, a.mul_(b), a + 1),
    "a swap": _swap,
    "assignments": _assign,
    "an uninitialised result": _fill_later,
    "views of inputs": lambda a, b: (a, a.t(), b[1:, 2], a.expand(2, 4, 6), a + b),
    "views of one result": lambda a, b: (*(c := a + b).split(2), c.t(), c, c),
    "a view with gaps": lambda a, b: (a + b)[:, ::2],
    "equal results apart": lambda a, b: (a + b, a + b, a.clone(), a.clone()),
    "transposed results": lambda a, b: (a.t() + 1, a.t().contiguous(), torch.cat([a.t(), b.t()]), a.t().softmax(0)),
    "bits": lambda a, b: (a + b).view(torch.int32),
    "as_strided on a result": lambda a, b: (a.t() + 1).as_strided((3, 3), (2, 1), 1) * 2,
    "as_strided on an input": lambda a, b: a.as_strided((3, 3), (2, 1), 1) * 2,
    "constants": lambda a, b: (a + torch.tensor([1.0, 2, 3, 4, 5, 6]), torch.tensor([[], []]).t(), torch.tensor(2)),
    "float64": lambda a, b: ((a + 1).double().cumsum(0).float() + b, a.double().t()),
    "complex numbers": lambda a, b: (torch.fft.fft(a + 1).conj() * 2j).real + b,
}


@pytest.mark.parametrize("name", sampled(list(PAIRS), 10))
def test_updates_and_views(name):
    agree(PAIRS[name], (randn(4, 6), randn(5, 6)[1:]))


LAID_OUT = {
    "transposed": lambda: randn(3, 5, 4, 2).transpose(1, 3),
    "channels last": lambda: randn(3, 2, 4, 5).contiguous(memory_format=torch.channels_last),
    "sliced": lambda: randn(3, 3, 4, 11)[:, 1:, :, ::2],
    "expanded": lambda: randn(1, 2, 4, 1).expand(3, 2, 4, 5),
    "empty": lambda: randn(0, 2, 4, 5),
}


@pytest.mark.parametrize("name", sampled(list(LAID_OUT), 2))
def test_an_input_may_have_any_layout(name):
    agree(lambda x: (x * 2, x.sum(0), F.adaptive_avg_pool2d(x, 1), F.max_pool2d(x, 2)), LAID_OUT[name]())


def _shift(a, b):
    a.add_(1)
    return a * b


def _overlapping(gap):
    whole = randn(12)
    return whole[:8], whole[gap : gap + 8]


def test_an_update_of_overlapping_inputs_is_left_to_pytorch_even_with_a_warm_cache():
    agree(_shift, (randn(8), randn(8)))
    outer, piece = records_of(agree(_shift, _overlapping(2), _overlapping(0), _overlapping(3)))
    assert "only calls add_" in outer.reason and (piece.calls, piece.fallbacks) == (3, 0)


def test_inputs_that_overlap_only_in_a_later_call_get_eager_and_a_warning():
    ours = agree(_shift, *[(randn(8), randn(8))] * 3)
    with pytest.warns(RuntimeWarning, match="shares memory with another"):
        agree(_shift, _overlapping(2), ours=ours)


def _cached(cache, position, new):
    cache.index_copy_(1, position, new)
    return cache.sum(1)


@pytest.mark.parametrize("mode", [torch.no_grad, *swept(torch.inference_mode)])
def test_a_static_cache_is_updated_in_place(mode):
    ours = agree(_cached, *((randn(2, 9, 8), torch.tensor([k]), randn(2, 1, 8)) for k in range(4)), mode=mode)
    assert not left(ours) and "copy_(" not in built(ours)[0].executable.source.partition("def call")[2]


@pytest.mark.parametrize("good_calls", [0, 3])
def test_an_index_out_of_range_raises_eagers_error_and_updates_nothing(good_calls):
    ours, cache = compiled(_cached), randn(2, 9, 8)
    for _ in range(good_calls):
        ours(cache.clone(), torch.tensor([1]), randn(2, 1, 8))
    with pytest.raises(IndexError, match="index 9 is out of bounds for dimension 1 with size 9"):
        ours(cache, torch.tensor([9]), randn(2, 1, 8))
    assert torch.equal(cache, randn(2, 9, 8))
    agree(_cached, (cache, torch.tensor([2]), randn(2, 1, 8)), ours=ours)
    assert not built(ours)[0].reason


def _block(x, weight):
    return F.layer_norm(x + F.gelu(F.linear(x, weight)), (32,))


@pytest.mark.parametrize("dtype", [torch.bfloat16, *swept(torch.float16)])
def test_half_types(dtype):
    agree(_block, (randn(5, 32, dtype=dtype), randn(32, 32, dtype=dtype) / 6), tolerance=4 * torch.finfo(dtype).eps)


def test_autocast():
    @contextlib.contextmanager
    def mixed():
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            yield

    def forward(x, weight):
        with torch.autocast("cpu", enabled=False):
            exact = F.linear(x, weight)
        return F.linear(x, weight), exact

    agree(forward, *[(randn(5, 32), randn(32, 32) / 6)] * 3, mode=mixed, tolerance=0.02)


RANDOM = {
    "dropout in place": lambda x: F.dropout(x + 1, 0.5, inplace=True).t() + torch.rand(6, 20),
    "like": lambda x: (torch.rand_like(x.t() + 1), torch.randn_like(x), torch.randint_like(x, 9)),
    "in place": lambda x: (x.clone().uniform_(2, 3), (x.t() + 1).normal_(), x.exponential_(), x.bernoulli_(0.3)),
    "unused": lambda x: (torch.rand(3), torch.rand(3) + x[0, :3])[1],
    "sampling": lambda x: (torch.multinomial(x.softmax(1), 2), torch.bernoulli(x.sigmoid()), torch.normal(x, 2.0)),
    "layers": lambda x: (F.rrelu(x, training=True), F.alpha_dropout(x, 0.5, True), F.gumbel_softmax(x)),
}


@pytest.mark.parametrize("name", sampled(list(RANDOM), 3))
def test_random_operators_draw_eagers_numbers(name):
    agree(RANDOM[name], *[randn(20, 6)] * 3)


@torch.library.custom_op("fusewright_tests::flat_sum", mutates_args=())
def _flat_sum(x: Tensor) -> Tensor:
    return x.view(-1).cumsum(0)


_flat_sum.register_fake(lambda x: x.new_empty(x.numel()))


@torch.library.custom_op("fusewright_tests::doubled", mutates_args=["x"])
def _double(x: Tensor) -> None:
    x.mul_(2)


def test_a_custom_operator_gets_the_layout_that_it_was_promised():
    assert "flat_sum" in left(agree(lambda x: _flat_sum(x.t().contiguous()) + 1, randn(4, 6)))


def _mutating(x):
    y = x + 1
    _double(y[1:])
    return y * 2


def _sparse(x):
    return torch.sparse.mm((x + 1).to_sparse(), x.t()) * 2


OBSTACLES = {
    "cond": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x + 1,)) * 2,
    "doubled": _mutating,
    "nonzero": lambda x: (x + 1 > 1).nonzero().sum(0) * 2,
    "getitem": lambda x: x[x + 1 > 1].softmax(0),
    "item": lambda x: torch.ones((x > 0).sum().item()) * 2,
    "unique": lambda x: sum(t.sum() for t in (x + 1).round().unique(return_counts=True)),
}


@pytest.mark.parametrize("name", sampled(list(OBSTACLES), 3))
def test_the_operators_around_an_obstacle_are_compiled(name):
    ours = agree(OBSTACLES[name], randn(4, 6), -randn(4, 6), randn(4, 6) - 0.5, fullgraph=True)
    outer, *pieces = records_of(ours)
    assert name in outer.reason
    assert len(pieces) >= 2 and pieces == built(ours)
    assert all("test_graphs.py" in piece.place for piece in pieces)


def test_a_sparse_tensor_and_an_effect_stay_with_pytorch():
    assert built(agree(_sparse, randn(4, 6)))
    ours = agree(lambda x: torch.linalg.inv(x + 1) * 2, randn(4, 4))
    assert built(ours)
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        ours(-torch.ones(4, 4))


def test_two_threads_share_a_graph():
    ours, inputs = compiled(lambda x: x.softmax(-1) + 1), [randn(3, 5) * k for k in range(40)]
    with ThreadPoolExecutor(2) as pool:
        torch.testing.assert_close(list(pool.map(ours, inputs)), [x.softmax(-1) + 1 for x in inputs])
    assert sum(record.fallbacks for record in records_of(ours)) == 0


def test_attention_may_take_its_tensors_by_keyword():
    agree(lambda x: F.scaled_dot_product_attention(query=x, key=x, value=x), randn(1, 2, 5, 8))
