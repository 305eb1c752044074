"""Analyses the device's side of a trace: its kernels, their overlap, and the critical path."""

import bisect
from array import array
from collections import Counter, defaultdict
from typing import Any

from agent_runtime.analysis.digest import Kernel, Kind
from agent_runtime.analysis.readers.operators import kernel_kind, short_name
from agent_runtime.analysis.readers.times import times_of
from agent_runtime.analysis.readers.traces.chains import Chains
from agent_runtime.analysis.readers.traces.events import EventLog, Label
from agent_runtime.analysis.readers.traces.gaps import Cover, Gaps
from agent_runtime.analysis.readers.traces.host import BLOCKED_US

Key = tuple[int, int | None]
"""The labels of a kernel and of the operator that launched it."""
BACK_TO_BACK_US, LAUNCH_LATENCY_US = 10, 50
_JOINED = "FROM device d LEFT JOIN launches l USING (correlation)"
_NOBODY = Label("")


class Device:
    def __init__(self, log: EventLog, start: float) -> None:
        self.log, self.start, self.gaps, self.chains = log, start, Gaps(start), Chains()
        self._durations: dict[Key, array[float]] = defaultdict(lambda: array("f"))
        self._about: dict[Key, tuple[Kind, str]] = {}
        self._operator_calls, self._critical = Counter[int](), defaultdict[Key, float](float)
        self._computing, self._local = Cover(start), Cover(start)
        self._sweep()

    def _owner(self, key: Key) -> Label:
        return _NOBODY if key[1] is None else self.log.labels[key[1]]

    def _sweep(self) -> None:
        latest: dict[int, int] = {}
        query = f"SELECT d.start, d.stop, lane, label, owner, instance, l.stop {_JOINED} ORDER BY d.start"
        for start, stop, lane, label, owner, instance, launched in self.log.select(query):
            key = (label, owner)
            kind, name = self._about.get(key) or self._about.setdefault(key, self._described(key))
            self._durations[key].append(stop - start)
            self.gaps.see(start, stop, key, name, launched)
            if kind != "collective":
                self._local.add(start, stop)
            if kind not in ("collective", "transfer"):
                self._computing.add(start, stop)
            self.chains.see(lane, name, kind, stop - start)
            if owner is not None and latest.get(owner) != instance:
                latest[owner] = instance
                self._operator_calls[owner] += 1

    def _described(self, key: Key) -> tuple[Kind, str]:
        label, owner = self.log.labels[key[0]], self._owner(key)
        kind = label.kind if label.kind != "other" else kernel_kind(label.name, owner.kind)
        return kind, owner.name if owner.name.startswith("aten::") else short_name(label.name)

    def fields(self, stop: float, syncs: "array[float]") -> dict[str, Any]:
        return {
            "exposed_collectives_us": max(self.gaps.busy.total_us - self._local.total_us, 0),
            "exposed_transfers_us": max(self._local.total_us - self._computing.total_us, 0),
            "critical_host_us": self._walk_back(stop, sorted(syncs)),
        }

    def _walk_back(self, now: float, syncs: list[float]) -> float:
        """Walks the critical path back from the end, and returns the host's part of it.

        A kernel that began as soon as it was launched waited for the host, which is then on the path back to where it
        last waited for the device. Any other waited for its stream's last kernel, if they touch, or else for whichever
        kernel ended last.
        """
        before = "lag(d.stop) OVER (PARTITION BY lane ORDER BY d.start)"
        query = f"SELECT d.start, d.stop, lane, label, owner, l.start, l.stop, {before} {_JOINED} ORDER BY d.stop DESC"
        host_us, is_on_host, wanted = 0.0, bool(self.log.counts["launches"]), None
        for start, stop, lane, label, owner, asked, launched, previous in self.log.select(query):
            if start >= now or (stop > now if wanted is None else lane != wanted):
                continue
            host_us += max(now - stop, 0) if is_on_host else 0
            self._critical[label, owner] += min(stop, now) - start
            issued = launched if launched is None or launched - asked <= BLOCKED_US else asked
            is_late = issued is not None and (previous is None or issued > previous)
            now, is_on_host = start, is_late and start - launched <= LAUNCH_LATENCY_US
            wanted = lane if not is_on_host and previous is not None and start - previous <= BACK_TO_BACK_US else None
            if is_on_host:
                place = bisect.bisect_right(syncs, min(asked, start))
                now = syncs[place - 1] if place else self.start
                host_us += start - now
        return host_us + max(now - self.start, 0) if is_on_host else host_us

    def kernels(self) -> list[Kernel]:
        """An operator's work is spread by time over its kernels of its own kind, or over all if it has none."""
        totals = {key: sum(durations) for key, durations in self._durations.items()}
        by_owner = defaultdict(list)
        for key in totals:
            by_owner[key[1]].append(key)
        shares: dict[Key, float] = {}
        for owner, keys in by_owner.items():
            doers = [key for key in keys if self._about[key][0] == self._owner(key).kind] or keys
            if owner is not None and (time_us := sum(totals[key] for key in doers)):
                calls = self._operator_calls[owner]
                shares |= {key: calls * totals[key] / time_us / len(self._durations[key]) for key in doers}
        return [self._kernel(key, total_us, shares.get(key)) for key, total_us in totals.items()]

    def _kernel(self, key: Key, total_us: float, share: float | None) -> Kernel:
        label, owner, durations = self.log.labels[key[0]], self._owner(key), self._durations[key]
        flops, moved = (n * share if n and share else None for n in (owner.work.flops, owner.work.bytes))
        return Kernel(
            name=label.name,
            kind=self._about[key][0],
            operator=owner.name,
            shapes=label.shapes if label.work.bytes else owner.shapes or label.shapes,
            dtype=label.work.dtype or owner.work.dtype,
            calls=len(durations),
            total_us=total_us,
            critical_us=self._critical.get(key, 0),
            times=times_of(durations, may_cycle=not owner.shapes),
            flops=flops,
            bytes=label.work.bytes or moved,
            ranks=label.ranks,
            counters=label.counters,
        )
