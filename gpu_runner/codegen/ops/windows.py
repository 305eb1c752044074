"""Pooling and depthwise convolution: small windows, unrolled into pointwise formulas."""

import itertools
import math
from collections.abc import Sequence
from functools import partial, reduce

from gpu_runner.codegen.expr import Expr, all_hold, apply, cast
from gpu_runner.codegen.index import ONE, ZERO, Index, of
from gpu_runner.codegen.lazy import Lazy, Point, Reader, reshape
from gpu_runner.codegen.ops.call import Call, Table, require
from gpu_runner.codegen.ops.indexing import padded

OPS = Table()
MAX_TAPS = 49


class Window:
    def __init__(self, call: Call, size: Sequence[int], rank: int) -> None:
        def each(values: Sequence[int]) -> list[int]:
            return list(values) * rank if len(values) == 1 else list(values)

        self.size, self.step = each(size), each(call["stride"] or size)
        self.padding, self.dilation = each(call["padding"]), each(call["dilation"] or [1])
        require(math.prod(self.size) <= MAX_TAPS, f"a window of more than {MAX_TAPS} elements")
        self.taps = list(itertools.product(*map(range, self.size)))

    def source(self, at: Point, tap: Sequence[int]) -> list[Index]:
        """Where in the input one tap of an output element falls."""
        along = zip(at[-len(tap) :], tap, self.step, self.dilation, self.padding, strict=True)
        return [*at[: -len(tap)], *(i * step + k * dilation - pad for i, k, step, dilation, pad in along)]


def _max_pool(rank: int, call: Call) -> list[Lazy]:
    require(call.x.kind == "f32", "pooling integers")
    window = Window(call, call["kernel_size"], rank)

    def formula(read: Reader, at: Point) -> Expr:
        return reduce(
            partial(apply, "max"), (padded(call.x, read, window.source(at, t), -math.inf) for t in window.taps)
        )

    return [Lazy(call.shape, call.dtype, formula)]


def _avg_pool(rank: int, call: Call) -> Lazy:
    require(call.x.kind == "f32" and not call["ceil_mode"], "pooling integers or with ceil_mode")
    window = Window(call, call["kernel_size"], rank)

    def formula(read: Reader, at: Point) -> Expr:
        points = [window.source(at, tap) for tap in window.taps]
        summed = reduce(Expr.__add__, (padded(call.x, read, point, 0) for point in points))
        if call["divisor_override"] or call["count_include_pad"] or not any(window.padding):
            return summed / float(call["divisor_override"] or len(points))
        sides = ([s for i, n in zip(p, call.x.shape, strict=True) for s in (i, n - 1 - i)] for p in points)
        return summed / reduce(Expr.__add__, (cast(all_hold(inside), "f32") for inside in sides))

    return Lazy(call.shape, call.dtype, formula)


def _adaptive_avg_pool(rank: int, call: Call) -> Lazy:
    sides = list(zip(call.x.shape[-rank:], call.shape[-rank:], strict=True))
    require(all(big % small == ZERO for big, small in sides), "uneven adaptive windows")
    lead = call.x.shape[:-rank]
    blocks = reshape(call.x, [*lead, *(n for big, small in sides for n in (small, big // small))])
    return call.reducer.mean(blocks, [len(lead) + 2 * k + 1 for k in range(rank)])


for _rank in (2, 3):
    OPS[f"max_pool{_rank}d_with_indices"] = partial(_max_pool, _rank)
    OPS[f"avg_pool{_rank}d"] = partial(_avg_pool, _rank)
    OPS[f"_adaptive_avg_pool{_rank}d"] = partial(_adaptive_avg_pool, _rank)


@OPS.register("convolution")
def _depthwise(call: Call) -> Lazy:
    x, weight, bias = call.x, call["weight"], call["bias"]
    require(not call["transposed"] and weight.shape[1] == ONE and x.shape[1] == call.shape[1], "not depthwise")
    require(x.kind == "f32" and all(n.constant for n in weight.shape), "not depthwise")
    window = Window(call, [n.example for n in weight.shape[2:]], len(x.shape) - 2)

    def formula(read: Reader, at: Point) -> Expr:
        terms = [
            padded(x, read, window.source(at, t), 0) * read(weight, [at[1], ZERO, *map(of, t)]) for t in window.taps
        ]
        return reduce(Expr.__add__, terms if bias is None else [*terms, read(bias, [at[1]])])

    return Lazy(call.shape, call.dtype, formula)
