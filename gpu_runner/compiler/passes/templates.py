"""Replaces extern matmuls and convolutions with template kernels, whose epilogue is their one pointwise reader."""

import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Literal

from agent_runtime.contracts.schedule import RIVALLED, SDPA
from gpu_runner.compiler.ir.attention import Attention
from gpu_runner.compiler.ir.expr import KINDS, Buffer, Expr, load, replace_loads, rewrite, rounded, walk
from gpu_runner.compiler.ir.index import ONE, ZERO, Div, Index, Lookup, Var, never_negative, of, product
from gpu_runner.compiler.ir.lazy import Point, Shape, contiguous, offset, unflatten
from gpu_runner.compiler.ir.masks import rebuilt
from gpu_runner.compiler.ir.names import Names
from gpu_runner.compiler.ir.nest import Nest, Store, size
from gpu_runner.compiler.ir.templates import (
    FACTORS,
    Axis,
    Convolution,
    Matmul,
    MatmulPair,
    Template,
    View,
    matmul_axes,
    result_of,
)
from gpu_runner.compiler.lowering.nodes import op_of
from gpu_runner.compiler.lowering.ops.call import per_axis
from gpu_runner.compiler.passes.attention import library_attention
from gpu_runner.compiler.passes.decoding import for_decoding
from gpu_runner.compiler.passes.fuse import ExternCall, Program

LONGEST_DEPTH = 32768
"""One running sum of more float32 terms is too inaccurate."""
Step = Nest | ExternCall


def with_templates(program: Program, kinds: Collection[type], alone: bool) -> Program:
    """Uses the template `kinds` where there is an epilogue to fuse. With `alone`, it uses them everywhere."""
    steps = list(program.steps)
    results = program.results
    while MatmulPair in kinds and (shorter := _with_pair(steps, results)):
        steps = shorter
    for call in [step for step in reversed(steps) if isinstance(step, ExternCall)]:
        if type(found := _template(call)) not in kinds or not found:
            continue
        nest = _sole_reader(call, steps, results)
        if nest and _reads_in_order(nest, call.writes[0]):
            steps = [_fused(call, found, nest) if step is nest else step for step in steps if step is not call]
        elif alone:
            steps[steps.index(call)] = _fused(call, found, None)
    while Attention in kinds and (shorter := _with_attention(steps, results)):
        steps = shorter
    return replace(program, steps=steps, variants=tuple(with_templates(v, kinds, alone) for v in program.variants))


def with_flash_attention(program: Program, sdpa: Literal["library", "own", "faster"]) -> Program:
    """Replaces the calls that `with_attention_nodes` made. `sdpa` says what runs `scaled_dot_product_attention`."""
    steps = list(program.steps)
    names = Names(b.name for b in (*program.inputs, *(b for step in steps for b in step.writes)))
    for call in [step for step in steps if isinstance(step, ExternCall)]:
        is_sdpa = op_of(call.node) == SDPA
        if "written_out" in call.args:
            flash = call.args["written_out"].template(call.args["operands"])
        elif not (is_sdpa and sdpa != "library" and (flash := library_attention(call.args, _result(call).shape))):
            continue
        at, nest = steps.index(call), _sole_reader(call, steps, program.results)
        if is_sdpa and sdpa == "faster":
            rival = for_decoding(_fused(call, replace(flash, is_rival=True), None), names)
            steps[at] = replace(call, rival=tuple(rival), why=call.why.model_copy(update={"reason": RIVALLED}))
        elif nest and _reading_order(nest, call.writes[0]) is not None:
            later = steps.index(nest)
            steps[at : later + 1] = [*steps[at + 1 : later], *for_decoding(_fused(call, flash, nest), names)]
        else:
            steps[at : at + 1] = for_decoding(_fused(call, flash, None), names)
    return replace(program, steps=steps, variants=tuple(with_flash_attention(v, sdpa) for v in program.variants))


def _sole_reader(call: ExternCall, steps: list[Step], results: set[Buffer]) -> Nest | None:
    match [step for step in steps if call.writes[0] in step.reads]:
        case [Nest() as nest] if call.writes[0] not in results and _can_wait(call, nest, steps):
            return nest
    return None


def _can_wait(call: ExternCall, nest: Nest, steps: list[Step]) -> bool:
    """Returns whether the call's operands can be read as late as the nest. A scatter may overwrite them by then."""
    between = steps[steps.index(call) : steps.index(nest) + 1]
    return not {b.name for step in between for b in step.writes} & {b.name for b in call.reads}


