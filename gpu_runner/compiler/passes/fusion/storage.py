"""Keeps track of the tensors that are realized: their buffers, their layouts, and the views that those give."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from gpu_runner.compiler.ir.expr import KINDS, Buffer, walk
from gpu_runner.compiler.ir.index import ONE, ZERO, Div, Index, Mod, Var, never_negative, product
from gpu_runner.compiler.ir.lazy import (
    Lazy,
    MustRealizeError,
    Point,
    Reader,
    ShallowReader,
    Shape,
    contiguous,
    copy_of,
    new_point,
    offset,
    strides_in_order,
)
from gpu_runner.compiler.ir.names import Names
from gpu_runner.compiler.ir.templates import View


class Source(NamedTuple):
    """A view's element at `point` is the element of `base` at `at`."""

    point: Point
    base: Lazy
    at: Point


class Storage:
    def __init__(self, names: Names) -> None:
        self._names = names
        self.realized: dict[Lazy, Buffer] = {}
        self.overwrites: dict[Lazy, Buffer] = {}
        """For each tensor that is written over another, what its memory holds beforehand."""
        self.copies: dict[Lazy, Lazy] = {}
        """The copies that fusion has added, each with its original. They have no place in the graph's order."""
        self.updates: dict[Lazy, Lazy] = {}
        """The copies that are written over an input. Each comes with what to realize if its formula cannot be."""
        self.permuted: set[Buffer] = set()
        """The buffers whose axes fusion has put in another order than their own."""

    def buffer_of(self, tensor: Lazy) -> Buffer | None:
        return tensor.buffer or self.realized.get(tensor)

    def realize(self, tensor: Lazy, name: str | None = None, order: Sequence[int] | None = None) -> Buffer:
        """Makes sure that the tensor is written to memory, and returns its buffer. A new buffer has its axes in
        `order`, the outermost first."""
        if found := self.buffer_of(tensor):
            return found
        if tensor.scatter and not tensor.formula:
            return self.overwrite(tensor, self.realize(tensor.scatter.start, name or tensor.name, order))
        dense = contiguous(tensor.shape)
        strides = strides_in_order(tensor.shape, order) if order else dense
        buffer = Buffer(self._names.new(name or tensor.name), tensor.dtype, tensor.shape, strides)
        if strides != dense:
            self.permuted.add(buffer)
        self.realized[tensor] = buffer
        return buffer

    def realize_like(self, tensor: Lazy, model: Lazy | None) -> None:
        """Lays the tensor out so that its nest reads `model`, which is in memory, from front to back."""
        point, variables = new_point(tensor.shape)
        try:
            nodes = walk([Reader(self.realized.get)(tensor, point)]) if model and len(variables) > 1 else []
        except MustRealizeError:
            nodes = []
        for node in nodes:
            if model and node.op == "load" and node.attr is self.buffer_of(model) and node.vars == set(variables):
                steps = [node.indices[0].stride(i.atom) if isinstance(i.atom, Var) else ZERO for i in point]
                if len(known := [abs(step.example) for step in steps if step and not step.vars]) == len(steps):
                    self.realize(tensor, order=_by_step(tensor.shape, known))
                    return
        self.realize(tensor)

    def overwrite(self, tensor: Lazy, before: Buffer) -> Buffer:
        self.overwrites[tensor], self.realized[tensor] = before, replace(before)
        if before in self.permuted:
            self.permuted.add(self.realized[tensor])
        return self.realized[tensor]

    def update(self, before: Buffer, value: Lazy) -> Buffer:
        """Has a nest write `value` over an input."""
        staged = self.copy(value) if self.buffer_of(value) else value
        written = self.copy(staged)
        self.updates[written] = staged
        return self.overwrite(written, before)

    def copy(self, tensor: Lazy) -> Lazy:
        made = copy_of(tensor, tensor.dtype)
        made.name, self.copies[made] = "copied", self.copies.get(tensor, tensor)
        return made

    def source_of(self, tensor: Lazy) -> Source | None:
        """Looks through views, down to a tensor that is computed or is in memory."""
        point, _ = new_point(tensor.shape)
        # A slice of a `cat` may be a view of one part. Failing that, the `cat` is the base.
        readers = (
            ShallowReader(lambda t: t.is_view and t not in self.realized),
            ShallowReader(lambda t: t.base is not None and t not in self.realized),
        )
        for read in readers:
            try:
                value = read(tensor, point)
            except MustRealizeError:
                return None
            if value.op == "element" and value.attr.dtype == tensor.dtype:
                return Source(point, value.attr, value.indices)
        return None

    def view(self, tensor: Lazy, may_realize: bool = False, may_transpose: bool = False) -> View | None:
        """Returns the tensor as a strided view of memory that exists anyway, if it is one.

        With `may_realize`, a tensor that only rearranges another has that one realized, in the layout that makes the
        view contiguous. The nest is the same as the view's own would be, and other readers can then load its result.
        A matmul reads a transposed operand as well, so with `may_transpose` that one's base keeps its own layout.
        """
        if found := self.buffer_of(tensor):
            return View.of(found)
        if not tensor.is_view:
            return View.of(self.realize(tensor)) if may_realize else None
        if not (source := self.source_of(tensor)):
            return None
        if may_realize and may_transpose and _is_transposition(tensor, source):
            self.realize(source.base)
        elif may_realize:
            self._realize_base(source, tensor, contiguous(tensor.shape))
        if not (buffer := self.buffer_of(source.base)):
            return None
        place, axes = offset(source.at, buffer.strides), [i.atom for i in source.point]
        strides = []
        for axis, usual in zip(axes, contiguous(tensor.shape), strict=True):
            step = place.stride(axis) if isinstance(axis, Var) else usual
            if step is None or step.vars or not never_negative(step):
                return None
            strides.append(step)
        return View(buffer, tensor.shape, tuple(strides), place.substitute(dict.fromkeys(place.vars, ZERO)))

    def _realize_base(self, source: Source, tensor: Lazy, strides: Shape, name: str | None = None) -> None:
        if not self.buffer_of(source.base) and (order := _order_for(tensor, source, strides)) is not None:
            self.realize(source.base, name, order)

    def alone(self, tensor: Lazy, taken: Collection[Buffer], name: str, order: Sequence[int] | None = None) -> View:
        """Stores a result densely in `order`, in none of the `taken` buffers, and in no buffer larger than itself."""
        if tensor.dtype not in KINDS or not tensor.example_size:
            return View.of(self.realize(tensor, name))
        wanted = strides_in_order(tensor.shape, order or range(len(tensor.shape)))
        # A permuted result mostly has its base in the shape of the tensors around it, whose nest it can then join.
        if order and not self.buffer_of(tensor) and tensor.is_view and (source := self.source_of(tensor)):
            self._realize_base(source, tensor, wanted, name)
        found = self.view(tensor)
        is_whole = found and found.start == ZERO and product(found.shape) == product(found.buffer.shape)
        if found and is_whole and found.buffer not in taken and has_strides(found, wanted):
            return replace(found, strides=wanted)
        return View.of(self.realize(self.copy(tensor) if self.buffer_of(tensor) else tensor, name, order))


