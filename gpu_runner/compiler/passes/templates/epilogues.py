"""Fuses an extern call that has a template kernel with its one pointwise reader, which becomes the epilogue."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from gpu_runner.compiler.ir.convolution import Convolution
from gpu_runner.compiler.ir.expr import KINDS, Buffer, Expr, load, replace_loads, rewrite, rounded
from gpu_runner.compiler.ir.index import ONE, ZERO, Index, Var, of, product
from gpu_runner.compiler.ir.lazy import Point, contiguous, offset, unflatten
from gpu_runner.compiler.ir.nest import Nest, Store, size
from gpu_runner.compiler.ir.templates import (
    Template,
    View,
    matmul_axes,
)
from gpu_runner.compiler.passes.fuse import ExternCall

Step = Nest | ExternCall


class Dataflow:
    """The steps of a program while calls are fused into their readers. It finds a call's reader without a search."""

    def __init__(self, steps: Sequence[Step], results: set[Buffer]) -> None:
        self._slots: list[Step | None] = list(steps)
        self._results, self._places = results, {id(step): at for at, step in enumerate(steps)}
        self._readers: dict[Buffer, set[int]] = defaultdict(set)
        self._writers: dict[str, list[int]] = defaultdict(list)
        for at, step in enumerate(steps):
            for buffer in step.reads:
                self._readers[buffer].add(at)
            for buffer in step.writes:
                self._writers[buffer.name].append(at)

    @property
    def steps(self) -> list[Step]:
        return [step for step in self._slots if step]

    def sole_reader(self, call: ExternCall, may_be_returned: bool = False) -> Nest | None:
        """Returns the nest that alone reads the call's result, if the call can wait until then."""
        may_be_returned &= len(self._writers[call.writes[0].name]) == 1
        if (call.writes[0] in self._results and not may_be_returned) or len(self._readers[call.writes[0]]) != 1:
            return None
        (last,), first = self._readers[call.writes[0]], self._places[id(call)]
        # A scatter may overwrite an operand by then.
        is_overwritten = any(first <= at <= last for buffer in call.reads for at in self._writers[buffer.name])
        return nest if isinstance(nest := self._slots[last], Nest) and not is_overwritten else None

    def merge(self, steps: Sequence[Step], fused: Nest) -> None:
        """Puts one nest in the place of the last of these steps, and drops the others."""
        for step in steps:
            self._slots[at := self._places.pop(id(step))] = None
            for buffer in step.reads:
                self._readers[buffer].discard(at)
        self._slots[at], self._places[id(fused)] = fused, at
        for buffer in fused.reads:
            self._readers[buffer].add(at)


def with_epilogues(
    steps: list[Step], results: set[Buffer], template_of: Callable[[ExternCall], Template | None], alone: bool
) -> list[Step]:
    """Uses templates where there is an epilogue to fuse. With `alone`, it uses them everywhere."""
    flow = Dataflow(steps, results)
    for call in [step for step in reversed(steps) if isinstance(step, ExternCall)]:
        has_floats = call.writes and KINDS.get(call.writes[0].dtype) == "f32" and product(call.writes[0].shape).example
        if not (has_floats and (found := template_of(call))):
            continue
        nest = flow.sole_reader(call, may_be_returned=True)
        if nest and reads_in_order(nest, call.writes[0]):
            flow.merge([call, nest], fused_nest(call, found, nest, keeps_result=call.writes[0] in results))
        elif alone:
            flow.merge([call], fused_nest(call, found, None))
    return flow.steps


def result_view(call: ExternCall) -> View:
    """Returns the call's result with its axes in their own order."""
    buffer = call.writes[0]
    back = [call.order.index(axis) for axis in range(len(call.order))] or list(range(len(buffer.shape)))
    return View(buffer, tuple(buffer.shape[k] for k in back), tuple(buffer.strides[k] for k in back))


def flat_offset(variables: Iterable[Var]) -> Index:
    listed = list(variables)
    return offset([ZERO if v.extent == ONE else of(v) for v in listed], contiguous([v.extent for v in listed]))


def loads_of(nest: Nest, buffer: Buffer) -> list[Expr]:
    return [node for node in nest.nodes if node.op == "load" and node.attr is buffer]


def reads_in_order(nest: Nest, result: Buffer) -> bool:
    """Returns whether the nest reads each element of `result` once, and writes to the same position."""
    return reading_order(nest, result) == list(nest.outer)


def is_epilogue(nest: Nest) -> bool:
    return nest.is_plain and nest.is_pointwise and {store.offset for store in nest.stores} == {flat_offset(nest.outer)}


def reading_order(nest: Nest, result: Buffer) -> list[Var] | None:
    """If the nest reads each element of `result` once, returns its variables as `result` has them, outermost first."""
    places = {use.indices for use in loads_of(nest, result)}
    if not is_epilogue(nest) or size(nest.outer) != product(result.shape) or len(places) != 1:
        return None
    (indices,) = places
    steps = {var: indices[0].stride(var) or ZERO for var in nest.outer}
    if any(step.vars for step in steps.values()):
        return None
    order = sorted(nest.outer, key=lambda var: -steps[var].example)
    return order if indices == (flat_offset(order),) else None


def at_offset(flat: Index, variables: Sequence[Var]) -> dict[Var, Index]:
    return dict(zip(variables, unflatten(flat, [v.extent for v in variables]), strict=True))


def total_of(outer: tuple[Var, ...]) -> tuple[Point, Expr]:
    """Returns the point that a template's nest is at, and the load that stands for its result there."""
    point = tuple(ZERO if v.extent == ONE and v.name == "matrix" else of(v) for v in outer)
    shape = tuple(v.extent for v in outer)
    return point, load(Buffer("total", "float32", shape, contiguous(shape)), offset(point, contiguous(shape)))


def fused_nest(call: ExternCall, template: Template, nest: Nest | None, keeps_result: bool = False) -> Nest:
    """With `keeps_result`, it stores that beside its epilogue, as a forward graph saves an activation's input."""
    result, logical = call.writes[0], result_view(call)
    if isinstance(template, Convolution):
        deep, high, wide = (axis.out for axis in template.axes)
        outer = tuple(map(Var, ("sample", "channel", "line", "col"), (*result.shape[:2], deep * high, wide)))
    else:
        outer = matmul_axes(logical.shape)
    point, total = total_of(outer)
    flat = total.indices[0]
    if call.order:
        flat = offset((*unflatten(point[0], logical.shape[:-2]), *point[1:]), logical.strides)
    biased = with_bias(call, total, point)
    stores = [Store(result, flat, biased)] if keeps_result or not nest else []
    if nest:
        order = reading_order(nest, result) or []
        moved = at_offset(flat, order)
        place = flat if order == list(nest.outer) else flat_offset(nest.outer).substitute(moved)
        stored = rounded(biased, result.dtype)
        values = replace_loads(rewrite([store.value for store in nest.stores], moved), result, stored)
        stores += [Store(store.buffer, place, value) for store, value in zip(nest.stores, values, strict=True)]
    return Nest(outer, (), tuple(stores), template=template, total=total)


def with_bias(call: ExternCall, total: Expr, point: Point) -> Expr:
    args = call.args
    if args.get("bias"):
        return total + args["bias"].element(point[1:2])  # type: ignore[no-any-return]
    scaled = total * float(args.get("alpha", 1))
    return scaled + args["self"].element(point) * float(args["beta"]) if args.get("beta") else scaled
