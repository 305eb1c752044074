"""BatchNorm, with its running statistics. Instance norm arrives as a BatchNorm of one sample."""

import math
from functools import partial

from gpu_runner.compiler.ir.expr import Expr, apply, where
from gpu_runner.compiler.ir.index import ONE
from gpu_runner.compiler.ir.lazy import Lazy, number, pointwise, reshape
from gpu_runner.compiler.lowering.ops.call import Call, Table, require
from gpu_runner.compiler.lowering.reduce import count

OPS = Table()


def _channel_axis(call: Call) -> int:
    return len(call.shape) - 1 if call["channels_last"] else 1


def _per_channel(call: Call, name: str, default: float = 0) -> Lazy:
    if (values := call[name]) is None:
        return number(default)
    return reshape(values, values.shape + (ONE,) * (len(call.shape) - 1 - _channel_axis(call)))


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


@OPS.register("_native_batch_norm_legit_no_training")
def _inference(call: Call) -> Lazy:
    gain = pointwise(lambda s: apply("rsqrt", s + call["eps"]), _per_channel(call, "running_var"))
    return _normalised(call, _per_channel(call, "running_mean"), number(1), gain)


@OPS.register("_native_batch_norm_legit", "_native_batch_norm_legit_functional")
def _training(call: Call) -> list[Lazy]:
    require(call["training"], "this mode")
    dims = [dim for dim in range(len(call.shape)) if dim != _channel_axis(call)]
    (mean, spread, scale), n = call.reducer.moments(call.x, dims, magnifies=False), count(call.x, dims)
    gain = pointwise(lambda s, k: apply("rsqrt", s / n + k * k * call["eps"]), spread, scale)
    results = [_normalised(call, mean, scale, gain), mean, pointwise(Expr.__mul__, gain, scale)]
    if call["running_mean"] is not None:
        variance = pointwise(lambda s, k: s / (n - 1) / k / k, spread, scale)
        for old, new in ((call["running_mean"], mean), (call["running_var"], variance)):
            results.append(pointwise(partial(_blend, call["momentum"]), old, reshape(new, old.shape)))
    return results


def _blend(rate: float, old: Expr, new: Expr) -> Expr:
    return old * (1 - rate) + new * rate
