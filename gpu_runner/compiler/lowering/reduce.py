"""Reductions of lazy tensors, split into chunks where one loop would be too long or too serial.

Statistics that take two passes (variance, softmax, argmax) take both over each chunk and then combine the
chunks exactly, so a split reduction still reads memory once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from functools import reduce as fold
from typing import NamedTuple

from agent_runtime.contracts.schedule import Splitting
from gpu_runner.compiler.ir.expr import (
    Expr,
    all_hold,
    apply,
    cast,
    const,
    exp,
    identity,
    make,
    only_where,
    position,
    where,
)
from gpu_runner.compiler.ir.index import ONE, Index, ceil_div, of, product
from gpu_runner.compiler.ir.lazy import (
    ColumnSums,
    Lazy,
    Point,
    Reader,
    contiguous,
    new_point,
    number,
    offset,
    pointwise,
    put,
    reshape,
    unflatten,
)
from gpu_runner.compiler.ir.online import place_if_best, squared_distance

UNROLLED = 4
FEWEST_BLOCK_ROWS = 16
"""The partial sums of shorter blocks would be much of the traffic."""
BLOCKED_COLUMNS = range(16, 65537)
"""Shorter rows do not fill a vector, and the partial sums of longer ones do not stay in a cache."""
COMBINE = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "safe_max": "max", "safe_min": "min"}
WIDE = {"f32": "float32", "i32": "int32", "i64": "int64"}
Dims = Sequence[int]
Reduce = Callable[[str, Lazy], Lazy]


class Moments(NamedTuple):
    mean: Lazy
    spread: Lazy
    """The sum of squared distances from the mean, each distance multiplied by `scale` first."""
    scale: Lazy


def unsplit(op: str, x: Lazy, dims: Dims) -> Lazy:
    """Reduces `x` in one loop, without splitting. The reduced dimensions stay, with size 1."""
    extents = [x.shape[d] for d in dims]
    length = product(extents).constant

    def formula(read: Reader, at: Point) -> Expr:
        def term(inner: Point) -> Expr:
            moved = dict(zip(dims, inner, strict=True))
            return read(x, [moved.get(d, i) for d, i in enumerate(at)])

        if length is not None and length <= UNROLLED:
            terms = [term(unflatten(of(k), extents)) for k in range(length)]
            # A sum of negative zeros is +0.0, as in eager.
            start = [identity(op, x.kind)] if op in ("safe_max", "safe_min", "sum") else []
            return fold(lambda a, b: apply(COMBINE[op], a, b), terms + start)
        inner, over = new_point(extents)
        return make("reduce", x.kind, (term(inner),), at, op, over, origin=(result, x))

    result = Lazy(tuple(ONE if d in dims else n for d, n in enumerate(x.shape)), WIDE[x.kind], formula)
    return result


@dataclass(frozen=True)
class Chunks:
    """The split of dimension `dim` of `shape` into two: which chunk, and the place within it."""

    shape: tuple[Index, ...]
    dims: Dims
    dim: int
    size: int

    @property
    def within(self) -> list[int]:
        return [d + 1 for d in self.dims if d >= self.dim]

    @property
    def across(self) -> list[int]:
        return [d for d in self.dims if d <= self.dim]

    def of(self, x: Lazy) -> Lazy:
        """Views `x` in chunks. The last one's masked tail has arbitrary values, which `reduce` leaves out."""

        def formula(read: Reader, at: Point) -> Expr:
            return only_where(self.inside(at), read(x, (*at[: self.dim], self._along(at), *at[self.dim + 2 :])))

        pieces = ceil_div(self.shape[self.dim], self.size)
        return Lazy(put(x.shape, self.dim, pieces, of(self.size)), x.dtype, formula, is_view=True)

    def reduce(self, op: str, chunked: Lazy) -> Lazy:
        def formula(read: Reader, at: Point) -> Expr:
            return where(all_hold(self.inside(at)), read(chunked, at), identity(op, chunked.kind))

        partials = unsplit(op, Lazy(chunked.shape, chunked.dtype, formula, is_view=True), self.within)
        partials.per_chunk = True
        return partials

    def counts(self, chunked: Lazy) -> Lazy:
        """Returns how many real elements each chunk has."""
        rest = product(self.shape[d] for d in self.dims if d > self.dim)

        def formula(_: Reader, at: Point) -> Expr:
            left = self.shape[self.dim] - at[self.dim] * self.size
            return where(all_hold([left - self.size]), position(rest * self.size, "f32"), position(rest * left, "f32"))

        shape = tuple(ONE if d in self.within else n for d, n in enumerate(chunked.shape))
        return Lazy(shape, "float32", formula, is_view=True)

    def inside(self, at: Point) -> list[Index]:
        return [self.shape[self.dim] - 1 - self._along(at)]

    def _along(self, at: Point) -> Index:
        return at[self.dim] * self.size + at[self.dim + 1]


