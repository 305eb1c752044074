"""The geometry of sliding windows. A small window is unrolled into a formula; a large one goes axis by axis."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from gpu_runner.compiler.ir.expr import KINDS, Expr, all_hold, apply, const, guarded, identity, position, where
from gpu_runner.compiler.ir.index import ONE, ZERO, Index, of
from gpu_runner.compiler.ir.lazy import Lazy, Point, Reader, Shape, put, reshape
from gpu_runner.compiler.lowering.ops.call import Call, per_axis, require
from gpu_runner.compiler.lowering.reduce import COMBINE, unsplit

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


@dataclass(frozen=True, kw_only=True)
class Cover(Window):
    """The positions of `window` that may hold one input element. A gradient gathers from these, so it needs no atomics.
    Its `size` is the window's `out`, and the other way round."""

    window: Window

    @staticmethod
    def of(window: Window) -> "Cover":
        reach = (window.taps - 1) * window.dilation + 1
        count = window.taps if window.step == 1 else -(-reach // window.step)
        return Cover(window.dim, window.out, window.size, count, 1, window=window)

    def source(self, i: Index, tap: Index | int) -> Index:
        own = self.window
        return (i + own.padding) // own.step - of(tap) * (own.dilation if own.step == 1 else 1)

    def distance(self, i: Index, tap: Index | int) -> Index:
        """Returns how far the element is from the start of that window."""
        own = self.window
        return (i + own.padding) % own.step + of(tap) * (own.dilation if own.step == 1 else own.step)

    def inside(self, i: Index, tap: Index | int) -> list[Index]:
        own, source, distance = self.window, self.source(i, tap), self.distance(i, tap)
        return [source, self.size - 1 - source, (own.taps - 1) * own.dilation - distance, -(distance % own.dilation)]


def sliding(call: Call, size: Sequence[int], rank: int, image: Shape, result: Shape) -> list[Window]:
    given = size, call["stride"] or size, call["padding"], call["dilation"] or [1]
    settings = [per_axis(values, rank) for values in given]
    require(all(isinstance(n, int) for values in settings for n in values), "a window that depends on a size")
    dims = range(1, 1 + rank) if call["channels_last"] else range(len(image) - rank, len(image))
    return [Window(d, image[d], result[d], *rest) for d, *rest in zip(dims, *settings, strict=True)]


def adaptive(rank: int, image: Shape, result: Shape) -> list[Window]:
    windows = []
    for dim in range(len(image) - rank, len(image)):
        if image[dim] == ONE:
            windows.append(Window(dim, ONE, result[dim], taps=1, step=0))
            continue
        size, out = image[dim].constant, result[dim].constant
        require(size and out, "adaptive windows of a dynamic size")
        assert size and out
        taps = max(-(-(i + 1) * size // out) - i * size // out for i in range(out))
        windows.append(Window(dim, of(size), of(out), taps, -(-size // out), is_adaptive=size % out > 0))
    return windows


def taps_of(windows: Sequence[Window], at: Point) -> Iterator[tuple[Point, list[Index]]]:
    """Yields where each tap of an output element falls, and the conditions for that to be inside the input."""
    for taps in itertools.product(*(range(window.taps) for window in windows)):
        point, inside = at, []
        for window, tap in zip(windows, taps, strict=True):
            point = put(point, window.dim, window.source(at[window.dim], tap))
            inside += window.inside(at[window.dim], tap)
        yield point, inside


def pooled(op: str, x: Lazy, windows: Sequence[Window]) -> Lazy:
    *leading, last = windows
    taps = tap_count(windows)
    # The leading axes are pooled with whole vectors, which leaves less for a long step to gather.
    if taps > last.taps and (taps > MAX_TAPS or last.step > 2):
        x, windows, taps = pooled(op, x, leading), [last], last.taps
        x.is_stage = True
    shape = x.shape
    for window in windows:
        shape = put(shape, window.dim, window.out)
    neutral = identity(op, "f32")

    def unrolled(read: Reader, at: Point) -> Expr:
        terms = (guarded(inside, partial(read, x, point), neutral) for point, inside in taps_of(windows, at))
        total = reduce(partial(apply, COMBINE[op]), terms)
        return total + 0 if op == "sum" else total  # Eager's sums start from +0.0.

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


def looped(
    op: str, shape: Shape, windows: Sequence[Window], term: Callable[[Reader, Point, Point], Expr], dtype: str
) -> Lazy:
    """Reduces in a loop over the taps. `term` gets an element of the result, and where one of its taps falls."""
    rank = len(shape)

    def one_tap(read: Reader, both: Point) -> Expr:
        at = point = both[:rank]
        inside = []
        for window, tap in zip(windows, both[rank:], strict=True):
            point = put(point, window.dim, window.source(at[window.dim], tap))
            inside += window.inside(at[window.dim], tap)
        return guarded(inside, partial(term, read, at, point), identity(op, KINDS[dtype]))

    terms = Lazy((*shape, *(of(window.taps) for window in windows)), dtype, one_tap, is_view=True)
    return reshape(unsplit(op, terms, range(rank, len(terms.shape))), shape)


def tap_count(windows: Sequence[Window]) -> int:
    return math.prod(window.taps for window in windows)


def gathered(call: Call, covers: Sequence[Window], gradient: Lazy) -> Lazy:
    """On a CPU, strided rows are fast only in a pointwise nest, which takes them by phases."""
    last = covers[-1]
    is_strided = isinstance(last, Cover) and last.window.step > 1 and last.dim == len(call.shape) - 1
    gradient.is_stage = is_strided and call.device == "cpu"
    return gradient


def covering(covers: Sequence[Cover], at: Point) -> Iterator[tuple[Point, list[Index], list[Index]]]:
    """Yields what `taps_of` does, and which of its taps each window has at the element, along each axis."""
    choices = itertools.product(*(range(cover.taps) for cover in covers))
    for (point, inside), choice in zip(taps_of(covers, at), choices, strict=True):
        pairs = zip(covers, choice, strict=True)
        yield point, inside, [cover.distance(at[cover.dim], k) // cover.window.dilation for cover, k in pairs]
