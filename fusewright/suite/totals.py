"""The totals of a suite, in which every problem counts."""

import statistics
from collections.abc import Sequence

from pydantic import Field

from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.problem import Machine
from agent_runtime.contracts.receipt import Outcome, Receipt
from agent_runtime.contracts.verdict import MAX_AUTOTUNE, Evidence, Timing
from agent_runtime.units import counted, show_time


class Entry(Contract):
    problem: str
    outcome: Outcome
    detail: str
    duration_s: float
    input_shapes: tuple[str, ...] = ()
    timing: Timing | None = None
    evidence: Evidence = "unchecked"
    rewrites: tuple[str, ...] = ()
    """The algebra that its kernel uses."""
    capped: bool = False
    """Whether the suite's dollar cap cut its search short."""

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
            rewrites=receipt.rewrites,
        )

    @property
    def speedup(self) -> float:
        """The speed-up over the faster baseline. It is 1 with no kernel, or if the timing showed no gain."""
        return self.speedup_over(self.timing.best_baseline) if self.timing else 1.0

    def speedup_over(self, baseline: str) -> float:
        return self.timing.credit(baseline) if self.timing and baseline in self.timing.baselines else 1.0

    @property
    def is_inconclusive(self) -> bool:
        return bool(self.timing and self.timing.is_inconclusive)


class Score(Contract):
    """The suite's score against one baseline, over all the problems."""

    fast_1: float
    """The share whose kernel is verified and has the lower median, as in KernelBench."""
    geomean: float
    median: float

    @classmethod
    def of(cls, speedups: Sequence[float]) -> "Score":
        return cls(
            fast_1=statistics.fmean(speedup > 1 for speedup in speedups),
            geomean=statistics.geometric_mean(speedups),
            median=statistics.median(speedups),
        )


class Suite(Contract):
    version: int = 1
    total: int
    verified: int
    faster: int
    """How many kernels beat every baseline, by the whole confidence interval."""
    failed: int
    geomean_speedup: float
    machine: Machine | None
    problems: tuple[Entry, ...]
    correct: float = 0
    """The share with a verified kernel. `unchanged` is none."""
    scores: dict[str, Score] = Field(default_factory=dict)
    """The score against each baseline, and against the faster on each problem."""
    cost_usd: float = 0
    """The cost of the LLMs that have a price, before a `--resume` too."""
    left_out: tuple[str, ...] = ()
    """Under `--backward`, the problems that have nothing to differentiate. They count in no total."""

    @classmethod
    def of(
        cls, entries: Sequence[Entry], machine: Machine | None, cost_usd: float = 0, left_out: Sequence[str] = ()
    ) -> "Suite":
        timings = [entry.timing for entry in entries if entry.timing]
        verified = sum(bool(entry.timing) or entry.evidence == "emulated" for entry in entries)
        return cls(
            total=len(entries),
            verified=verified,
            correct=verified / max(len(entries), 1),
            scores={name: Score.of(speedups) for name, speedups in speedups_of(entries).items()},
            faster=sum(timing.is_faster for timing in timings),
            failed=sum(entry.outcome == "failed" for entry in entries),
            geomean_speedup=statistics.geometric_mean([entry.speedup for entry in entries] or [1]),
            machine=machine,
            problems=tuple(entries),
            cost_usd=round(cost_usd, 6),
            left_out=tuple(left_out),
        )

    def table(self) -> tuple[list[str], list[list[str]]]:
        """Returns headings and rows. A column that no problem has a figure for is left out."""
        rows = []
        for entry in self.problems:
            outcome = f"{entry.outcome}, algebra" if entry.rewrites else entry.outcome
            rows.append([entry.problem, outcome, *_times(entry.timing), f"{entry.duration_s:.0f} s"])
        shown = [k for k in range(len(HEADINGS)) if any(row[k] for row in rows)]
        compiler = next((name for name in self.scores if name not in ("eager", THE_FASTER)), "torch.compile")
        headings = [compiler if heading == "torch.compile" else heading for heading in HEADINGS]
        return [headings[k] for k in shown], [[row[k] for k in shown] for row in rows]

    def score_rows(self) -> list[list[str]]:
        """Returns the rows that go under `SCORE_HEADINGS`."""
        return [
            [name, f"{self.correct:.0%}", f"{score.fast_1:.0%}", f"{score.geomean:.2f}x", f"{score.median:.2f}x"]
            for name, score in self.scores.items()
        ]

    def totals(self) -> str:
        left_out = f"Left out, with nothing to differentiate: {', '.join(self.left_out)}." if self.left_out else ""
        return " ".join(filter(None, [self._counts() if self.total else "", left_out]))

    def _counts(self) -> str:
        if self.machine and self.machine.emulates:
            return f"{self.verified} of {self.total} verified in emulation, {self.failed} failed. Nothing was timed."
        over_eager = f", and {self.scores['eager'].geomean:.2f}x over eager" if "eager" in self.scores else ""
        told = (
            f"{self.verified} of {self.total} verified, {self.faster} faster than both baselines, "
            f"{self.failed} failed. Geometric mean {self.geomean_speedup:.2f}x over the faster baseline{over_eager}; "
            "a problem with no kernel counts as 1x."
        )
        if undecided := sum(entry.is_inconclusive for entry in self.problems):
            told += f" The timing decided nothing for {counted(undecided, 'kernel')}, and no gain is counted there."
        return told


HEADINGS = (
    "problem",
    "outcome",
    "kernel",
    "eager",
    "torch.compile",
    MAX_AUTOTUNE,
    "speed-up",
    "over eager",
    "roofline",
    "memory",
    "took",
)
THE_FASTER = "the faster"
SCORE_HEADINGS = ("against", "correct", "fast_1", "geometric mean", "median")


def speedups_of(entries: Sequence[Entry]) -> dict[str, list[float]]:
    """Returns every problem's speed-up, by baseline. It is empty if nothing was timed."""
    names = dict.fromkeys(name for entry in entries if entry.timing for name in entry.timing.baselines)
    each = {name: [entry.speedup_over(name) for entry in entries] for name in names}
    return each | {THE_FASTER: [entry.speedup for entry in entries]} if each else {}


def _times(timing: Timing | None) -> list[str]:
    if timing is None:
        return [""] * 8
    if timing.contention:
        return ["", "", "", "", "inconclusive", "", "", _memory(timing)]
    theirs = [timing.baselines.get(name) for name in ("eager", "torch.compile")]
    theirs[1] = theirs[1] or next((b for name, b in timing.baselines.items() if name != "eager"), None)
    shown = [show_time(baseline.time_ms.median) if baseline else "none" for baseline in theirs]
    hardest, share = timing.others.get(MAX_AUTOTUNE), timing.roofline_share
    return [
        show_time(timing.kernel_ms.median),
        *shown,
        show_time(hardest.time_ms.median) if hardest else "",
        timing.claim(timing.best_baseline),
        f"{timing.credit('eager'):.2f}x" if timing.standing("eager") == "faster" else "",
        f"{share:.0%}" if share else "",
        _memory(timing),
    ]


def _memory(timing: Timing) -> str:
    """Returns a training step's peak memory as a share of eager's."""
    eagers = timing.baselines["eager"].peak_bytes
    if timing.saved_bytes is None or timing.peak_bytes is None or not eagers:
        return ""
    return f"{timing.peak_bytes / eagers:.0%} of eager's"
