"""The runner's judgement of one kernel."""

import math
from typing import Literal

from pydantic import Field

from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.problem import Machine
from agent_runtime.contracts.schedule import ExternOp
from agent_runtime.contracts.scorecard import Scorecard

MAX_AUTOTUNE = "max-autotune"
FROZEN_COMPILE = "torch.compile with freezing"
Evidence = Literal["measured", "emulated", "compiled", "unchecked"]
Standing = Literal["faster", "no faster", "inconclusive"]
NO_GAIN = 1.15
"""A kernel is called no faster only if its interval rules out a larger speed-up than this."""


class Interval(Contract):
    """A median and its 99% confidence interval."""

    median: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.median:.2f}x ({self.low:.2f} to {self.high:.2f})"


class Baseline(Contract):
    time_ms: Interval
    speedup: Interval
    """The baseline's median time over the kernel's. The interval comes from their ratios round by round."""
    peak_bytes: int | None = None
    saved_bytes: int | None = None
    launch_ms: float | None = None
    """On an accelerator, the median time that a call takes on the host. It is no part of `time_ms`."""

    @property
    def beaten(self) -> bool:
        """Judges by the interval alone. `Timing.standing` also allows for how the times were taken."""
        return self.speedup.low > 1


class Roofline(Contract):
    """The reference's work, and this device's rates at that size as measured beside the timing."""

    bytes_moved: int
    """This counts each operand once."""
    operations: int
    """This counts two for each multiply-add of a matmul, and one for each element of any other arithmetic."""
    bytes_per_s: float
    operations_per_s: float


class Times(Contract):
    """The times of a kernel and its baselines, taken in the same rounds, and what may be claimed from them."""

    kernel_ms: Interval
    baselines: dict[str, Baseline]
    """`eager`, and the framework's compiler if it has one that did not fail."""
    rounds: int
    solo_ms: Interval | None = None
    """The kernel's time with nothing in between its calls."""
    steady: bool = True
    """Whether, on a quiet machine, `solo_ms` agrees with `kernel_ms`, and the medians with the ratios of single rounds.
    If not, at most a bound is claimed."""
    contention: str | None = None
    """What disturbed too many of the rounds. If it is set, no time or ratio here is fit to quote."""
    disturbed_rounds: int | None = None
    """How many rounds were disturbed, and so dropped unless `contention` is set. Older releases give None."""
    floor_ms: float | None = None
    """The roofline bound: the time to move the operands once, or do the matmuls, at the best measured rate."""
    peak_bytes: int | None = None
    """The most memory that one call adds, its result included."""
    saved_bytes: int | None = None
    """Under `backward`, the tensors that the forward pass keeps for the backward pass, beyond inputs and parameters."""
    roofline: Roofline | None = None
    others: dict[str, Baseline] = {}
    """Further baselines that the user asked for, timed in the same rounds. They decide nothing."""
    launch_ms: float | None = None
    """The kernel's time on the host, as in `Baseline`."""

    @property
    def roofline_share(self) -> float | None:
        """Returns the share of the roofline reached. It exceeds 1 if the kernel saves work or uses the cache well."""
        if self.contention or not (roof := self.roofline):
            return None
        least_s = max(roof.bytes_moved / roof.bytes_per_s, roof.operations / roof.operations_per_s)
        return 1000 * least_s / self.kernel_ms.median

    @property
    def wobble(self) -> float:
        """Returns the factor by which an unsteady kernel's times alone and interleaved differ."""
        if self.steady:
            return 1
        if self.contention or not self.solo_ms:
            return math.inf
        return max(self.solo_ms.median / self.kernel_ms.median, self.kernel_ms.median / self.solo_ms.median)

    def bounds(self, name: str) -> tuple[float, float]:
        """Returns the range of the speed-up over a baseline, whichever of the kernel's times is true."""
        if self.contention:
            return 0, math.inf
        ratio = (self.baselines | self.others)[name].speedup
        return ratio.low / self.wobble, ratio.high * self.wobble

    def standing(self, name: str) -> Standing:
        least, most = self.bounds(name)
        return "faster" if least > 1 else "no faster" if most <= NO_GAIN else "inconclusive"

    def claim(self, name: str) -> str:
        """Returns the speed-up over a baseline, in the only form that may be quoted."""
        least, most = self.bounds(name)
        ratio, standing = (self.baselines | self.others)[name].speedup, self.standing(name)
        if standing == "inconclusive":
            return "inconclusive" if most == math.inf else f"inconclusive ({least:.2f} to {most:.2f})"
        if self.steady:
            return str(ratio)
        if standing == "no faster":
            return f"at most {math.ceil(100 * most) / 100:.2f}x"
        return f"at least {math.floor(least)}x" if least >= 10 else f"at least {math.floor(100 * least) / 100:.2f}x"

    def credit(self, name: str) -> float:
        """Returns the speed-up that totals and lists may count. It is 1 at most if the timing has shown no gain."""
        if self.contention:
            return 1
        median = self.baselines[name].speedup.median
        if self.steady and not self.is_inconclusive:
            return median
        return self.bounds(name)[0] if self.standing(name) == "faster" else min(median, 1)

    @property
    def is_inconclusive(self) -> bool:
        """Returns whether it shows neither that the kernel beats eager nor that it does not."""
        return self.standing("eager") == "inconclusive"

    @property
    def is_faster(self) -> bool:
        """Returns whether the kernel beats every baseline by the whole interval."""
        return all(self.standing(name) == "faster" for name in self.baselines)

    @property
    def best_baseline(self) -> str:
        return min(self.baselines, key=lambda name: self.baselines[name].speedup.median)

    @property
    def speedup(self) -> Interval:
        """Returns the speed-up over the fastest baseline."""
        return self.baselines[self.best_baseline].speedup


