"""The runner's judgement of one kernel."""

from typing import Literal

from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.problem import Machine

Evidence = Literal["measured", "emulated", "compiled", "unchecked"]


class Interval(Contract):
    """A median and its 99% confidence interval."""

    median: float
    low: float
    high: float

    def __str__(self) -> str:
        """As a ratio."""
        return f"{self.median:.2f}x ({self.low:.2f} to {self.high:.2f})"


class Baseline(Contract):
    time_ms: Interval
    speedup: Interval
    """The baseline's time over the kernel's, round by round."""

    @property
    def beaten(self) -> bool:
        return self.speedup.low > 1


class Timing(Contract):
    kernel_ms: Interval
    baselines: dict[str, Baseline]
    """`eager`, and `torch.compile` unless that failed."""
    rounds: int

    @property
    def best_baseline(self) -> str:
        return min(self.baselines, key=lambda name: self.baselines[name].speedup.median)

    @property
    def speedup(self) -> Interval:
        """Over the faster baseline."""
        return self.baselines[self.best_baseline].speedup


class GateResult(Contract):
    gate: str
    passed: bool
    detail: str
    notes: tuple[str, ...] = ()


class Verdict(Contract):
    version: int = 1
    accepted: bool
    gates: tuple[GateResult, ...]
    """In order, up to the first that failed."""
    timing: Timing | None = None
    evidence: Evidence
    isolation: str
    seed: int
    machine: Machine
    problem_sha256: str
    kernel_sha256: str
    sizes: dict[str, str] = {}
    notes: tuple[str, ...] = ()

    @property
    def failure(self) -> GateResult | None:
        return next((gate for gate in self.gates if not gate.passed), None)
