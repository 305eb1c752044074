"""What each of the four agents takes and gives. Kernel-gen's are the runner's `TuneJob` and `Candidate`."""

from typing import Literal

from pydantic import AliasChoices, Field

from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.conversation import SearchBudget
from agent_runtime.contracts.jobs import VerifyJob
from agent_runtime.contracts.problem import Inspection, Prepared, Problem, Source
from agent_runtime.contracts.schedule import Schedule
from agent_runtime.contracts.verdict import Earlier, Verdict
from agent_runtime.text import paragraphs


class PlanRequest(Contract):
    problem: Problem
    with_models: bool = False
    """Whether a search may follow, in which case what the generator cannot do is no error."""


class Plan(Contract):
    inspection: Inspection
    worthwhile: bool
    reason: str
    beyond_generator: bool = False
    budget: SearchBudget | None = None
    """What the planner's settings let a search spend, if it has an LLM."""
    team: str = ""
    """A digest that identifies the planner's LLMs."""


class Design(Contract):
    schedules: tuple[Schedule, ...]
    """The likeliest to be fastest comes first."""
    sketch: str


class VerifyRequest(Contract):
    problem: Prepared | Problem
    source: Source = Field(validation_alias=AliasChoices("kernel", "source"))
    """The kernel's text. Users send it as `kernel`, and the workflow's stored steps call it `source`."""
    filename: str = "kernel.py"
    timing: bool = True
    seed: int | None = Field(default=None, ge=0, lt=2**31)
    other_batches: tuple[dict[int, int], ...] = ()
    allow_ops: tuple[str, ...] = ()
    against: Earlier | None = None
    profile: bool = False
    strict: bool = False
    time_limit_s: float | None = Field(default=None, ge=0)

    def job(self, prepared: Prepared) -> VerifyJob:
        return VerifyJob(prepared=prepared, **self.model_dump(exclude={"problem"}))


Finding = Literal["faster", "faster than eager only", "no faster", "correct", "rejected", "undecided"]


class Review(Contract):
    verdict: Verdict
    finding: Finding
    diagnosis: str
    reproducer: str | None = None
    """For a rejection, a Python script that repeats it."""

    def __repr__(self) -> str:
        """A notebook prints this. `model_dump()` has every field."""
        return paragraphs(f"Review: {self.diagnosis}", *(f"Note: {note}" for note in self.verdict.notes))

    __str__ = __repr__
