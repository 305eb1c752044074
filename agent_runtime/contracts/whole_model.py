"""Where a whole model's time goes, and the proof that is handed over with a faster one."""

from typing import Literal

from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.problem import Machine
from agent_runtime.contracts.verdict import Interval
from agent_runtime.text import paragraphs
from agent_runtime.units import counted, show_time

Decision = Literal["kept", "no kernel", "wrong", "no faster", "not tried"]
ModelOutcome = Literal["faster", "unchanged", "inconclusive"]
"""`inconclusive` means that the compiled model is correct, and no timing has shown whether it is faster."""


class Group(Contract):
    """All the calls of one distinct kernel, or of one whole graph."""

    name: str
    layer: str
    """What it computes: a kernel's operators, or the function that a graph starts in."""
    sites: tuple[str, ...]
    """The names of the layers that were compiled. The model's own name is empty."""
    source: str = ""
    """The lines of the model's code that a kernel computes."""
    inputs: tuple[str, ...]
    serves: str
    calls: int
    time_ms: float
    """This and `floor_ms` are for one run of the model."""
    floor_ms: float
    """The roofline bound: the time to move the operands once, or do the matmuls, at this device's measured rates."""

    @property
    def gain_ms(self) -> float:
        return self.time_ms - self.floor_ms


class Left(Contract):
    """Time that the agents will not work on."""

    layer: str
    time_ms: float
    reason: str


class ModelPlan(Contract):
    model: str
    machine: Machine
    time_ms: float
    """The time of one run of the original model."""
    compiled_ms: float | None = None
    """The time of one run of the compiled model, of which the groups' times are parts."""
    attainable_speedup: float
    """The end-to-end speed-up over the original if every group ran at its roofline bound."""
    groups: tuple[Group, ...]
    """The kernels that are worth more work, the largest gain first."""
    left: tuple[Left, ...]
    contention: str | None = None
    """What disturbed the profile, whose times are then only rough."""
    kept: tuple[str, ...] = ()
    """A sentence on each kept kernel that computes part of the model, which says whether it is used, and if not why."""

    @property
    def outlook(self) -> str:
        rough = f"; these figures are only rough, since {self.contention}" if self.contention else ""
        took = f"one run takes {show_time(self.time_ms)}"
        if self.compiled_ms is None:
            return f"{took}, and the model is left as it is{rough}"
        took += f", and {show_time(self.compiled_ms)} when compiled"
        if not self.groups:
            return f"{took}; no kernel is worth more work{rough}"
        return (
            f"{took}; more work on {counted(len(self.groups), 'kernel')} could make it "
            f"about {self.attainable_speedup:.2f}x the original's speed at best{rough}"
        )

    def __repr__(self) -> str:
        """A notebook prints this. `model_dump()` has every field."""
        hot = (
            f"{group.name}: {show_time(group.time_ms)} in {counted(group.calls, 'call')}, with a roofline bound of "
            f"{show_time(group.floor_ms)}{f' ({group.source})' if group.source else ''}"
            for group in self.groups
        )
        left = (
            f"{entry.layer}: {show_time(entry.time_ms) if entry.time_ms else 'runs in PyTorch'}; {entry.reason}"
            for entry in self.left
        )
        return paragraphs(f"{self.model}: {self.outlook}.", *hot, *left, *(f"Note: {note}" for note in self.kept))

    __str__ = __repr__


class Swap(Contract):
    """What became of a compiled graph, or of the agents' kernel for a piece of one."""

    group: Group
    decision: Decision
    reason: str = ""
    run_id: str | None = None
    """The run that made and verified the kernel."""
    alone: Interval | None = None
    """The kernel's speed-up over eager, by itself."""
    in_model: Interval | None = None
    """The speed-up of the calls that it serves, inside the model. Only receipts of earlier releases have it."""
    end_to_end: Interval | None = None
    """The whole model's speed-up over the model with only the swaps that were kept before this one."""
    hits: int = 0
    fallbacks: int = 0
    """In one run, `hits` counts the calls that it served, and `fallbacks` those that ran in PyTorch."""


class OutputCheck(Contract):
    values: int
    """How many floating-point elements were compared."""
    exact: int
    """How many integers, booleans and strings were compared, each of which had to be equal."""
    allowance_used: float
    """The largest share of its tolerance that any element used."""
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
    folder: str = ""
    files: dict[str, str] = {}
    """The SHA-256 of each of the folder's other files."""

    @property
    def speedup(self) -> float:
        """Returns the end-to-end speed-up over the original. It is 1 unless a gain was shown."""
        return self.timing.optimized.speedup.median if self.timing.optimized and self.outcome == "faster" else 1.0

    def __repr__(self) -> str:
        """A notebook prints this. `model_dump()` has every field."""
        heading = f"Receipt for {self.plan.model} (in {self.folder}): {self.outcome}"
        swaps = ("; ".join(filter(None, [f"{swap.group.name}: {swap.decision}", swap.reason])) for swap in self.swaps)
        return paragraphs(heading, self.summary, *swaps, *(f"Note: {note}" for note in self.notes))

    __str__ = __repr__
