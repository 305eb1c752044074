"""Views, slices, concatenation and padding: operators that only move elements."""

from collections.abc import Sequence

from gpu_runner.compiler.ir.expr import Expr, all_hold, const, guarded, only_where, rounded, where
from gpu_runner.compiler.ir.index import ZERO, Index, of, product
from gpu_runner.compiler.ir.lazy import Lazy, Point, Reader, put, reshape, view
from gpu_runner.compiler.lowering.ops.call import Call, Table, require
from gpu_runner.compiler.lowering.ops.elementwise import converted

OPS = Table()


@OPS.register("view", "squeeze", "unsqueeze", "clone", "alias", "detach", "lift_fresh_copy")
def _reshape(call: Call) -> Lazy:
    require(call["dtype"] is None, "reinterpreting bits")
    if call["memory_format"] == {"torch": "contiguous_format"}:
        return view(call.x, call.shape, lambda at: at)  # A tensor of its own, which an extern call may need dense.
    return reshape(call.x, call.shape)


@OPS.register("permute")
def _permute(call: Call) -> Lazy:
    order = [d % len(call.shape) for d in call["dims"]]
    return view(call.x, call.shape, lambda at: [at[order.index(d)] for d in range(len(order))])


@OPS.register("expand")
def _expand(call: Call) -> Lazy:
    return view(call.x, call.shape, lambda at: at[len(at) - len(call.x.shape) :])


@OPS.register("repeat")
def _repeat(call: Call) -> Lazy:
    shape = call.x.shape
    return view(call.x, call.shape, lambda at: [i % n for i, n in zip(at[len(at) - len(shape) :], shape, strict=True)])


@OPS.register("flip")
def _flip(call: Call) -> Lazy:
    dims = {d % max(len(call.shape), 1) for d in call["dims"]}
    return view(call.x, call.shape, lambda at: [call.shape[d] - 1 - i if d in dims else i for d, i in enumerate(at)])


@OPS.register("roll")
def _roll(call: Call) -> Lazy:
    rolled = call.x if call["dims"] else reshape(call.x, [product(call.shape)])
    require(all(isinstance(shift, int) for shift in call["shifts"]), "a shift that depends on the batch size")
    for shift, dim in zip(call["shifts"], call["dims"] or [0], strict=True):
        rolled = _rotated(rolled, dim % len(rolled.shape), shift)
    return rolled


def _rotated(x: Lazy, dim: int, shift: int) -> Lazy:
    extent = x.shape[dim]
    # A whole number of turns is added, since remainders are only taken of what is never negative.
    ahead = extent * max(shift, 0) - shift
    return view(x, x.shape, lambda at: put(at, dim, (at[dim] + ahead) % extent))


def start_of(given: Index | int | None, extent: Index) -> Index:
    """Counts a Python-style position from the front. The graph's symbol ranges keep dynamic ones in bounds."""
    start = of(given or 0)
    start = start + extent if start.example < 0 else start
    return ZERO if start.example < 0 else start


def narrow(x: Lazy, dim: int, start: Index, length: Index, step: int = 1) -> Lazy:
    return view(x, put(x.shape, dim, length), lambda at: put(at, dim, start + at[dim] * step))


@OPS.register("slice")
def _slice(call: Call) -> Lazy:
    dim = call.dim()
    return narrow(call.x, dim, start_of(call["start"], call.x.shape[dim]), call.shape[dim], call["step"])


@OPS.register("select")
def _select(call: Call) -> Lazy:
    return narrow(call.x, call.dim(), start_of(call["index"], call.x.shape[call.dim()]), of(1))


@OPS.register("split_with_sizes")
def _split(call: Call) -> list[Lazy]:
    sizes = [of(size) for size in call["split_sizes"]]
    return [narrow(call.x, call.dim(), sum(sizes[:k], ZERO), size) for k, size in enumerate(sizes)]


@OPS.register("diagonal")
def _diagonal(call: Call) -> Lazy:
    starts = {call.dim("dim1"): max(-call["offset"], 0), call.dim("dim2"): max(call["offset"], 0)}

    def source(at: Point) -> list[Index]:
        rest = iter(at)
        return [at[-1] + starts[d] if d in starts else next(rest) for d in range(len(call.x.shape))]

    return view(call.x, call.shape, source)


@OPS.register("unfold")
def _unfold(call: Call) -> Lazy:
    require(call.x.shape, "unfolding a scalar")
    dim = call.dim("dimension")
    return view(call.x, call.shape, lambda at: put(at[:-1], dim, at[dim] * call["step"] + at[-1]))


@OPS.register("cat")
def _cat(call: Call) -> Lazy:
    parts, dim = [converted(t, call.dtype) for t in call["tensors"]], call["dim"] % len(call.shape)

    def formula(read: Reader, at: Point) -> Expr:
        result, start = None, ZERO
        for part in parts:
            inner = at[dim] - start
            inside = [inner, part.shape[dim] - 1 - inner]
            start += part.shape[dim]
            if all_hold(inside).attr is not False:
                value = only_where(inside, read(part, put(at, dim, inner)))
                result = value if result is None else where(all_hold([inner]), value, result)
        return const(0, parts[0].kind) if result is None else result

    return Lazy(call.shape, call.dtype, formula, is_view=True)


def padded(x: Lazy, read: Reader, at: Sequence[Index], fill: float) -> Expr:
    """Reads an element of `x`, or `fill` outside it."""
    inside = [side for i, n in zip(at, x.shape, strict=True) for side in (i, n - 1 - i)]
    return guarded(inside, lambda: read(x, at), rounded(const(fill, x.kind), x.dtype))


@OPS.register("constant_pad_nd")
def _pad(call: Call) -> Lazy:
    before = [0] * (len(call.shape) - len(call["pad"]) // 2) + call["pad"][-2::-2]

    def formula(read: Reader, at: Point) -> Expr:
        return padded(call.x, read, [i - k for i, k in zip(at, before, strict=True)], call["value"])

    return Lazy(call.shape, call.dtype, formula, is_view=True)
