"""Tells whether other jobs held up a timed stretch of work, from what Linux counts for each thread.

A thread that waits in a run queue is the symptom, but it is no proof: a process with more threads than cores waits for
itself, and so does a thread that was woken on its sibling's core. So a wait counts only while other jobs are using our
cores too. Where the system has no such counters, nothing is ever found.
"""

import contextlib
import os
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
LOST_SHARE = 0.2
"""A stretch that loses more than this share of its time is disturbed. A busy job on a thread's core takes half."""
WAKING_S = 0.001
"""On an idle machine too, a thread waits up to this long after its process is continued."""
WINDOW_S, SLACK_S = 0.25, 0.02
"""/proc/stat counts in ticks of 10 ms, so it is read over a longer window than a stretch, and two ticks are noise."""
SWITCH_S = 0.001
"""What an involuntary switch is taken to cost where waits are not counted. A time slice is rarely shorter."""
OTHER_JOBS = "other jobs were using the processor"
STEAL = "the hypervisor gave the processor to other machines"
QUOTA = "the container's CPU quota held it back"


@dataclass
class Stretch:
    disturbance: str | None = None
    """What held the work up, if anything did. It is set when the stretch ends."""


@dataclass(frozen=True)
class _Totals:
    at_s: float
    ours_s: float
    idle_s: float
    stolen_s: float


class Monitor:
    def __init__(self, pids: Sequence[int]) -> None:
        """`pids` are our processes. The calling thread is ours too; the rest of its process is not, unless listed."""
        self._pids = pids
        self._cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
        self._quotas = _quota_files()
        self._window = deque([self._totals()])

    @contextlib.contextmanager
    def watching(self, pid: int) -> Iterator[Stretch]:
        """Watches a process during the body. The counters are read outside it, so a clock inside does not see them."""
        stretch = Stretch()
        waits, throttled_s, ran_s = _waits_s(pid), self._throttled_s(), _cpu_s(pid)
        start = time.monotonic()
        yield stretch
        wall_s = time.monotonic() - start
        # The threads meet at barriers, so the one that waited longest held up the rest.
        waited_s = max((total - waits.get(thread, 0) for thread, total in _waits_s(pid).items()), default=0)
        # While its own threads filled the cores, it was waiting for nobody else.
        waited_s = min(waited_s, len(self._cores) * wall_s - (_cpu_s(pid) - ran_s))
        has_others, has_steal = self._lately()
        if self._throttled_s() - throttled_s > LOST_SHARE * wall_s:
            stretch.disturbance = QUOTA
        elif has_others and waited_s > WAKING_S + LOST_SHARE * wall_s:
            stretch.disturbance = OTHER_JOBS
        elif has_steal:
            stretch.disturbance = STEAL

    def _lately(self) -> tuple[bool, bool]:
        """Returns whether other jobs, and whether the hypervisor, have lately had much of our cores."""
        self._window.append(now := self._totals())
        while len(self._window) > 2 and now.at_s - self._window[1].at_s >= WINDOW_S:
            self._window.popleft()
        then = self._window[0]
        wall_s, stolen_s = now.at_s - then.at_s, now.stolen_s - then.stolen_s
        busy_s = len(self._cores) * wall_s - (now.idle_s - then.idle_s)
        others_s = busy_s - stolen_s - (now.ours_s - then.ours_s)
        return others_s > SLACK_S + LOST_SHARE * wall_s, stolen_s > SLACK_S + LOST_SHARE * max(busy_s, wall_s)

    def _totals(self) -> _Totals:
        ours_s = sum(map(_cpu_s, self._pids)) + (0 if os.getpid() in self._pids else time.thread_time())
        lines = (line.split() for line in _read(PROC / "stat").splitlines() if line.startswith("cpu"))
        rows = {name: ticks for name, *ticks in lines}
        own = [rows[name] for core in self._cores if (name := f"cpu{core}") in rows]
        if own and len(own) == len(rows) - 1:  # The line for the whole machine is rounded only once.
            own = [rows["cpu"]]
        # The columns are user, nice, system, idle, iowait, irq, softirq and steal.
        idle, stolen = sum(int(row[3]) + int(row[4]) for row in own), sum(int(row[7]) for row in own)
        per_s = os.sysconf("SC_CLK_TCK")
        return _Totals(time.monotonic(), ours_s, idle / per_s, stolen / per_s)

    def _throttled_s(self) -> float:
        """Returns the time that quotas have cost. cgroups v2 counts microseconds, and v1 nanoseconds."""
        units = {"throttled_usec": 1e-6, "throttled_time": 1e-9}
        lines = (line.partition(" ") for file in self._quotas for line in _read(file).splitlines())
        return sum(int(count) * units[name] for name, _, count in lines if name in units)


def _waits_s(pid: int) -> dict[str, float]:
    """Returns the time that each thread has spent ready to run and not running."""
    waits = {}
    for thread in _threads(pid):
        fields = _read(thread / "schedstat").split()  # Time on a core and in a run queue, in ns, and time slices.
        if len(fields) == 3 and int(fields[2]):
            waits[thread.name] = int(fields[1]) / 1e9
        elif switches := _read(thread / "status").partition("nonvoluntary_ctxt_switches:")[2].split():
            waits[thread.name] = int(switches[0]) * SWITCH_S
    return waits


def _threads(pid: int) -> list[Path]:
    try:
        return list((PROC / str(pid) / "task").iterdir())
    except OSError:
        return []


def _cpu_s(pid: int) -> float:
    """Returns a process's CPU time by the clock of clock_getcpuclockid(3), which counts ended threads too."""
    try:
        return time.clock_gettime(~pid << 3 | 2)
    except OSError:
        return 0


def _quota_files() -> list[Path]:
    """Returns the `cpu.stat` files of our cgroup and of those above it, since any of them may have the quota."""
    files = []
    for line in _read(PROC / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            own = Path(path.lstrip("/"))
            files += [CGROUPS / controllers / group / "cpu.stat" for group in (own, *own.parents)]
    return [file for file in files if "throttled" in _read(file)]


def _read(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except OSError:
        return ""