class Reducer:
    def __init__(self, splitting: Splitting, sums_by_blocks: bool = True) -> None:
        self.splitting, self._sums_by_blocks = splitting, sums_by_blocks
        self._split: dict[tuple[str, Lazy, tuple[int, ...]], tuple[Lazy, Lazy]] = {}
        self.known_sums: dict[tuple[Lazy, tuple[int, ...]], Lazy] = {}
        """The sums that need no loop, by their terms and dimensions, such as those of rows with one nonzero term."""

    def reduce(self, op: str, x: Lazy, dims: Dims) -> Lazy:
        if op == "sum" and (known := self.known_sums.get((x, tuple(dims)))):
            return known
        if not (chunks := self._chunks(x, dims)):
            return unsplit(op, x, dims)
        return self._result(self._stages(op, x, chunks)[1], x, dims)

    def sum(self, x: Lazy, dims: Dims) -> Lazy:
        """Sums as `reduce` does. Down columns it takes short blocks of rows, so that a nest which walks along those
        rows anyway can add them up as it goes."""
        long = [d for d in dims if x.shape[d] != ONE]
        first_kept = long[-1] + 1 if long else 0
        rows, kept = product(x.shape[:first_kept]), x.shape[first_kept:]
        is_down_columns = rows == product(x.shape[d] for d in long) and product(kept).example in BLOCKED_COLUMNS
        if not (self._sums_by_blocks and is_down_columns and x.kind == "f32" and rows.example >= 4 * FEWEST_BLOCK_ROWS):
            return self.reduce("sum", x, dims)
        share = rows.example // (8 * max(self.splitting.min_rows, 1))
        block_rows = max(min(share, self.splitting.strided_chunk), FEWEST_BLOCK_ROWS)
        terms = reshape(x, [rows, *kept])
        chunks = Chunks(terms.shape, [0], 0, 1 << block_rows.bit_length() - 1)
        partials = chunks.reduce("sum", chunks.of(terms))
        partials.column_sums = ColumnSums(terms, chunks.size)
        total = self.reduce("sum", partials, [0])
        total.combines_chunks = True
        return self._result(total, x, dims)

    def mean(self, x: Lazy, dims: Dims) -> Lazy:
        return pointwise(lambda s: s / count(x, dims), self.reduce("sum", x, dims))

    def moments(self, x: Lazy, dims: Dims, magnifies: bool) -> Moments:
        """Returns the mean and a spread that never overflows. If it `magnifies` tiny values, nor does it underflow."""
        if not (chunks := self._chunks(x, dims)):
            reduce = partial(unsplit, dims=dims)
            mean, scale = _centre(reduce, x, number(count(x, dims)), product(x.shape[d] for d in dims), magnifies)
            return Moments(mean, reduce("sum", pointwise(squared_distance, x, mean, scale)), scale)
        parts = chunks.of(x)
        counts = chunks.counts(parts)
        means, scales = _centre(chunks.reduce, parts, counts, product(parts.shape[d] for d in chunks.within), magnifies)
        spreads = chunks.reduce("sum", pointwise(squared_distance, parts, means, scales))
        means.is_stage = scales.is_stage = True
        combine = partial(self._combine, chunks=chunks)
        total = combine("sum", pointwise(lambda m, n: m * (n / count(x, dims)), means, counts))
        ends = _extremes(combine, means)
        mean = pointwise(_between, total, *ends)
        scale = pointwise(lambda own, *e: apply("min", own, _scale(magnifies, *e)), combine("min", scales), *ends)

        def moved(spread: Expr, n: Expr, own_mean: Expr, own_scale: Expr, mean: Expr, scale: Expr) -> Expr:
            ratio = scale / own_scale
            return spread * ratio * ratio + n * squared_distance(own_mean, mean, scale)

        spread = combine("sum", pointwise(moved, spreads, counts, means, scales, mean, scale))
        return Moments(*(self._result(part, x, dims) for part in (mean, spread, scale)))

    def exp_sum(self, x: Lazy, dims: Dims) -> tuple[Lazy, Lazy]:
        """Returns the safe max, which is never -inf, and the sum of `exp(x - safe_max)`."""
        if not (chunks := self._chunks(x, dims)):
            safe_max = unsplit("safe_max", x, dims)
            return safe_max, unsplit("sum", pointwise(exp_below, x, safe_max), dims)
        parts = chunks.of(x)
        maxima, safe_max = self._stages("safe_max", x, chunks)
        sums = chunks.reduce("sum", pointwise(exp_below, parts, maxima))
        moved = pointwise(lambda s, p, top: s * exp_below(p, top), sums, maxima, safe_max)
        return self._result(safe_max, x, dims), self._result(self._combine("sum", moved, chunks), x, dims)

    def arg_extreme(self, op: str, x: Lazy, dims: Dims) -> tuple[Lazy, Lazy]:
        """Returns the max or min, and the flat position of its first occurrence. NaN wins, as in PyTorch."""
        extents = [x.shape[d] for d in dims]
        length = product(extents).fixed
        dtype = "int32" if length is not None and length < 2**30 else "int64"

        def flat_position(_: Reader, at: Point) -> Expr:
            return position(offset([at[d] for d in dims], contiguous(extents)), places.kind)

        places: Lazy = Lazy(x.shape, dtype, flat_position, is_view=True)

        def matching(values: Lazy, best: Lazy, where_found: Lazy) -> Lazy:
            return pointwise(place_if_best, values, best, where_found, dtype=dtype)

        if not (chunks := self._chunks(x, dims)):
            best = unsplit(op, x, dims)
            first = unsplit("min", matching(x, best, places), dims)
        else:
            parts = chunks.of(x)
            bests, best = self._stages(op, x, chunks)
            firsts = chunks.reduce("min", matching(parts, bests, chunks.of(places)))
            first = self._combine("min", matching(bests, best, firsts), chunks)
        wide = pointwise(lambda p: cast(p, "i64"), self._result(first, x, dims), dtype="int64")
        return self._result(best, x, dims), wide

    def _stages(self, op: str, x: Lazy, chunks: Chunks) -> tuple[Lazy, Lazy]:
        """Returns each chunk's result, and their combination. Equal reductions of one tensor share them."""
        key = op, x, tuple(chunks.dims)
        if key not in self._split:
            partials = chunks.reduce(op, chunks.of(x))
            self._split[key] = partials, self._combine(op, partials, chunks)
        return self._split[key]

    def _combine(self, op: str, partials: Lazy, chunks: Chunks) -> Lazy:
        # Little data is left by now, so only a great many chunks are worth a further launch.
        many = product(partials.shape[d] for d in chunks.across).example > 4096
        combined = (self.reduce if many else unsplit)(op, partials, chunks.across)
        combined.combines_chunks = True
        return combined

    @staticmethod
    def _result(combined: Lazy, x: Lazy, dims: Dims) -> Lazy:
        return reshape(combined, [ONE if d in dims else n for d, n in enumerate(x.shape)])

    def _chunks(self, x: Lazy, dims: Dims) -> Chunks | None:
        rules = self.splitting
        length = product(x.shape[d] for d in dims)
        if length.constant is not None and length.constant <= UNROLLED:
            return None
        last = max(d for d, n in enumerate(x.shape) if n != ONE)
        rows = x.example_size // length.example
        if last in dims:
            chunk = rules.chunk
            worth = (length.example > chunk and rows < rules.min_rows) or length.largest > max(chunk, rules.max_length)
        else:
            chunk = rules.strided_chunk
            # A dynamic length has no bound, and one running sum per column would lose accuracy.
            worth = length.example > 2 * chunk or length.fixed is None
        if not worth:
            return None
        for dim in sorted((d for d in dims if x.shape[d] != ONE), reverse=True):
            extent = x.shape[dim].fixed
            if extent is None or extent > chunk:
                break
            chunk //= extent
        return Chunks(x.shape, dims, dim, _even_chunk(extent, chunk))


