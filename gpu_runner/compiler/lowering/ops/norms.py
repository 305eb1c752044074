"""Layer and group norm, and their gradients."""

import math
from functools import partial
from typing import NamedTuple

from gpu_runner.compiler.ir.expr import Expr, apply, where
from gpu_runner.compiler.ir.index import ONE, ZERO, of, product
from gpu_runner.compiler.ir.lazy import Lazy, number, pointwise, reshape, view
from gpu_runner.compiler.lowering.ops.call import Call, Table
from gpu_runner.compiler.lowering.reduce import count

OPS = Table()


class _Statistics(NamedTuple):
    mean: Lazy
    scale: Lazy
    """The values are multiplied by this first, so that their variance does not overflow."""
    gain: Lazy
    """The reciprocal of the scaled values' deviation."""

    @property
    def saved(self) -> list[Lazy]:
        """What a norm returns for its gradient: the mean, and the reciprocal of the deviation."""
        return [self.mean, pointwise(Expr.__mul__, self.gain, self.scale)]


def _statistics(call: Call, x: Lazy, dims: list[int]) -> _Statistics:
    mean, spread, scale = call.reducer.moments(x, dims, magnifies=False)
    n = count(x, dims)
    gain = pointwise(lambda s, k: apply("rsqrt", s / n + k * k * call["eps"]), spread, scale)
    return _Statistics(mean, scale, gain)


def _standardised(x: Lazy, found: _Statistics) -> Lazy:
    return pointwise(lambda v, m, k, g: (v * k - m * k) * g, x, found.mean, found.scale, found.gain)


def _multiply_add(call: Call, x: Expr, weight: Expr, bias: Expr) -> Expr:
    """Eager's GPU kernels fuse the two."""
    return x * weight + bias if call.device == "cpu" or weight.op == "const" else apply("fma", x, weight, bias)


def _per_channel(call: Call, name: str, default: float = 0) -> Lazy:
    if (values := call[name]) is None:
        return number(default)
    return view(values, values.shape + (ONE,) * (len(call.shape) - 2), lambda at: at[:1])


def _affine_per_channel(call: Call, mean: Lazy, scale: Lazy, gain: Lazy) -> Lazy:
    """Eager folds the mean into the bias. That loses accuracy, so it is copied only for an infinite slope, where it
    decides between NaN and infinity. The choice is made once for a channel."""

    def formula(x: Expr, mean: Expr, scale: Expr, gain: Expr, weight: Expr, bias: Expr) -> Expr:
        slope, centre = gain * weight, mean * scale
        folds = apply("eq", apply("abs", slope), math.inf)
        shifted = x * scale - where(folds, 0, centre)
        return _multiply_add(call, shifted, slope, where(folds, bias - centre * slope, bias))

    return pointwise(formula, call.x, mean, scale, gain, _per_channel(call, "weight", 1), _per_channel(call, "bias"))


def _normalized_dims(call: Call) -> list[int]:
    rank = len(call["input"].shape)
    return list(range(rank - len(call["normalized_shape"]), rank))


@OPS.register("native_layer_norm")
def _layer_norm(call: Call) -> list[Lazy]:
    found = _statistics(call, call.x, _normalized_dims(call))
    weight, bias = call["weight"] or number(1), call["bias"] or number(0)
    return [pointwise(partial(_multiply_add, call), _standardised(call.x, found), weight, bias), *found.saved]


@OPS.register("layer_norm_given")
def _layer_norm_given(call: Call) -> Lazy:
    standard = pointwise(lambda v, m, r: (v - m) * r, call.x, call["mean"], call["rstd"])
    return pointwise(partial(_multiply_add, call), standard, call["weight"] or number(1), call["bias"] or number(0))


@OPS.register("native_layer_norm_backward")
def _layer_norm_backward(call: Call) -> list[Lazy]:
    grad, x, dims, reducer = call["grad_out"], call["input"], _normalized_dims(call), call.reducer
    by_row = [ONE if d in dims else n for d, n in enumerate(x.shape)]
    mean, rstd = reshape(call["mean"], by_row), reshape(call["rstd"], by_row)
    standard = pointwise(lambda v, m, r: (v - m) * r, x, mean, rstd)
    weighted = pointwise(Expr.__mul__, grad, call["weight"] or number(1))
    slope = reducer.mean(pointwise(Expr.__mul__, weighted, standard), dims)
    shift = reducer.mean(weighted, dims)
    grad_input = pointwise(lambda g, v, a, b, r: (g - b - v * a) * r, weighted, standard, slope, shift, rstd)
    rows = range(dims[0])
    return [grad_input, *(reducer.sum(t, rows) for t in (pointwise(Expr.__mul__, grad, standard), grad))]


@OPS.register("native_group_norm")
def _group_norm(call: Call) -> list[Lazy]:
    grouped = reshape(call.x, [call.shape[0], of(call["group"]), product(call.shape[1:]) // call["group"]])
    found = _statistics(call, grouped, [2])
    if call["weight"] is None and call["bias"] is None:
        return [_standardised(grouped, found), *found.saved]
    return [_affine_per_channel(call, *(_by_channel(call, each) for each in found)), *found.saved]


@OPS.register("group_norm_given")
def _group_norm_given(call: Call) -> Lazy:
    return _affine_per_channel(call, _by_channel(call, call["mean"]), number(1), _by_channel(call, call["rstd"]))


def _by_channel(call: Call, by_group: Lazy) -> Lazy:
    """Repeats each group's statistic for its channels."""
    shape, members = [*call.shape[:2], *(ONE for _ in call.shape[2:])], call.shape[1] // by_group.shape[1]
    return view(by_group, shape, lambda at: [at[0], at[1] // members, *(ZERO for _ in by_group.shape[2:])])


@OPS.register("native_group_norm_backward")
def _group_norm_backward(call: Call) -> list[Lazy]:
    """Two sums over each channel of each sample serve all three gradients."""
    batch, channels, *image = call["input"].shape
    groups, reducer = of(call["group"]), call.reducer
    members, pixels = channels // groups, [ONE for _ in image]
    grad, x = (reshape(call[name], [batch, groups, members, *image]) for name in ("grad_out", "input"))
    mean, rstd = (reshape(call[name], [batch, groups, ONE, *pixels]) for name in ("mean", "rstd"))
    weight = reshape(call["weight"], [groups, members, *pixels]) if call["weight"] else number(1)
    standard, dims = pointwise(lambda v, m, r: (v - m) * r, x, mean, rstd), range(3, len(x.shape))
    sums = [reducer.reduce("sum", terms, dims) for terms in (pointwise(Expr.__mul__, grad, standard), grad)]
    n = count(x, [2, *dims])
    slope, shift = (reducer.reduce("sum", pointwise(lambda s, w: s * w / n, each, weight), [2]) for each in sums)
    grad_input = pointwise(lambda g, w, v, a, b, r: (g * w - b - v * a) * r, grad, weight, standard, slope, shift, rstd)
    return [grad_input, *(reducer.reduce("sum", each, [0]) for each in sums)]
