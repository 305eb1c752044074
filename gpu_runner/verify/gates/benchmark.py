"""Runs bursts of timed calls, with one process running at a time and the supervisor's own clock around each."""

import contextlib
import ctypes
import math
import random
import secrets
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from gpu_runner.measure.bursts import warming_seeds
from gpu_runner.measure.contention import Monitor
from gpu_runner.settings import threads_may_spin
from gpu_runner.verify.context import RejectedError, VerificationContext, ask_reference

KERNEL = "kernel"
BURST_MS = 8
FEWEST_CALLS, MOST_CALLS = 3, 40
SLOW_CALL_MS = 50
REPEATING_MS = 1000
_OMP_PAUSE_SOFT = 1


@dataclass(frozen=True)
class Burst:
    seeds: list[int]
    calls_ms: list[float]
    harness_ms: float
    wall_ms: float
    samples: list[Tensor]
    """A sample of each output, with a row for each call."""
    warming: list[Tensor]
    """The samples of the untimed warm-up calls that followed the first call."""
    disturbance: str | None = None
    launch_ms: float | None = None
    """On an accelerator, the median time of a call on the host."""

    @property
    def warming_seeds(self) -> list[int]:
        return warming_seeds(self.seeds[0])[: len(self.warming[0])] if self.warming else []

    @property
    def time_ms(self) -> float:
        """The median time of a call. The first wakes the threads and warms the cache, so it is not counted."""
        return statistics.median(self.calls_ms[1:])

    @property
    def unaccounted_ms(self) -> float:
        return self.wall_ms - sum(self.calls_ms) - self.harness_ms


class Benchmark:
    def __init__(self, context: VerificationContext, baselines: list[str], first_seed: int = 0) -> None:
        self.context, self.contenders = context, [KERNEL, *baselines]
        self.calls = 2
        self.pairs: list[tuple[Burst, Burst]] = []
        """Every burst of the kernel's, with eager's on the same values."""
        self._seeds, self._order = random.Random(context.seed + first_seed), random.Random(secrets.randbits(32))

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        children = (self.context.reference, self.context.baselines, self.context.candidate)
        self._monitor = Monitor([child.pid for child in children])
        try:
            self.context.reference.pause()
            _rest_own_threads()
            yield
        finally:
            for child in children:
                child.resume()

    def warm_up(self) -> None:
        """Warms up, and sets the calls in a burst. All get the same number, so that eager repeats each kernel call."""
        self.round()
        slowest_ms = max(burst.time_ms + burst.harness_ms / self.calls for burst in self.round().values())
        counted = min(max(round(BURST_MS / slowest_ms), FEWEST_CALLS), MOST_CALLS)
        self.calls = 1 + (1 if slowest_ms > SLOW_CALL_MS else counted)

    def round(self) -> dict[str, Burst]:
        seeds = self._new_seeds()
        bursts = {name: self._burst(name, seeds) for name in self._order.sample(self.contenders, len(self.contenders))}
        self.pairs.append((bursts[KERNEL], bursts["eager"]))
        return bursts

    def solo(self, count: int) -> list[Burst]:
        bursts = [self._burst(KERNEL, self._new_seeds()) for _ in range(count)]
        self.pairs += [(burst, self._burst("eager", burst.seeds)) for burst in bursts]
        return bursts

    def warming_pairs(self) -> list[tuple[Burst, Burst]]:
        """Has eager repeat the kernel's warm-up calls while time lasts, since the faster side fits in more of them."""
        left = int(REPEATING_MS / statistics.median(e.wall_ms / len(e.seeds) for _, e in self.pairs))
        pairs = []
        for own, _ in self.pairs:
            if seeds := own.warming_seeds[:left]:
                left -= len(seeds)
                samples = [rows[: len(seeds)] for rows in own.warming]
                pairs.append((replace(own, seeds=seeds, samples=samples), self._burst("eager", seeds)))
        return pairs

    def number_of(self, seed: int) -> int:
        """Returns which of the kernel's calls had this seed, counting from 1."""
        order = [s for own, _ in self.pairs for s in (own.seeds[0], *own.warming_seeds, *own.seeds[1:])]
        return order.index(seed) + 1

    def _new_seeds(self) -> list[int]:
        return [self._seeds.getrandbits(31) for _ in range(self.calls)]

    def _burst(self, name: str, seeds: list[int]) -> Burst:
        context = self.context
        limit_s = min(len(seeds), 1 + FEWEST_CALLS) * context.problem.timeout_s
        kernel, baselines = context.candidate, context.baselines
        busy, idle = (kernel, baselines) if name == KERNEL else (baselines, kernel)
        idle.pause()
        busy.resume()
        with self._monitor.watching(busy.pid) as stretch:
            start = time.perf_counter()
            if name == KERNEL:
                reply = context.ask_candidate("a timed call", "burst", name, seeds, at_least_s=limit_s)
            else:
                reply = ask_reference(busy, "burst", name, seeds, at_least_s=limit_s)
            wall_ms = (time.perf_counter() - start) * 1000
        times: list[Any] = [*reply["calls_ms"], reply["harness_ms"]]
        if len(times) != len(seeds) + 1 or not _are_times(times):
            raise RejectedError(f"its process reported times of {times!r:.100}")
        if not _are_times(launches := reply.get("launches_ms", [])):
            raise RejectedError(f"its process reported launch times of {launches!r:.100}")
        launch_ms = statistics.median(launches[1:]) if launches[1:] else None
        samples, warming = reply["samples"], reply["warming"]
        return Burst(seeds, times[:-1], times[-1], wall_ms, samples, warming, stretch.disturbance, launch_ms)


def _are_times(given: object) -> bool:
    return isinstance(given, list) and all(isinstance(t, float) and 0 < t < math.inf for t in given)


def _rest_own_threads() -> None:
    """Parks the supervisor's OpenMP threads, which under OMP_WAIT_POLICY=ACTIVE would spin through every burst."""
    if threads_may_spin() and (pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)):
        pause(_OMP_PAUSE_SOFT)