def _even_chunk(extent: int | None, most: int) -> int:
    """Chooses a chunk size that leaves no masked tail, if there is one near `most`."""
    if extent is None:
        return most
    fewest = math.ceil(extent / most)
    exact = (extent // n for n in range(fewest, 2 * fewest) if extent % n == 0)
    return next((size for size in exact if size % 16 == 0 or most < 64), most)


def count(x: Lazy, dims: Dims) -> Expr:
    return position(product(x.shape[d] for d in dims), "f32")


def exp_below(value: Expr, safe_max: Expr) -> Expr:
    return exp(value - safe_max, "small")


def _centre(reduce: Reduce, x: Lazy, counts: Lazy, most: Index, magnifies: bool) -> tuple[Lazy, Lazy]:
    """Returns the mean of up to `most` terms, and a scale for their distances from it.

    The terms shrink by a power of two, which is exact, so that their sum cannot overflow. The mean is then held
    between their extremes, so that equal values are at no distance from it however large they are.
    """
    shrink = 0.5 ** (most.fixed or 2**31).bit_length()
    total, extremes = reduce("sum", pointwise(lambda v: v * shrink, x)), _extremes(reduce, x)
    mean = pointwise(lambda s, n, *ends: _between(s / (n * shrink), *ends), total, counts, *extremes)
    return mean, pointwise(partial(_scale, magnifies), *extremes)


def _extremes(reduce: Reduce, x: Lazy) -> tuple[Lazy, Lazy]:
    return reduce("safe_min", x), reduce("safe_max", x)


def _between(value: Expr, low: Expr, high: Expr) -> Expr:
    return where(value < low, low, where(value > high, high, value))


def _scale(magnifies: bool, low: Expr, high: Expr) -> Expr:
    """Chooses a power of two under which the squared distances between such values neither overflow nor vanish."""
    usual = where(apply("max", high, -low) < 2.0**-35, 2.0**80, 1) if magnifies else const(1, "f32")
    return where(high - low > 2.0**45, 2.0**-80, usual)