def _result(call: ExternCall) -> View:
    """Returns the call's result with its axes in their own order."""
    buffer = call.writes[0]
    back = [call.order.index(axis) for axis in range(len(call.order))] or list(range(len(buffer.shape)))
    return View(buffer, tuple(buffer.shape[k] for k in back), tuple(buffer.strides[k] for k in back))


def _template(call: ExternCall) -> Matmul | Convolution | None:
    name, args = op_of(call.node), call.args
    if not call.writes or KINDS.get((result := call.writes[0]).dtype) != "f32" or not product(result.shape).example:
        return None
    if name in FACTORS:
        left, right = (args[factor].with_rank(3) for factor in FACTORS[name])
        # Over one term the library gives a bare product, whose zeros keep their signs.
        return Matmul(left, right) if left.shape[2] != ONE and 0 < left.shape[2].largest <= LONGEST_DEPTH else None
    if name != "convolution" or not 0 < product(args["weight"].shape[1:]).largest <= LONGEST_DEPTH:
        return None
    rank, image, weight = len(result.shape) - 2, args["input"].with_rank(5, 2), args["weight"].with_rank(5, 2)
    settings = [per_axis(args[key], rank) for key in ("stride", "padding", "dilation")]
    if not all(isinstance(number, int) for numbers in settings for number in numbers):
        return None
    axes = [Axis(ONE)] * (3 - rank) + list(map(Axis, result.shape[2:], *settings))
    for _ in range(2):  # Trailing axes that the window ignores are one long axis, which wastes fewer lanes.
        is_pointwise = all(a == Axis(n, 1, 0, a.dilation) for a, n in zip(axes[1:], image.shape[3:], strict=True))
        if is_pointwise and weight.shape[3:] == (ONE, ONE) and image.strides[3] == image.shape[4] * image.strides[4]:
            axes = [Axis(ONE), axes[0], Axis(axes[1].out * axes[2].out)]
            image, weight = _merged(image), _merged(weight)
    return Convolution(image, weight, tuple(axes), args["groups"], args["transposed"])


def _merged(view: View) -> View:
    """Merges the view's last two axes."""
    shape, strides = (*view.shape[:3], view.shape[3] * view.shape[4]), (*view.strides[:3], view.strides[4])
    return View(view.buffer, shape, strides, view.start).with_rank(5, 2)


def _flat(variables: Iterable[Var]) -> Index:
    listed = list(variables)
    return offset([ZERO if v.extent == ONE else of(v) for v in listed], contiguous([v.extent for v in listed]))


def _loads(nest: Nest, buffer: Buffer) -> list[Expr]:
    return [node for node in nest.nodes if node.op == "load" and node.attr is buffer]


def _reads_in_order(nest: Nest, result: Buffer) -> bool:
    """Returns whether the nest reads each element of `result` once, and writes to the same position."""
    return _reading_order(nest, result) == list(nest.outer)


def _is_epilogue(nest: Nest) -> bool:
    return nest.is_plain and nest.is_pointwise and {store.offset for store in nest.stores} == {_flat(nest.outer)}


def _reading_order(nest: Nest, result: Buffer) -> list[Var] | None:
    """If the nest reads each element of `result` once, returns its variables as `result` has them, outermost first."""
    places = {use.indices for use in _loads(nest, result)}
    if not _is_epilogue(nest) or size(nest.outer) != product(result.shape) or len(places) != 1:
        return None
    (indices,) = places
    steps = {var: indices[0].stride(var) or ZERO for var in nest.outer}
    if any(step.vars for step in steps.values()):
        return None
    order = sorted(nest.outer, key=lambda var: -steps[var].example)
    return order if indices == (_flat(order),) else None


def _at(flat: Index, variables: Sequence[Var]) -> dict[Var, Index]:
    return dict(zip(variables, unflatten(flat, [v.extent for v in variables]), strict=True))


def _total(outer: tuple[Var, ...]) -> tuple[Point, Expr]:
    """Returns the point that a template's nest is at, and the load that stands for its result there."""
    point = tuple(ZERO if v.extent == ONE and v.name == "matrix" else of(v) for v in outer)
    shape = tuple(v.extent for v in outer)
    return point, load(Buffer("total", "float32", shape, contiguous(shape)), offset(point, contiguous(shape)))


