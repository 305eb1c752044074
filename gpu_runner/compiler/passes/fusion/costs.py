"""Decides which tensors it pays to realize, before any nest is built.

A formula is computed again by every kernel that reads it, and at every element that it is broadcast to. Each such
tensor is priced both ways, in bytes moved, from the first to the last. Whether inlining it is legal is for `loops.py`.
"""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpu_runner.compiler.ir.expr import BYTES, COSTLY, Expr, position, walk
from gpu_runner.compiler.ir.index import ONE
from gpu_runner.compiler.ir.lazy import Lazy, ShallowReader, new_point
from gpu_runner.compiler.ir.nest import size
from gpu_runner.compiler.passes.fusion.storage import Storage

# These bound a nest, so that the time to compile a graph is linear in its depth whatever the prices say.
MOST_TENSORS = 150
MOST_BUFFERS = 8
MOST_REDUCTIONS = 6

SLOW = {"div": 6, "sqrt": 10, "rsqrt": 16}
"""What these cost, in additions."""


class Prices(NamedTuple):
    operation_bytes: float
    """The bytes that move in the time of one operation on one element."""
    hidden_operations: int
    """This many operations on an element hide behind a kernel's traffic."""
    launch_bytes: int


CPU = Prices(operation_bytes=0.5, hidden_operations=8, launch_bytes=4096)
GPU = Prices(operation_bytes=0.1, hidden_operations=100, launch_bytes=4 << 20)


class _Read(NamedTuple):
    elements: int
    """How many different elements of an operand a formula reads."""
    taps: int
    """The same, but an element counts again for each window that it is in."""
    visits: int
    """How many elements it is broadcast to, if a loop computes only once what does not vary along it."""


@dataclass
class _Formula:
    """What one tensor does, apart from what its operands do. A view counts as its base."""

    operands: dict[Lazy, _Read] = field(default_factory=dict)
    operations: int = 0
    reduces: bool = False
    looks_up: bool = False


@dataclass
class _Cone:
    """All that a kernel inlines to compute one tensor."""

    inlined: set[Lazy] = field(default_factory=set)
    loaded: dict[Lazy, int] = field(default_factory=dict)
    """The tensors in memory, and how many elements it reads of each."""
    operations: int = 0
    reductions: int = 0
    looks_up: bool = False

    @property
    def bytes(self) -> int:
        return sum(count * BYTES[tensor.dtype] for tensor, count in self.loaded.items())


