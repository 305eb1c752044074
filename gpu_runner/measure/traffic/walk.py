"""Follows a kernel's IR through all its programs and loop trips, and records every address that it touches."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from agent_runtime.errors import UndecidedError
from gpu_runner.measure.traffic import arithmetic, values
from gpu_runner.measure.traffic.footprint import Footprint
from gpu_runner.measure.traffic.ir import Block, Operation, Place, nested
from gpu_runner.measure.traffic.values import Value, scalar
from gpu_runner.measure.traffic.work import operations_in

MOST_TRIPS = 100_000
_ACCESSES = {
    "tt.load": (True, False, 1),
    "tt.store": (False, True, 2),
    "tt.atomic_rmw": (True, True, 2),
    "tt.atomic_cas": (True, True, None),
    "tt.descriptor_load": (True, False, None),
    "tt.descriptor_store": (False, True, None),
    "tt.descriptor_reduce": (True, True, None),
}
"""Whether each reads, whether it writes, and which operand is its mask."""
_LOOPS = ("scf.for", "scf.while")
_CONTROL = (*_LOOPS, "scf.if")
Active = NDArray[np.bool_]
"""Which programs are at this point of the code."""
Descriptor = tuple[Value, ...]
"""A base pointer, then the sizes, then the strides."""


class Walk:
    """`parameters` has an item for each of the function's own, which is None for a float."""

    def __init__(self, function: Operation, grid: Sequence[int], parameters: Sequence[int | list[int] | None]) -> None:
        self.reads, self.writes = Footprint(), Footprint()
        self.loads: Counter[tuple[Place, bool]] = Counter()
        """The bytes that each load in the source requests, by its place and whether it goes through a descriptor."""
        self.assumptions: dict[str, None] = {}
        self.is_complete = True
        """False if a loop ran for as long as the data said, so that the counts may be too low."""
        self._grid = (*grid, 1, 1)[:3]
        self._needed = _needed(function)
        self._values: dict[int, Value] = {}
        self._descriptors: dict[int, Descriptor] = {}
        self._sweep, self._sweeps = 0, defaultdict[object, int](itertools.count(1).__next__)
        self._loops: list[int] = []
        """A number for this run of each loop that is open."""
        self._runs, self._trips = itertools.count(), 0
        (blocks,) = function.regions
        if len(parameters) != len(blocks[0].arguments):
            raise UndecidedError("its arguments could not be matched with the parameters of its IR")
        for name, given in zip(blocks[0].arguments, parameters, strict=True):
            if isinstance(given, list):
                self._descriptors[name] = tuple(map(scalar, given))
            self._values[name] = scalar(given) if isinstance(given, int) else values.data((1,))
        values.check_size(programs := math.prod(grid))
        self.operations, self.accesses = np.zeros(programs), np.zeros(programs, int)
        """Each program's arithmetic, and the number of its loads and stores."""
        self._operations_in: dict[int, float] = {}
        if programs:
            self._function(blocks, np.ones(programs, bool))

    @property
    def busy_programs(self) -> float:
        """Returns the whole work over the busiest program's, by bytes or by arithmetic, whichever is less even."""
        works = (self.reads.by_program + self.writes.by_program, self.operations)
        return min((float(work.sum() / work.max()) for work in works if work.any()), default=0)

    def _function(self, blocks: list[Block], everyone: Active) -> None:
        """An early `return` makes several blocks. Each is walked after all those that can jump to it."""
        arrived, waiting = {blocks[0].label: everyone}, {block.label: block for block in blocks}
        while waiting:
            awaited = {label for block in waiting.values() for label, _ in block.operations[-1].jumps()}
            if (label := next((label for label in waiting if label not in awaited), None)) is None:
                raise UndecidedError("its IR has a loop made of jumps")
            block = waiting.pop(label)
            if label not in arrived:
                continue
            active, end = arrived[label], block.operations[-1]
            self._block(block, active)
            ways = self._ways(end, active) if end.name == "cf.cond_br" else [active]
            for (target, passed), going in zip(end.jumps(), ways, strict=False):
                if going.any():
                    self._bind(waiting[target].arguments, passed, going if target in arrived else None)
                    arrived[target] = going | arrived.get(target, False)

    def _block(self, block: Block, active: Active) -> list[int]:
        """Returns the values that the block yields."""
        if id(block) not in self._operations_in:
            self._operations_in[id(block)] = operations_in(block)
        self.operations += self._operations_in[id(block)] * active
        for operation in block.operations:
            name = operation.name
            if name in _ACCESSES:
                self._access(operation, active)
            elif name in _CONTROL:
                {"scf.for": self._for, "scf.while": self._while, "scf.if": self._if}[name](operation, active)
            elif _hides_access(operation):
                raise UndecidedError(f"the memory that {name} touches, on line {operation.place[0]}, is not known")
            elif self._needed.intersection(operation.results):
                self._compute(operation)
            if name in (*_LOOPS, "tt.reduce"):
                self._sweep = self._sweeps[*self._loops[-1:], id(operation)]
        return block.yielded

    def _compute(self, operation: Operation) -> None:
        name, first = operation.name, operation.results[0]
        if name in ("tt.get_program_id", "tt.get_num_programs"):
            axis = "xyz".index(operation.text.split()[0])
            ids = np.arange(math.prod(self._grid)) // math.prod(self._grid[:axis]) % self._grid[axis]
            self._values[first] = scalar(ids if name == "tt.get_program_id" else self._grid[axis])
        elif name == "tt.make_tensor_descriptor":
            self._descriptors[first] = tuple(self._values[operand] for operand in operation.operands)
        else:
            operands = operation.operands if arithmetic.is_understood(operation) else []
            result = arithmetic.evaluate(operation, [self._values[operand] for operand in operands])
            self._values |= dict.fromkeys(operation.results, result)

    def _bind(self, names: Sequence[int], sources: Sequence[int], only: Active | None = None) -> None:
        """Passes values on, in `only` some programs or in all."""
        bound = {}
        for name, source in zip(names, sources, strict=True):
            if name not in self._needed:
                continue
            if source in self._descriptors:
                raise UndecidedError("it passes a tensor descriptor through a loop or a branch")
            bound[name] = new = self._values[source]
            if only is not None and not only.all():
                old = self._values[name]
                merged = values.select(scalar(only), new, old)
                bound[name] = replace(merged, unknown=values.union([new.unknown, old.unknown]))
        self._values |= bound

    def _forget(self, names: Sequence[int]) -> None:
        """Marks values as depending on data, since the path that made them did."""
        for name in self._needed.intersection(names):
            value = self._values[name]
            unknown = (2, *value.variation[1:])
            may_be_mask = all(np.isin(value.offset + extreme, (0, 1)).all() for extreme in value.extremes())
            self._values[name] = values.data(unknown) if may_be_mask else replace(value, unknown=unknown)

    def _ways(self, branch: Operation, active: Active) -> list[Active]:
        condition = self._values[branch.operands[0]]
        taken = active & (condition.offset != 0)
        if condition.unknown:
            self.assumptions["a branch depends on data, so both ways are counted"] = None
        return [taken, active if condition.unknown else active & ~taken]

    def _if(self, operation: Operation, active: Active) -> None:
        is_first = True
        for (block,), going in zip(operation.regions, self._ways(operation, active), strict=False):
            if going.any():
                self._bind(operation.results, self._block(block, going), None if is_first else going)
                is_first = False
        if self._values[operation.operands[0]].unknown:
            self._forget(operation.results)

    def _trips_of_loop(self) -> Iterator[int]:
        """Numbers a loop's trips. Each goes on with the same sweep."""
        self._loops.append(run := next(self._runs))
        for trip in itertools.count():
            self._sweep, self._trips = self._sweeps[run], self._trips + 1
            if self._trips > MOST_TRIPS:
                raise UndecidedError(f"a program makes more than {MOST_TRIPS:,} loop trips")
            yield trip

    def _for(self, loop: Operation, active: Active) -> None:
        ((body,),) = loop.regions
        (counter, *carried), bounds = body.arguments, [self._values[operand] for operand in loop.operands[:3]]
        start, stop, step = (bound.offset for bound in bounds)
        is_open = any(bound.unknown for bound in bounds)
        self._bind(carried, loop.operands[3:])
        for trip in self._trips_of_loop():
            going = active & ((start + trip * step < stop) | (is_open and not trip))
            if not going.any():
                break
            self._values[counter] = replace(scalar(start + trip * step), unknown=bounds[0].unknown)
            self._bind(carried, self._block(body, going), going | ~active)
        self._bind(loop.results, carried)
        self._leave(loop, is_open)

    def _while(self, loop: Operation, active: Active) -> None:
        (test,), (body,) = loop.regions
        going, is_open = active, False
        self._bind(test.arguments, loop.operands)
        for trip in self._trips_of_loop():
            condition, *passed = self._block(test, going)
            self._bind(loop.results, passed, going | ~active if trip else None)
            if is_open:
                break
            is_open = bool(self._values[condition].unknown)
            if not (going := going & (self._values[condition].offset != 0)).any():
                break
            self._bind(body.arguments, passed)
            self._bind(test.arguments, self._block(body, going))
        self._leave(loop, is_open)

    def _leave(self, loop: Operation, is_open: bool) -> None:
        self._loops.pop()
        if is_open:
            self._forget(loop.results)
            if any(inner.name in _ACCESSES for inner in nested(loop)):
                self.assumptions["the data decides how long a loop runs, so as little as one trip is counted"] = None
                self.is_complete = False

    def _access(self, operation: Operation, active: Active) -> None:
        reads, writes, _ = _ACCESSES[operation.name]
        self.accesses += active
        target, *rest = _addressing(operation)
        if is_tiled := target in self._descriptors:
            pointer, mask = _tile(operation, self._descriptors[target], [self._values[index] for index in rest])
        else:
            pointer, mask = self._values[target], self._values[rest[0]] if rest else scalar(1)
        if pointer.unknown and max(pointer.unknown) > 1:
            self.assumptions["some addresses depend on data, and are taken to be all different"] = None
        if mask.unknown:
            self.assumptions["some masks depend on data, and are taken to be true"] = None
        touched = pointer, mask, operation.element_bytes, active, self._sweep
        if writes:
            self.writes.touch(*touched)
        if reads:
            requested = self.reads.touch(*touched)
            if not writes:
                self.loads[operation.place, is_tiled] += requested
        if self._needed.intersection(operation.results):
            programs, *lanes = values.union([pointer.variation, mask.variation]) or ()
            if writes:  # Each lane of an atomic sees another value, even at one address.
                programs, lanes = 2, list(operation.shape())
            self._values[operation.results[0]] = values.data((2 if self._loops else programs, *lanes))