def has_strides(view: View, strides: Shape) -> bool:
    return all(n == ONE or a == b for n, a, b in zip(view.shape, view.strides, strides, strict=True))


def _is_transposition(tensor: Lazy, source: Source) -> bool:
    """Returns whether a view has all of its base in order, but for its own last two axes."""
    if (rank := len(tensor.shape)) < 2 or product(tensor.shape) != product(source.base.shape):
        return False
    turned = strides_in_order(tensor.shape, [*range(rank - 2), rank - 1, rank - 2])
    return offset(source.at, contiguous(source.base.shape)) == offset(source.point, turned)


def _by_step(shape: Shape, steps: Sequence[float]) -> tuple[int, ...]:
    """Orders axes from the longest step to the shortest. Those of length 1 stay where they are."""
    long = iter(sorted((axis for axis, n in enumerate(shape) if n != ONE), key=lambda axis: -steps[axis]))
    return tuple(axis if n == ONE else next(long) for axis, n in enumerate(shape))


def _order_for(tensor: Lazy, source: Source, dense: Shape) -> tuple[int, ...] | None:
    """Finds the layout of a view's base in which the view has the strides `dense`, and covers all of it."""
    shape = source.base.shape
    if product(shape) != product(tensor.shape):
        return None
    steps: Mapping[object, int] = {i.atom: step.example for i, step in zip(source.point, dense, strict=True)}

    def first_change(index: Index) -> float:
        """Returns how far along the view the index first changes."""
        changes = [math.inf]
        for atom in (atom for monomial, _ in index.terms for atom in monomial):
            if isinstance(atom, Div | Mod):
                changes.append(first_change(atom.num) * (atom.den.example if isinstance(atom, Div) else 1))
            elif atom in steps:
                changes.append(steps[atom])
        return min(changes)

    order = _by_step(shape, [first_change(index) for index in source.at])
    return order if offset(source.at, strides_in_order(shape, order)) == offset(source.point, dense) else None
