"""Analyses the host's side of a trace: each operator's own time, and which operator launched each kernel."""

import bisect
from array import array
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from agent_runtime.analysis.digest import Kernel, Spent
from agent_runtime.analysis.readers.times import times_of
from agent_runtime.analysis.readers.traces.chains import Chains
from agent_runtime.analysis.readers.traces.events import EventLog, Label
from agent_runtime.analysis.readers.traces.gaps import Gaps

ROUNDING_US = 1
BLOCKED_US = 200
"""Any call into the driver that takes longer may have waited for the device: a copy, or a launch into a full queue."""
COLD, LEAST_WARM_UP_US, MOST_UNSHAPED_WARM_UP_US = 5, 200, 100_000


@dataclass(slots=True)
class _Frame:
    stop: float
    label: int
    own_us: float
    does_work: bool
    instance: int


class Host:
    """An operator that does the work itself takes the time of those that it calls. Any other keeps only its own."""

    def __init__(self, log: EventLog, start: float) -> None:
        self.log, self.gaps, self.chains = log, Gaps(start), Chains()
        self.syncs = array("d")
        self._durations: dict[int, array[float]] = defaultdict(lambda: array("f"))
        self._by_thread: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        self._runtime: dict[str, list[float]] = defaultdict(lambda: [0, 0.0])
        self._steps, self._used_steps = sorted(log.steps), set[int]()
        self._sweep(is_measured=not log.counts["device"])

    def _sweep(self, is_measured: bool) -> None:
        labels, stacks, starts = self.log.labels, defaultdict[int, list[_Frame]](list), [s for s, _ in self._steps]
        rows = self.log.select("SELECT * FROM host ORDER BY start, stop DESC, rowid")
        for instance, (start, stop, lane, key, correlation) in enumerate(rows):
            stack, label = stacks[lane], labels[key]
            while stack and (start >= stack[-1].stop or (stack[-1].does_work and stop > stack[-1].stop + ROUNDING_US)):
                self._close(stack.pop(), lane, is_measured)
            if starts and not stack and label.role != "sync":
                self._used_steps.add(bisect.bisect_right(starts, start) - 1)
            if label.role:
                self._call(label, start, stop, correlation, stack[-1] if stack else None)
                continue
            if stack and stack[-1].does_work:
                continue
            if stack:
                stack[-1].own_us -= stop - start
            elif is_measured:
                self.gaps.see(start, stop, key, label.name)
            if is_measured and label.kind != "overhead":
                self.chains.see(lane, label.name, label.kind, stop - start)
            stack.append(_Frame(stop, key, stop - start, label.kind not in ("overhead", "other"), instance))
        for lane, stack in stacks.items():
            for frame in stack:
                self._close(frame, lane, is_measured)

    def _close(self, frame: _Frame, lane: int, is_measured: bool) -> None:
        if is_measured:
            self._durations[frame.label].append(own_us := max(frame.own_us, 0))
            self._by_thread[lane][frame.label] += own_us

    def _call(self, label: Label, start: float, stop: float, correlation: int | None, owner: _Frame | None) -> None:
        spent = self._runtime[label.role]
        spent[0] += 1
        spent[1] += stop - start
        if label.role == "sync" or stop - start > BLOCKED_US:
            self.syncs.append(stop)
        if correlation is not None:
            self.log.add("launches", (correlation, start, stop, owner and owner.label, owner and owner.instance))

    def fields(self) -> dict[str, Any]:
        """Returns the host's fields of a `Timeline`. The profiler opens one more step than it is given work for."""
        steps = [stop - start for k, (start, stop) in enumerate(self._steps) if k in self._used_steps]
        return {
            "runtime": {role: Spent(calls=int(n), total_us=time_us) for role, (n, time_us) in self._runtime.items()},
            "steps": len(steps),
            "step_times": times_of(steps) if steps else None,
        }

    def operators(self) -> tuple[list[Kernel], float]:
        """Returns the operators, and their warm-up time. The critical path is that of the busiest thread."""
        busiest = max(self._by_thread.values(), key=lambda own: sum(own.values()), default={})
        shapes = Counter(self.log.labels[key].name for key in self._durations)
        kernels, warm_up_us = [], 0.0
        for key, durations in self._durations.items():
            label = self.log.labels[key]
            durations[0] -= (excess_us := _excess(durations, bool(label.shapes)))
            warm_up_us += excess_us
            may_cycle = label.kind != "overhead" and (not label.shapes or label.work.bytes is None)
            kernels.append(
                Kernel(
                    name=label.name,
                    kind=label.kind,
                    shapes=label.shapes,
                    calls=len(durations),
                    total_us=sum(durations),
                    critical_us=max(busiest.get(key, 0) - excess_us, 0),
                    times=times_of(durations, may_cycle and shapes[label.name] < 100),
                    ranks=label.ranks,
                    **label.work._asdict(),
                )
            )
        return kernels, warm_up_us


def _excess(durations: "array[float]", has_shapes: bool) -> float:
    """Returns a first call's warm-up time. Without shapes it may just be a large call, so more calls are needed."""
    if len(durations) < (3 if has_shapes else 20):
        return 0
    later = sorted(durations[1:1001])
    excess_us = durations[0] - (usual := later[len(later) * 9 // 10])
    is_cold = excess_us > LEAST_WARM_UP_US and durations[0] > COLD * usual
    return excess_us if is_cold and (has_shapes or excess_us < MOST_UNSHAPED_WARM_UP_US) else 0
