"""Maps each profiler's hardware counters to one set of names."""

import functools
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from agent_runtime.analysis.knowledge import sheet


class Meaning(NamedTuple):
    counter: str
    rank: int
    scale: float


@functools.cache
def _meanings() -> dict[str, Meaning]:
    found = {}
    for counter, names in sheet("counters")["counters"].items():
        for rank, entry in enumerate(names):
            name, _, scale = entry.partition(" * ")
            found[name] = Meaning(counter, rank, float(scale or 1))
    # `rocpd convert` writes rocprofv3's columns in another case.
    return {name.lower(): meaning for name, meaning in found.items()} | found


def meaning_of(name: str, unit: str = "") -> Meaning | None:
    known = _meanings()
    return known.get(f"{name} [{unit}]") or known.get(name) or known.get(name.lower())


class Means:
    """Averages each counter over a kernel's launches."""

    def __init__(self) -> None:
        self._sums: dict[Meaning, list[float]] = defaultdict(lambda: [0.0, 0])

    def add(self, meaning: Meaning, value: float) -> None:
        if 0 <= value < 1e24:
            entry = self._sums[meaning]
            entry[0] += value * meaning.scale
            entry[1] += 1

    def counters(self) -> dict[str, float]:
        ranked = sorted(self._sums.items(), key=lambda item: -item[0].rank)
        return {meaning.counter: total / count for meaning, (total, count) in ranked}


def counters_in(values: Mapping[str, object]) -> dict[str, float]:
    means = Means()
    for name, value in values.items():
        if (meaning := meaning_of(name)) and isinstance(value, int | float):
            means.add(meaning, value)
    return means.counters()
