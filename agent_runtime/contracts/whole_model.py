"""Where a whole model's time goes, and the proof that is handed over with a faster one."""

from typing import Literal

from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.problem import Machine
from agent_runtime.contracts.verdict import Interval

Decision = Literal["kept", "no kernel", "wrong", "no faster", "not tried"]
ModelOutcome = Literal["faster", "unchanged", "inconclusive"]
"""With the last, right kernels are swapped in, and no timing has shown whether they help."""


class Group(Contract):
    """Calls of layers that have one graph and the same weight shapes, so that one kernel serves them all."""

    name: str
    layer: str
    """The layers' class."""
    sites: tuple[str, ...]
    """Their names in the model. The model's own is empty."""
    inputs: tuple[str, ...]
    serves: str
    calls: int
    time_ms: float
    """In one run of the model, like `floor_ms`."""
    floor_ms: float
    """The time to move the operands once or to do the products, at the rates measured on this device."""

    @property
    def gain_ms(self) -> float:
        return self.time_ms - self.floor_ms


class Left(Contract):
    """Time that no kernel will be made for."""

    layer: str
    time_ms: float
    reason: str


class ModelPlan(Contract):
    model: str
    machine: Machine
    time_ms: float
    """Of one run of the original."""
    attainable_speedup: float
    """End to end, if every group ran at its floor."""
    groups: tuple[Group, ...]
    """Those worth a kernel, by falling gain."""
    left: tuple[Left, ...]
    contention: str | None = None
    """What disturbed the profile, whose times are then only rough."""


class Swap(Contract):
    group: Group
    decision: Decision
    reason: str = ""
    """A swap that is kept has one only if its own timing decided nothing."""
    run_id: str | None = None
    """Of the run that made and verified the kernel."""
    alone: Interval | None = None
    """The kernel's speed-up over eager, by itself."""
    in_model: Interval | None = None
    """That of the calls that it serves, inside the model."""
    end_to_end: Interval | None = None
    """That of the whole model, over the model with the swaps kept before this one."""
    hits: int = 0
    fallbacks: int = 0
    """In one run: calls that this kernel served, and calls of its layers that none did."""


class OutputCheck(Contract):
    values: int
    """How many floating-point elements were compared."""
    exact: int
    """How many integers, booleans and strings were, each of which had to be equal."""
    allowance_used: float
    """The largest share of its allowance that any element took."""
    largest_error: float


class Paired(Contract):
    time_ms: Interval
    speedup: Interval
    """The original's time over this one's, round by round."""


class ModelTiming(Contract):
    rounds: int
    original_ms: Interval
    optimized: Paired | None
    compiled: Paired | None = None
    """The original under torch.compile, if that was asked for. It decides nothing."""
    contention: str | None = None
    """What disturbed too many of the rounds. If it is set, no time or ratio here is fit to quote."""


class ModelReceipt(Contract):
    version: int = 1
    fusewright: str
    created: str
    outcome: ModelOutcome
    summary: str
    plan: ModelPlan
    swaps: tuple[Swap, ...]
    outputs: OutputCheck | None
    """Like `timing.optimized`, it describes the model that is handed over, and is empty if that is unchanged."""
    timing: ModelTiming
    notes: tuple[str, ...] = ()
    freeze: bool = False
    """Whether the user promised that the weights do not change."""
    folder: str = ""
    files: dict[str, str] = {}
    """The SHA-256 of each of the folder's other files."""

    @property
    def speedup(self) -> float:
        """End to end, over the original. It is 1 unless a gain was shown."""
        return self.timing.optimized.speedup.median if self.timing.optimized and self.outcome == "faster" else 1.0
