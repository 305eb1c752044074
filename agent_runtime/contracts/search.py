"""The search by LLMs, as the receipt records it."""

from collections.abc import Iterable
from typing import Literal

from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.conversation import LlmUse, SearchBudget
from agent_runtime.contracts.envelope import Failure
from agent_runtime.contracts.scorecard import Scorecard
from agent_runtime.contracts.steps import Finding
from agent_runtime.contracts.verdict import GateResult, Timing
from agent_runtime.units import counted

Move = Literal["write", "repair", "improve", "recall", "given"]
Ending = Literal[
    "planner stopped",
    "out of ideas",
    "attempts spent",
    "budget spent",
    "bad reply",
    "failed",
    "nothing to time",
    "little to gain",
]


class Idea(Contract):
    title: str
    reason: str = ""
    needs_sketch: bool = True
    """False if the planner sends it straight on to kernel-gen."""
    expected_ms: float | None = None
    """The planner's estimate of the kernel's time."""


class SearchedIdea(Idea):
    number: int
    sketch: str = ""
    predicted_ms: float | None = None
    """The designer's estimate of the kernel's time."""
    measured_ms: float | None = None
    """The time of the idea's fastest correct attempt, if the machine was quiet."""


class LlmAttempt(Contract):
    """A node of the search's tree."""

    id: str
    """The idea's number and the attempt's, as in `2.1`."""
    idea: int
    parent: str | None = None
    move: Move
    finding: Finding | Literal["bad reply"]
    diagnosis: str
    advice: str = ""
    """What the verifier's LLM made of a rejection."""
    lesson: str = ""
    code: str = ""
    kernel_sha256: str = ""
    gates: tuple[GateResult, ...] = ()
    timing: Timing | None = None
    scorecard: Scorecard | None = None
    tool_calls: int = 0
    """How often kernel-gen used its workbench."""

    @property
    def is_correct(self) -> bool:
        return self.finding not in ("rejected", "undecided", "bad reply")

    @property
    def quiet_timing(self) -> Timing | None:
        """Returns the timing, if it is fit to quote."""
        return self.timing if self.timing and not self.timing.contention else None

    @property
    def time_ms(self) -> float:
        """Returns the time that steers the search, for which a disturbed one will do."""
        return self.timing.kernel_ms.median if self.timing else float("inf")

    @property
    def score(self) -> float:
        """Returns what the search tries to lower: the time, or with no hardware the scorecard's charge."""
        return self.scorecard.charge if self.scorecard and self.is_correct else self.time_ms


class GivenAttempt(LlmAttempt):
    """The user's own kernel, as the search's first attempt."""

    id: str = "0.1"
    idea: int = 0
    move: Move = "given"
    filename: str


class Cost(Contract):
    tokens: int = 0
    usd: float | None = 0
    """This is None if an LLM that was used has no known price."""
    calls: tuple[LlmUse, ...] = ()

    @classmethod
    def of(cls, uses: Iterable[LlmUse]) -> "Cost":
        calls = tuple(uses)
        is_priced = all(use.cost_usd is not None or not use.usage.total_tokens for use in calls)
        usd = round(sum(use.cost_usd or 0 for use in calls), 6) if is_priced else None
        return cls(tokens=sum(use.usage.total_tokens for use in calls), usd=usd, calls=calls)

    @property
    def priced_usd(self) -> float:
        """Returns what the calls that have a price cost, which is what a dollar cap counts."""
        return sum(use.cost_usd or 0 for use in self.calls)

    @property
    def replayed_usd(self) -> float:
        """Returns what the replayed calls cost when they were recorded. A dollar cap counts that too."""
        return sum(use.recorded_usd or 0 for use in self.calls)

    @property
    def unpriced_llms(self) -> list[str]:
        return sorted({use.model for use in self.calls if use.cost_usd is None and use.usage.total_tokens})

    def __str__(self) -> str:
        about = "about " if any(use.usage.estimated for use in self.calls) else ""
        price = f"${self.usd or self.priced_usd:.4f}"
        if self.usd is None:
            price = f"{price} and some with no known price" if self.priced_usd else "no known price"
        return f"{counted(len(self.calls), 'model call')}, {about}{counted(self.tokens, 'token')}, {price}"


def unpriced_note(models: Iterable[str]) -> str:
    return (
        f"no price is known for {', '.join(models)}, so the token cap limits that spending and the dollar cap does "
        "not; give a price under [models.prices] in your own settings"
    )


class Search(Contract):
    budget: SearchBudget
    outlook: str = ""
    """What the planner expected before anything was written."""
    ending: Ending
    failure: Failure | None = None
    ideas: tuple[SearchedIdea, ...] = ()
    attempts: tuple[LlmAttempt, ...] = ()
    winner: str | None = None
    """The attempt that is `kernel.py`."""
    rival: Timing | None = None
    """The timing of the kernel that there was to beat, taken again beside the winner."""
    rival_scorecard: Scorecard | None = None
    """That kernel's scorecard, where the hardware is absent."""
    runner_up: str | None = None
    """A correct attempt that may be faster than `kernel.py`: their timings or scorecards decided nothing."""


class Described(Contract):
    """The description that a problem file was written from, and the LLM calls that this took."""

    description: str
    calls: tuple[LlmUse, ...] = ()
