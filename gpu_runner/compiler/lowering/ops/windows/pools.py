"""Max, average and adaptive pooling, and their gradients."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce

from gpu_runner.compiler.ir.expr import KINDS, Expr, all_hold, apply, cast, const, guarded, identity, position, where
from gpu_runner.compiler.ir.index import ONE, ZERO, Index, of, product
from gpu_runner.compiler.ir.lazy import Lazy, Point, Reader, contiguous, offset, pointwise, reshape
from gpu_runner.compiler.lowering.ops.call import Call, Table, require
from gpu_runner.compiler.lowering.ops.windows.sliding import (
    MAX_TAPS,
    Cover,
    Window,
    adaptive,
    covering,
    gathered,
    looped,
    pooled,
    sliding,
    tap_count,
    taps_of,
)

OPS = Table()


def _windows(call: Call, rank: int) -> list[Window]:
    return sliding(call, call["kernel_size"], rank, call.x.shape, call.shape)


def _covers(call: Call, rank: int) -> list[Cover]:
    """The call is a gradient's, whose result has the shape of the pool's input."""
    return [Cover.of(window) for window in sliding(call, call["kernel_size"], rank, call.shape, call.x.shape)]


def _blocks(call: Call, rank: int) -> tuple[Lazy, list[int]] | None:
    """Reshapes adaptive windows into axes of their own, if they divide the input evenly."""
    sides = list(zip(call.x.shape[-rank:], call.shape[-rank:], strict=True))
    if any(big % small != ZERO for big, small in sides):
        return None
    lead = call.x.shape[:-rank]
    blocks = reshape(call.x, [*lead, *(n for big, small in sides for n in (small, big // small))])
    return blocks, [len(lead) + 2 * k + 1 for k in range(rank)]


def _maxima(call: Call, windows: list[Window]) -> list[Lazy]:
    """Lowers a max pool. An index is that of the first of equals or of the last NaN, as in PyTorch."""
    require(call.x.kind == "f32", "pooling integers")
    x, rank = call.x, len(windows)

    def places(read: Reader, at: Point) -> Expr:
        best, place = identity("max", "f32"), const(-1, "i64")
        for point, inside in taps_of(windows, at):
            value = guarded(inside, partial(read, x, point), identity("max", "f32"))
            wins = all_hold(inside) & ((value > best) | apply("ne", value, value) | (place < 0))
            here = position(offset(point[-rank:], contiguous(x.shape[-rank:])))
            best, place = where(wins, value, best), where(wins, here, place)
        return place

    maxima = pooled("max", x, windows)
    if tap_count(windows) <= MAX_TAPS:
        return [maxima, Lazy(call.shape, "int64", places)]
    ranking = _Ranking(x, maxima, rank)
    return [maxima, ranking.indices(looped("max", call.shape, windows, ranking.score, ranking.dtype))]


class _Ranking:
    """Scores the elements of a large window, so that the highest score is that of the element that eager chooses."""

    def __init__(self, x: Lazy, maxima: Lazy, rank: int) -> None:
        self._x, self._maxima, self._plane = x, maxima, x.shape[-rank:]
        self.dtype = "int32" if (product(self._plane).fixed or 2**31) < 2**31 else "int64"

    def score(self, read: Reader, at: Point, point: Point) -> Expr:
        value, kind = read(self._x, point), KINDS[self.dtype]
        here = position(offset(point[-len(self._plane) :], contiguous(self._plane)), kind)
        unless_nan = where(apply("eq", value, read(self._maxima, at)), -1 - here, identity("max", kind))
        return where(apply("ne", value, value), here, unless_nan)

    def indices(self, scores: Lazy) -> Lazy:
        return pointwise(lambda score: cast(where(score < 0, -1 - score, score), "i64"), scores, dtype="int64")


@OPS.register("max_pool_with_taps")
def _maxima_with_taps(call: Call) -> list[Lazy]:
    """Lowers the operator that `frontend/training/images/pooling.py` defines. It chooses as `_maxima` does."""
    x, windows, lowest = call.x, _windows(call, len(call["kernel_size"])), identity("max", "f32")

    def formula(result: int, read: Reader, at: Point) -> Expr:
        best, chosen = lowest, const(MAX_TAPS, "i32")
        taps = list(enumerate(taps_of(windows, at)))
        for number, (_, inside) in reversed(taps):  # If all the values are -inf, the first that is no padding wins.
            chosen = where(all_hold(inside), number, chosen)
        for number, (point, inside) in taps:
            value = guarded(inside, partial(read, x, point), lowest)
            wins = (value > best) | apply("ne", value, value)
            best, chosen = where(wins, value, best), where(wins, number, chosen)
        return (best, chosen)[result]

    return [Lazy(call.shape, dtype, partial(formula, k)) for k, dtype in enumerate((call.dtype, "uint8"))]


def _gathered_shares(call: Call, covers: Sequence[Window], shares: Callable[[Reader, Point], Iterator[Expr]]) -> Lazy:
    return gathered(call, covers, Lazy(call.shape, call.dtype, lambda *own: reduce(Expr.__add__, shares(*own)) + 0))


@OPS.register("max_pool_gradient")
def _routed_by_taps(call: Call) -> Lazy:
    covers = _covers(call, len(call["kernel_size"]))
    steps = contiguous([of(cover.window.taps) for cover in covers])

    def share(read: Reader, window: Point, taps: list[Index]) -> Expr:
        has_won = apply("eq", read(call["taps"], window), position(offset(taps, steps), "i32"))
        return where(has_won, read(call.x, window), 0)

    def shares(read: Reader, at: Point) -> Iterator[Expr]:
        for window, inside, taps in covering(covers, at):
            yield guarded(inside, partial(share, read, window, taps), const(0, "f32"))

    return _gathered_shares(call, covers, shares)


def _routed_by_indices(call: Call, covers: Sequence[Window]) -> Lazy:
    require(call.x.kind == "f32", "pooling integers")
    rank = len(covers)

    def share(read: Reader, at: Point, window: Point) -> Expr:
        here = offset(at[-rank:], contiguous(call.shape[-rank:]))
        return where(apply("eq", read(call["indices"], window), position(here)), read(call.x, window), 0)

    def shares(read: Reader, at: Point) -> Iterator[Expr]:
        for window, inside in taps_of(covers, at):
            yield guarded(inside, partial(share, read, at, window), const(0, "f32"))

    if tap_count(covers) > MAX_TAPS:
        return looped("sum", call.shape, covers, share, "float32")
    return _gathered_shares(call, covers, shares)


def _divisor(call: Call, windows: Sequence[Window], at: Point) -> Expr:
    counts = [window.count(at[window.dim], bool(call["count_include_pad"])) for window in windows]
    if all(count.op == "const" for count in counts) or call["divisor_override"]:
        return const(call["divisor_override"] or math.prod(count.attr for count in counts), "f32")
    return reduce(Expr.__mul__, counts)


def _means(call: Call, windows: list[Window]) -> Lazy:
    require(call.x.kind == "f32", "pooling integers")
    sums = pooled("sum", call.x, windows)

    def formula(read: Reader, at: Point) -> Expr:
        mean = read(sums, at) / _divisor(call, windows, at)
        return mean + 0 if (call["divisor_override"] or 1) < 0 else mean  # Eager adds it to +0.0.

    return Lazy(call.shape, call.dtype, formula)


def _spread(call: Call, windows: Sequence[Window], covers: Sequence[Window]) -> Lazy:
    """Lowers an average pool's gradient."""
    require(call.x.kind == "f32", "pooling integers")
    shares = Lazy(call.x.shape, "float32", lambda read, at: read(call.x, at) / _divisor(call, windows, at))
    return gathered(call, covers, pooled("sum", shares, covers))


