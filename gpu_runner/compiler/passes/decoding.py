"""Reshapes a GPU's flash attention for decoding, where a few rows of queries meet many keys."""

from dataclasses import replace

from gpu_runner.compiler.ir.attention import FlashAttention
from gpu_runner.compiler.ir.expr import Buffer, Expr, apply, exp, load, make, replace_loads, rewrite, where
from gpu_runner.compiler.ir.index import ONE, ZERO, Index, Var, of
from gpu_runner.compiler.ir.lazy import contiguous, offset
from gpu_runner.compiler.ir.names import Names
from gpu_runner.compiler.ir.nest import Nest, Store
from gpu_runner.compiler.ir.templates import result_of

FEW_ROWS = 64
"""Up to this many rows fit one block, so each matrix gives the GPU only one program."""
ENOUGH_PROGRAMS = 256
SHORTEST_PART, MOST_PARTS = 256, 64


def for_decoding(nest: Nest, names: Names) -> list[Nest]:
    """Returns the nests that replace one. With many rows, that is the nest itself."""
    if not isinstance(nest.template, FlashAttention) or nest.outer[1].extent.example > FEW_ROWS:
        return [nest]
    keys, nest = nest.template.place.extent.example, _with_groups_as_rows(nest)
    programs = nest.outer[0].extent.example * -(-nest.outer[1].extent.example // FEW_ROWS)
    parts = min(ENOUGH_PROGRAMS // programs, keys // SHORTEST_PART, MOST_PARTS)
    return _split(nest, parts, names) if parts > 1 else [nest]


def _with_groups_as_rows(nest: Nest) -> Nest:
    """Stacks the rows of the heads that share their keys and values, so that one program reads those for all."""
    flash, (matrix, row, column) = nest.template, nest.outer
    assert isinstance(flash, FlashAttention) and nest.total
    if (group := flash.group(matrix)) == ONE:
        return nest
    shared, member = Var(matrix.name, matrix.extent // group), Var("member", group)
    stacked = Var(row.name, group * row.extent)
    split = {matrix: (ZERO if shared.extent == ONE else of(shared)) * group + of(member)}
    rows = {member: of(stacked) // row.extent, row: of(stacked) % row.extent}
    total, *values = rewrite(rewrite([nest.total, *(store.value for store in nest.stores)], split), rows)
    stores = (
        Store(store.buffer, store.offset.substitute(split).substitute(rows), value)
        for store, value in zip(nest.stores, values, strict=True)
    )
    return Nest((shared, stacked, column), (), tuple(stores), template=flash.moved(split).moved(rows), total=total)


def _split(nest: Nest, parts: int, names: Names) -> list[Nest]:
    """Gives each part of the keys a program, and has a second nest combine the parts and run the epilogue."""
    flash, (matrix, row, column), part = nest.template, nest.outer, Var("part", of(parts))
    assert isinstance(flash, FlashAttention) and nest.total
    stores = []
    for role, axes in (("total", (part, column)), ("max", (part,)), ("sum", (part,))):
        point, shape = [of(v) for v in (matrix, row, *axes)], tuple(v.extent for v in (matrix, row, *axes))
        buffer = Buffer(names.new(f"partial_{role}"), "float32", shape, contiguous(shape))
        stores.append(Store(buffer, offset(point, buffer.strides), result_of(role, *point)))

    over = Var("j", part.extent)
    moved: dict[Var, Index] = {
        v: ZERO if v.extent == ONE else of(Var(f"i{k}", v.extent)) for k, v in enumerate(nest.outer)
    }
    totals, maxima, sums = (load(s.buffer, s.offset.substitute(moved | {part: of(over)})) for s in stores)

    def reduced(op: str, terms: Expr) -> Expr:
        return make("reduce", "f32", (terms,), attr=op, over=(over,))

    shares = exp((maxima - reduced("safe_max", maxima)) * flash.factor)
    divisor = reduced("sum", sums * shares)
    divisor = where(apply("eq", divisor, 0), 1, divisor) if flash.is_safe else divisor
    values = rewrite([store.value for store in nest.stores], moved)
    values = replace_loads(values, nest.total.attr, reduced("sum", totals * shares) / divisor)
    final = (Store(s.buffer, s.offset.substitute(moved), value) for s, value in zip(nest.stores, values, strict=True))
    combining = Nest(tuple(i.atom for i in moved.values() if isinstance(i.atom, Var)), (), tuple(final))
    combining.check()
    return [Nest(nest.outer, (), tuple(stores), template=replace(flash, part=part)), combining]
