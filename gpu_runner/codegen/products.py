"""Moves a matrix product out of the library and into the pointwise nest that alone reads it."""

from dataclasses import replace

from gpu_runner.codegen.expr import KINDS, Expr, load, make, rewrite, walk
from gpu_runner.codegen.fuse import Program, TorchCall, View
from gpu_runner.codegen.index import ONE, ZERO, Index, Var, of, product
from gpu_runner.codegen.lazy import contiguous, offset, unflatten
from gpu_runner.codegen.nest import Nest, Product, Store, size

_FACTORS = {"mm": ("self", "mat2"), "bmm": ("self", "mat2"), "addmm": ("mat1", "mat2"), "baddbmm": ("batch1", "batch2")}
LONGEST_DEPTH = 32768
"""One running sum of more float32 terms is too inaccurate."""


def with_products(program: Program) -> Program:
    steps = list(program.steps)
    kept = {view.buffer for view in (*program.outputs, *(value for _, value in program.updates))}
    for call in [step for step in reversed(steps) if isinstance(step, TorchCall)]:
        if call.node.op.split(".")[1] not in _FACTORS or not call.writes or call.writes[0] in kept:
            continue
        match [step for step in steps if call.writes[0] in step.reads]:
            case [Nest(product=None, scan=False) as nest] if nest.is_pointwise and (fused := _fused(call, nest)):
                steps = [fused if step is nest else step for step in steps if step is not call]
    return replace(program, steps=steps, variants=tuple(map(with_products, program.variants)))


def _fused(call: TorchCall, nest: Nest) -> Nest | None:
    """If the nest reads each element of the result once, in order."""
    result = call.writes[0]
    left, right = (call.args[name] for name in _FACTORS[call.node.op.split(".")[1]])
    extents, length = [v.extent for v in nest.outer], left.shape[-1]
    in_order = offset([of(v) for v in nest.outer], contiguous(extents))
    uses = [node for node in nest.nodes if node.op == "load" and node.attr is result]
    if KINDS.get(result.dtype) != "f32" or size(nest.outer) != product(result.shape) or length.largest > LONGEST_DEPTH:
        return None
    if [use.indices for use in uses] != [(in_order,)] or not length.example or nest.can_fail:
        return None
    shape = (ONE,) * (3 - len(result.shape)) + result.shape
    outer, depth = tuple(map(Var, ("matrix", "row", "col"), shape)), Var("k", length)
    matrix, row, column = (ZERO if v.extent == ONE and v.name == "matrix" else of(v) for v in outer)
    flat = offset((matrix, row, column), contiguous(shape))
    moved = dict(zip(nest.outer, unflatten(flat, extents), strict=True))
    total = load(result, flat)
    biased = _with_bias(call, total, (matrix, row, column))
    values = _replaced([store.value for store in nest.stores], uses[0], biased, moved)
    stores = tuple(Store(s.buffer, s.offset.substitute(moved), v) for s, v in zip(nest.stores, values, strict=True))
    factors = _element(left, (matrix, row, of(depth))), _element(right, (matrix, of(depth), column))
    return Nest(outer, (), stores, product=Product(*factors, depth, total))


def _with_bias(call: TorchCall, total: Expr, point: tuple[Index, ...]) -> Expr:
    if "beta" not in call.args:
        return total
    scaled = total * float(call.args["alpha"])
    return scaled + _element(call.args["self"], point) * float(call.args["beta"]) if call.args["beta"] else scaled


def _element(view: View, point: tuple[Index, ...]) -> Expr:
    """Broadcast as PyTorch does."""
    own = point[len(point) - len(view.shape) :]
    return load(
        view.buffer,
        view.start + offset([ZERO if n == ONE else i for i, n in zip(own, view.shape, strict=True)], view.strides),
    )


def _replaced(roots: list[Expr], old: Expr, new: Expr, moved: dict[Var, Index]) -> list[Expr]:
    """In the new variables, and with `new` for `old`."""
    *roots, old = rewrite([*roots, old], moved)
    made = {old: new}
    for node in walk(roots, lambda e: e is not old):
        if node is not old:
            args = tuple(made[arg] for arg in node.args)
            made[node] = make(node.op, node.kind, args, node.indices, node.attr, node.over, node.origin)
    return [made[root] for root in roots]
