"""Decides which tensors are realized, and orders the nests and extern calls that write them.

Everything starts fused. A tensor is realized, or written to memory, only when building a nest proves that it must be.
"""

import itertools
from collections import Counter
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

from agent_runtime.contracts.graph import Graph, Node
from agent_runtime.contracts.schedule import ExternOp, Partition, Schedule, Splitting
from gpu_runner.compiler.ir.expr import KINDS, Buffer
from gpu_runner.compiler.ir.index import ZERO, Var, never_negative, product
from gpu_runner.compiler.ir.lazy import (
    Lazy,
    MustRealizeError,
    Reader,
    Shape,
    are_same,
    contiguous,
    copy_of,
    new_point,
    view,
)
from gpu_runner.compiler.ir.nest import Nest
from gpu_runner.compiler.ir.regions import region_of
from gpu_runner.compiler.ir.templates import View
from gpu_runner.compiler.lowering.lower import LazyExternCall, Lowered
from gpu_runner.compiler.lowering.nodes import leaves, map_leaves, op_of
from gpu_runner.compiler.passes.fma import with_multiply_adds
from gpu_runner.compiler.passes.loops import Built, axes_within, build_nest, build_scatter


@dataclass(frozen=True)
class ExternCall:
    """An operator that PyTorch runs. The tensors among its arguments are `View`s."""

    node: Node
    args: dict[str, Any]
    results: list[Buffer | None]
    why: ExternOp
    order: tuple[int, ...] = ()
    """The order in which the result's buffer has its axes, if that is not their own."""
    rival: tuple[Nest, ...] = ()
    """Nests with the same result. They replace the call where its first run measures them faster."""

    @property
    def reads(self) -> list[Buffer]:
        return [leaf.buffer for leaf in leaves(self.args.values()) if isinstance(leaf, View)]

    @property
    def writes(self) -> list[Buffer]:
        return [result for result in self.results if result]


@dataclass(frozen=True)
class Program:
    """The steps that compute a graph. Its inputs, outputs and variants match the graph's, one for one."""

    graph: Graph
    inputs: list[Buffer]
    steps: list[Nest | ExternCall]
    outputs: list[View]
    updates: list[tuple[Buffer, View]]
    variants: tuple["Program", ...] = ()
    rewrites: tuple[str, ...] = ()
    frozen: int = 0
    """This many of the first steps depend only on the weights."""
    values: Mapping[str, str] = field(default_factory=dict)
    """For each buffer that holds one of the graph's values in its own shape, by name, the name of that value."""

    def without_inputs(self) -> "Program":
        return replace(self, graph=self.graph.model_copy(update={"inputs": ()}), inputs=[])

    @property
    def nests(self) -> list[Nest]:
        return [nest for step in self.steps for nest in ((step,) if isinstance(step, Nest) else step.rival)]

    @property
    def results(self) -> set[Buffer]:
        """The buffers whose contents reach the caller, as an output or as an update of an input, or that a scatter
        writes over."""
        overwritten = {store.over for nest in self.nests for store in nest.stores if store.over}
        return overwritten | {view.buffer for view in (*self.outputs, *(value for _, value in self.updates))}

    def partition(self, resident: int = Schedule().resident) -> Partition:
        delegated = [step.why for step in self.steps if isinstance(step, ExternCall)]
        elsewhere = dict.fromkeys(op for variant in self.variants for op in variant.partition().delegated)
        delegated += [op for op in elsewhere if op not in delegated]
        each_call = replace(self, steps=self.steps[self.frozen :]).nests
        regions = (region_of(nest, resident, self.graph.device == "cpu") for nest in each_call)
        return Partition(regions=tuple(regions), delegated=tuple(delegated), rewrites=self.rewrites)


def fuse(graph: Graph, splitting: Splitting) -> Program:
    lowered = Lowered(graph if graph.device == "cpu" else with_multiply_adds(graph), splitting)
    names, in_place = lowered.names, set(graph.updates)
    while True:
        lowered.names = deepcopy(names)
        fusion = _Fusion(graph, lowered, in_place)
        program = fusion.run()
        if not (unsafe := {name for name in in_place if not fusion.is_safe_in_place(name, program)}):
            return replace(program, variants=tuple(fuse(other, splitting) for other in graph.variants))
        in_place -= unsafe


