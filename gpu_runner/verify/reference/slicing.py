"""Runs a large reference in float64 slice by slice, so that no large intermediate result is ever held whole.

The forward pass is traced to ATen operators. A slice of a result is computed from the slices of its operands that
axes.py names. Whatever has no rule there is computed whole, so a model that couples its rows is never split wrongly:
a loss takes its rows in slices and their mean whole, and attention takes its queries in slices and its keys whole.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map_only

from agent_runtime.contracts.problem import Problem
from gpu_runner.problem.loading import tensors_in
from gpu_runner.problem.memory import LARGE_BYTES
from gpu_runner.problem.precision import in_float64, widened
from gpu_runner.problem.results import named_inputs, outputs_of
from gpu_runner.problem.sizing import measure
from gpu_runner.verify.reference.axes import (
    RESHAPES,
    Axes,
    name_of,
    named_axes,
    operand_axes,
    operands_of,
    results_of,
    shape_of,
)

MOST_PARTS = 128
"""More slices would keep a GPU waiting for Python."""
LIVE_PIECES = 3
_COMBINED: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "mean": torch.add,
    "amax": torch.maximum,
    "amin": torch.minimum,
}
Piece = tuple[Node, int]
"""A value, and the axis along which it is sliced."""


class _Plan(NamedTuple):
    """How one value is computed whole."""

    needs: set[Node]
    """The values that must be whole first."""
    pieces: dict[Piece, Axes] = {}  # noqa: RUF012
    """What each slice computes, in order. The last is the value itself, or else the operand that it reduces."""
    parts: int = 1

    @property
    def working_bytes(self) -> int:
        return LIVE_PIECES * max((_bytes(node) for node, _ in self.pieces), default=0) // self.parts


class Sliced:
    """A forward pass at fixed shapes. The values of one slice take about `slice_bytes` together."""

    def __init__(self, module: GraphModule, names: list[str], slice_bytes: int) -> None:
        self._module, self._names, self._slice_bytes = module, names, slice_bytes
        nodes = list(module.graph.nodes)
        self._order = {node: k for k, node in enumerate(nodes)}
        self._outputs = operands_of(nodes[-1])
        self._plans: dict[Node, _Plan] = {}
        wanted = set(self._outputs)
        for node in reversed(nodes):
            if node in wanted:
                self._plans[node] = self._plan(node)
                wanted |= self._plans[node].needs
        self._plans = dict(reversed(self._plans.items()))
        self._last_use = {need: node for node, plan in self._plans.items() for need in plan.needs}

    @classmethod
    def trace(
        cls,
        model: torch.nn.Module,
        inputs: list[Any],
        state: dict[str, Tensor],
        updated: Collection[str],
        slice_bytes: int = 0,
    ) -> "Sliced | None":
        """Returns None if the forward pass cannot be traced, as one that branches on values cannot. `updated` names
        the inputs and the state that it changes in place."""
        given, names = state | named_inputs(inputs), list[str]()

        def call(*tensors: Tensor) -> list[Tensor]:
            named = {k: t.clone() if k in updated else t for k, t in zip(given, tensors, strict=True)}
            arguments = iter(named[name] for name in named_inputs(inputs))
            filled = tree_map_only(Tensor, lambda _: next(arguments), inputs)
            own = {name: named[name] for name in state}
            with in_float64():
                results = outputs_of(torch.func.functional_call(model, own, tuple(filled), tie_weights=False))
            results |= {name: (named | own)[name] for name in updated}
            names[:] = results
            return list(results.values())

        # A loss has no rule of its own, but is a gather and a sum.
        table: Any = torch._decomp.get_decompositions([torch.ops.aten.nll_loss_forward, torch.ops.aten.mse_loss])
        with contextlib.suppress(Exception):  # Tracing has no one error type.
            with FakeTensorMode(allow_non_fake_inputs=True):
                fakes = [
                    widened(torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device))
                    for t in given.values()
                ]
            # In two steps, because an operator such as `rms_norm` shows its in-place parts only once it is traced.
            module = make_fx(call, table, "fake", _allow_non_fake_inputs=True)(*fakes)
            module = make_fx(torch.func.functionalize(module), None, "fake", _allow_non_fake_inputs=True)(*fakes)
            if all(map(_is_independent_of_layout, module.graph.nodes)):
                return cls(
                    module, names, slice_bytes or max(sum(t.nbytes for t in given.values()) // 2, LARGE_BYTES // 4)
                )
        return None

    @property
    def peak_bytes(self) -> int:
        """The most that a run holds at once, apart from its results."""
        held, peak = set[Node](), 0
        for node, plan in self._plans.items():
            held |= set() if node in self._outputs else {node}
            peak = max(peak, sum(map(_bytes, held)) + plan.working_bytes)
            held -= {need for need in plan.needs if self._last_use[need] is node}
        return peak

    def run(
        self,
        inputs: list[Any],
        state: dict[str, Tensor],
        prepare: Callable[[Tensor], Tensor],
        in_tf32: bool,
        like: dict[str, Tensor],
    ) -> tuple[dict[str, Tensor], bool]:
        """Returns the results, and whether a matmul met a NaN or an infinity. `prepare` widens a slice of an input,
        and `like` has eager's results."""
        kept = {name: kept_as(tensor.dtype) for name, tensor in like.items()}
        sources = [(tensor, widened) for tensor in state.values()] + [
            (tensor, prepare) for tensor in tensors_in(inputs)
        ]
        run = _Run(dict(zip(self._module.graph.find_nodes(op="placeholder"), sources, strict=True)), in_tf32)
        dtypes = {node: kept[name] for name, node in zip(self._names, self._outputs, strict=True)}
        for node, plan in self._plans.items():
            if node.op == "get_attr":
                run.wholes[node] = operator.attrgetter(str(node.target))(self._module)
            else:
                run.wholes[node] = run.whole(node, plan, None if node in self._last_use else dtypes.get(node))
            for need in plan.needs:
                if self._last_use[need] is node and need not in dtypes:
                    del run.wholes[need]
        results = {name: run.wholes[node].to(kept[name]) for name, node in zip(self._names, self._outputs, strict=True)}
        return results, run.weighs_special_values

    def _plan(self, node: Node) -> _Plan:
        """Chooses the axis that leaves the least to be held whole, and the fewest slices that are small enough."""
        plans = [_Plan(set(operands_of(node)))]
        if isinstance(node.meta.get("val"), Tensor) and max(map(_bytes, [node, *plans[0].needs])) > self._slice_bytes:
            starts = [(node, axis) for axis in range(len(shape_of(node)))]
            starts += [(operands_of(node)[0], axis) for axis in named_axes(node)] if name_of(node) in _COMBINED else []
            for start, axis in starts:
                parts = 1
                while parts < min(shape_of(start)[axis], MOST_PARTS):
                    parts = min(2 * parts, shape_of(start)[axis])
                    if plan := self._sliced(start, axis, parts):
                        plans.append(plan)
                        if plan.working_bytes <= self._slice_bytes:
                            break
        return min(plans, key=lambda p: (sum(map(_bytes, p.needs)) + max(p.working_bytes, self._slice_bytes), p.parts))

    def _sliced(self, start: Node, axis: int, parts: int) -> _Plan | None:
        pieces: dict[Piece, Axes] = {}
        needs, waiting = set[Node](), [(start, axis)]
        while waiting:
            node, along = piece = waiting.pop()
            if piece in pieces:
                continue
            if (axes := [] if node.op == "placeholder" else operand_axes(node, along, parts)) is None:
                needs.add(node)
                continue
            pieces[piece] = axes
            for operand, own in zip(operands_of(node), axes, strict=True):
                if own is None:
                    needs.add(operand)
                else:
                    waiting.append((operand, own))
        ordered = dict(sorted(pieces.items(), key=lambda item: self._order[item[0][0]]))
        return _Plan(needs, ordered, parts) if pieces else None


