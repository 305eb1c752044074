"""Layer and group norm."""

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
    unbiased_variance: Lazy


def _statistics(call: Call, x: Lazy, dims: list[int]) -> _Statistics:
    mean, spread, scale = call.reducer.moments(x, dims, magnifies=False)
    n = count(x, dims)
    gain = pointwise(lambda s, k: apply("rsqrt", s / n + k * k * call["eps"]), spread, scale)
    return _Statistics(mean, scale, gain, pointwise(lambda s, k: s / (n - 1) / k / k, spread, scale))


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


@OPS.register("native_layer_norm")
def _layer_norm(call: Call) -> Lazy:
    """The mean and the gain, which only a backward pass reads, are left to PyTorch."""
    rank = len(call.shape)
    values = _standardised(call.x, _statistics(call, call.x, list(range(rank - len(call["normalized_shape"]), rank))))
    return pointwise(partial(_multiply_add, call), values, call["weight"] or number(1), call["bias"] or number(0))


@OPS.register("native_group_norm")
def _group_norm(call: Call) -> Lazy:
    grouped = reshape(call.x, [call.shape[0], of(call["group"]), product(call.shape[1:]) // call["group"]])
    found = _statistics(call, grouped, [2])
    if call["weight"] is None and call["bias"] is None:
        return _standardised(grouped, found)
    by_channel = [call.shape[0], call.shape[1], *(ONE for _ in call.shape[2:])]
    members = call.shape[1] // call["group"]
    mean, scale, gain = (view(t, by_channel, lambda at: [at[0], at[1] // members, ZERO]) for t in found[:3])
    return _affine_per_channel(call, mean, scale, gain)
