"""Lazy tensors, which are formulas: asking for an element builds its expression, so fusion is the default.

A tensor is realized when it is written to memory instead, for its readers to load.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from gpu_runner.compiler.ir.expr import KINDS, Buffer, Expr, Kind, const, load, make
from gpu_runner.compiler.ir.index import ONE, ZERO, Index, Var, of, product, total

Shape = tuple[Index, ...]
Point = tuple[Index, ...]
_serials = itertools.count()
MAX_DEPTH = 60
MAX_POINTS = 64


class UnsupportedError(Exception):
    """This use of an operator has no lowering, so PyTorch will run it."""


class MustRealizeError(Exception):
    """Fusing this tensor into its readers would be wrong or wasteful: it has to be written to memory."""

    def __init__(self, tensor: Lazy) -> None:
        self.tensor = tensor


@dataclass(frozen=True)
class Scatter:
    """A tensor that is `base`, with each element of `values` written or added at the position that `place` gives."""

    base: Lazy
    values: Lazy
    place: Place
    adds: bool
    start: Lazy
    """The copy of `base` that is written to, unless `base` itself can be."""
    keeps_max: bool = False
    """Whether an element keeps the largest of the integers that it is given. Only lowerings for a GPU ask for that."""


@dataclass(frozen=True)
class Lookups:
    """The positions that a tensor's elements take from data, and the bounds check of them all."""

    place: Place
    check: Lazy


@dataclass(frozen=True)
class ColumnSums:
    """Says that a tensor holds the sums down the columns of `terms`, for each block of `block_rows` rows. The first
    axis of `terms` counts its rows. The tensor is only added up, so any other division into blocks would do too."""

    terms: Lazy
    block_rows: int


@dataclass(eq=False)
class Lazy:
    shape: Shape
    dtype: str
    formula: Callable[[Reader, Point], Expr] | None = None
    buffer: Buffer | None = None
    """A tensor has this if it is in memory whatever fusion decides: an input, or an extern call's result."""
    scan_dim: int | None = None
    scan_op: str = ""
    """If set, the tensor is the running sum, prod, max, min or logaddexp of `formula` along `scan_dim`."""
    scatter: Scatter | None = None
    """If the tensor has no `formula` as well, it must be realized this way."""
    lookups: Lookups | None = None
    column_sums: ColumnSums | None = None
    is_stage: bool = False
    """Whether it must be realized, because loading it is cheaper than computing it again."""
    per_chunk: bool = False
    """Whether it is the first stage of a split reduction. `combines_chunks` marks the second."""
    combines_chunks: bool = False
    is_view: bool = False
    base: Lazy | None = None
    """The tensor that it is a view of, if its every element is one of that tensor's."""
    is_constant: bool = False
    """Whether it depends on no input and no dynamic size."""
    name: str = "partial"
    serial: int = field(default_factory=_serials.__next__)

    @property
    def kind(self) -> Kind:
        return KINDS[self.dtype]

    @cached_property
    def example_size(self) -> int:
        return math.prod(n.example for n in self.shape)


class Reader:
    """Builds expressions for one loop nest, loading the tensors in `stored` and inlining the others."""

    def __init__(self, stored: Callable[[Lazy], Buffer | None]) -> None:
        self.stored = stored
        self.inlined: dict[Lazy, dict[Point, Expr]] = {}
        self._depth = 0

    def __call__(self, tensor: Lazy, point: Sequence[Index]) -> Expr:
        point = tuple(ZERO if n == ONE else i for i, n in zip(point, tensor.shape, strict=True))
        if buffer := tensor.buffer or self.stored(tensor):
            return load(buffer, offset(point, buffer.strides))
        if not tensor.formula:
            raise MustRealizeError(tensor)
        known = self.inlined.setdefault(tensor, {})
        if point not in known:
            if self._depth > MAX_DEPTH or (len(known) > MAX_POINTS and not tensor.is_view):
                raise MustRealizeError(tensor)
            self._depth += 1
            known[point] = tensor.formula(self, point)
            self._depth -= 1
        return known[point]

    def broadcast(self, tensor: Lazy, point: Point) -> Expr:
        return self(tensor, point[len(point) - len(tensor.shape) :])


class ShallowReader(Reader):
    """Inlines only the tensors that `opens` accepts. An element of any other is an `element`, whose `attr` is the
    tensor and whose `indices` are the point."""

    def __init__(self, opens: Callable[[Lazy], bool]) -> None:
        super().__init__(lambda _: None)
        self._opens = opens

    def __call__(self, tensor: Lazy, point: Sequence[Index]) -> Expr:
        if self._opens(tensor):
            return super().__call__(tensor, point)
        at = tuple(ZERO if n == ONE else i for i, n in zip(point, tensor.shape, strict=True))
        return make("element", tensor.kind, indices=at, attr=tensor)


Place = Callable[[Reader, Point], Point]


