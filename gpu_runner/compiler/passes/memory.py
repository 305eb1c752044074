"""Plans a native call: which of its nests can run side by side, and where its temporaries lie.

A team of threads runs the nests in *phases*, with a barrier after each. A temporary holds its place from the phase
that writes it to the last phase that reads it.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gpu_runner.compiler.ir.expr import BYTES, Buffer
from gpu_runner.compiler.ir.index import ZERO, Index, ceil_div, never_negative
from gpu_runner.compiler.ir.nest import Nest

ALIGNMENT = 64
ARENA = "arena"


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
        # An input must stay as it was if a bounds check fails, so a scatter waits for the verdict.
        if not phases or written & (reads | writes) or read & writes or (may_have_failed and nest.scatters):
            phases.append([])
            read, written, may_have_failed = set(), set(), False
        phases[-1].append(nest)
        read, written, may_have_failed = read | reads, written | writes, may_have_failed or nest.can_fail
    return phases


def created_by(nests: Sequence[Nest]) -> list[Buffer]:
    """Returns the buffers that the nests need memory for. A scatter writes to memory that is there already."""
    return [store.buffer for nest in nests for store in nest.stores if not store.over]


@dataclass(frozen=True)
class _Gap:
    base: str
    start: Index
    size: Index
    until: float = float("inf")
    """The phase in which its base is written."""

    @property
    def end(self) -> Index:
        return self.start + self.size


def plan_memory(phases: Sequence[Sequence[Nest]], kept: Collection[str]) -> MemoryPlan:
    """Places every buffer that the phases create, but for those that are `kept` for afterwards.

    Sizes may be symbolic, so a gap is used only if it is large enough whatever the symbols are.
    """
    last = {b.name: k for k, phase in enumerate(phases) for nest in phase for b in (*nest.reads, *nest.writes)}
    created = [created_by(phase) for phase in phases]
    results = [
        _Gap(b.name, ZERO, b.span * BYTES[b.dtype], k) for k, made in enumerate(created) for b in made if b.name in kept
    ]
    # A language model's logits dwarf its activations, and lie idle until the end.
    gaps = sorted(results, key=lambda gap: -gap.size.example * gap.until)[:1]
    held, places, top = dict[str, _Gap](), dict[str, Place](), ZERO
    for k, made in enumerate(created):
        for buffer in sorted((b for b in made if b.name not in kept), key=lambda b: -b.example_bytes):
            size = ceil_div(buffer.span * BYTES[buffer.dtype], ALIGNMENT) * ALIGNMENT
            fitting = [gap for gap in gaps if gap.until > last[buffer.name] and never_negative(gap.size - size)]
            if fitting:
                gaps.remove(gap := min(fitting, key=lambda gap: gap.size.example))
                gaps += [replace(gap, start=gap.start + size, size=gap.size - size)] if gap.size != size else []
            else:
                at_top = (g for g in gaps if g.base == ARENA and g.end == top and never_negative(size - g.size))
                gap = next(at_top, _Gap(ARENA, top, ZERO))
                gaps, top = [other for other in gaps if other is not gap], gap.start + size
            held[buffer.name], places[buffer.name] = replace(gap, size=size), Place(gap.base, gap.start)
        for name in [name for name in held if last[name] == k]:
            gaps = _with_gap(gaps, held.pop(name))
    return MemoryPlan(places, top)


def _with_gap(gaps: list[_Gap], freed: _Gap) -> list[_Gap]:
    """Adds a gap, merged with its neighbours."""
    others = []
    for gap in gaps:
        if gap.base == freed.base and gap.end == freed.start:
            freed = replace(gap, size=gap.size + freed.size)
        elif gap.base == freed.base and gap.start == freed.end:
            freed = replace(freed, size=freed.size + gap.size)
        else:
            others.append(gap)
    return [*others, freed]
