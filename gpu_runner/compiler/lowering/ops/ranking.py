"""Sorting, top-k and short medians.

Each element becomes a 64-bit key. Its high half orders the values. Its low half holds the element's position, counted
down so that the first of equal values wins, and its sign. So both results can be read back from the sorted keys.
"""

from collections.abc import Iterator

from gpu_runner.compiler.ir.expr import Expr, all_hold, apply, cast, const, identity, make, position, where
from gpu_runner.compiler.ir.index import ONE, ZERO, Index, of
from gpu_runner.compiler.ir.lazy import Lazy, Point, Reader, copy_of, new_point, pointwise, put, reshape
from gpu_runner.compiler.lowering.ops.call import Call, Table, require
from gpu_runner.compiler.lowering.ops.collisions import filled
from gpu_runner.compiler.lowering.reduce import Chunks

OPS = Table()
LONGEST_ON_A_GPU = 2048
"""One program sorts a row in its registers. A longer row's top-k is taken from the top-k of its chunks."""
LONGEST_MEDIAN = 16
"""A median is unrolled into comparisons, which vectorise across neighbouring rows. More take too long to build."""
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


def _comparators(length: int) -> Iterator[tuple[int, int]]:
    """Yields the pairs of places that Batcher's odd-even merge sort puts in order."""
    for run in (1 << k for k in range((length - 1).bit_length())):
        for gap in (run >> k for k in range(run.bit_length())):
            for low in range(gap % run, length - gap):
                if (low - gap % run) // gap % 2 == 0 and low // (2 * run) == (low + gap) // (2 * run):
                    yield low, low + gap


def _middle(row: list[Expr]) -> Expr:
    """Returns the lower median, or NaN if any element is. The comparisons that it does not need are never printed."""
    row = list(row)
    for low, high in _comparators(len(row)):
        row[low], row[high] = apply("min", row[low], row[high]), apply("max", row[low], row[high])
    return row[(len(row) - 1) // 2]


def _at_middle(row: list[Expr], options: list[Expr], otherwise: Expr) -> Expr:
    """Returns the option of the element that a stable sort would put in the middle, which tells 0.0 from -0.0."""
    middle, found = _middle(row), otherwise
    ahead = sum((cast(value < middle, "i32") for value in row), const(0, "i32"))
    for value, option in zip(row, options, strict=True):
        is_equal = apply("eq", value, middle)
        found = where(is_equal & apply("eq", ahead, (len(row) - 1) // 2), option, found)
        ahead += cast(is_equal, "i32")
    return found


@OPS.register("median")
def _median(call: Call) -> tuple[Lazy, Lazy]:
    require(call.device == "cpu" and call["dim"] is not None, "a median on a GPU, or of a whole tensor")
    call = call.at_least_1d()
    x, dim = call.x, call.dim()
    length, shape = x.shape[dim].constant or 0, put(x.shape, dim, ONE)
    require(0 < length <= LONGEST_MEDIAN and x.kind == "f32", "a median of integers, or along a long or dynamic size")

    def value(read: Reader, at: Point) -> Expr:
        row = [read(x, put(at, dim, of(k))) for k in range(length)]
        return _at_middle(row, row, _middle(row))

    def place(read: Reader, at: Point) -> Expr:
        row, first_nan = [read(x, put(at, dim, of(k))) for k in range(length)], const(0, "i32")
        for k in reversed(range(length)):
            first_nan = where(apply("ne", row[k], row[k]), k, first_nan)
        return cast(_at_middle(row, [const(k, "i32") for k in range(length)], first_nan), "i64")

    return Lazy(shape, x.dtype, value), Lazy(shape, "int64", place)
