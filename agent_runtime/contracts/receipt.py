"""The proof that is handed over with a kernel."""

from typing import Literal

from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.envelope import Failure
from agent_runtime.contracts.jobs import Trial
from agent_runtime.contracts.problem import Machine
from agent_runtime.contracts.schedule import ExternOp, Schedule
from agent_runtime.contracts.scorecard import Scorecard
from agent_runtime.contracts.search import Cost, GivenAttempt, Search
from agent_runtime.contracts.verdict import Evidence, GateResult, Resources, Timing
from agent_runtime.text import paragraphs

Outcome = Literal["kernel", "partial", "unchanged", "unverified", "failed"]


class Attempt(Contract):
    kernel_sha256: str
    schedule: Schedule
    trials: tuple[Trial, ...]
    """The tuner's own rough times. Only `timing` is fit to quote."""
    gates: tuple[GateResult, ...]
    timing: Timing | None
    scorecard: Scorecard | None = None


class Receipt(Contract):
    version: int = 1
    fusewright: str
    run_id: str
    created: str
    outcome: Outcome
    summary: str
    problem: str
    problem_sha256: str
    """The hash of the problem's text as UTF-8 with LF line ends, before `sizes` were applied. It covers `imports`."""
    imports: dict[str, str] = {}
    """The hash of each of the user's own files that `kernel.py` needs, by its path."""
    kernel_sha256: str
    sizes: dict[str, str]
    input_shapes: tuple[str, ...]
    eval: bool
    dsl: str
    machine: Machine
    evidence: Evidence = "unchecked"
    isolation: str | None = None
    seed: int | None = None
    gates: tuple[GateResult, ...] = ()
    timing: Timing | None = None
    """Like the four fields above, it describes `kernel.py`, so it is empty when the outcome is `unchanged`."""
    left_to_pytorch: tuple[ExternOp, ...] = ()
    attempts: tuple[Attempt, ...] = ()
    notes: tuple[str, ...] = ()
    tf32: bool = False
    freeze: bool = False
    backward: bool = False
    deterministic: bool | None = None
    degenerate: bool = False
    serves: tuple[str, ...] = ()
    author: Literal["generator", "model", "user"] | None = None
    started_from: GivenAttempt | None = None
    """How the kernel that the user gave fared."""
    failure: Failure | None = None
    """Why the outcome is `failed`. The receipt then describes no kernel, and `kernel_sha256` is empty."""
    remembered: str | None = None
    """The earlier run that found this kernel, if this one only verified it again."""
    search: Search | None = None
    cost: Cost = Cost()
    description: str | None = None
    framework: str = "torch"
    resources: tuple[Resources, ...] = ()
    scorecard: Scorecard | None = None
    rewrites: tuple[str, ...] = ()
    """The algebraic rewrites that the generator's kernel uses."""
    why_slow: str = ""
    """If a right kernel was discarded as no faster than eager, what the measurements say of why."""

    def __repr__(self) -> str:
        """A notebook prints this. `model_dump()` has every field."""
        heading = f"Receipt for {self.problem} (run {self.run_id}): {self.outcome}"
        return paragraphs(heading, self.summary, *(f"Note: {note}" for note in self.notes))

    __str__ = __repr__