def _hides_access(operation: Operation) -> bool:
    is_opaque = operation.name in ("tt.call", "tt.elementwise_inline_asm", "tt.extern_elementwise")
    return (is_opaque and "!tt.ptr" in operation.text) or operation.name.startswith("tt.descriptor_")


def _addressing(access: Operation) -> list[int]:
    """Returns an access's pointer and mask, or its descriptor and indices."""
    if "descriptor" in access.name:
        return access.operands[: 1 + len(access.shape(0))]
    mask = _ACCESSES[access.name][2]
    return access.operands[:1] + (access.operands[mask : mask + 1] if mask else [])


def _tile(access: Operation, descriptor: Descriptor, indices: list[Value]) -> tuple[Value, Value]:
    """Returns the pointers of a descriptor's block, and the mask of those inside the tensor."""
    block = access.shape(0)
    pointer, mask, rank = descriptor[0], scalar(1), len(block)
    for axis, (index, size, stride) in enumerate(zip(indices, descriptor[1:], descriptor[1 + rank :], strict=False)):
        lanes = np.arange(block[axis]).reshape([-1 if k == axis else 1 for k in range(rank)])
        position = values.add(index, values.tile(lanes))
        step = values.multiply(stride, scalar(access.element_bytes))
        pointer = values.add(pointer, values.multiply(position, step))
        if not (index.unknown or size.unknown):
            inside = values.compare(np.less, position, size), values.compare(np.greater_equal, position, scalar(0))
            mask = values.multiply(mask, values.multiply(*inside))
    return replace(pointer, unknown=values.union([value.unknown for value in (*descriptor, *indices)])), mask


