"""Replaces extern matmuls and convolutions with template kernels, whose epilogue is their one pointwise reader."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from gpu_runner.compiler.ir.attention import Attention
from gpu_runner.compiler.ir.expr import KINDS, Buffer, Expr, load, replace_loads, rewrite, rounded
from gpu_runner.compiler.ir.index import ONE, ZERO, Index, Var, of, product
from gpu_runner.compiler.ir.lazy import Point, Shape, contiguous, offset, unflatten
from gpu_runner.compiler.ir.nest import Nest, Store, size
from gpu_runner.compiler.ir.templates import Axis, Convolution, Matmul, Template, View
from gpu_runner.compiler.lowering.nodes import op_of
from gpu_runner.compiler.lowering.ops.call import per_axis
from gpu_runner.compiler.passes.fuse import ExternCall, Program

_FACTORS = {"mm": ("self", "mat2"), "bmm": ("self", "mat2"), "addmm": ("mat1", "mat2"), "baddbmm": ("batch1", "batch2")}
LONGEST_DEPTH = 32768
"""One running sum of more float32 terms is too inaccurate."""
Step = Nest | ExternCall


def with_templates(program: Program, kinds: Collection[type], alone: bool) -> Program:
    """Uses the template `kinds` where there is an epilogue to fuse. With `alone`, it uses them everywhere."""
    steps = list(program.steps)
    results = program.results
    for call in [step for step in reversed(steps) if isinstance(step, ExternCall)]:
        if type(found := _template(call)) not in kinds or not found:
            continue
        match [step for step in steps if call.writes[0] in step.reads]:
            case [Nest() as nest] if call.writes[0] not in results and _reads_in_order(nest, call.writes[0]):
                steps = [_fused(call, found, nest) if step is nest else step for step in steps if step is not call]
            case _ if alone:
                steps[steps.index(call)] = _fused(call, found, None)
    while Attention in kinds and (shorter := _with_attention(steps, results)):
        steps = shorter
    return replace(program, steps=steps, variants=tuple(with_templates(v, kinds, alone) for v in program.variants))


def _template(call: ExternCall) -> Matmul | Convolution | None:
    name, args = op_of(call.node), call.args
    if not call.writes or KINDS.get((result := call.writes[0]).dtype) != "f32" or not product(result.shape).example:
        return None
    if name in _FACTORS:
        left, right = (args[factor].with_rank(3) for factor in _FACTORS[name])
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


def _is_plain(nest: Nest) -> bool:
    return not (nest.template or nest.scan or nest.can_fail)


def _reads_in_order(nest: Nest, result: Buffer) -> bool:
    """Returns whether the nest reads each element of `result` once, and writes to the same position."""
    if not (_is_plain(nest) and nest.is_pointwise) or size(nest.outer) != product(result.shape):
        return False
    places = [use.indices for use in _loads(nest, result)] + [(store.offset,) for store in nest.stores]
    return set(places) == {(_flat(nest.outer),)}


def _fused(call: ExternCall, template: Template, nest: Nest | None) -> Nest:
    result = call.writes[0]
    if isinstance(template, Convolution):
        deep, high, wide = (axis.out for axis in template.axes)
        outer = tuple(map(Var, ("sample", "channel", "line", "col"), (*result.shape[:2], deep * high, wide)))
    else:
        outer = tuple(map(Var, ("matrix", "row", "col"), View.of(result).with_rank(3).shape))
    point = tuple(ZERO if v.extent == ONE and v.name == "matrix" else of(v) for v in outer)
    flat = offset(point, contiguous([v.extent for v in outer]))
    total = load(Buffer("total", "float32", result.shape, result.strides), flat)
    biased = _with_bias(call, total, point)
    stores = [Store(result, flat, biased)]
    if nest:
        moved = dict(zip(nest.outer, unflatten(flat, [v.extent for v in nest.outer]), strict=True))
        stored = rounded(biased, result.dtype)
        values = replace_loads(rewrite([store.value for store in nest.stores], moved), result, stored)
        stores = [Store(store.buffer, flat, value) for store, value in zip(nest.stores, values, strict=True)]
    return Nest(outer, (), tuple(stores), template=template, total=total)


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
    if not _is_plain(rows) or size(rows.outer) != shape[0] * shape[1] or len(rows.inner) != 1:
        return None
    place = _flat(rows.outer) * length + of(column := rows.inner[0])
    places = {use.indices for use in _loads(rows, stored.buffer)} | {(written.offset,)}
    if column.extent != length or places != {(place,)} or any(p.over != (column,) for p in rows.inner_loops):
        return None
    assert first.total
    scores, weights = (Buffer(name, "float32", (length,), (ONE,)) for name in ("scores", "weights"))
    matrix, row, col = first.outer
    (score,) = rewrite(replace_loads([stored.value], first.total.attr, load(scores, of(col))), {col: of(column)})
    moved = dict(zip(rows.outer, unflatten(_flat((matrix, row)), [v.extent for v in rows.outer]), strict=True))
    (value,) = replace_loads(rewrite([written.value], moved), stored.buffer, rounded(score, stored.buffer.dtype))
    return Nest((matrix, row), (column,), (Store(weights, of(column), rounded(value, written.buffer.dtype)),))
