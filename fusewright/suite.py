"""The totals of a suite, in which every problem counts."""

import statistics
from collections.abc import Sequence
from typing import Literal

from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.problem import Machine
from agent_runtime.contracts.receipt import Outcome, Receipt
from agent_runtime.contracts.verdict import Evidence, Timing
from agent_runtime.units import show_time


class Entry(Contract):
    problem: str
    outcome: Outcome | Literal["failed"]
    detail: str
    duration_s: float
    input_shapes: tuple[str, ...] = ()
    timing: Timing | None = None
    evidence: Evidence = "unchecked"

    @classmethod
    def of(cls, problem: str, receipt: Receipt, duration_s: float) -> "Entry":
        return cls(
            problem=problem,
            outcome=receipt.outcome,
            detail=receipt.summary,
            duration_s=duration_s,
            input_shapes=receipt.input_shapes,
            timing=receipt.timing,
            evidence=receipt.evidence,
        )

    @property
    def speedup(self) -> float:
        """Over the faster baseline. Without a kernel the user is where they started, and an unsteady gain is none."""
        if not self.timing:
            return 1.0
        return self.timing.speedup.median if self.timing.steady else min(self.timing.speedup.median, 1)


class Suite(Contract):
    version: int = 1
    total: int
    verified: int
    faster: int
    """Than every baseline, by the whole interval."""
    failed: int
    geomean_speedup: float
    machine: Machine | None
    problems: tuple[Entry, ...]

    @classmethod
    def of(cls, entries: Sequence[Entry], machine: Machine | None) -> "Suite":
        timings = [entry.timing for entry in entries if entry.timing]
        return cls(
            total=len(entries),
            verified=sum(bool(entry.timing) or entry.evidence == "emulated" for entry in entries),
            faster=sum(timing.is_faster for timing in timings),
            failed=sum(entry.outcome == "failed" for entry in entries),
            geomean_speedup=statistics.geometric_mean(entry.speedup for entry in entries),
            machine=machine,
            problems=tuple(entries),
        )

    def rows(self) -> list[list[str]]:
        """Under `HEADINGS`."""
        return [
            [entry.problem, entry.outcome, *_times(entry.timing), f"{entry.duration_s:.0f} s"]
            for entry in self.problems
        ]

    def totals(self) -> str:
        if self.machine and self.machine.emulates:
            return f"{self.verified} of {self.total} verified in emulation, {self.failed} failed. Nothing was timed."
        return (
            f"{self.verified} of {self.total} verified, {self.faster} faster than both baselines, "
            f"{self.failed} failed. Geometric mean {self.geomean_speedup:.2f}x over the faster baseline; "
            "a problem with no kernel counts as 1x."
        )


HEADINGS = ("problem", "outcome", "kernel", "eager", "torch.compile", "speed-up", "took")


def _times(timing: Timing | None) -> list[str]:
    if timing is None:
        return [""] * 4
    theirs = [timing.baselines.get(name) for name in ("eager", "torch.compile")]
    theirs[1] = theirs[1] or next((b for name, b in timing.baselines.items() if name != "eager"), None)
    shown = [show_time(baseline.time_ms.median) if baseline else "none" for baseline in theirs]
    return [show_time(timing.kernel_ms.median), *shown, str(timing.speedup) + ", unsteady" * (not timing.steady)]
