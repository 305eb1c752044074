"""Times the kernel and the baselines in turn, in shuffled rounds, and checks what the timed calls returned."""

import math
import random
import statistics
import time
from collections.abc import Sequence
from typing import Any

from agent_runtime.contracts.jobs import VerifyJob
from agent_runtime.contracts.verdict import Baseline, Interval, Timing
from agent_runtime.errors import UndecidedError
from gpu_runner.gates.base import Bench
from gpu_runner.lease import device_lease
from gpu_runner.sandbox import ChildError

MOST_ROUNDS, FEWEST_ROUNDS = 31, 9
BUDGET_S = 8
COMPILE_LIMIT_S = 600


class Speed:
    name = "timing"

    def applies(self, job: VerifyJob) -> bool:
        return job.timing

    def run(self, bench: Bench) -> str:
        case, name = self._usable_case(bench)
        bench.run(case, name, "the inputs used for timing")
        baselines = ["eager"]
        bench.progress("compiling the torch.compile baseline")
        try:
            bench.reference.call("compile", at_least_s=COMPILE_LIMIT_S)
            baselines.append("torch.compile")
        except ChildError as error:
            if not bench.reference.alive:
                raise UndecidedError(f"torch.compile could not be timed: {error}") from None
            bench.notes.append(f"torch.compile failed, so eager is the only baseline: {error}")
        bench.progress(f"timing against {' and '.join(baselines)}")
        with device_lease(bench.job.prepared.machine.device, bench.reference.pulse):
            times = self._rounds(bench, ["kernel", *baselines])
        if case["updated"]:  # The timed calls have moved the state on, so their results have no reference.
            bench.run(case, name, "a call after timing")
        else:
            bench.check(bench.candidate.call("last_timed"), case, name, "the last timed call")
        own = times.pop("kernel")
        bench.timing = Timing(
            kernel_ms=interval(own),
            baselines={
                name: Baseline(
                    time_ms=interval(theirs), speedup=interval([t / k for t, k in zip(theirs, own, strict=True)])
                )
                for name, theirs in times.items()
            },
            rounds=len(own),
        )
        return f"{len(own)} interleaved rounds, and the results were still right afterwards"

    @staticmethod
    def _usable_case(bench: Bench) -> tuple[dict[str, Any], str]:
        for name in ("own inputs", "normal"):
            case = bench.ask_reference("case", name, bench.seed - 1, {}, at_least_s=4 * bench.reference.timeout_s)
            if not isinstance(case, str):
                return case, name
        raise UndecidedError(f"cannot be timed: {case}")

    @staticmethod
    def _rounds(bench: Bench, contenders: list[str]) -> dict[str, list[float]]:
        times: dict[str, list[float]] = {name: [] for name in contenders}
        order, stop = random.Random(bench.seed), time.monotonic() + BUDGET_S
        try:
            for done in range(-1, MOST_ROUNDS):  # The first round only warms up.
                if done >= FEWEST_ROUNDS and time.monotonic() > stop:
                    break
                for name in order.sample(contenders, len(contenders)):
                    busy, idle = (
                        (bench.candidate, bench.reference) if name == "kernel" else (bench.reference, bench.candidate)
                    )
                    idle.pause()
                    busy.resume()
                    taken = busy.call("time", 0) if name == "kernel" else bench.ask_reference("time", name)
                    if not isinstance(taken, float) or not 0 < taken < math.inf:
                        raise ChildError(f"its process reported a time of {taken!r}")
                    times[name] += [taken] if done >= 0 else []
        finally:
            bench.reference.resume()
            bench.candidate.resume()
        return times


def interval(samples: Sequence[float]) -> Interval:
    """The median, between the order statistics that hold it with 99% probability whatever the distribution."""
    ordered, n = sorted(samples), len(samples)
    outside = 0
    while 2 * sum(math.comb(n, k) for k in range(outside + 2)) <= 0.01 * 2**n:
        outside += 1
    return Interval(median=statistics.median(ordered), low=ordered[outside], high=ordered[n - 1 - outside])
