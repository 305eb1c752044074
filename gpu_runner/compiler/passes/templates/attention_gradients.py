"""Builds the nests that compute attention's gradients."""

from collections.abc import Sequence
from dataclasses import replace

from gpu_runner.compiler.ir.attention import STATISTICS, AttentionGradients
from gpu_runner.compiler.ir.expr import KINDS, Buffer, load, make, replace_loads, rewrite, rounded, walk
from gpu_runner.compiler.ir.index import ONE, Var, of
from gpu_runner.compiler.ir.lazy import contiguous
from gpu_runner.compiler.ir.names import Names
from gpu_runner.compiler.ir.nest import Nest, Store
from gpu_runner.compiler.passes.fuse import ExternCall
from gpu_runner.compiler.passes.templates.epilogues import Step, at_offset, flat_offset, reading_order


def with_gradients_nest(
    steps: Sequence[Step], results: set[Buffer], call: ExternCall, template: AttentionGradients
) -> tuple[list[Step], Nest]:
    """Replaces the call, and returns the new steps and its nest. That takes over the stores which only scale, cast or
    rearrange one gradient, so each is written in the layout that its reader wants."""
    changed: dict[int, Step | None] = {}
    stores: list[Store] = []
    for gradient, buffer in zip(template.gradients, call.writes, strict=True):
        axes = template.axes_of(gradient.role)
        offset = flat_offset(axes).substitute({template.axes[1]: template.query_row})
        own = Store(buffer, offset, template.result(gradient.role) * gradient.scale)
        readers = [step for step in steps if buffer in step.reads]
        current = changed.get(id(readers[0]), readers[0]) if len(readers) == 1 else None
        if isinstance(current, Nest) and buffer not in results and (moved := _moved(own, axes, current)):
            rest = tuple(store for store in current.stores if store.buffer not in {new.buffer for new in moved})
            changed[id(readers[0])] = replace(current, stores=rest) if rest else None
            stores += moved
        else:
            stores.append(own)
    changed[id(call)] = nest = Nest(template.axes, (), tuple(stores), template=template)
    return [new for step in steps if (new := changed.get(id(step), step))], nest


def _moved(own: Store, axes: Sequence[Var], reader: Nest) -> list[Store]:
    """Returns the stores of a gradient's reader in terms of the template's variables, or none if it cannot make them.
    They may load nothing else, since the template runs earlier than the reader would."""
    loaded = [{node.attr for node in walk([store.value]) if node.op == "load"} for store in reader.stores]
    stores = [store for store, buffers in zip(reader.stores, loaded, strict=True) if own.buffer in buffers]
    order = reading_order(reader, own.buffer)
    if order is None or any(own.buffer in buffers and len(buffers) > 1 for buffers in loaded):
        return []
    moved = at_offset(own.offset, order)
    place = flat_offset(reader.outer).substitute(moved)
    if place.stride(axes[-1]) != ONE:
        return []
    values = rewrite([store.value for store in stores], moved)
    values = replace_loads(values, own.buffer, rounded(own.value, own.buffer.dtype))
    return [Store(store.buffer, place, value) for store, value in zip(stores, values, strict=True)]


def in_two_kernels(nest: Nest, names: Names) -> list[Nest]:
    """Splits the nest for a GPU, so that no two programs add to one gradient. A program of the first kernel takes a
    block of rows, and one of the second takes a block of keys."""
    template = nest.template
    assert isinstance(template, AttentionGradients)
    of_queries = tuple(store for store in nest.stores if template.result("query") in walk([store.value]))
    of_keys = tuple(store for store in nest.stores if store not in of_queries)
    if not of_keys:
        return [nest]
    rows, stores = template.axes[:2], []
    shape = tuple(v.extent for v in rows)
    for role, dtype in STATISTICS.items():
        buffer = Buffer(names.new(f"softmax_{role}"), dtype, shape, contiguous(shape))
        offset = of(rows[0]) * shape[1] + of(rows[1])
        stores.append(Store(buffer, offset, make("result", KINDS[dtype], indices=tuple(map(of, rows)), attr=role)))
    first = replace(template, gradients=tuple(g for g in template.gradients if g.role == "query"))
    second = replace(
        template,
        gradients=tuple(g for g in template.gradients if g.role != "query"),
        statistics=tuple(load(store.buffer, store.offset) for store in stores),
    )
    return [
        replace(nest, stores=(*of_queries, *stores), template=first),
        replace(nest, stores=of_keys, template=second),
    ]