def _spread_evenly(rank: int, call: Call) -> Lazy:
    covers = _covers(call, rank)
    return _spread(call, [cover.window for cover in covers], covers)


def _spread_adaptively(rank: int, call: Call) -> Lazy:
    """The adaptive windows that hold an element are an adaptive window themselves, with the two sizes swapped."""
    image, result = call.shape, call.x.shape
    if any(big % small != ZERO for big, small in zip(image, result, strict=True)):
        return _spread(call, adaptive(rank, image, result), adaptive(rank, result, image))
    blocks = [big // small for big, small in zip(image, result, strict=True)]

    def formula(read: Reader, at: Point) -> Expr:
        return read(call.x, [i // n for i, n in zip(at, blocks, strict=True)]) / position(product(blocks), "f32") + 0

    return Lazy(image, call.dtype, formula)


def _adaptive_means(rank: int, call: Call) -> Lazy:
    blocks = _blocks(call, rank)
    return call.reducer.mean(*blocks) if blocks else _means(call, adaptive(rank, call.x.shape, call.shape))


def _adaptive_maxima(rank: int, call: Call) -> Sequence[Lazy]:
    if all(n == ONE for n in call.shape[-rank:]):
        require(call.x.kind == "f32", "pooling integers")
        dims = range(len(call.shape))[-rank:]
        ranking = _Ranking(call.x, maxima := call.reducer.reduce("max", call.x, dims), rank)
        scores = Lazy(call.x.shape, ranking.dtype, lambda read, at: ranking.score(read, at, at))
        return [maxima, ranking.indices(call.reducer.reduce("max", scores, dims))]
    return _maxima(call, adaptive(rank, call.x.shape, call.shape))


for _rank in (2, 3):
    OPS[f"max_pool{_rank}d_with_indices"] = partial(lambda n, c: _maxima(c, _windows(c, n)), _rank)
    OPS[f"avg_pool{_rank}d"] = partial(lambda n, c: _means(c, _windows(c, n)), _rank)
    OPS[f"_adaptive_avg_pool{_rank}d"] = partial(_adaptive_means, _rank)
    OPS[f"adaptive_max_pool{_rank}d"] = partial(_adaptive_maxima, _rank)
    OPS[f"max_pool{_rank}d_with_indices_backward"] = partial(lambda n, c: _routed_by_indices(c, _covers(c, n)), _rank)
    OPS[f"avg_pool{_rank}d_backward"] = partial(_spread_evenly, _rank)
    OPS[f"_adaptive_avg_pool{_rank}d_backward"] = partial(_spread_adaptively, _rank)
    OPS[f"adaptive_max_pool{_rank}d_backward"] = partial(
        lambda n, c: _routed_by_indices(c, adaptive(n, c.x.shape, c.shape)), _rank
    )