def _fused(call: ExternCall, template: Template, nest: Nest | None) -> Nest:
    result, logical = call.writes[0], _result(call)
    if isinstance(template, Convolution):
        deep, high, wide = (axis.out for axis in template.axes)
        outer = tuple(map(Var, ("sample", "channel", "line", "col"), (*result.shape[:2], deep * high, wide)))
    else:
        outer = matmul_axes(logical.shape)
    point, total = _total(outer)
    flat = total.indices[0]
    if call.order:
        flat = offset((*unflatten(point[0], logical.shape[:-2]), *point[1:]), logical.strides)
    biased = _with_bias(call, total, point)
    stores = [Store(result, flat, biased)]
    if nest:
        order = _reading_order(nest, result) or []
        moved = _at(flat, order)
        place = flat if order == list(nest.outer) else _flat(nest.outer).substitute(moved)
        stored = rounded(biased, result.dtype)
        values = replace_loads(rewrite([store.value for store in nest.stores], moved), result, stored)
        stores = [Store(store.buffer, place, value) for store, value in zip(nest.stores, values, strict=True)]
    return Nest(outer, (), tuple(stores), template=template, total=total)


def _with_pair(steps: list[Step], results: set[Buffer]) -> list[Step] | None:
    """Fuses two matmuls that share an operand into the nest that reads both. Returns None if there are none."""
    found: dict[int, list[tuple[ExternCall, Matmul]]] = {}
    for call in (step for step in steps if isinstance(step, ExternCall)):
        if isinstance(matmul := _template(call), Matmul) and (nest := _sole_reader(call, steps, results)):
            found.setdefault(steps.index(nest), []).append((call, matmul))
    for at, read in found.items():
        reader = steps[at]
        assert isinstance(reader, Nest)
        for chosen in (*itertools.combinations(read, 2), *itertools.combinations(read, 1)):
            if _is_epilogue(reader) and (fused := _pair(reader, chosen)):
                gone = [call for call, _ in chosen]
                return [fused if s is reader else s for s in steps if not any(s is call for call in gone)]
    return None


def _pair(nest: Nest, read: Sequence[tuple[ExternCall, Matmul]]) -> Nest | None:
    """Builds the pair from two results, or from the two halves of one, as a gate and its value often are."""
    *leading, _ = View.of(read[0][0].writes[0]).with_rank(3).shape
    width = size(nest.outer) // product(leading)
    if width * product(leading) != size(nest.outer) or any(isinstance(atom, Div) for atom in width.atoms()):
        return None
    point, total = _total(outer := matmul_axes((*leading, width)))
    values = rewrite([store.value for store in nest.stores], _at(total.indices[0], nest.outer))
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
            biased = _with_bias(call, products.pop(0), (*point[:2], point[2] + start))
            replacements[use] = rounded(biased, result.buffer.dtype)
    if products or (matmuls[0].left != matmuls[1].left and matmuls[0].right != matmuls[1].right):
        return None
    if any(isinstance(atom, Lookup) for node in walk(values) for index in node.indices for atom in index.atoms()):
        return None
    values = [rebuilt(value, lambda node, _: replacements.get(node)) for value in values]
    stores = (Store(store.buffer, total.indices[0], value) for store, value in zip(nest.stores, values, strict=True))
    return Nest(outer, (), tuple(stores), template=MatmulPair(*matmuls), total=total)


def _with_bias(call: ExternCall, total: Expr, point: Point) -> Expr:
    args = call.args
    if args.get("bias"):
        return total + args["bias"].element(point[1:2])  # type: ignore[no-any-return]
    scaled = total * float(args.get("alpha", 1))
    return scaled + args["self"].element(point) * float(args["beta"]) if args.get("beta") else scaled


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
        is_whole &= right.buffer is not weights and not _loads(last, weights)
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
    place = _flat(rows.outer) * length + of(column := rows.inner[0])
    places = {use.indices for use in _loads(rows, stored.buffer)} | {(written.offset,)}
    if column.extent != length or places != {(place,)} or any(p.over != (column,) for p in rows.inner_loops):
        return None
    assert first.total
    scores, weights = (Buffer(name, "float32", (length,), (ONE,)) for name in ("scores", "weights"))
    matrix, row, col = first.outer
    (score,) = rewrite(replace_loads([stored.value], first.total.attr, load(scores, of(col))), {col: of(column)})
    moved = _at(_flat((matrix, row)), rows.outer)
    (value,) = replace_loads(rewrite([written.value], moved), stored.buffer, rounded(score, stored.buffer.dtype))
    return Nest((matrix, row), (column,), (Store(weights, of(column), rounded(value, written.buffer.dtype)),))
