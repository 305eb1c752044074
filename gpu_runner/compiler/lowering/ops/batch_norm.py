"""BatchNorm, with its running statistics and its gradients. Instance norm arrives as a BatchNorm of one sample."""

import math
from functools import partial

from gpu_runner.compiler.ir.expr import Expr, apply, where
from gpu_runner.compiler.ir.index import ONE
from gpu_runner.compiler.ir.lazy import Lazy, copy_of, number, pointwise, reshape
from gpu_runner.compiler.lowering.ops.call import Call, Table, require
from gpu_runner.compiler.lowering.reduce import count

OPS = Table()


def _channel_axis(call: Call) -> int:
    return len(call.x.shape) - 1 if call["channels_last"] else 1


def _other_axes(call: Call) -> list[int]:
    return [axis for axis in range(len(call.x.shape)) if axis != _channel_axis(call)]


def _per_channel(call: Call, name: str, default: float = 0) -> Lazy:
    if (values := call[name]) is None:
        return number(default)
    return reshape(values, values.shape + (ONE,) * (len(call.x.shape) - 1 - _channel_axis(call)))


def _staged(statistic: Lazy) -> Lazy:
    """A statistic that is stored with the image's rank can be stored by the nest that walks the image."""
    stored = copy_of(statistic, "float32")
    stored.is_stage = True
    return stored


def _normalised(call: Call, mean: Lazy, scale: Lazy, gain: Lazy) -> Lazy:
    """Values are multiplied by `scale` first, and `gain` is the reciprocal of their deviation after that.

    Eager folds the mean into the bias. That loses accuracy, so it is copied only for an infinite slope, where it
    decides between NaN and infinity.
    """

    def formula(x: Expr, mean: Expr, scale: Expr, gain: Expr, weight: Expr, bias: Expr) -> Expr:
        slope, centre = gain * weight, mean * scale
        folds = apply("eq", apply("abs", slope), math.inf)
        shifted, shift = x * scale - where(folds, 0, centre), where(folds, bias - centre * slope, bias)
        return shifted * slope + shift if call.device == "cpu" else apply("fma", shifted, slope, shift)

    return pointwise(formula, call.x, mean, scale, gain, _per_channel(call, "weight", 1), _per_channel(call, "bias"))


def _running_gain(call: Call) -> Lazy:
    return pointwise(lambda s: apply("rsqrt", s + call["eps"]), _per_channel(call, "running_var"))


@OPS.register("_native_batch_norm_legit_no_training")
def _inference(call: Call) -> Lazy:
    return _normalised(call, _per_channel(call, "running_mean"), number(1), _running_gain(call))


@OPS.register("_native_batch_norm_legit", "_native_batch_norm_legit_functional")
def _training(call: Call) -> list[Lazy]:
    require(call["training"], "this mode")
    dims = _other_axes(call)
    (mean, spread, scale), n = call.reducer.moments(call.x, dims, magnifies=False), count(call.x, dims)
    gain = pointwise(lambda s, k: apply("rsqrt", s / n + k * k * call["eps"]), spread, scale)
    results = [_normalised(call, mean, scale, gain), _staged(mean), _staged(pointwise(Expr.__mul__, gain, scale))]
    if call["running_mean"] is not None:
        variance = _staged(pointwise(lambda s, k: s / (n - 1) / k / k, spread, scale))
        for old, new in ((call["running_mean"], results[1]), (call["running_var"], variance)):
            results.append(pointwise(partial(_blend, call["momentum"]), old, reshape(new, old.shape)))
    return results


@OPS.register("native_batch_norm_backward")
def _gradients(call: Call) -> list[Lazy]:
    """One pass takes both sums, and a second one the input's gradient."""
    upstream, dims, weight = call.x, _other_axes(call), _per_channel(call, "weight", 1)
    if call["train"]:
        require(call["save_mean"] and call["save_invstd"], "missing statistics")
        mean, gain = _per_channel(call, "save_mean"), _per_channel(call, "save_invstd")
    else:
        mean, gain = _per_channel(call, "running_mean"), _running_gain(call)
    terms = pointwise(lambda g, x, m: g * (x - m), upstream, call["input"], mean)
    (total, moment), n = (call.reducer.reduce("sum", each, dims) for each in (upstream, terms)), count(upstream, dims)
    total, moment = _staged(total), _staged(pointwise(Expr.__mul__, moment, gain))
    slope = pointwise(Expr.__mul__, gain, weight)
    if not call["train"]:
        return [pointwise(Expr.__mul__, upstream, slope), moment, total]

    def formula(g: Expr, x: Expr, mean: Expr, gain: Expr, slope: Expr, total: Expr, moment: Expr) -> Expr:
        return (g - total * (1 / n) - (x - mean) * (moment * gain * (1 / n))) * slope

    return [pointwise(formula, upstream, call["input"], mean, gain, slope, total, moment), moment, total]


def _blend(rate: float, old: Expr, new: Expr) -> Expr:
    return old * (1 - rate) + new * rate
