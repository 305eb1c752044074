"""Decides which tensors are realized, and orders the nests and extern calls that write them.

A tensor is realized, or written to memory, if the caller or an extern call needs it, if that is cheaper than computing
it again (`fusion/costs.py`), or if a nest cannot be built with it inlined (`loops.py`).
"""

import itertools
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

from agent_runtime.contracts.graph import Graph, Input, Node
from agent_runtime.contracts.schedule import ExternOp, Partition, Schedule, Splitting
from gpu_runner.compiler.ir.expr import KINDS, Buffer
from gpu_runner.compiler.ir.index import ONE, ZERO
from gpu_runner.compiler.ir.lazy import Lazy, are_same, contiguous
from gpu_runner.compiler.ir.nest import Nest
from gpu_runner.compiler.ir.regions import region_of
from gpu_runner.compiler.ir.templates import FACTORS, View
from gpu_runner.compiler.lowering.lower import LazyExternCall, Lowered
from gpu_runner.compiler.lowering.nodes import leaves, map_leaves, op_of
from gpu_runner.compiler.passes.fma import with_multiply_adds
from gpu_runner.compiler.passes.fusion.costs import CPU, GPU, Costs
from gpu_runner.compiler.passes.fusion.grouping import Group, Grouping
from gpu_runner.compiler.passes.fusion.storage import Storage, has_strides

NOISE = ("exponential", "uniform", "rand", "rand_like")
"""A sampler's noise comes from PyTorch's generator by design, so drawing it counts as no work left to PyTorch."""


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

    @property
    def may_raise(self) -> bool:
        """The library's calls depend only on shapes, and those have been checked."""
        return not self.why.library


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
    turned: Mapping[str, tuple[str, tuple[int, ...]]] = field(default_factory=dict)
    """Likewise for the buffers that hold a value with its axes in another order, and with that order."""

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
        delegated = [step.why for step in self.steps if isinstance(step, ExternCall) and op_of(step.node) not in NOISE]
        elsewhere = dict.fromkeys(op for variant in self.variants for op in variant.partition().delegated)
        delegated += [op for op in elsewhere if op not in delegated]
        each_call = replace(self, steps=self.steps[self.frozen :]).nests
        regions = (region_of(nest, resident, self.graph.device == "cpu") for nest in each_call)
        return Partition(regions=tuple(regions), delegated=tuple(delegated), rewrites=self.rewrites)


def fuse(graph: Graph, splitting: Splitting, epilogues: bool = False) -> Program:
    """With `epilogues`, template kernels will replace the library's calls, and take in their pointwise readers."""
    lowered = Lowered(graph if graph.device == "cpu" else with_multiply_adds(graph), splitting)
    in_place = set(graph.updates)
    while True:
        fusion = _Fusion(graph, lowered, in_place, epilogues)
        program = fusion.run()
        if not (unsafe := fusion.unsafe_in_place(program)):
            return replace(program, variants=tuple(fuse(other, splitting, epilogues) for other in graph.variants))
        in_place -= unsafe