class _Run:
    def __init__(self, sources: dict[Node, tuple[Tensor, Callable[[Tensor], Tensor]]], in_tf32: bool) -> None:
        self.sources, self.in_tf32, self.weighs_special_values = sources, in_tf32, False
        self.wholes: dict[Node, Any] = {}

    def whole(self, node: Node, plan: _Plan, dtype: torch.dtype | None) -> Any:
        if not plan.pieces:
            if node in self.sources:
                return self.sources[node][1](self.sources[node][0])
            return self._apply(node, [self.wholes[operand] for operand in operands_of(node)], None)
        last, axis = next(reversed(plan.pieces))
        slices = (self._slice(plan, k) for k in range(plan.parts))
        if last is not node:
            share = 1 / shape_of(last)[axis] if name_of(node) == "mean" else 0
            partials = (self._apply(node, [s], None) * (s.shape[axis] * share if share else 1) for s in slices)
            return functools.reduce(_COMBINED[name_of(node)], partials)
        like = node.meta["val"]
        result = torch.empty(like.shape, dtype=dtype or like.dtype, device=like.device)
        for k, values in enumerate(slices):
            _part(result, axis, k, plan.parts).copy_(values)
        return result

    def _slice(self, plan: _Plan, k: int) -> Any:
        made: dict[Piece, Any] = {}

        def taken(operand: Node, axis: int | None) -> Any:
            if axis is None:
                return self.wholes[operand]
            return made[operand, axis] if (operand, axis) in made else _part(self.wholes[operand], axis, k, plan.parts)

        reads = {piece: list(zip(operands_of(piece[0]), axes, strict=True)) for piece, axes in plan.pieces.items()}
        last_use = {read: piece for piece, own in reads.items() for read in own}
        for (node, axis), axes in plan.pieces.items():
            if node in self.sources:
                tensor, prepare = self.sources[node]
                made[node, axis] = prepare(_part(tensor, axis, k, plan.parts))
            else:
                shape = list(shape_of(node))
                shape[axis] = len(_span(shape[axis], k, plan.parts))
                made[node, axis] = self._apply(node, list(map(taken, operands_of(node), axes)), shape)
                made = {piece: value for piece, value in made.items() if last_use.get(piece) != (node, axis)}
        return made[next(reversed(plan.pieces))]

    def _apply(self, node: Node, operands: list[Any], shape: list[int] | None) -> Any:
        if name_of(node) in RESHAPES:  # A slice, or a value that was put together from slices, has other strides.
            return operands[0].reshape(shape_of(node) if shape is None else shape)
        if name_of(node) == "expand" and shape:
            return operands[0].expand(shape)
        given = iter(operands)
        args, kwargs = tree_map_only(Node, lambda _: next(given), [list(node.args), dict(node.kwargs)])
        with in_float64(self.in_tf32) as promoting:
            result = node.target(*args, **kwargs)  # type: ignore[operator]
        self.weighs_special_values |= promoting.weighs_special_values
        return result