def offset(point: Sequence[Index], strides: Sequence[Index]) -> Index:
    return total(i * s for i, s in zip(point, strides, strict=True))


def contiguous(shape: Sequence[Index]) -> Shape:
    strides = [ONE] * len(shape)
    for d in reversed(range(len(shape) - 1)):
        strides[d] = strides[d + 1] * shape[d + 1]
    return tuple(strides)


def strides_in_order(shape: Sequence[Index], order: Sequence[int]) -> Shape:
    """Returns the strides of a dense tensor whose axes lie in this order, the outermost first."""
    strides = dict(zip(order, contiguous([shape[axis] for axis in order]), strict=True))
    return tuple(strides[axis] for axis in range(len(shape)))


def unflatten(flat: Index, shape: Sequence[Index]) -> Point:
    """Returns the point at a row-major offset. `flat` is in range, so the first coordinate needs no remainder."""
    leading = next((d for d, n in enumerate(shape) if n != ONE), len(shape))
    steps = enumerate(zip(shape, contiguous(shape), strict=True))
    return tuple(ZERO if n == ONE else flat // s if d == leading else flat // s % n for d, (n, s) in steps)


def new_var(extent: Index) -> Var:
    return Var(f"v{next(_serials):09}", extent)


def new_point(shape: Sequence[Index]) -> tuple[Point, tuple[Var, ...]]:
    """Returns a point that ranges over `shape`, and its variables. Dimensions of size 1 get none."""
    point = tuple(ZERO if n == ONE else of(new_var(n)) for n in shape)
    return point, tuple(i.atom for i in point if isinstance(i.atom, Var))


def put(point: Sequence[Index], dim: int, *coordinates: Index) -> Point:
    """Replaces one coordinate of `point` with any number of others."""
    return (*point[:dim], *coordinates, *point[dim + 1 :])


def view(x: Lazy, shape: Sequence[Index], source: Callable[[Point], Sequence[Index]]) -> Lazy:
    return Lazy(tuple(shape), x.dtype, lambda read, at: read(x, source(at)), is_view=True, base=x)


def copy_of(x: Lazy, dtype: str) -> Lazy:
    return Lazy(x.shape, dtype, lambda read, at: read(x, at))


def number(value: float | Expr) -> Lazy:
    element = value if isinstance(value, Expr) else const(value, "f32")
    return Lazy((), "float32", lambda *_: element, is_view=True)


def reshape(x: Lazy, shape: Sequence[Index]) -> Lazy:
    if tuple(shape) == x.shape:
        return x
    runs = _matching_runs(shape, x.shape)

    def source(at: Point) -> Point:
        found: dict[int, Index] = {}
        for mine, theirs in runs:
            flat = offset([at[d] for d in mine], contiguous([shape[d] for d in mine])) if mine[1:] else at[mine[0]]
            found |= zip(theirs, unflatten(flat, [x.shape[d] for d in theirs]), strict=True)
        return tuple(found.get(d, ZERO) for d in range(len(x.shape)))

    return view(x, shape, source)


def _matching_runs(a: Sequence[Index], b: Sequence[Index]) -> list[tuple[list[int], list[int]]]:
    """Pairs the shortest runs of axes that hold the same elements. A reshape then leaves the other axes alone, which
    dividing by a size such as `n + 1` would not be seen to do."""
    mine, theirs = ([d for d, n in enumerate(shape) if n != ONE] for shape in (a, b))
    runs, i, j = [], 1, 1
    while i < len(mine) and j < len(theirs):
        left, right = product(a[d] for d in mine[:i]), product(b[d] for d in theirs[:j])
        if left == right:
            runs.append((mine[:i], theirs[:j]))
            mine, theirs, i, j = mine[i:], theirs[j:], 1, 1
        elif left.example < right.example:
            i += 1
        else:
            j += 1
    return [*runs, (mine, theirs)] if mine and theirs else runs


def broadcast_shape(*tensors: Lazy) -> Shape:
    rank = max(len(t.shape) for t in tensors)
    padded = zip(*((ONE,) * (rank - len(t.shape)) + t.shape for t in tensors), strict=True)
    return tuple(next((n for n in sizes if n != ONE), ONE) for sizes in padded)


def pointwise(formula: Callable[..., Expr], *tensors: Lazy, dtype: str = "float32") -> Lazy:
    """Applies `formula` to the elements of broadcast tensors."""
    shape = broadcast_shape(*tensors)
    return Lazy(shape, dtype, lambda read, at: formula(*(read.broadcast(t, at) for t in tensors)))


def are_same(a: Lazy, b: Lazy) -> bool:
    """Returns whether two tensors are the same view of one tensor."""
    if a is b or (a.shape, a.dtype) != (b.shape, b.dtype) or a.dtype not in KINDS:
        return a is b
    point, read = new_point(a.shape)[0], ShallowReader(lambda tensor: tensor.is_view)
    try:
        return read(a, point) is read(b, point)
    except MustRealizeError:
        return False
