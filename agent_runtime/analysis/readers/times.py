"""Summarises the durations of many calls as quantiles."""

import random
from collections import defaultdict
from collections.abc import Iterable, Sequence

from agent_runtime.analysis.digest import Kernel, Times

QUANTILES, MOST_SORTED, LONGEST_CYCLE = 21, 20_000, 512
MOST_KERNELS = 250
REST = "(other {} kernels)"


def times_of(durations_us: Sequence[float], may_cycle: bool = False) -> Times:
    """Returns the quantiles. Without shapes, a name may cycle through sizes, so each slot is ranked apart."""
    period = _period(durations_us) if may_cycle else 1
    repeats = len(durations_us) // period
    most = max(MOST_SORTED // period, QUANTILES)
    cycles = range(repeats) if repeats <= most else random.Random(0).sample(range(repeats), most)
    slots = [sorted(durations_us[cycle * period + slot] for cycle in cycles) for slot in range(period)]
    ranked = Times.model_construct(quantiles_us=tuple(sum(rank) / period for rank in zip(*slots, strict=True)))
    count = min(repeats, QUANTILES)
    return Times(quantiles_us=tuple(round(ranked.at(k / max(count - 1, 1)), 3) for k in range(count)), repeats=repeats)


def _period(durations: Sequence[float]) -> int:
    """Returns the shortest shift under which the calls repeat about as well as under any."""
    count, window = len(durations), list(durations[-4 * LONGEST_CYCLE :])

    def likeness(shift: int) -> float:
        return sum(map(min, window, window[shift:])) / (sum(map(max, window, window[shift:])) or 1)

    shifts = [n for n in range(1, min(count // 2, LONGEST_CYCLE) + 1) if n <= 8 or not count % n]
    if not shifts or likeness(1) > 0.9:
        return 1
    scores = {shift: likeness(shift) for shift in shifts}
    return next(shift for shift in shifts if scores[shift] >= 0.9 * max(scores.values()))


def pooled(kernels: Sequence[Kernel], name: str | None = None) -> Kernel:
    """Merges a kernel's several shapes. Each quantile is the mean of theirs, so sums over kernels do not change."""
    first, calls = kernels[0], sum(kernel.calls for kernel in kernels)
    if len(kernels) == 1 and not name:
        return first
    timed = [(kernel.calls, kernel.times) for kernel in kernels if kernel.times]
    quantiles = [sum(n * times.at(k / (QUANTILES - 1)) for n, times in timed) / calls for k in range(QUANTILES)]
    critical = [kernel.critical_us for kernel in kernels if kernel.critical_us is not None]
    return Kernel(
        name=name or first.name,
        kind=first.kind,
        calls=calls,
        total_us=sum(kernel.total_us for kernel in kernels),
        critical_us=sum(critical) if critical else None,
        times=Times(quantiles_us=tuple(quantiles), repeats=max(len(timed), *(t.repeats for _, t in timed)))
        if timed
        else None,
    )


def longest(kernels: Iterable[Kernel]) -> tuple[Kernel, ...]:
    """Sorts kernels by time. Those beyond the first few hundred are pooled by name and then by kind, not dropped."""

    def ranked(some: Iterable[Kernel]) -> list[Kernel]:
        return sorted(some, key=lambda kernel: -kernel.total_us)

    everything, by_name, by_kind = ranked(kernels), defaultdict(list), defaultdict(list)
    for kernel in everything[MOST_KERNELS:]:
        by_name[kernel.name].append(kernel)
    named = ranked(map(pooled, by_name.values()))
    for kernel in named[MOST_KERNELS:]:
        by_kind[kernel.kind].append(kernel)
    rest = [pooled(some, REST.format(kind)) for kind, some in by_kind.items()]
    return tuple(ranked([*everything[:MOST_KERNELS], *named[:MOST_KERNELS], *rest]))
