"""Sorting and top-k.

Each element becomes a 64-bit key. Its high half orders the values. Its low half holds the element's position, counted
down so that the first of equal values wins, and its sign. So both results can be read back from the sorted keys.
"""

from gpu_runner.compiler.ir.expr import Expr, all_hold, apply, cast, identity, make, position, where
from gpu_runner.compiler.ir.index import ONE, ZERO, Index
from gpu_runner.compiler.ir.lazy import Lazy, Point, Reader, copy_of, new_point, pointwise, put, reshape
from gpu_runner.compiler.lowering.ops.call import Call, Table, require
from gpu_runner.compiler.lowering.ops.collisions import filled
from gpu_runner.compiler.lowering.reduce import Chunks

OPS = Table()
LONGEST_ON_A_GPU = 2048
"""One program sorts a row in its registers. A longer row's top-k is taken from the top-k of its chunks."""
_LAST, _SIGN = 2**30 - 1, -(2**31)


def _order(value: Expr, descending: bool) -> Expr:
    """Maps values to integers in the same order. Both zeros are equal, and NaN is the largest, as in eager."""
    if value.kind == "f32":
        bits = make("bits", "i32", (value,))
        order = where(apply("ne", value, value), identity("min", "i32"), where(bits < 0, _SIGN - bits, bits))
    else:
        order = cast(value, "i32")
    return order if descending else -1 - order


def _half(name: str, keys: Lazy) -> Lazy:
    return pointwise(lambda key: make(name, "i32", (key,)), keys, dtype="int32")


def _top(highs: Lazy, lows: Lazy, dim: int, count: Index, terms: Lazy) -> Lazy:
    """Returns the `count` largest keys along `dim`. `terms` is what to realize if the keys cannot be fused."""

    def formula(read: Reader, at: Point) -> Expr:
        (inner,), over = new_point([highs.shape[dim]])
        args = (read(highs, put(at, dim, inner)), read(lows, put(at, dim, inner)), position(count))
        top = make("reduce", "i64", args, put(at, dim, ZERO), "top", over, origin=(keys, terms))
        return make("pick", "i64", (top,), (at[dim],))

    keys = Lazy(put(highs.shape, dim, count), "int64", formula, name="keys")
    return keys


def _candidates(highs: Lazy, lows: Lazy, dim: int, count: Index, terms: Lazy) -> Lazy:
    """Returns the `count` largest keys of each chunk. The last chunk is filled up with the smallest key."""
    chunks = Chunks(highs.shape, [dim], dim, LONGEST_ON_A_GPU)

    def padded(half: Lazy, fill: int) -> Lazy:
        parts = chunks.of(half)
        return Lazy(parts.shape, "int32", lambda read, at: where(all_hold(chunks.inside(at)), read(parts, at), fill))

    keys = _top(padded(highs, _SIGN), padded(lows, 0), dim + 1, count, terms)
    keys.is_stage = True
    return reshape(keys, put(highs.shape, dim, keys.shape[dim] * count))


def _ranked(call: Call, descending: bool) -> tuple[Lazy, Lazy]:
    x, dim = call.x, call.dim()
    if not x.shape or x.shape[dim] == ONE:
        return copy_of(x, x.dtype), filled(x.shape, "int64", 0)
    require(x.kind != "i64", "ranking 64-bit integers")
    length, count = x.shape[dim], call.shape[dim]
    require(length.largest < _LAST, "a row this long")

    def low(read: Reader, at: Point) -> Expr:
        backwards = position((_LAST - at[dim]) * 2, "i32")
        return backwards + cast(make("bits", "i32", (read(x, at),)) < 0, "i32") if x.kind == "f32" else backwards

    highs, lows = pointwise(lambda v: _order(v, descending), x, dtype="int32"), Lazy(x.shape, "int32", low)
    terms = x
    if call.device != "cpu":
        require(length.fixed and count.fixed, "ranking along a dynamic size")
        require(length.example <= LONGEST_ON_A_GPU or count.example <= LONGEST_ON_A_GPU // 8, "ranking this many")
        while highs.shape[dim].example > LONGEST_ON_A_GPU:
            terms = _candidates(highs, lows, dim, count, terms)
            highs, lows = _half("high", terms), _half("low", terms)
    keys = _top(highs, lows, dim, count, terms)

    def value(high: Expr, low: Expr) -> Expr:
        order = high if descending else -1 - high
        if x.kind != "f32":
            return cast(order, x.kind)
        return make("from_bits", "f32", (apply("abs", order) | (low & 1) * _SIGN,))

    lows = _half("low", keys)
    places = pointwise(lambda low: cast(_LAST - apply("quot", low, 2), "i64"), lows, dtype="int64")
    return pointwise(value, _half("high", keys), lows, dtype=x.dtype), places


OPS["sort"] = lambda call: _ranked(call, call["descending"])
OPS["topk"] = lambda call: _ranked(call, call["largest"])
