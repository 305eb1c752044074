"""Finds the time in which nothing ran."""

import heapq
from array import array
from collections.abc import Callable, Hashable
from typing import Any

from agent_runtime.analysis.digest import Gap
from agent_runtime.analysis.knowledge import threshold
from agent_runtime.analysis.readers.times import times_of
from agent_runtime.analysis.readers.traces.events import EventLog, Label

MOST_LISTED, LEAST_REPEATS = 3, 3


class Cover:
    """Measures the union of intervals that arrive in order of their starts."""

    __slots__ = ("reached", "total_us")

    def __init__(self, start: float) -> None:
        self.reached, self.total_us = start, 0.0

    def add(self, start: float, stop: float) -> None:
        if stop > self.reached:
            self.total_us += stop - max(start, self.reached)
            self.reached = stop


class Gaps:
    def __init__(self, start: float) -> None:
        self.start, self.busy = start, Cover(start)
        self._short_us = self._queued_us = self._long_us = 0.0
        self._least_long_us = threshold("long_gap_us")
        self._calls: dict[Hashable, int] = {}
        self._first: dict[Hashable, tuple[float, float, str]] = {}
        self._longest: list[tuple[float, float, str]] = []
        self._lengths_us = array("f")

    def see(self, start: float, stop: float, key: Hashable, name: str, launched: float | None = None) -> None:
        calls = self._calls[key] = self._calls.get(key, 0) + 1
        self._lengths_us.append(max(length := start - self.busy.reached, 0))
        if length >= self._least_long_us:
            if calls == 1:
                self._first[key] = (length, self.busy.reached, name)
            else:
                self._count((length, self.busy.reached, name))
        elif length > 0:
            self._short_us += length
            self._queued_us += length if launched is not None and launched <= self.busy.reached else 0
        self.busy.add(start, stop)

    def fields(self, log: EventLog, stop: float, may_be_warm_up: Callable[[Hashable], bool]) -> dict[str, Any]:
        """Returns the gaps' fields of a `Timeline`.

        A long wait before only the first of a kernel's calls is warm-up. So is one in which the host waits from the
        start for an idle device, since that work began before the profiler.
        """
        waits, wait_times = len(self._lengths_us), times_of(self._lengths_us, True) if self._lengths_us else None
        self.see(stop, stop, None, "")
        warm_up_us = 0.0
        for key, gap in self._first.items():
            if self._calls[key] >= LEAST_REPEATS and may_be_warm_up(key):
                warm_up_us += gap[0]
            else:
                self._count(gap)
        longest = []
        for length, at, name in sorted(self._longest, reverse=True):
            during = _during(log, at, length)
            if during.role == "sync" and at - self.start < self._least_long_us:
                warm_up_us, self._long_us = warm_up_us + length, max(self._long_us - length, 0)
            else:
                longest.append(Gap(at_us=at - self.start, length_us=length, before=name, during=during.name))
        return {
            "span_us": stop - self.start,
            "busy_us": self.busy.total_us,
            "warm_up_us": warm_up_us,
            "short_gaps_us": self._short_us,
            "queued_gaps_us": self._queued_us,
            "long_gaps_us": self._long_us,
            "longest_gaps": tuple(longest),
            "waits": waits,
            "wait_times": wait_times,
        }

    def _count(self, gap: tuple[float, float, str]) -> None:
        self._long_us += gap[0]
        (heapq.heappush if len(self._longest) < MOST_LISTED else heapq.heappushpop)(self._longest, gap)


def _during(log: EventLog, at: float, length: float) -> Label:
    """Returns the innermost thing that the host spent most of the gap in."""
    covers = "WHERE min(stop, ?2) - max(start, ?1) > (?2 - ?1) / 2"
    query = (
        f"SELECT stop - start, label FROM host {covers} "
        f"UNION ALL SELECT stop - start, name FROM spans {covers} ORDER BY 1 LIMIT 1"
    )
    for _, found in log.select(query, at, at + length):
        return log.labels[found] if isinstance(found, int) else Label(found)
    return Label("")
