"""Replaces attention with template kernels."""

from collections.abc import Collection
from dataclasses import replace
from typing import Literal

from agent_runtime.contracts.schedule import RIVALLED, SDPA
from gpu_runner.compiler.ir.attention import Attention
from gpu_runner.compiler.ir.expr import Buffer, load, replace_loads, rewrite, rounded
from gpu_runner.compiler.ir.index import ONE, ZERO, of
from gpu_runner.compiler.ir.lazy import Shape, contiguous
from gpu_runner.compiler.ir.names import Names
from gpu_runner.compiler.ir.nest import Nest, Store, size
from gpu_runner.compiler.ir.templates import (
    Matmul,
    View,
)
from gpu_runner.compiler.lowering.nodes import op_of
from gpu_runner.compiler.passes.attention import library_attention
from gpu_runner.compiler.passes.decoding import for_decoding
from gpu_runner.compiler.passes.fuse import ExternCall, Program
from gpu_runner.compiler.passes.templates.epilogues import (
    Step,
    at_offset,
    flat_offset,
    fused_nest,
    loads_of,
    reading_order,
    result_view,
    sole_reader,
)


def with_flash_attention(program: Program, sdpa: Literal["library", "own", "faster"]) -> Program:
    """Replaces the calls that `with_attention_nodes` made. `sdpa` says what runs `scaled_dot_product_attention`."""
    steps = list(program.steps)
    names = Names(b.name for b in (*program.inputs, *(b for step in steps for b in step.writes)))
    for call in [step for step in steps if isinstance(step, ExternCall)]:
        is_sdpa = op_of(call.node) == SDPA
        if "written_out" in call.args:
            flash = call.args["written_out"].template(call.args["operands"])
        elif not (is_sdpa and sdpa != "library" and (flash := library_attention(call.args, result_view(call).shape))):
            continue
        at, nest = steps.index(call), sole_reader(call, steps, program.results)
        if is_sdpa and sdpa == "faster":
            rival = for_decoding(fused_nest(call, replace(flash, is_rival=True), None), names)
            steps[at] = replace(call, rival=tuple(rival), why=call.why.model_copy(update={"reason": RIVALLED}))
        elif nest and reading_order(nest, call.writes[0]) is not None:
            later = steps.index(nest)
            steps[at : later + 1] = [*steps[at + 1 : later], *for_decoding(fused_nest(call, flash, nest), names)]
        else:
            steps[at : at + 1] = for_decoding(fused_nest(call, flash, None), names)
    return replace(program, steps=steps, variants=tuple(with_flash_attention(v, sdpa) for v in program.variants))


def with_attention(steps: list[Step], results: set[Buffer], kinds: Collection[type]) -> list[Step]:
    while Attention in kinds and (shorter := _with_attention(steps, results)):
        steps = shorter
    return steps


def _with_attention(steps: list[Step], results: set[Buffer]) -> list[Step] | None:
    """Fuses one chain of a matmul, a nest over its rows and a second matmul. Returns None if there is none."""

    def sole_reader(nest: Nest) -> Nest | None:
        match [step for step in steps if set(nest.writes) & set(step.reads)]:
            case [Nest() as reader] if len(nest.writes) == 1 and nest.writes[0] not in results:
                return reader
        return None

    for first in steps:
        if not (isinstance(first, Nest) and isinstance(scores := first.template, Matmul)):
            continue
        rows = sole_reader(first)
        last = sole_reader(rows) if rows else None
        if not (rows and last and isinstance(last.template, Matmul)):
            continue
        shape, weights, (left, right) = tuple(v.extent for v in first.outer), rows.writes[0], last.template.operands
        is_whole = left.buffer is weights and (left.shape, left.start) == (shape, ZERO) and _is_dense(left)
        is_whole &= right.buffer is not weights and not loads_of(last, weights)
        if is_whole and (weighing := _weighing(first, rows, shape)):
            fused = replace(last, template=Attention(scores, weighing, right))
            return [fused if step is last else step for step in steps if step is not first and step is not rows]
    return None


def _is_dense(view: View) -> bool:
    return all(n == ONE or a == b for n, a, b in zip(view.shape, view.strides, contiguous(view.shape), strict=True))


def _weighing(first: Nest, rows: Nest, shape: Shape) -> Nest | None:
    """Rewrites `rows` to work on one row of `first`'s result, if each of its own rows reads no more than that."""
    length, (stored,), (written,) = shape[2], first.stores, rows.stores
    if not rows.is_plain or size(rows.outer) != shape[0] * shape[1] or len(rows.inner) != 1:
        return None
    place = flat_offset(rows.outer) * length + of(column := rows.inner[0])
    places = {use.indices for use in loads_of(rows, stored.buffer)} | {(written.offset,)}
    if column.extent != length or places != {(place,)} or any(p.over != (column,) for p in rows.inner_loops):
        return None
    assert first.total
    scores, weights = (Buffer(name, "float32", (length,), (ONE,)) for name in ("scores", "weights"))
    matrix, row, col = first.outer
    (score,) = rewrite(replace_loads([stored.value], first.total.attr, load(scores, of(col))), {col: of(column)})
    moved = at_offset(flat_offset((matrix, row)), rows.outer)
    (value,) = replace_loads(rewrite([written.value], moved), stored.buffer, rounded(score, stored.buffer.dtype))
    return Nest((matrix, row), (column,), (Store(weights, of(column), rounded(value, written.buffer.dtype)),))