def _needed(function: Operation) -> set[int]:
    """Returns the values that bear on an address, a mask or the path to an access. No others are worked out."""
    sources: dict[int, list[int]] = defaultdict(list)
    pending: list[int] = []
    blocks = {block.label: block for block in function.regions[0]}

    def passes(names: Sequence[int], given: Sequence[int]) -> None:
        for name, source in zip(names, given, strict=False):
            sources[name].append(source)

    for operation in nested(function):
        name, operands, results = operation.name, operation.operands, operation.results
        regions = [region[0] for region in operation.regions]
        ends = [block.yielded for block in regions]
        if name in _ACCESSES:
            pending += _addressing(operation)
        elif name == "scf.for":
            pending += operands[:3]
            carried = regions[0].arguments[1:]
            passes(carried, operands[3:])
            passes(carried, ends[0])
            passes(results, carried)
        elif name == "scf.while":
            pending.append(ends[0][0])
            passes(regions[0].arguments, operands)
            passes(regions[0].arguments, ends[1])
            passes(regions[1].arguments, ends[0][1:])
            passes(results, ends[0][1:])
        elif name == "scf.if":
            pending += operands
            for end in ends:
                passes(results, end)
        elif name.startswith("cf."):
            pending += operands[:1] if name == "cf.cond_br" else []
            for label, passed in operation.jumps():
                passes(blocks[label].arguments, passed)
        elif arithmetic.is_understood(operation) or name == "tt.make_tensor_descriptor":
            sources[results[0]] += operands
    needed: set[int] = set()
    while pending:
        if (value := pending.pop()) not in needed:
            needed.add(value)
            pending += sources[value]
    return needed