class GraphTimes(Times):
    """The same comparison with every side replayed from a CUDA graph. It decides nothing."""

    uncaptured: dict[str, str] = {}
    """Who was called as usual in these rounds, `kernel` or a baseline, and why no graph could stand in."""

    def label(self, name: str) -> str:
        return f"{name}, {'not captured' if name in self.uncaptured else 'in a CUDA graph'}"


class Timing(Times):
    graphs: GraphTimes | None = None
    """Only a GPU has these."""


class TimeShare(Contract):
    """One part of a call's time: an operator of PyTorch's at one source line, or a kernel that is launched directly."""

    name: str = Field(max_length=200)
    share: float = Field(ge=0, le=1)
    calls: int = 1
    line: int | None = None
    """For an operator of the backward pass, this is the line of the forward operator that it differentiates."""
    shapes: str = Field(default="", max_length=1000)
    is_backward: bool = False
    is_own: bool = False


class Breakdown(Contract):
    """Where the times of a `Timing` go, the largest share first. What the shares leave over is mostly Python's."""

    eager: tuple[TimeShare, ...] = ()
    kernel: tuple[TimeShare, ...] = ()


class Resources(Contract):
    """What one launch asks of the target, as its compiler says. None where it does not."""

    kernel: str
    config: str = ""
    grid: tuple[int, ...] = ()
    threads: int | None = None
    registers: int | None = None
    """Registers and spills are for each thread. `spilled_bytes` also counts arrays that are kept in local memory."""
    spilled_bytes: int | None = None
    shared_bytes: int | None = None

    @property
    def blocks(self) -> int:
        return math.prod(self.grid)

    @property
    def label(self) -> str:
        return f"{self.kernel} ({self.config})" if self.config else self.kernel


class GateResult(Contract):
    gate: str
    passed: bool
    detail: str
    notes: tuple[str, ...] = ()
    excerpt: str = ""
    """For wrong values, a few short lines: both results around the first wrong element, and the inputs' rows there."""

    @property
    def report(self) -> str:
        return f"{self.detail}\n{self.excerpt}" if self.excerpt else self.detail


class Verdict(Contract):
    version: int = 1
    accepted: bool
    gates: tuple[GateResult, ...]
    """The gates that ran, in order, up to the first that failed."""
    timing: Timing | None = None
    evidence: Evidence
    isolation: str
    seed: int
    machine: Machine
    problem_sha256: str
    kernel_sha256: str
    sizes: dict[str, str] = {}
    notes: tuple[str, ...] = ()
    input_shapes: tuple[str, ...] = ()
    serves: tuple[str, ...] = ()
    eval: bool = False
    tf32: bool = False
    freeze: bool = False
    backward: bool = False
    """Whether gradients were checked too. Every time is then of a forward and a backward pass together."""
    outcome: Literal["kernel", "partial"] | None = None
    """An accepted kernel is `partial` if it used an operator that had to be allowed."""
    left_to_pytorch: tuple[ExternOp, ...] = ()
    deterministic: bool | None = None
    """Whether repeated calls gave the same bits. None if that was not established."""
    degenerate: bool = False
    """Whether an output of the problem is so small, on every input set, that zeros would pass."""
    framework: str = "torch"
    resources: tuple[Resources, ...] = ()
    """The resources of every config, if the kernel was compiled for absent hardware."""
    scorecard: Scorecard | None = None
    """What one call would ask of that hardware. It ranks kernels that cannot be timed."""
    reduced: bool = False
    """Whether its values were checked only at smaller shapes than the problem's."""
    undecided: str | None = None
    """Why its values could not be checked. It is then neither accepted nor rejected."""
    profile: str = ""
    """A digest of the hardware's counters, if one was asked for and a profiler is installed."""
    breakdown: Breakdown | None = None
    """Where the time goes, if a profile was asked for and the kernel was timed."""

    @property
    def failure(self) -> GateResult | None:
        return next((gate for gate in self.gates if not gate.passed), None)


class Earlier(Contract):
    """What a receipt and a verdict have in common, so that a kernel can be held to either."""

    version: int
    machine: Machine
    problem_sha256: str
    kernel_sha256: str
    accepted: bool = True
    outcome: str | None = None
    seed: int | None = None
    sizes: dict[str, str] = {}
    input_shapes: tuple[str, ...] = ()
    eval: bool = False
    tf32: bool = False
    freeze: bool = False
    backward: bool = False
    timing: Timing | None = None
    left_to_pytorch: tuple[ExternOp, ...] = ()
    deterministic: bool | None = None
    dsl: str | None = None


class Mutant(Contract):
    line: int
    change: str
    fate: Literal["killed", "survived", "same results", "did not build"]
    """`same results` is a survivor whose outputs matched the kernel's, bit for bit, on every input set."""
    detail: str = ""


class Strength(Contract):
    """How many small faults, put into a kernel's source one at a time, the gates found."""

    mutants: tuple[Mutant, ...]
    killed: int
    built: int
