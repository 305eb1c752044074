"""Operators that read at positions given by a tensor, and their bounds checks."""

from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

from gpu_runner.compiler.ir.expr import Expr, apply, cast, make, position, where
from gpu_runner.compiler.ir.index import ONE, Index, Lookup, below, of
from gpu_runner.compiler.ir.lazy import (
    Lazy,
    Lookups,
    Place,
    Point,
    Reader,
    ShallowReader,
    Shape,
    broadcast_shape,
    new_point,
    pointwise,
    put,
    reshape,
)
from gpu_runner.compiler.lowering.ops.call import Call, Table, require

OPS = Table()


def _bounds_checked(value: Expr, extent: Index) -> Expr:
    return make("bounds_check", "i64", (cast(value, "i64"),), (extent,))


def lookup(value: Expr, extent: Index, wrap: bool = False) -> Index:
    if value.op == "position" and below(value.indices[0], extent):
        return value.indices[0]
    value = cast(value, "i64")
    if wrap:
        value = where(value < 0, value + position(extent), value)
    return of(Lookup(_bounds_checked(value, extent), extent))


def _any_outside(call: Call, indices: Lazy, extent: Index, wrap: bool) -> Lazy:
    def is_outside(value: Expr) -> Expr:
        value, limit = cast(value, "i64"), position(extent)
        return cast((value < (-limit if wrap else 0)) | apply("ge", value, limit), "i32")

    flags = pointwise(is_outside, indices, dtype="int32")
    return reshape(call.reducer.reduce("max", flags, range(len(flags.shape))), ())


def _is_in_range(indices: Lazy, extent: Index) -> bool:
    """Constant indices are, since eager has already run with them. So is an `arange` that ends in time."""
    if indices.is_constant and extent.constant is not None:
        return True
    value = ShallowReader(lambda tensor: tensor.is_view)(indices, new_point(indices.shape)[0])
    return value.op == "position" and below(value.indices[0], extent)


def checked(call: Call, place: Place, *bounds: tuple[Lazy, Index], wrap: bool = False) -> Lookups | None:
    """Adds a bounds check of each index tensor that `place` reads.

    A fused nest looks up only the indices that its readers need, and eager raises for any of them. So the check is a
    tensor of its own.
    """
    varying = [(indices, extent) for indices, extent in bounds if not _is_in_range(indices, extent)]
    if not (flags := [_any_outside(call, indices, extent, wrap) for indices, extent in varying]):
        return None
    check = pointwise(lambda *found: _bounds_checked(reduce(or_, found), ONE), *flags, dtype="int64")
    check.name = "bounds_check"
    call.checks.append(check)
    return Lookups(place, check)


def _gathered(call: Call, source: Place, *bounds: tuple[Lazy, Index], wrap: bool = False) -> Lazy:
    lookups = checked(call, source, *bounds, wrap=wrap)
    return Lazy(call.shape, call.x.dtype, lambda read, at: read(call.x, source(read, at)), lookups=lookups)


@OPS.register("gather")
def _gather(call: Call) -> Lazy:
    call = call.at_least_1d()
    dim, chosen = call.dim(), call["index"]
    extent = call.x.shape[dim]
    return _gathered(call, lambda read, at: put(at, dim, lookup(read(chosen, at), extent)), (chosen, extent))


@OPS.register("index_select")
def _index_select(call: Call) -> Lazy:
    call = call.at_least_1d()
    dim = call.dim()
    chosen, extent = reshape(call["index"], [call.shape[dim]]), call.x.shape[dim]
    return _gathered(
        call, lambda read, at: put(at, dim, lookup(read(chosen, [at[dim]]), extent)), (call["index"], extent)
    )


@OPS.register("embedding")
def _embedding(call: Call) -> Lazy:
    rows, extent = call["indices"], call.x.shape[0]
    return _gathered(call, lambda read, at: (lookup(read(rows, at[:-1]), extent), at[-1]), (rows, extent))


class Indexing(NamedTuple):
    """The elements that `x[indices]` stands for."""

    shape: Shape
    place: Place
    bounds: list[tuple[Lazy, Index]]


def indexing(x: Lazy, indices: Sequence[Lazy | None]) -> Indexing:
    chosen = {d: t for d, t in enumerate(indices) if t is not None}
    require(chosen and all(t.dtype not in ("bool", "uint8") for t in chosen.values()), "indexing with a mask")
    shared, whole = broadcast_shape(*chosen.values()), [n for d, n in enumerate(x.shape) if d not in chosen]
    # As in NumPy: adjacent index tensors keep their place in the result, scattered ones move to the front.
    first = min(chosen) if max(chosen) - min(chosen) + 1 == len(chosen) else 0
    last = first + len(shared)

    def place(read: Reader, at: Point) -> Point:
        rest = iter(at[:first] + at[last:])
        return tuple(
            lookup(read.broadcast(chosen[d], at[first:last]), n, wrap=True) if d in chosen else next(rest)
            for d, n in enumerate(x.shape)
        )

    return Indexing((*whole[:first], *shared, *whole[first:]), place, [(t, x.shape[d]) for d, t in chosen.items()])


@OPS.register("index")
def _index(call: Call) -> Lazy:
    found = indexing(call.x, call["indices"])
    return _gathered(call, found.place, *found.bounds, wrap=True)
