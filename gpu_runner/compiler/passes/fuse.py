"""Decides which tensors are realized, and orders the nests and extern calls that write them.

Everything starts fused. A tensor is realized, or written to memory, only when building a nest proves that it must be.
"""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from agent_runtime.contracts.graph import Graph, Node
from agent_runtime.contracts.schedule import ExternOp, Partition, Splitting
from gpu_runner.compiler.ir.expr import KINDS, Buffer
from gpu_runner.compiler.ir.index import ZERO, Var, never_negative, product
from gpu_runner.compiler.ir.lazy import Lazy, MustRealizeError, Reader, contiguous, copy_of, new_point, view
from gpu_runner.compiler.ir.nest import Nest
from gpu_runner.compiler.ir.templates import View
from gpu_runner.compiler.lowering.lower import LazyExternCall, Lowered
from gpu_runner.compiler.lowering.nodes import leaves, map_leaves
from gpu_runner.compiler.passes.loops import build_nest


@dataclass(frozen=True)
class ExternCall:
    """An operator that PyTorch runs. The tensors among its arguments are `View`s."""

    node: Node
    args: dict[str, Any]
    results: list[Buffer | None]
    why: ExternOp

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

    @property
    def nests(self) -> list[Nest]:
        return [step for step in self.steps if isinstance(step, Nest)]

    @property
    def results(self) -> set[Buffer]:
        """The buffers whose contents reach the caller, as an output or as an update of an input."""
        return {view.buffer for view in (*self.outputs, *(value for _, value in self.updates))}

    def partition(self) -> Partition:
        delegated = [step.why for step in self.steps if isinstance(step, ExternCall)]
        elsewhere = dict.fromkeys(op for variant in self.variants for op in variant.partition().delegated)
        delegated += [op for op in elsewhere if op not in delegated]
        regions = (step.region() for step in self.steps[self.frozen :] if isinstance(step, Nest))
        return Partition(regions=tuple(regions), delegated=tuple(delegated), rewrites=self.rewrites)


def fuse(graph: Graph, splitting: Splitting) -> Program:
    return replace(_Fusion(graph, splitting).run(), variants=tuple(fuse(other, splitting) for other in graph.variants))


@dataclass(frozen=True)
class _Group:
    members: tuple[Lazy, ...]
    nest: Nest
    reductions: set[Lazy]


class _Fusion:
    def __init__(self, graph: Graph, splitting: Splitting) -> None:
        self.graph, self.lowered = graph, Lowered(graph, splitting)
        self.realized: dict[Lazy, Buffer] = {}
        self.built: dict[tuple[tuple[Lazy, ...], frozenset[Lazy]], _Group] = {}

    def run(self) -> Program:
        tensors = self.lowered.tensors
        inputs = [self._realize(tensors[given.value.name]) for given in self.graph.inputs]
        for tensor in tensors.values():
            if tensor.scan_dim is not None:
                self._realize(tensor)
        outputs = self._outputs(inputs)
        updates = [
            (self._realize(tensors[old]), self._fresh(tensors[new], inputs, "new"))
            for old, new in self.graph.updates.items()
        ]
        calls = {call.serial: self._extern_call(call) for call in self.lowered.extern_calls}
        while True:
            try:
                steps = self._order(calls)
            except MustRealizeError as need:
                assert need.tensor not in self.realized, "fusion is not making progress"
                self._realize(need.tensor)
            else:
                return Program(self.graph, inputs, steps, outputs, updates)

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
        def operand(leaf: Any) -> Any:
            return (self._view(leaf) or View.of(self._realize(leaf))) if isinstance(leaf, Lazy) else leaf

        args = {name: map_leaves(arg, operand) for name, arg in call.args.items()}
        return ExternCall(call.node, args, [r.buffer if r else None for r in call.results], call.why)

    def _order(self, calls: dict[int, ExternCall]) -> list[Nest | ExternCall]:
        work: dict[int, Lazy | ExternCall] = {**calls, **{tensor.serial: tensor for tensor in self.realized}}
        steps: list[_Group | ExternCall] = []
        for _, item in sorted(work.items()):
            if isinstance(item, ExternCall):
                steps.append(item)
            elif not self._join(steps, item):
                steps.append(self._group((item,)))
        # A reduction fused into two nests would cross its input twice.
        repeated = Counter(r for step in steps if isinstance(step, _Group) for r in step.reductions)
        if twice := [r for r, count in repeated.items() if count > 1]:
            raise MustRealizeError(min(twice, key=lambda r: r.serial))
        return [step.nest if isinstance(step, _Group) else step for step in steps]

    def _join(self, steps: list[_Group | ExternCall], tensor: Lazy) -> bool:
        """Adds the tensor to the latest nest of its shape, and returns whether it could be computed there."""
        for at, step in reversed(list(enumerate(steps))):
            if isinstance(step, _Group) and step.members[0].shape == tensor.shape:
                if tensor.scan_dim is not None or step.nest.scan:
                    return False
                try:
                    joined = self._group((*step.members, tensor))
                except MustRealizeError:
                    return False
                later = {b for s in steps[at + 1 :] for b in (s.nest if isinstance(s, _Group) else s).writes}
                if later & set(joined.nest.reads):
                    return False
                steps[at] = joined
                return True
        return False

    def _group(self, members: tuple[Lazy, ...]) -> _Group:
        key = members, frozenset(t for t in self.realized if t.serial < members[-1].serial)
        if key not in self.built:
            self.built[key] = _Group(members, *build_nest({t: self.realized[t] for t in members}, self.realized.get))
        return self.built[key]
