"""Replaces extern matmuls with template kernels."""

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from agent_runtime.contracts.schedule import LARGE_PRODUCT
from gpu_runner.compiler.ir.expr import FLOAT8, KINDS, Buffer, Expr, rewrite, rounded, walk
from gpu_runner.compiler.ir.index import ONE, Div, Lookup, never_negative, product
from gpu_runner.compiler.ir.lazy import offset
from gpu_runner.compiler.ir.masks import rebuilt
from gpu_runner.compiler.ir.names import Names
from gpu_runner.compiler.ir.nest import Nest, Store, size
from gpu_runner.compiler.ir.templates import (
    FACTORS,
    LONGEST_DEPTH,
    Matmul,
    MatmulPair,
    SiblingMatmuls,
    View,
    matmul_axes,
    result_of,
)
from gpu_runner.compiler.lowering.nodes import op_of
from gpu_runner.compiler.passes.fuse import ExternCall
from gpu_runner.compiler.passes.templates.epilogues import (
    Dataflow,
    Step,
    at_offset,
    is_epilogue,
    total_of,
    with_bias,
    with_epilogues,
)
from gpu_runner.compiler.passes.templates.terms import with_sums_stored, with_terms

MOST_STREAMED_ROWS = 8
"""With up to this many rows, reading the weights sets the time, and faster arithmetic gains nothing."""
LARGEST_RANK = 64
"""A low-rank adapter's weight has at most this many rows or columns."""


def with_matmuls(
    steps: list[Step], results: set[Buffer], names: Names, kinds: Collection[type], alone: bool, native_bfloat16: bool
) -> list[Step]:
    if Matmul not in kinds:
        return steps
    on_cpu = SiblingMatmuls in kinds

    def template_of(call: ExternCall) -> Matmul | None:
        matmul = _template(call)
        is_left = matmul and (_is_for_the_library(matmul, native_bfloat16) if on_cpu else _is_too_deep(matmul))
        return None if is_left else matmul

    steps = with_sums_stored(steps, results, names, template_of)
    return with_epilogues(_with_several(steps, results, template_of, on_cpu), results, template_of, alone)


def _is_too_deep(matmul: Matmul) -> bool:
    """A GPU's template keeps one running sum in each program. An adapter's gradient would give it too few programs."""
    (_, rows, depth), columns = matmul.left.shape, matmul.right.shape[2]
    is_transposed = matmul.left.strides[1] == ONE and matmul.left.strides[2] != ONE
    is_skinny = min(rows.example, columns.example) <= LARGEST_RANK < depth.example // 4
    return depth.largest > LONGEST_DEPTH or (is_transposed and is_skinny and matmul.left.shape[0] == ONE)


def _is_for_the_library(matmul: Matmul, native_bfloat16: bool) -> bool:
    dtype, (matrices, rows, _) = matmul.left.buffer.dtype, matmul.left.shape
    multiply_adds = (matrices * rows * matmul.right.shape[2]).example * matmul.depth
    is_large = rows.example > MOST_STREAMED_ROWS and multiply_adds >= LARGE_PRODUCT
    return dtype in FLOAT8 or (native_bfloat16 and dtype == "bfloat16" and is_large)


def _template(call: ExternCall) -> Matmul | None:
    if (name := op_of(call.node)) not in FACTORS or KINDS.get(call.writes[0].dtype) != "f32":
        return None
    left, right = (call.args[factor].with_rank(3) for factor in FACTORS[name])
    # Over one term the library gives a bare product, whose zeros keep their signs.
    is_deep = left.shape[2] != ONE and left.shape[2].largest > 0
    return Matmul(left, right) if is_deep and product(call.writes[0].shape).example else None


def _with_several(
    steps: list[Step], results: set[Buffer], template_of: Callable[[ExternCall], Matmul | None], on_cpu: bool
) -> list[Step]:
    """Fuses several matmuls into the nest that reads them all. Two that share an operand load it once."""
    flow, found = Dataflow(steps, results), dict[int, list[tuple[ExternCall, Matmul]]]()
    for call in (step for step in steps if isinstance(step, ExternCall)):
        if (matmul := template_of(call)) and (nest := flow.sole_reader(call)):
            found.setdefault(id(nest), []).append((call, matmul))
    for reader in (step for step in steps if id(step) in found and isinstance(step, Nest) and is_epilogue(step)):
        read = found[id(reader)]
        tries = (*itertools.combinations(read, 2), *itertools.combinations(read, 1))
        pair = next(((chosen, fused) for chosen in tries if (fused := _pair(reader, chosen, on_cpu))), None)
        summed = None if pair and len(pair[0]) == len(read) else with_terms(reader, read, on_cpu)
        if best := summed or pair:
            flow.merge([*(call for call, _ in best[0]), reader], best[1])
    return flow.steps


def _pair(nest: Nest, read: Sequence[tuple[ExternCall, Matmul]], on_cpu: bool) -> Nest | None:
    """Builds the pair from two results, or from the two halves of one, as a gate and its value often are."""
    *leading, _ = View.of(read[0][0].writes[0]).with_rank(3).shape
    width = size(nest.outer) // product(leading)
    if width * product(leading) != size(nest.outer) or any(isinstance(atom, Div) for atom in width.atoms()):
        return None
    point, total = total_of(outer := matmul_axes((*leading, width)))
    values = rewrite([store.value for store in nest.stores], at_offset(total.indices[0], nest.outer))
    products, matmuls = [total, result_of("second", *point)], []
    replacements: dict[Expr, Expr] = {}
    for call, matmul in read:
        result = View.of(call.writes[0]).with_rank(3)
        for use in (e for e in walk(values) if e.op == "load" and e.attr is result.buffer):
            start, right = use.indices[0] - offset(point, result.strides), matmul.right
            is_slice = not start.vars and never_negative(start) and never_negative(result.shape[2] - start - width)
            if not (is_slice and products and len(use.indices) == 1 and list(result.shape[:2]) == leading):
                return None
            right = replace(right, shape=(*right.shape[:2], width), start=right.start + start * right.strides[2])
            matmuls.append(Matmul(matmul.left, right))
            biased = with_bias(call, products.pop(0), (*point[:2], point[2] + start))
            replacements[use] = rounded(biased, result.buffer.dtype)
    if products or (matmuls[0].left != matmuls[1].left and (on_cpu or matmuls[0].right != matmuls[1].right)):
        return None
    if any(isinstance(atom, Lookup) for node in walk(values) for index in node.indices for atom in index.atoms()):
        return None
    values = [rebuilt(value, lambda node, _: replacements.get(node)) for value in values]
    stores = (Store(store.buffer, total.indices[0], value) for store, value in zip(nest.stores, values, strict=True))
    template = SiblingMatmuls(tuple(matmuls)) if on_cpu else MatmulPair(*matmuls)
    return Nest(outer, (), tuple(stores), template=template, total=total)
