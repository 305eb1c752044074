"""Pooling and depthwise convolution. A small window is unrolled into a formula; a large one goes axis by axis."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from gpu_runner.compiler.ir.expr import Expr, all_hold, apply, const, guarded, identity, position, where
from gpu_runner.compiler.ir.index import ONE, ZERO, Index, of
from gpu_runner.compiler.ir.lazy import Lazy, Point, Reader, contiguous, offset, put, reshape
from gpu_runner.compiler.lowering.ops.call import Call, Table, per_axis, require
from gpu_runner.compiler.lowering.ops.indexing import padded
from gpu_runner.compiler.lowering.reduce import COMBINE, unsplit

OPS = Table()
MAX_TAPS = 49


@dataclass(frozen=True)
class Window:
    """A sliding window along one axis of the input."""

    dim: int
    size: Index
    out: Index
    taps: int
    step: int
    padding: int = 0
    dilation: int = 1
    is_adaptive: bool = False

    def start(self, i: Index) -> Index:
        return i * self.size // self.out if self.is_adaptive else i * self.step - self.padding

    def end(self, i: Index) -> Index:
        """Returns where an adaptive window ends."""
        return ((i + 1) * self.size + self.out - 1) // self.out

    def source(self, i: Index, tap: Index | int) -> Index:
        return self.start(i) + of(tap) * self.dilation

    def inside(self, i: Index, tap: Index | int) -> list[Index]:
        return [self.source(i, tap), (self.end(i) if self.is_adaptive else self.size) - 1 - self.source(i, tap)]

    def count(self, i: Index, with_padding: bool) -> Expr:
        if self.is_adaptive:
            return position(self.end(i) - self.start(i), "f32")
        margin = self.padding if with_padding else 0
        before, after = self.start(i) + margin, self.size + margin - self.start(i) - self.taps
        missing = (where(all_hold([room]), 0, position(room, "f32")) for room in (before, after))
        return reduce(Expr.__add__, missing, const(self.taps, "f32"))


def _sliding(call: Call, size: Sequence[int], rank: int) -> list[Window]:
    given = size, call["stride"] or size, call["padding"], call["dilation"] or [1]
    settings = [per_axis(values, rank) for values in given]
    require(all(isinstance(n, int) for values in settings for n in values), "a window that depends on a size")
    dims = range(1, 1 + rank) if call["channels_last"] else range(len(call.shape) - rank, len(call.shape))
    return [Window(d, call.x.shape[d], call.shape[d], *rest) for d, *rest in zip(dims, *settings, strict=True)]


def _adaptive(call: Call, rank: int) -> list[Window]:
    windows = []
    for dim in range(len(call.shape) - rank, len(call.shape)):
        size, out = call.x.shape[dim].constant, call.shape[dim].constant
        require(size and out, "adaptive windows of a dynamic size")
        assert size and out
        taps = max(-(-(i + 1) * size // out) - i * size // out for i in range(out))
        windows.append(Window(dim, of(size), of(out), taps, -(-size // out), is_adaptive=size % out > 0))
    return windows


def _taps(windows: Sequence[Window], at: Point) -> Iterator[tuple[Point, list[Index]]]:
    """Yields where each tap of an output element falls, and the conditions for that to be inside the input."""
    for taps in itertools.product(*(range(window.taps) for window in windows)):
        point, inside = at, []
        for window, tap in zip(windows, taps, strict=True):
            point = put(point, window.dim, window.source(at[window.dim], tap))
            inside += window.inside(at[window.dim], tap)
        yield point, inside


def _pooled(op: str, x: Lazy, windows: Sequence[Window]) -> Lazy:
    *leading, last = windows
    taps = math.prod(window.taps for window in windows)
    # The leading axes are pooled with whole vectors, which leaves less for a long step to gather.
    if taps > last.taps and (taps > MAX_TAPS or last.step > 2):
        x, windows, taps = _pooled(op, x, leading), [last], last.taps
        x.is_stage = True
    shape = x.shape
    for window in windows:
        shape = put(shape, window.dim, window.out)
    neutral = identity(op, "f32")

    def unrolled(read: Reader, at: Point) -> Expr:
        terms = (guarded(inside, partial(read, x, point), neutral) for point, inside in _taps(windows, at))
        pooled = reduce(partial(apply, COMBINE[op]), terms)
        return pooled + 0 if op == "sum" else pooled  # Eager's sums start from +0.0.

    def one_tap(read: Reader, at: Point) -> Expr:
        i, tap = at[last.dim], at[-1]
        point = put(at[:-1], last.dim, last.source(i, tap))
        for window in windows[:-1]:
            point = put(point, window.dim, window.source(at[window.dim], 0))
        inside = [side for window in windows[:-1] for side in window.inside(at[window.dim], 0)]
        return guarded([*inside, *last.inside(i, tap)], lambda: read(x, point), neutral)

    if taps <= MAX_TAPS:
        return Lazy(shape, "float32", unrolled)
    result = unsplit(op, Lazy((*shape, of(taps)), "float32", one_tap, is_view=True), [len(shape)])
    return Lazy(shape, "float32", lambda read, at: read(result, (*at, ZERO)))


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
        for point, inside in _taps(windows, at):
            value = guarded(inside, partial(read, x, point), identity("max", "f32"))
            wins = all_hold(inside) & ((value > best) | apply("ne", value, value) | (place < 0))
            here = position(offset(point[-rank:], contiguous(x.shape[-rank:])))
            best, place = where(wins, value, best), where(wins, here, place)
        return place

    maxima = _pooled("max", x, windows)
    is_small = math.prod(window.taps for window in windows) <= MAX_TAPS
    return [maxima, Lazy(call.shape, "int64", places)] if is_small else [maxima]


def _means(call: Call, windows: list[Window]) -> Lazy:
    require(call.x.kind == "f32", "pooling integers")
    sums = _pooled("sum", call.x, windows)

    def formula(read: Reader, at: Point) -> Expr:
        counts = [window.count(at[window.dim], bool(call["count_include_pad"])) for window in windows]
        if all(count.op == "const" for count in counts) or call["divisor_override"]:
            divisor = float(call["divisor_override"] or math.prod(count.attr for count in counts))
            mean = read(sums, at) / divisor
            return mean if divisor > 0 else mean + 0  # Eager adds it to +0.0.
        return read(sums, at) / reduce(Expr.__mul__, counts)

    return Lazy(call.shape, call.dtype, formula)


def _adaptive_means(rank: int, call: Call) -> Lazy:
    blocks = _blocks(call, rank)
    return call.reducer.mean(*blocks) if blocks else _means(call, _adaptive(call, rank))


def _adaptive_maxima(rank: int, call: Call) -> Sequence[Lazy]:
    if all(n == ONE for n in call.shape[-rank:]):
        return [call.reducer.reduce("max", call.x, range(len(call.shape))[-rank:])]
    return _maxima(call, _adaptive(call, rank))


for _rank in (2, 3):
    OPS[f"max_pool{_rank}d_with_indices"] = partial(lambda n, c: _maxima(c, _sliding(c, c["kernel_size"], n)), _rank)
    OPS[f"avg_pool{_rank}d"] = partial(lambda n, c: _means(c, _sliding(c, c["kernel_size"], n)), _rank)
    OPS[f"_adaptive_avg_pool{_rank}d"] = partial(_adaptive_means, _rank)
    OPS[f"adaptive_max_pool{_rank}d"] = partial(_adaptive_maxima, _rank)


@OPS.register("convolution")
def _depthwise(call: Call) -> Lazy:
    x, weight, bias = call.x, call["weight"], call["bias"]
    require(not call["channels_last"], "a template kernel takes it")
    require(not call["transposed"] and weight.shape[1] == ONE and x.shape[1] == call.shape[1], "not depthwise")
    require(x.kind == "f32" and all(n.constant for n in weight.shape), "not depthwise")
    size = [n.example for n in weight.shape[2:]]
    require(math.prod(size) <= MAX_TAPS, f"a window of more than {MAX_TAPS} elements")
    windows = _sliding(call, size, len(size))

    # Eager's depthwise routines leave padding out, and its general one multiplies it: by an infinite weight, to NaN.
    skips_padding = call["groups"] > 1 and (x.dtype == "float32" or call.device != "cpu")

    def term(read: Reader, point: Point, inside: list[Index], factor: Expr) -> Expr:
        if skips_padding:
            return guarded(inside, lambda: read(x, point) * factor, const(0, "f32"))
        return padded(x, read, point, 0) * factor

    def formula(read: Reader, at: Point) -> Expr:
        taps = zip(_taps(windows, at), itertools.product(*map(range, size)), strict=True)
        terms = [term(read, *place, read(weight, [at[1], ZERO, *map(of, tap)])) for place, tap in taps]
        return reduce(Expr.__add__, [*terms, const(0, "f32") if bias is None else read(bias, [at[1]])])

    return Lazy(call.shape, call.dtype, formula)
