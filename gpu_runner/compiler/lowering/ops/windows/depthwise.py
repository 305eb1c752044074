"""Depthwise convolution with a small window, and its gradients."""

import itertools
import math
from functools import partial, reduce

from gpu_runner.compiler.ir.expr import Expr, all_hold, const, guarded, where
from gpu_runner.compiler.ir.index import ONE, ZERO, Index, of
from gpu_runner.compiler.ir.lazy import Lazy, Point, Reader, contiguous, offset, reshape
from gpu_runner.compiler.lowering.ops.call import Call, Table, require
from gpu_runner.compiler.lowering.ops.indexing import padded
from gpu_runner.compiler.lowering.ops.windows.sliding import (
    MAX_TAPS,
    Cover,
    covering,
    gathered,
    sliding,
    tap_count,
    taps_of,
)

OPS = Table()


@OPS.register("convolution")
def _depthwise(call: Call) -> Lazy:
    x, weight, bias = call.x, call["weight"], call["bias"]
    require(not call["channels_last"], "a template kernel takes it")
    require(weight.shape[1] == ONE and x.shape[1] == call.shape[1], "not depthwise")
    require(x.kind == "f32" and all(n.constant for n in weight.shape), "not depthwise")
    size = [n.example for n in weight.shape[2:]]
    require(math.prod(size) <= MAX_TAPS, f"a window of more than {MAX_TAPS} elements")
    if call["transposed"]:
        return _transposed(call, size)
    windows = sliding(call, size, len(size), x.shape, call.shape)

    # Eager's depthwise routines leave padding out, and its general one multiplies it: by an infinite weight, to NaN.
    skips_padding = call["groups"] > 1 and (x.dtype == "float32" or call.device != "cpu")

    def term(read: Reader, point: Point, inside: list[Index], factor: Expr) -> Expr:
        if skips_padding:
            return guarded(inside, lambda: read(x, point) * factor, const(0, "f32"))
        return padded(x, read, point, 0) * factor

    def formula(read: Reader, at: Point) -> Expr:
        taps = zip(taps_of(windows, at), itertools.product(*map(range, size)), strict=True)
        terms = [term(read, *place, read(weight, [at[1], ZERO, *map(of, tap)])) for place, tap in taps]
        return reduce(Expr.__add__, [*terms, const(0, "f32") if bias is None else read(bias, [at[1]])])

    return Lazy(call.shape, call.dtype, formula)


def _transposed(call: Call, size: list[int]) -> Lazy:
    x, weight, bias, zero = call.x, call["weight"], call["bias"], const(0, "f32")
    covers = [Cover.of(window) for window in sliding(call, size, len(size), call.shape, x.shape)]
    require(tap_count(covers) <= MAX_TAPS, f"an element that is in more than {MAX_TAPS} windows")

    def formula(read: Reader, at: Point) -> Expr:
        def term(point: Point, taps: list[Index]) -> Expr:
            return read(x, point) * read(weight, [at[1], ZERO, *taps])

        terms = [guarded(inside, partial(term, point, taps), zero) for point, inside, taps in covering(covers, at)]
        return reduce(Expr.__add__, [*terms, zero if bias is None else read(bias, [at[1]])])

    return gathered(call, covers, Lazy(call.shape, call.dtype, formula))


@OPS.register("depthwise_filter_gradient")
def _filter_gradient(call: Call) -> Lazy:
    """Lowers the operator that `passes/convolution_gradients.py` makes. Each tap is a sum, and they share one loop."""
    image, upstream, size = call["input"], call["grad_output"], [n.example for n in call.shape[2:]]
    windows, zero = sliding(call, size, len(size), image.shape, upstream.shape), const(0, "f32")

    def term(number: int, read: Reader, at: Point) -> Expr:
        point, inside = list(taps_of(windows, at))[number]
        return read(upstream, at) * guarded(inside, partial(read, image, point), zero)

    dims = [0, *(window.dim for window in windows)]
    terms = (Lazy(upstream.shape, "float32", partial(term, number)) for number in range(math.prod(size)))
    sums = [reshape(call.reducer.reduce("sum", own, dims), call.shape[:1]) for own in terms]

    def formula(read: Reader, at: Point) -> Expr:
        tap, result = offset(at[2:], contiguous(call.shape[2:])), read(sums[0], at[:1])
        for number in range(1, len(sums)):
            result = where(all_hold([tap - number]), read(sums[number], at[:1]), result)
        return result

    return Lazy(call.shape, call.dtype, formula)
