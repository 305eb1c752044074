"""Finds kernels that run back to back: those that could be fused, and attention that is written out."""

import functools
import re
from collections import defaultdict
from dataclasses import dataclass, field

from agent_runtime.analysis.digest import STREAMING, Chain, Kind

LONGEST_CHAIN, MOST_CHAINS, MOST_KEPT = 16, 5000, 20


@dataclass(slots=True)
class _Lane:
    matmul: tuple[str, float] | None = None
    names: list[str] = field(default_factory=list)
    times_us: list[float] = field(default_factory=list)


@dataclass(slots=True)
class _Sum:
    names: tuple[str, ...]
    runs: int = 0
    launches: int = 0
    total_us: float = 0
    removable_us: float = 0


@functools.lru_cache(4096)
def _is_softmax(name: str) -> bool:
    return bool(re.search(r"(?i)(?<!log_)(?<!log)softmax(?!.*backward)", name))


class Chains:
    def __init__(self) -> None:
        self._lanes = defaultdict[int, _Lane](_Lane)
        self._fusable: dict[frozenset[str], _Sum] = {}
        self._attention: dict[frozenset[str], _Sum] = {}

    def see(self, place: int, name: str, kind: Kind, time_us: float) -> None:
        lane = self._lanes[place]
        if kind in STREAMING:
            lane.names.append(name)
            lane.times_us.append(time_us)
            if len(lane.names) < LONGEST_CHAIN:
                return
        elif kind == "gemm" and lane.matmul and "addmm" not in name and any(map(_is_softmax, lane.names)):
            (first, first_us), between_us = lane.matmul, sum(lane.times_us)
            _add(self._attention, [first, *lane.names, name], first_us + between_us + time_us, between_us, True)
            self._lanes[place] = _Lane()
            return
        self._end(lane)
        lane.matmul = (name, time_us) if kind == "gemm" else None

    def found(self) -> tuple[tuple[Chain, ...], tuple[Chain, ...]]:
        for lane in self._lanes.values():
            self._end(lane)
        return _longest(self._fusable), _longest(self._attention)

    def _end(self, lane: _Lane) -> None:
        if len(lane.names) > 1:  # Fused, they can take no less than the longest of them.
            _add(self._fusable, lane.names, total_us := sum(lane.times_us), total_us - max(lane.times_us))
        lane.names.clear()
        lane.times_us.clear()


def _add(
    sums: dict[frozenset[str], _Sum], names: list[str], total_us: float, removable_us: float, in_full: bool = False
) -> None:
    """Adds a chain under its set of names, so that a loop's kernels are one chain wherever the loop is cut."""
    if not (found := sums.get(key := frozenset(names))):
        if len(sums) >= MOST_CHAINS:
            return
        found = sums[key] = _Sum(tuple(names if in_full else dict.fromkeys(names)))
    found.runs += 1
    found.launches += len(names)
    found.total_us += total_us
    found.removable_us += removable_us


def _longest(sums: dict[frozenset[str], _Sum]) -> tuple[Chain, ...]:
    ranked = sorted(sums.values(), key=lambda found: -found.total_us)[:MOST_KEPT]
    return tuple(Chain.model_validate(found, from_attributes=True) for found in ranked)
