"""Operators that write some elements of a tensor, and leave the rest as they were."""

import itertools
from dataclasses import replace
from typing import Any

from gpu_runner.compiler.ir.expr import HALVES, KINDS, Expr, guarded, rounded
from gpu_runner.compiler.ir.index import ONE, Index, never_negative
from gpu_runner.compiler.ir.lazy import (
    Lazy,
    Place,
    Point,
    Reader,
    Scatter,
    Shape,
    are_same,
    copy_of,
    put,
    reshape,
    view,
)
from gpu_runner.compiler.lowering.ops.call import Call, Table, require
from gpu_runner.compiler.lowering.ops.collisions import Terms, accumulated, as_formula
from gpu_runner.compiler.lowering.ops.elementwise import converted, element
from gpu_runner.compiler.lowering.ops.gathers import checked, indexing, lookup
from gpu_runner.compiler.lowering.ops.indexing import narrow, start_of

OPS = Table()
_ADDED = ("float32", *HALVES, "int32", "int64")
"""A GPU adds these atomically."""
_UNTIED = "sizes that must agree, but that the graph lets vary apart"


def _values(call: Call, shape: Shape, source: Any, factor: float = 1) -> Lazy:
    """Broadcasts a tensor or a number to `shape`. A tensor may have further axes of length 1 in front."""
    if isinstance(source, Lazy):
        sizes = zip(reversed(source.shape), itertools.chain(reversed(shape), itertools.repeat(ONE)), strict=False)
        require(all(own in (ONE, wanted) for own, wanted in sizes), _UNTIED)
        source = reshape(source, source.shape[max(len(source.shape) - len(shape), 0) :])

    def formula(read: Reader, at: Point) -> Expr:
        value = rounded(element(source, KINDS[call.dtype], read, at), call.dtype)
        return value if factor == 1 else value * factor

    return Lazy(shape, call.dtype, formula, is_view=True, name="values")


def _scattered(
    call: Call,
    values: Lazy,
    place: Place,
    *bounds: tuple[Lazy, Index],
    adds: bool = False,
    wrap: bool = False,
    is_deterministic: bool = False,
) -> Lazy:
    require(not adds or call.dtype in _ADDED, f"accumulating in {call.dtype}")
    lookups, terms = checked(call, place, *bounds, wrap=wrap), Terms(call.x, values, place)
    if result := as_formula(terms, adds):
        return result
    if is_deterministic and adds and values.kind == "f32" and (result := accumulated(terms, call.reducer, call.device)):
        return result
    values.lookups = lookups
    return Lazy(call.shape, call.dtype, scatter=Scatter(call.x, values, place, adds, copy_of(call.x, call.dtype)))


def _along(call: Call, source: str, adds: bool = False, wrap: bool = False) -> Lazy:
    """Writes the slices along `dim` that a list of indices names."""
    call = call.at_least_1d()
    dim, chosen = call.dim(), call["index"]
    extent, alpha = call.shape[dim], call.args.get("alpha", 1)
    require(not isinstance(alpha, Index), "a factor that depends on a size")
    values = _values(call, put(call.shape, dim, *chosen.shape), call[source], alpha)

    def place(read: Reader, at: Point) -> Point:
        return put(at, dim, lookup(read(chosen, [at[dim]]), extent, wrap))

    return _scattered(call, values, place, (call["index"], extent), adds=adds, wrap=wrap)


OPS["index_copy"] = lambda call: _along(call, "source")
OPS["index_add"] = lambda call: _along(call, "source", adds=True)
OPS["index_fill"] = lambda call: _along(call, "value", wrap=True)


def _scatter(call: Call, adds: bool) -> Lazy:
    call = call.at_least_1d()
    dim, chosen, source = call.dim(), call["index"], call.args.get("src", call["value"])
    extent = call.shape[dim]
    longer = [put(call.shape, dim, chosen.shape[dim]), *([source.shape] if isinstance(source, Lazy) else [])]
    require(all(never_negative(a - b) for shape in longer for a, b in zip(shape, chosen.shape, strict=True)), _UNTIED)
    if isinstance(source, Lazy):
        source = view(source, chosen.shape, lambda at: at)

    def place(read: Reader, at: Point) -> Point:
        return put(at, dim, lookup(read(chosen, at), extent))

    return _scattered(call, _values(call, chosen.shape, source), place, (chosen, extent), adds=adds)


@OPS.register("scatter", "scatter_reduce")
def _scatter_or_reduce(call: Call) -> Lazy:
    is_plain = call["reduce"] in (None, "add", "sum") and call["include_self"] is not False
    require(is_plain, "a reduction other than a sum that includes the old values")
    return _scatter(call, adds=call["reduce"] is not None)


OPS["scatter_add"] = lambda call: _scatter(call, adds=True)


@OPS.register("index_put")
def _index_put(call: Call) -> Lazy:
    """On a GPU, this is the one scatter whose sums eager makes deterministic."""
    found = indexing(call.x, call["indices"])
    values = _values(call, found.shape, call["values"])
    return _scattered(
        call, values, found.place, *found.bounds, adds=call["accumulate"], wrap=True, is_deterministic=True
    )


def _assigned(call: Call, first: Index, length: Index, step: int = 1) -> Lazy:
    """Assigns to a slice. The result is a formula, and also a scatter, for when the tensor is updated in place."""
    dim, source = call.dim(), converted(call["src"], call.dtype)
    require(source.shape in (put(call.shape, dim, length), put(call.shape, dim)), _UNTIED)
    wide = reshape(source, put(call.shape, dim, length))

    def formula(read: Reader, at: Point) -> Expr:
        # Whole steps are added, since only what is never negative can be divided.
        ahead = at[dim] + first * (step - 1)
        inner = ahead // step - first
        inside = [inner, length - 1 - inner, -(ahead % step)]
        return guarded(inside, lambda: read(wide, put(at, dim, inner)), read(call.x, at))

    # `x[2].index_copy_(...)` scatters into a slice of `x`, and then assigns that slice.
    own, before = source.scatter, reshape(narrow(call.x, dim, first, length, step), source.shape)
    if not own or not are_same(own.base, before):
        own = Scatter(before, _values(call, source.shape, source), lambda _, at: at, False, before)

    def place(read: Reader, at: Point) -> Point:
        inner = own.place(read, at)
        if len(inner) < len(call.shape):
            return (*inner[:dim], first, *inner[dim:])
        return put(inner, dim, first + inner[dim] * step)

    return Lazy(call.shape, call.dtype, formula, scatter=replace(own, base=call.x, place=place))


@OPS.register("slice_scatter")
def _slice_scatter(call: Call) -> Lazy:
    require(isinstance(call["step"], int), "a step that depends on a size")
    dim = call.dim()
    return _assigned(call, start_of(call["start"], call.shape[dim]), call["src"].shape[dim], call["step"])


@OPS.register("diagonal_scatter")
def _diagonal_scatter(call: Call) -> Lazy:
    first, second, source = call.dim("dim1"), call.dim("dim2"), converted(call["src"], call.dtype)

    def formula(read: Reader, at: Point) -> Expr:
        apart, along = at[second] - at[first] - call["offset"], at[first if call["offset"] >= 0 else second]
        rest = [i for axis, i in enumerate(at) if axis not in (first, second)]
        return guarded([apart, -apart], lambda: read(source, [*rest, along]), read(call.x, at))

    return Lazy(call.shape, call.dtype, formula)


@OPS.register("select_scatter")
def _select_scatter(call: Call) -> Lazy:
    return _assigned(call, start_of(call["index"], call.shape[call.dim()]), ONE)