def is_worth_slicing(problem: Problem, given_bytes: int, folder: str) -> bool:
    if problem.framework != "torch" or given_bytes < LARGE_BYTES // 64:
        return False
    return given_bytes >= LARGE_BYTES or (not problem.live and measure(problem, folder).size_bytes >= LARGE_BYTES)


def kept_as(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype in which to keep a float64 result. Float32 is exact enough to judge a narrower one by."""
    if not dtype.is_floating_point:
        return torch.complex128 if dtype.is_complex else dtype
    return torch.float32 if dtype.itemsize < 4 else torch.float64


def _is_independent_of_layout(node: Node) -> bool:
    """Whether the operator neither reads strides, nor writes in place, nor gives a size that depends on the data."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return node.op != "call_function" or node.target is operator.getitem
    is_static = results_of(node) and all(isinstance(t.numel(), int) for t in results_of(node))
    is_recast = str(node.target) == "aten.view.dtype" or "view_as" in name_of(node)
    return bool(is_static) and not (node.target._schema.is_mutable or "strided" in name_of(node) or is_recast)


def _bytes(node: Node) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in results_of(node))


def _span(length: int, k: int, parts: int) -> range:
    return range(length * k // parts, length * (k + 1) // parts)


def _part(tensor: Tensor, axis: int, k: int, parts: int) -> Tensor:
    span = _span(tensor.shape[axis], k, parts)
    return tensor.narrow(axis, span.start, len(span))