@dataclass(frozen=True)
class _Group:
    members: tuple[Lazy, ...]
    built: Built

    @property
    def reads(self) -> list[Buffer]:
        return self.built.nest.reads

    @property
    def writes(self) -> list[Buffer]:
        return self.built.nest.writes


class _Fusion:
    def __init__(self, graph: Graph, lowered: Lowered, in_place: set[str]) -> None:
        """`in_place` names the updated inputs that scatters may write to directly."""
        self.graph, self.lowered = graph, lowered
        self.realized: dict[Lazy, Buffer] = {}
        self.overwrites: dict[Lazy, Buffer] = {}
        """For each tensor that is realized by a scatter, what its memory holds beforehand."""
        self.chains = {name: chain for name in graph.updates if name in in_place and (chain := self._scatters_to(name))}
        self.built: dict[tuple[tuple[Lazy, ...], frozenset[Lazy]], _Group] = {}

    def run(self) -> Program:
        tensors = self.lowered.tensors
        inputs = [self._realize(tensors[given.value.name]) for given in self.graph.inputs]
        for name, chain in self.chains.items():
            for before, after in itertools.pairwise([tensors[name], *chain]):
                self._overwrite(after, self._realize(before))
        given = [*inputs, *self.realized.values()]
        for tensor in tensors.values():
            if tensor.scan_dim is not None:
                self._realize(tensor)
        outputs = self._outputs(given)
        updates = [(self._realize(tensors[old]), self._update(old, given)) for old in self.graph.updates]
        calls = {call.serial: self._extern_call(call) for call in self.lowered.extern_calls}
        while True:
            try:
                steps = self._order(calls)
            except MustRealizeError as need:
                assert need.tensor not in self.realized, "fusion is not making progress"
                self._realize(need.tensor)
            else:
                held = {name: t.buffer or self.realized.get(t) for name, t in reversed(tensors.items())}
                values = {buffer.name: name for name, buffer in held.items() if buffer}
                return Program(self.graph, inputs, steps, outputs, updates, values=values)

    def _scatters_to(self, name: str) -> list[Lazy]:
        """Returns the scatters that lead from an input to its new value, or none if something else does."""
        tensors, chain = self.lowered.tensors, list[Lazy]()
        earlier = [tensor for tensor in tensors.values() if tensor.scatter]
        current = tensors[self.graph.updates[name]]
        while not are_same(current, tensors[name]):
            found = next((tensor for tensor in earlier if are_same(tensor, current)), None)
            if not found or not found.scatter:
                return []
            chain.insert(0, found)
            current = found.scatter.base
        return chain

    def is_safe_in_place(self, name: str, program: Program) -> bool:
        """Returns whether nothing needs the input's old values, once a scatter has written over them."""
        # On a CPU a failed check runs the reference, which must find its inputs as they were.
        checks = {self.realized[check] for check in self.lowered.checks} if self.graph.device == "cpu" else set()
        # PyTorch's result may be a view of its argument, and be read later.
        viewed = {b for s in program.steps if isinstance(s, ExternCall) and not s.why.library for b in s.reads}
        for tensor in self.chains.get(name, ()):
            old = self.overwrites[tensor]
            at = next(k for k, step in enumerate(program.steps) if self.realized[tensor] in step.writes)
            if old in viewed or any(old in step.reads or checks & set(step.writes) for step in program.steps[at:]):
                return False
        return True

    def _update(self, name: str, taken: list[Buffer]) -> View:
        if chain := self.chains.get(name):
            return View.of(self.realized[chain[-1]])
        return self._fresh(self.lowered.tensors[self.graph.updates[name]], taken, "new")

    def _overwrite(self, tensor: Lazy, before: Buffer) -> None:
        self.overwrites[tensor], self.realized[tensor] = before, replace(before)

    def _outputs(self, inputs: list[Buffer]) -> list[View]:
        """Lays each output out as eager does, and as a view of whatever eager's is a view of."""
        graph, tensors = self.graph, self.lowered.tensors
        outputs: dict[int, View] = {}
        for k, name in enumerate(graph.outputs):
            if k not in graph.aliases:
                taken = [*inputs, *(output.buffer for output in outputs.values())]
                outputs[k] = self._in_order(tensors[name], graph.orders.get(k), taken)
        for k, alias in graph.aliases.items():
            base = outputs[alias.base] if isinstance(alias.base, int) else View.of(self._realize(tensors[alias.base]))
            shape, strides, (offset,) = map(self.lowered.sizes, (alias.shape, alias.strides, (alias.offset,)))
            outputs[k] = base if alias.is_base else View(base.buffer, shape, strides, base.start + offset)
        return [outputs[k] for k in sorted(outputs)]

    def _in_order(self, tensor: Lazy, order: tuple[int, ...] | None, taken: list[Buffer]) -> View:
        if not order or tensor.dtype not in KINDS or not tensor.example_size:
            return self._fresh(tensor, taken, "out")
        back = [order.index(axis) for axis in range(len(order))]
        turned = view(tensor, [tensor.shape[axis] for axis in order], lambda at: [at[k] for k in back])
        stored = self._fresh(turned, taken, "out")
        return View(stored.buffer, tensor.shape, tuple(stored.strides[k] for k in back), stored.start)

    def _realize(self, tensor: Lazy, name: str | None = None) -> Buffer:
        """Makes sure that the tensor is written to memory, and returns its buffer."""
        if tensor.scatter and not tensor.formula and tensor not in self.realized:
            self._overwrite(tensor, self._realize(tensor.scatter.start, name or tensor.name))
        if not tensor.buffer and tensor not in self.realized:
            name = self.lowered.names.new(name or tensor.name)
            self.realized[tensor] = Buffer(name, tensor.dtype, tensor.shape, contiguous(tensor.shape))
        return tensor.buffer or self.realized[tensor]

    def _view(self, tensor: Lazy) -> View | None:
        """Returns the tensor as a strided view of memory that exists anyway, if it is one."""
        if not tensor.is_view:
            return View.of(self._realize(tensor)) if tensor.buffer or tensor in self.realized else None
        point, variables = new_point(tensor.shape)

        def stored(source: Lazy) -> Buffer | None:
            if not source.is_view and source not in self.realized:
                raise MustRealizeError(source)
            return self.realized.get(source)

        try:
            value = Reader(stored)(tensor, point)
        except MustRealizeError:
            return None
        if value.op != "load" or len(value.indices) > 1 or value.attr.dtype != tensor.dtype:
            return None
        steps = [value.indices[0].stride(i.atom) if isinstance(i.atom, Var) else ZERO for i in point]
        strides = tuple(step for step in steps if step and not step.vars and never_negative(step))
        if len(strides) < len(steps):
            return None
        dense = contiguous(tensor.shape)
        strides = tuple(step if i != ZERO else usual for step, i, usual in zip(strides, point, dense, strict=True))
        return View(value.attr, tensor.shape, strides, value.indices[0].substitute(dict.fromkeys(variables, ZERO)))

    def _fresh(self, tensor: Lazy, taken: list[Buffer], name: str) -> View:
        """Stores a result contiguously, in none of the `taken` buffers, and in no buffer larger than itself."""
        found = self._view(tensor)
        is_whole = found and found.strides == contiguous(found.shape) and found.start == ZERO
        if found and is_whole and found.buffer not in taken and product(found.shape) == product(found.buffer.shape):
            return found
        if (tensor.buffer or self.realized.get(tensor)) in taken:
            if tensor.dtype not in KINDS or not tensor.example_size:
                return View.of(self._realize(tensor))
            tensor = copy_of(tensor, tensor.dtype)
        return View.of(self._realize(tensor, name))

    def _extern_call(self, call: LazyExternCall) -> ExternCall:
        # ATen's private operators count on their callers' `contiguous()`, which is only a view here.
        is_private = op_of(call.node).startswith("_") and not call.why.library

        def operand(leaf: Any) -> Any:
            if not isinstance(leaf, Lazy):
                return leaf
            found = self._view(leaf)
            is_usable = found and (found.strides == contiguous(found.shape) or not (is_private and leaf.is_view))
            return found if is_usable else View.of(self._realize(leaf))

        args = {name: map_leaves(arg, operand) for name, arg in call.args.items()}
        return ExternCall(call.node, args, [r.buffer if r else None for r in call.results], call.why, call.order)

    def _order(self, calls: dict[int, ExternCall]) -> list[Nest | ExternCall]:
        work: dict[int, Lazy | ExternCall] = {**calls, **{tensor.serial: tensor for tensor in self.realized}}
        steps: list[_Group | ExternCall] = []
        for _, item in sorted(work.items()):
            if isinstance(item, ExternCall):
                steps.append(item)
            elif not self._join(steps, item) and not self._join_rows(steps, item):
                group, at = self._group((item,)), len(steps)
                while item in self.lowered.checks and at and not set(steps[at - 1].writes) & set(group.reads):
                    at -= 1  # A check goes before as many updates as it can.
                steps.insert(at, group)
        built = [step.built for step in steps if isinstance(step, _Group)]
        # A reduction fused into two nests would cross its input twice. The latest may take the earlier ones with it.
        repeated = Counter(reduction for nest in built for reduction in nest.reductions)
        if twice := [r for r, count in repeated.items() if count > 1]:
            raise MustRealizeError(max(twice, key=lambda r: r.serial))
        # On a GPU a failed check ends the process's use of the device, so it need not come before any update.
        made = set() if self.graph.device == "cpu" else {check for nest in built for check in nest.checks}
        for check in self.lowered.checks:
            if check not in made and check not in self.realized:
                raise MustRealizeError(check)
        return [step.built.nest if isinstance(step, _Group) else step for step in steps]

    def _iterations(self, tensor: Lazy) -> tuple[bool, Shape]:
        """Tensors can share a nest if this is the same for them."""
        if tensor.scatter and tensor in self.overwrites:
            return True, tensor.scatter.values.shape
        return False, tensor.shape

    def _join(self, steps: list[_Group | ExternCall], tensor: Lazy) -> bool:
        """Adds the tensor to the latest nest of its shape, and returns whether it could be computed there."""
        for at, step in reversed(list(enumerate(steps))):
            if isinstance(step, _Group) and self._iterations(step.members[0]) == self._iterations(tensor):
                if tensor.scan_dim is not None or step.built.nest.scan:
                    return False
                if (old := self.overwrites.get(tensor)) and any(old in (*s.reads, *s.writes) for s in steps[at:]):
                    return False
                if old and set(step.writes) & set(self._group((tensor,)).reads):
                    return False
                return self._regroup(steps, at, (*step.members, tensor))
        return False

    def _join_rows(self, steps: list[_Group | ExternCall], tensor: Lazy) -> bool:
        """Joins a tensor with a nest of another shape, where one of the two has an element for each row of the other.

        That saves a pass if both need the same reduction, or if one needs the other's result.
        """
        if tensor.scan_op or tensor in self.overwrites:
            return False
        alone = self._group((tensor,))
        for at, step in reversed(list(enumerate(steps))):
            if not isinstance(step, _Group) or not step.built.reductions or step.built.nest.scan:
                continue
            if step.built.reductions & alone.built.reductions or set(step.writes) & set(alone.reads):
                first, *others = sorted((*step.members, tensor), key=lambda member: -member.example_size)
                fits = all(axes_within(other.shape, first.shape) is not None for other in others)
                # The rows of a column reduction would be read with a stride, and by too few tasks.
                is_along = not step.built.nest.column or first is not tensor
                return fits and is_along and self._regroup(steps, at, (first, *others))
        return False

    def _regroup(self, steps: list[_Group | ExternCall], at: int, members: tuple[Lazy, ...]) -> bool:
        try:
            joined = self._group(members)
        except MustRealizeError:
            return False
        if {b for later in steps[at + 1 :] for b in later.writes} & set(joined.reads):
            return False
        steps[at] = joined
        return True

    def _group(self, members: tuple[Lazy, ...]) -> _Group:
        latest = max(member.serial for member in members)
        key = members, frozenset(t for t in self.realized if t.serial < latest)
        if key not in self.built:
            if members[0] in self.overwrites:
                targets = [(t.scatter, self.overwrites[t], self.realized[t]) for t in members if t.scatter]
                built = build_scatter(targets, self.realized.get)
            else:
                built = build_nest({t: self.realized[t] for t in members}, self.realized.get)
            self.built[key] = _Group(members, built)
        return self.built[key]
