"""A small function for each operator that the compiler lowers. Add a line here with each new lowering.

A view or a constant costs eager nothing, so its case goes on to compute something with it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.operator_speed.inputs import ELEMENTS, Inputs

Draw = Callable[[Inputs], Sequence[Tensor]]
aten = torch.ops.aten


@dataclass(frozen=True)
class Case:
    operators: tuple[str, ...]
    """The keys of `LOWERINGS` that it stands for. Several share a case only if they share a lowering."""
    function: Callable[..., Any]
    draw: Draw
    rank: int
    elements: int


CASES: dict[str, Case] = {}


def _one(inputs: Inputs, low: float = -3, high: float = 3, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    return [inputs.data(low, high, dtype)]


def _two(inputs: Inputs, low: float = -3, high: float = 3, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    """Only the second is broadcast, as a bias is."""
    second = inputs.data(low, high, dtype)
    is_broadcast = inputs.layout == "broadcast"
    return [
        inputs.plain(*inputs.shape, low=low, high=high, dtype=dtype) if is_broadcast else inputs.data(low, high, dtype),
        second,
    ]


def case(names: str, function: Callable[..., Any], draw: Draw = _one, rank: int = 2, scale: float = 1) -> None:
    """`scale` sizes the input so that a slow operator does not take long, nor a quick one too little to time."""
    CASES[names.split()[0]] = Case(tuple(names.split()), function, draw, rank, int(ELEMENTS * scale))


def _each(names: str, draw: Draw = _one, scale: float = 1) -> None:
    for name in names.split():
        case(name, getattr(torch, name, None) or getattr(F, name), draw, scale=scale)


_positive, _unit = partial(_one, low=0.01, high=30), partial(_one, low=-0.99, high=0.99)
_integer, _integers = (partial(draw, low=-999, high=999, dtype=torch.int32) for draw in (_one, _two))
_flag, _flags = (partial(draw, dtype=torch.bool) for draw in (_one, _two))

# Pointwise
_each("abs neg ceil floor round trunc sign signbit isinf isnan relu reciprocal hardtanh leaky_relu")
_each("exp exp2 expm1 erf erfc sigmoid silu gelu elu mish tanh sinh cosh atan asinh", scale=0.5)
_each("sin cos tan", partial(_one, low=-1000, high=1000), 0.5)
_each("sqrt rsqrt", _positive)
_each("log log2 log10 log1p", _positive, 0.5)
_each("lgamma digamma", _positive, 0.25)
_each("asin acos atanh erfinv", _unit, 0.5)
_each("acosh", partial(_one, low=1, high=30), 0.5)
_each("add sub mul div maximum minimum fmax fmin copysign eq ne lt le gt ge", _two)
_each("atan2 hypot fmod remainder", _two, 0.5)
_each("pow", partial(_two, low=0.1, high=4), 0.25)
_each("bitwise_and bitwise_or bitwise_xor", _integers)
_each("bitwise_not", _integer)
_each("logical_and logical_or logical_xor", _flags, 3)
_each("logical_not", _flag, 3)
case("bitwise_left_shift __lshift__", lambda x: torch.bitwise_left_shift(x, 3), _integer)
case("bitwise_right_shift __rshift__", lambda x: torch.bitwise_right_shift(x, 3), _integer)
case("clamp", lambda x: x.clamp(-1, 2))
case("lerp", lambda x, y: torch.lerp(x, y, 0.3), _two)
case("multiply_add", lambda x, y: x * y + 1.5, _two)
case("where", lambda mask, x, y: torch.where(mask, x, y), lambda t: [*_flag(t), *_two(t)])
case("_to_copy", lambda x: x.to(torch.bfloat16))
case("copy", lambda x, y: aten.copy(x, y) * 2, _two)

# Factories
case("arange", lambda x: x + torch.arange(x.shape[-1]))
case("full", lambda x: x + torch.full(x.shape[-1:], 1.5))
case("full_like", lambda x: torch.full_like(x, 1.5), scale=2)
case("scalar_tensor", lambda x: torch.where(x > 0, x, 1.5))
case("empty empty_permuted empty_strided", lambda x: torch.empty(x.shape).copy_(x))

# Data movement
case("clone lift_fresh_copy", lambda x: x.clone())
case("alias detach", lambda x: aten.alias(x) * 2)
case("view", lambda x: x.reshape(x.shape[1], -1) * 2)
case("squeeze", lambda x: x[None].squeeze(0) * 2)
case("unsqueeze", lambda x: x[:, None] * 2)
case("permute", lambda x: x.permute(0, 2, 1).clone(memory_format=torch.contiguous_format), rank=3)
case("expand", lambda x: x.expand(3, *x.shape) * 2, scale=0.5)
case("repeat", lambda x: x.repeat(2, 2), scale=0.25)
case("flip", lambda x: x.flip(-1))
case("roll", lambda x: x.roll(5, -1))
case("slice", lambda x: x[:, 1::2] * 2, scale=2)
case("select", lambda x: x.select(1, 1) * 2, lambda t: [t.data().unsqueeze(1).expand(-1, 2, -1)])
case("split_with_sizes", lambda x: [part * 2 for part in x.split([5, x.shape[1] - 5], 1)])
case("diagonal", lambda x: x.unfold(1, 2, 1).unfold(1, 2, 1).diagonal(0, 2, 3) * 2, scale=0.5)
case("unfold", lambda x: x.unfold(1, 4, 3) * 2)
case("cat", lambda x, y: torch.cat([x, y], 1), _two, scale=0.5)
case("constant_pad_nd", lambda x: F.pad(x, (2, 1, 1, 2)), rank=4)


def _rows(t: Inputs) -> list[Tensor]:
    return [t.data(), t.indices(t.shape[0], t.shape[0])]


def _places(t: Inputs) -> list[Tensor]:
    return [t.data(), t.indices(t.shape[1], *t.shape)]


def _bags(t: Inputs) -> list[Tensor]:
    return [t.data(), t.indices(t.shape[0], t.shape[0] + 4), torch.arange(0, t.shape[0], 7)]


def _new_rows(t: Inputs) -> list[Tensor]:
    chosen = t.distinct(t.shape[0])
    return [t.data(), chosen, t.plain(len(chosen), t.shape[1])]


def _new_elements(t: Inputs) -> list[Tensor]:
    return [*_places(t), t.plain(*t.shape)]


# Gathers and scatters
case("gather", lambda x, at: x.gather(1, at), _places, scale=0.5)
case("index", lambda x, at: x[at], _rows)
case("index_select", lambda x, at: x.index_select(0, at), _rows)
case("embedding", lambda x, at: F.embedding(at, x), _rows)
case(
    "_embedding_bag",
    lambda x, at: F.embedding_bag(at, x),
    lambda t: [t.data(), t.indices(t.shape[0], t.shape[0] // 5 + 1, 9)],
)
case("_embedding_bag_forward_only", lambda x, at, starts: F.embedding_bag(at, x, starts, mode="sum"), _bags)
case("index_add", lambda x, at, new: x.index_add(0, at, new), _new_rows)
case("index_copy", lambda x, at, new: x.index_copy(0, at, new), _new_rows)
case("index_fill", lambda x, at, _: x.index_fill(0, at, 1.5), _new_rows)
case("index_put", lambda x, at, new: x.index_put((at,), new), _new_rows)
case("scatter", lambda x, at: x.scatter(1, at, 1.5), _places, scale=0.25)
case("scatter_add", lambda x, at, new: x.scatter_add(1, at, new), _new_elements, scale=0.25)
case("scatter_reduce", lambda x, at, new: x.scatter_reduce(1, at, new, "sum"), _new_elements, scale=0.25)
case("select_scatter", lambda x, y: x.select_scatter(y[:, 0], 1, 2), _two)
case("slice_scatter", lambda x, y: x.slice_scatter(y[:, :7], 1, 2, 9), _two)

# Reductions, scans and ranking
for _name in ["sum", "mean", "amax", "amin"]:
    case(_name, partial(getattr(torch, _name), dim=-1), scale=2)
for _name in ["max", "min", "argmax", "argmin", "var", "var_mean", "std", "std_mean"]:
    case(_name, partial(getattr(torch, _name), dim=-1))
for _name in ["cumsum", "cummax", "cummin"]:
    case(_name, partial(getattr(torch, _name), dim=-1), scale=0.5)
case("prod", lambda x: x.prod(-1), partial(_one, low=0.999, high=1.001), scale=2)
case("cumprod", lambda x: x.cumprod(-1), partial(_one, low=0.999, high=1.001), scale=0.5)
case("logcumsumexp", lambda x: x.logcumsumexp(-1), scale=0.05)
case("any", lambda x: x.any(-1), _flag, scale=3)
case("linalg_vector_norm", lambda x: torch.linalg.vector_norm(x, dim=-1), scale=2)
case("_softmax", lambda x: x.softmax(-1), scale=0.5)
case("_log_softmax", lambda x: x.log_softmax(-1), scale=0.5)
case("sort", lambda x: x.sort(dim=-1, stable=True), scale=0.05)
case("topk", lambda x: x.topk(5).values, scale=0.25)
case("median", lambda x: x.unfold(-1, 3, 1).median(-1).values, scale=0.05)
case("_cdist_forward", lambda x: torch.cdist(x, x[:8], p=1), scale=0.25)


def _per_channel(t: Inputs, count: int = 2, axis: int = 1) -> list[Tensor]:
    return [t.data(), *(t.plain(t.shape[axis], low=0.5, high=2) for _ in range(count))]


def _with_running_statistics(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor) -> Any:
    results = aten._native_batch_norm_legit_functional(x, weight, bias, mean, variance, True, 0.1, 1e-5)
    return results[0], *results[3:]


# Norms
case("native_layer_norm", lambda x, w, b: F.layer_norm(x, w.shape, w, b), partial(_per_channel, axis=-1))
case("native_group_norm", lambda x, w, b: F.group_norm(x, 37 if len(w) % 37 == 0 else 3, w, b), _per_channel, 4)
case("_native_batch_norm_legit_no_training", F.batch_norm, partial(_per_channel, count=4), 4)
case("_native_batch_norm_legit", lambda x, w, b: F.batch_norm(x, None, None, w, b, True), _per_channel, 4)
case("_native_batch_norm_legit_functional", _with_running_statistics, partial(_per_channel, count=4), 4)

# Sliding windows and resampling
for _n in (2, 3):
    case(
        f"avg_pool{_n}d",
        partial(getattr(F, f"avg_pool{_n}d"), kernel_size=3, stride=2, padding=1),
        rank=_n + 2,
        scale=0.5,
    )
    case(
        f"max_pool{_n}d_with_indices",
        partial(getattr(F, f"max_pool{_n}d"), kernel_size=3, stride=2, padding=1),
        rank=_n + 2,
        scale=0.5,
    )
    case(
        f"_adaptive_avg_pool{_n}d",
        partial(getattr(F, f"adaptive_avg_pool{_n}d"), output_size=4),
        rank=_n + 2,
        scale=0.5,
    )
    case(
        f"adaptive_max_pool{_n}d", partial(getattr(F, f"adaptive_max_pool{_n}d"), output_size=4), rank=_n + 2, scale=0.5
    )
case(
    "convolution",
    lambda x, w: F.conv2d(x, w, padding=1, groups=len(w)),
    lambda t: [t.data(), t.plain(t.shape[1], 1, 3, 3)],
    4,
    0.5,
)


def _resized(x: Tensor, mode: str) -> Tensor:
    return F.interpolate(x, size=[n * 3 // 2 for n in x.shape[2:]], mode=mode)


for _n, _mode in enumerate(("linear", "bilinear", "trilinear"), 1):
    case(f"upsample_{_mode}{_n}d", partial(_resized, mode=_mode), rank=_n + 2, scale=0.5**_n)
    case(f"upsample_nearest{_n}d", partial(_resized, mode="nearest"), rank=_n + 2, scale=0.5**_n)
    case(f"_upsample_nearest_exact{_n}d", partial(_resized, mode="nearest-exact"), rank=_n + 2, scale=0.5**_n)
case("upsample_bicubic2d", partial(_resized, mode="bicubic"), rank=4, scale=0.125)


def _causal(x: Tensor) -> Tensor:
    heads = x[..., :256, :64]
    return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)


def _labels(t: Inputs) -> list[Tensor]:
    """Each sample has three labels among at most 61 classes."""
    scores = t.data()[:, :61]
    labels = t.indices(scores.shape[1], *scores.shape)
    labels[:, 3:] = -1
    return [scores, labels]


# The frontend's own operators and decompositions
case("withhold_nonfinite restore_nonfinite", _causal, partial(_one, low=-1, high=1), 4, 0.25)
case("multi_margin_loss", F.multi_margin_loss, lambda t: [t.data(), t.indices(t.shape[1], t.shape[0])], scale=0.5)
case("multilabel_margin_loss", F.multilabel_margin_loss, _labels, scale=0.5)
case("keep_mask", partial(F.dropout, p=0.1))
case("polygamma", partial(torch.polygamma, 1), _positive, scale=0.25)
case("diagonal_scatter", lambda x: x.diagonal_scatter(x.diagonal() * 2))
case("new_empty_strided", lambda x: x.new_empty_strided(x.shape, (1, len(x))).copy_(x) + 1)