class _Fusion:
    def __init__(self, graph: Graph, lowered: Lowered, in_place: set[str], epilogues: bool) -> None:
        """`in_place` names the updated inputs that scatters may write to directly."""
        self.graph, self.lowered, self.storage = graph, lowered, Storage(deepcopy(lowered.names))
        self.on_cpu = graph.device == "cpu"
        self.first_checks = lowered.checks if self.on_cpu and graph.updates else []
        """The bounds checks that must come before any update. On a CPU a failed one runs the reference, which must find
        its inputs as they were. On a GPU it ends the process's use of the device."""
        self.chains = {name: chain for name in graph.updates if name in in_place and (chain := self._scatters_to(name))}
        library = [call for call in lowered.extern_calls if epilogues and call.why.library]
        self.hosts = {result for call in library for result in call.results[:1] if result}
        self.viewed: set[Buffer] = set()
        """The buffers that PyTorch is given, and may return a view of."""

    def run(self) -> Program:
        graph, lowered, storage, tensors = self.graph, self.lowered, self.storage, self.lowered.tensors
        inputs = [storage.realize(tensors[given.value.name]) for given in graph.inputs]
        for name, chain in self.chains.items():
            for before, after in itertools.pairwise([tensors[name], *chain]):
                storage.overwrite(after, storage.realize(before))
        given = {*inputs, *storage.realized.values()}
        for tensor in (*(t for t in tensors.values() if t.scan_dim is not None), *self.first_checks):
            storage.realize(tensor)
        wanted = self._realize_needed()
        updated = {i.value.name: self._update_in_place(i) for i in graph.inputs if i.value.name in graph.updates}
        wanted += [tensors[graph.updates[name]] for name, buffer in updated.items() if not buffer]
        serials = [call.serial for call in lowered.extern_calls]
        Costs(storage, wanted, serials, self.hosts, CPU if self.on_cpu else GPU).realize_what_pays()

        outputs, updates = self._outputs(set(given)), []
        for old, new in graph.updates.items():
            value = View.of(buffer) if (buffer := updated[old]) else storage.alone(tensors[new], given, "new")
            updates.append((storage.realize(tensors[old]), value))
        calls = {call.serial: self._extern_call(call) for call in lowered.extern_calls}
        grouping = Grouping(storage, lowered.checks, {storage.realize(host) for host in self.hosts}, self.on_cpu)
        steps: list[Any] = [step.built.nest if isinstance(step, Group) else step for step in grouping.steps(calls)]
        turned = {
            c.writes[0].name: (c.node.results[0].name, c.order) for c in calls.values() if c.order and c.node.results[0]
        }
        return Program(graph, inputs, steps, outputs, updates, values=self._values(), turned=turned)

    def _realize_needed(self) -> list[Lazy]:
        """Realizes what the caller and the extern calls need. Returns the views among those that can wait, since the
        tensors under them may yet be realized."""
        graph, storage, wanted = self.graph, self.storage, []
        for k, name in enumerate(graph.outputs):
            if k not in graph.aliases and (tensor := self.lowered.tensors[name]).is_view:
                wanted.append(tensor)
            elif k not in graph.aliases:
                storage.realize(tensor, "out", graph.orders.get(k))
        for call in self.lowered.extern_calls:
            for leaf in leaves(call.args.values()):
                if not isinstance(leaf, Lazy):
                    continue
                if not (found := storage.view(leaf, may_realize=True, may_transpose=op_of(call.node) in FACTORS)):
                    wanted.append(leaf)
                elif not call.why.library:
                    self.viewed.add(found.buffer)
        return wanted

    def _values(self) -> dict[str, str]:
        storage, tensors = self.storage, self.lowered.tensors
        named, values = set(tensors.values()), dict[str, str]()
        for name, tensor in tensors.items():
            # A lowering may work in another shape than its result has.
            is_reshaped = tensor.base in storage.realized and tensor.base not in named
            held = tensor.base if tensor.base and is_reshaped and tensor.base.shape != tensor.shape else tensor
            if buffer := storage.buffer_of(tensor) or storage.buffer_of(held):
                values.setdefault(buffer.name, name)
        written = {storage.overwrites[update] for update in storage.updates}
        updates = ((storage.realize(tensors[old]), new) for old, new in self.graph.updates.items())
        return values | {buffer.name: new for buffer, new in updates if buffer in written}

    def _scatters_to(self, name: str) -> list[Lazy]:
        """Returns the scatters that lead from an input to its new value, or none if something else does."""
        tensors, chain = self.lowered.tensors, list[Lazy]()
        current = tensors[self.graph.updates[name]]
        while not are_same(current, tensors[name]):
            source = self.storage.source_of(current) if current.dtype in KINDS else None
            if not (source and source.base.scatter and are_same(source.base, current)):
                return []
            chain.insert(0, source.base)
            current = source.base.scatter.base
        return chain

    def unsafe_in_place(self, program: Program) -> set[str]:
        """Returns the inputs whose old values are needed after a scatter has written over them."""
        realized, written, last_read = self.storage.realized, dict[Buffer, int](), dict[Buffer, int]()
        for k, step in enumerate(program.steps):
            written.update(dict.fromkeys(step.writes, k))
            last_read.update(dict.fromkeys(step.loads if isinstance(step, Nest) else step.reads, k))
        checked = max((written[realized[check]] for check in self.first_checks), default=-1)

        def is_unsafe(tensor: Lazy) -> bool:
            old = self.storage.overwrites[tensor]
            return old in self.viewed or max(checked, last_read.get(old, -1)) >= written[realized[tensor]]

        return {name for name, chain in self.chains.items() if any(map(is_unsafe, chain))}

    def _update_in_place(self, given: Input) -> Buffer | None:
        """Has nests write an input's new value, and returns its buffer. Returns None if PyTorch must copy it there."""
        name, tensors = given.value.name, self.lowered.tensors
        if chain := self.chains.get(name):
            return self.storage.realized[chain[-1]]
        old, new = self.storage.realize(tensors[name]), tensors[self.graph.updates[name]]
        is_ours = old.dtype in KINDS and new.example_size and not given.value.device and old not in self.viewed
        is_broadcast = any(n != ONE and step == ZERO for n, step in zip(old.shape, old.strides, strict=True))
        if not is_ours or is_broadcast or (new.shape, new.dtype) != (old.shape, old.dtype):
            return None
        return self.storage.update(old, new)

    def _outputs(self, taken: set[Buffer]) -> list[View]:
        """Lays each output out as eager does, and as a view of whatever eager's is a view of."""
        graph, storage, tensors = self.graph, self.storage, self.lowered.tensors
        outputs: dict[int, View] = {}
        for k, name in enumerate(graph.outputs):
            if k not in graph.aliases:
                outputs[k] = storage.alone(tensors[name], taken, "out", graph.orders.get(k))
                taken.add(outputs[k].buffer)
        for k, alias in graph.aliases.items():
            base = outputs[alias.base] if isinstance(alias.base, int) else View.of(storage.realize(tensors[alias.base]))
            shape, strides, (offset,) = map(self.lowered.sizes, (alias.shape, alias.strides, (alias.offset,)))
            outputs[k] = base if alias.is_base else View(base.buffer, shape, strides, base.start + offset)
        return [outputs[k] for k in sorted(outputs)]

    def _extern_call(self, call: LazyExternCall) -> ExternCall:
        storage = self.storage
        # ATen's private operators count on their callers' `contiguous()`, which is only a view here.
        is_private = op_of(call.node).startswith("_")

        def operand(leaf: Any) -> Any:
            if not isinstance(leaf, Lazy):
                return leaf
            found = storage.view(leaf)
            if found and (call.why.library or has_strides(found, contiguous(found.shape))):
                return found
            # An operator may depend on its operand's strides, so it never gets a layout that fusion chose.
            if found and found.buffer not in storage.permuted and not (is_private and leaf.is_view):
                return found
            return View.of(storage.realize(storage.copy(leaf) if storage.buffer_of(leaf) else leaf))

        args = {name: map_leaves(arg, operand) for name, arg in call.args.items()}
        return ExternCall(call.node, args, [r.buffer if r else None for r in call.results], call.why, call.order)
