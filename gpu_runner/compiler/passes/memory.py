"""Plans a native call: which of its nests can run side by side, and where its temporaries lie.

A team of threads runs the nests in *phases*, with a barrier after each. A temporary holds its place from the phase
that writes it to the last phase that reads it.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpu_runner.compiler.ir.expr import BYTES, Buffer
from gpu_runner.compiler.ir.index import ZERO, Index, Sym, ceil_div, greatest, maximum, never_negative
from gpu_runner.compiler.ir.nest import Nest

ALIGNMENT = 64
ARENA = "arena"
FEW_SYMBOLS = 8


class Place(NamedTuple):
    base: str
    """The arena, or a result that is written later."""
    start: Index
    """In bytes."""


class MemoryPlan(NamedTuple):
    places: dict[str, Place]
    arena_bytes: Index


def phases_of(nests: Sequence[Nest]) -> list[list[Nest]]:
    """Cuts nests into stretches in which none touches what another writes."""
    phases: list[list[Nest]] = []
    read, written, may_have_failed = set[str](), set[str](), False
    for nest in nests:
        reads, writes = ({buffer.name for buffer in buffers} for buffers in (nest.reads, nest.writes))
        # An input must stay as it was if a bounds check fails, so an update waits for the verdict.
        if not phases or written & (reads | writes) or read & writes or (may_have_failed and nest.scatters):
            phases.append([])
            read, written, may_have_failed = set(), set(), False
        phases[-1].append(nest)
        read |= reads
        written |= writes
        may_have_failed |= nest.can_fail
    return phases


def created_by(nests: Sequence[Nest]) -> list[Buffer]:
    """Returns the buffers that the nests need memory for. A scatter writes to memory that is there already."""
    return [store.buffer for nest in nests for store in nest.stores if not store.over]


@dataclass(eq=False)
class _Block:
    name: str
    size: Index
    last: int
    """The last phase that uses it."""
    neighbours: list["_Block"] = field(default_factory=list)
    """The blocks that are in use at the same time."""


def plan_memory(phases: Sequence[Sequence[Nest]], kept: Collection[str]) -> MemoryPlan:
    """Places every buffer that the phases create, but for those that are `kept` for afterwards."""
    last = {b.name: k for k, phase in enumerate(phases) for nest in phase for b in (*nest.reads, *nest.writes)}
    blocks, live, results = list[_Block](), list[_Block](), list[tuple[Buffer, int]]()
    for k, phase in enumerate(phases):
        live = [block for block in live if block.last >= k]
        for buffer in created_by(phase):
            if buffer.name in kept:
                results.append((buffer, k))
                continue
            block = _Block(buffer.name, ceil_div(_bytes(buffer), ALIGNMENT) * ALIGNMENT, last[buffer.name], list(live))
            for other in live:
                other.neighbours.append(block)
            live.append(block)
            blocks.append(block)

    places: dict[str, Place] = {}
    if results:  # A language model's logits dwarf its activations, and lie idle until the end.
        host, written = max(results, key=lambda result: _bytes(result[0]).example * result[1])
        room = _bytes(host)
        for block, starts in _stacked([b for b in blocks if b.last < written], room.example).items():
            if all(never_negative(room - start - block.size) for start in starts):
                places[block.name] = Place(host.name, maximum(starts))
    rest = _stacked([block for block in blocks if block.name not in places])
    places |= {block.name: Place(ARENA, maximum(starts)) for block, starts in rest.items()}
    return MemoryPlan(places, maximum(start + block.size for block, starts in rest.items() for start in starts))


def _bytes(buffer: Buffer) -> Index:
    return buffer.span * BYTES[buffer.dtype]


def _stacked(blocks: Sequence[_Block], room: float = float("inf")) -> dict[_Block, list[Index]]:
    """Places the blocks that fit in `room`. Each starts at the largest of the offsets that it is given.

    The example sizes decide only which block lies under which. A block starts where its neighbours below it end, so no
    two overlap at any size, and sizes that cannot be compared still share memory.
    """
    at: dict[_Block, int] = {}
    for block in sorted(blocks, key=lambda block: (not _meets_many_symbols(block), -block.size.example)):
        start = 0
        for other in sorted((other for other in block.neighbours if other in at), key=at.__getitem__):
            if start + block.size.example <= at[other]:
                break
            start = max(start, at[other] + other.size.example)
        if start + block.size.example <= room:
            at[block] = start
    starts: dict[_Block, list[Index]] = {}
    for block in sorted(at, key=at.__getitem__):
        ends = (start + other.size for other in block.neighbours for start in starts.get(other, ()))
        starts[block] = greatest(ends) or [ZERO]
    return starts


def _meets_many_symbols(block: _Block) -> bool:
    """Such a block goes at the bottom. Above its neighbours, it would have a long formula for its start."""
    return (
        len({atom for other in block.neighbours for atom in other.size.atoms() if isinstance(atom, Sym)}) > FEW_SYMBOLS
    )