class Costs:
    def __init__(
        self, storage: Storage, wanted: Sequence[Lazy], calls: Sequence[int], hosts: set[Lazy], prices: Prices
    ) -> None:
        """`wanted` are tensors that will be realized unless they turn out to be views of others that are. `calls` has
        the serial of each extern call. `hosts` are the results of those that can take an epilogue."""
        self._storage, self._wanted, self._hosts, self._prices = storage, set(wanted), hosts, prices
        self._formulas: dict[Lazy, _Formula] = {}
        self._readers: dict[Lazy, list[Lazy]] = {}
        self._explore([*storage.realized, *wanted])
        self._cuts = sorted([*calls, *(tensor.serial for tensor in self._formulas if tensor.scan_op)])
        self._order = sorted(self._formulas, key=lambda tensor: tensor.serial)
        self._kernels: dict[Lazy, int] = {}
        """The stretches whose kernels need the tensor, as bits. Nests in one stretch can mostly be joined."""
        self._first: dict[Lazy, Lazy] = {}
        """The first realized tensor that needs it."""
        self._reduced: set[Lazy] = set()
        for tensor in reversed(self._order):
            self._trace(tensor)

    def realize_what_pays(self) -> None:
        for tensor in self._order:
            if self._formulas[tensor].operands and not self._is_root(tensor) and (cone := self._paying_cone(tensor)):
                whole = [t for t, count in cone.loaded.items() if count >= tensor.example_size]
                self._storage.realize_like(tensor, max(whole, key=lambda t: t.serial, default=None))

    def _explore(self, pending: list[Lazy]) -> None:
        storage = self._storage
        while pending:
            if (tensor := pending.pop()).buffer or tensor in self._formulas:
                continue
            if tensor.is_stage or not tensor.formula:
                storage.realize(tensor)
            if tensor.scatter and not tensor.formula and tensor.scatter.start in storage.realized:
                pending.append(tensor.scatter.start)
            formula = self._formulas[tensor] = self._formula_of(tensor)
            for operand in formula.operands:
                self._readers.setdefault(operand, []).append(tensor)
                pending.append(operand)

    def _formula_of(self, tensor: Lazy) -> _Formula:
        read, scatter = ShallowReader(lambda _: False), tensor.scatter if tensor in self._storage.overwrites else None
        point, variables = new_point((scatter.values if scatter else tensor).shape)
        if scatter:
            values = [read(scatter.values, point), *map(position, scatter.place(read, point))]
        else:
            assert tensor.formula
            values = [tensor.formula(read, point)]
        formula, count = _Formula(), (scatter.values if scatter else tensor).example_size
        for node in walk(values):
            if node.op != "element":
                formula.operations += _operations(node)
                formula.reduces |= node.op == "reduce"
                formula.looks_up |= node.op == "bounds_check"
                continue
            # A `cat` or a pad reads each part only where it lies.
            is_placed = tensor.is_view and not tensor.base
            operand, varies = node.attr, bool(variables) and variables[-1] in node.vars and not is_placed
            while True:
                varies &= bool(operand.shape) and operand.shape[-1] != ONE
                if not operand.base or operand in self._storage.realized:
                    break
                operand = operand.base
            before = formula.operands.get(operand, _Read(0, 0, 0))
            taps = before.taps + min(size(node.vars).example, operand.example_size)
            elements = min(taps, operand.example_size)
            formula.operands[operand] = _Read(elements, taps, max(elements, before.visits, count if varies else 0))
        return formula

    def _is_root(self, tensor: Lazy) -> bool:
        return tensor in self._storage.realized or tensor in self._wanted

    def _stretch(self, tensor: Lazy) -> int:
        return bisect(self._cuts, self._storage.copies.get(tensor, tensor).serial)

    def _trace(self, tensor: Lazy) -> None:
        if self._is_root(tensor):
            self._kernels[tensor], self._first[tensor] = 1 << self._stretch(tensor), tensor
            return
        readers, kernels = self._readers[tensor], 0
        for reader in readers:
            kernels |= self._kernels[reader]
            if reader in self._reduced or self._formulas[reader].reduces:
                self._reduced.add(tensor)
        self._kernels[tensor] = kernels
        self._first[tensor] = min((self._first[reader] for reader in readers), key=lambda t: t.serial)

    def _cone(self, tensor: Lazy) -> _Cone:
        cone, pending = _Cone({tensor}), [tensor]
        while pending:
            formula = self._formulas[pending.pop()]
            cone.operations += formula.operations
            cone.reductions += formula.reduces
            cone.looks_up |= formula.looks_up
            for operand, read in formula.operands.items():
                if self._storage.buffer_of(operand):
                    cone.loaded[operand] = max(cone.loaded.get(operand, 0), read.elements)
                elif operand not in cone.inlined:
                    cone.inlined.add(operand)
                    pending.append(operand)
        return cone

    def _paying_cone(self, tensor: Lazy) -> _Cone | None:
        """Returns what the tensor's nest would compute, if that nest is worth having."""
        readers, count = self._readers[tensor], tensor.example_size
        reads = [self._formulas[reader].operands[tensor] for reader in readers]
        visits, taps = max(read.visits for read in reads), max(read.taps for read in reads)
        if len(readers) == 1 and max(visits, taps) <= count:
            return None
        # If all its readers serve the same kernels, the choice is theirs.
        branches = len({self._kernels[reader] for reader in readers}) > 1
        kernels, cone = self._kernels[tensor].bit_count() if branches else 1, self._cone(tensor)
        whole = [t for t, elements in cone.loaded.items() if elements >= count]
        is_reduced = len(readers) > 1 and tensor in self._reduced
        if len(cone.inlined) > MOST_TENSORS or (kernels > 1 and len(whole) > MOST_BUFFERS):
            return cone
        if is_reduced and cone.reductions > MOST_REDUCTIONS and count >= max(t.example_size for t in cone.inlined):
            return cone
        if kernels > 1 and cone.looks_up and self._hosts:
            return cone  # A template kernel cannot take in a bounds check.

        prices, own_bytes = self._prices, count * BYTES[tensor.dtype]
        share = max(read.elements for read in reads) / count
        is_costly = not cone.reductions and cone.operations > prices.hidden_operations * count
        work = cone.operations * prices.operation_bytes
        inlined = kernels * (cone.bytes * share + work * (visits / count if is_costly else share))
        realized = cone.bytes + work + own_bytes + kernels * share * own_bytes
        if host := self._host_of(cone, count):
            # As an epilogue it saves writing and reading the host. A norm loops over its row more than once, so it is
            # better off with one tensor to load than with several.
            realized -= 2 * count * BYTES[host.dtype]
            inlined += work * max(taps / count - 1, 0)
            return cone if realized < inlined or (is_reduced and len(whole) > 1) else None
        first = self._first[tensor]
        if first.shape == tensor.shape and self._stretch(first) == self._stretch(tensor):
            return cone if kernels > 1 and realized - own_bytes < inlined else None  # That one's nest stores it.
        return cone if realized + prices.launch_bytes < inlined else None

    def _host_of(self, cone: _Cone, count: int) -> Lazy | None:
        """Returns a result that nothing outside the cone reads, and whose epilogue the cone could be."""
        if cone.reductions or cone.looks_up:
            return None
        hosts = (t for t, elements in cone.loaded.items() if t in self._hosts and t.example_size == elements == count)
        return next((host for host in hosts if cone.inlined.issuperset(self._readers[host])), None)


def _operations(node: Expr) -> int:
    """Estimates a node's work over the whole tensor. 64-bit integers fill twice the vectors, and have few operators."""
    if node.op == "const":
        return 0
    each = 20 if node.op in COSTLY else SLOW.get(node.op, 1)
    is_wide = any(part.kind == "i64" for part in (node, *node.args))
    return each * (3 if is_wide else 1) * size(node.vars).example * size(node.over).example
