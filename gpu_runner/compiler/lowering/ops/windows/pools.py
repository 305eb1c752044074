"""Max, average and adaptive pooling, and their gradients."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

from gpu_runner.compiler.ir.expr import Expr, all_hold, apply, const, guarded, identity, position, where
from gpu_runner.compiler.ir.index import ONE, ZERO, of, product
from gpu_runner.compiler.ir.lazy import Lazy, Point, Reader, contiguous, offset, reshape
from gpu_runner.compiler.lowering.ops.call import Call, Table, require
from gpu_runner.compiler.lowering.ops.windows.sliding import (
    MAX_TAPS,
    Cover,
    Window,
    adaptive,
    covering,
    gathered,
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
    """Lowers a max pool. A small window also gets indices: of the first of equals or the last NaN, as in PyTorch."""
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
    is_small = tap_count(windows) <= MAX_TAPS
    return [maxima, Lazy(call.shape, "int64", places)] if is_small else [maxima]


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


def _routed(call: Call, covers: Sequence[Window], has_won: Callable[[Reader, Point, Point, int], Expr]) -> Lazy:
    """Lowers a max pool's gradient. `has_won` gets an element, and a window that may hold it, with its number."""
    require(call.x.kind == "f32", "pooling integers")
    require(tap_count(covers) <= MAX_TAPS, f"an element that is in more than {MAX_TAPS} windows")

    def formula(read: Reader, at: Point) -> Expr:
        def share(point: Point, number: int) -> Expr:
            return where(has_won(read, at, point, number), read(call.x, point), 0)

        zero, taps = const(0, "f32"), enumerate(taps_of(covers, at))
        shares = (guarded(inside, partial(share, point, number), zero) for number, (point, inside) in taps)
        return reduce(Expr.__add__, shares) + 0

    return gathered(call, covers, Lazy(call.shape, call.dtype, formula))


@OPS.register("max_pool_gradient")
def _routed_by_taps(call: Call) -> Lazy:
    covers = _covers(call, len(call["kernel_size"]))
    steps = contiguous([of(cover.window.taps) for cover in covers])

    def has_won(read: Reader, at: Point, window: Point, number: int) -> Expr:
        taps = list(covering(covers, at))[number][2]
        return apply("eq", read(call["taps"], window), position(offset(taps, steps), "i32"))

    return _routed(call, covers, has_won)


def _routed_by_indices(call: Call, covers: Sequence[Window]) -> Lazy:
    require(call["indices"].shape == call.x.shape, "indices of another shape")
    rank = len(covers)

    def has_won(read: Reader, at: Point, window: Point, _: int) -> Expr:
        here = offset(at[-rank:], contiguous(call.shape[-rank:]))
        return apply("eq", read(call["indices"], window), position(here))

    return _routed(call, covers, has_won)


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
        return [call.reducer.reduce("max", call.x, range(len(call.shape))[-rank:])]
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
