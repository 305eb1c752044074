"""Chooses the next attempts. An idea is kept apart from its code, so that a bug does not bury it."""

from dataclasses import dataclass, field

from agent_runtime.contracts.search import Idea, LlmAttempt, Move, SearchedIdea
from agent_runtime.contracts.tasks import Sketch, Tried
from agent_runtime.core.replies import clipped
from agent_runtime.units import show_bytes, show_time

REPAIRS, MOST_FAILURES = 2, 5
"""These count failures in a row. After the repairs, the code is thrown away and written afresh from the sketch."""
GAIN, IN_REACH = 0.97, 2.0
"""An idea is improved while its last attempt took this share of its earlier best, and is this near the best of all."""
PROMISE, PROMISE_AFTER_A_WIN = 0.9, 0.6
"""A further idea is tried if the planner expects it to take under this share of the best time. Once a tuned kernel has
won, the bar is higher, since an estimate is set against a measurement."""
TOKENS_TO_GO_ON = 0.075
"""A tuned idea gets another conversation only while it has spent under this share of the run's tokens."""


@dataclass(frozen=True)
class Progress:
    """Where the search stands. A score is a time, or with no hardware a scorecard's charge."""

    best_score: float
    has_won: bool
    """Whether a kernel that was tuned on the workbench has beaten all that there was before the search."""
    tokens_to_go_on: float

    @property
    def bar(self) -> float:
        """Returns the score that a further idea must be expected to beat."""
        return (PROMISE_AFTER_A_WIN if self.has_won else PROMISE) * self.best_score


@dataclass
class Branch:
    number: int
    idea: Idea
    sketch: Sketch | None = None
    attempts: list[LlmAttempt] = field(default_factory=list)
    turns: int = 0
    """How many moves were begun, including those that came to no attempt."""
    tokens: int = 0
    closed: bool = False
    stopped: str | None = None
    """Why kernel-gen sees nothing left to gain. If it said so beside its code, that code may still need a repair."""

    def next_move(self, progress: Progress) -> "Choice | None":
        if self.closed:
            return None
        if not self.attempts:
            return Choice(2, self, "write", None)
        *earlier, last = self.attempts
        if last.is_correct:
            is_gaining = all(last.score < GAIN * attempt.score for attempt in earlier)
            if is_gaining and self._may_gain(last, progress):
                return Choice(1 if last.score <= progress.best_score else 4, self, "improve", last)
            return None
        failures = next((k for k, a in enumerate(reversed(self.attempts)) if a.is_correct), len(self.attempts))
        if failures >= MOST_FAILURES or (failures > REPAIRS and not any(a.code for a in self.attempts)):
            return None
        if progress.has_won and failures > 1 and self.tokens >= progress.tokens_to_go_on:
            return None
        if last.code and failures != REPAIRS + 1:
            return Choice(0 if failures == 1 else 3, self, "repair", last)
        good = min((a for a in earlier if a.is_correct), key=lambda a: a.score, default=None)
        if good and not self._may_gain(good, progress):
            return None
        return Choice(5, self, "improve" if good else "write", good)

    def _may_gain(self, attempt: LlmAttempt, progress: Progress) -> bool:
        """Kernel-gen has already iterated on an attempt that used the workbench, so that must lead and be cheap."""
        if attempt.move == "given":  # The user has asked for it, however far behind it is.
            return attempt.score < float("inf")
        if self.stopped or not attempt.score < IN_REACH * progress.best_score:
            return False
        if not attempt.tool_calls:
            return True
        return attempt.score <= progress.best_score and self.tokens < progress.tokens_to_go_on

    def searched(self) -> SearchedIdea:
        sketch, times = self.sketch or Sketch(), [a.time_ms for a in self.attempts if a.is_correct and a.quiet_timing]
        found = {"sketch": sketch.text, "predicted_ms": sketch.predicted_ms, "measured_ms": min(times, default=None)}
        return SearchedIdea.model_validate(self.idea.model_dump() | found | {"number": self.number})

    def told(self) -> Tried:
        """Returns a line for each attempt. An idea whose code was never correct has not been shown to be bad."""
        lines = [f"{attempt.move}: {_result(attempt)}" for attempt in self.attempts]
        if self.stopped:
            lines.append(f"kernel-gen stopped: {self.stopped}")
        if self.attempts and not any(a.is_correct for a in self.attempts):
            lines.append("its code was never correct, so its speed is unknown")
        return Tried(idea=self.idea.title, results=tuple(lines) or ("not tried yet",))


def _result(attempt: LlmAttempt) -> str:
    if attempt.is_correct and attempt.scorecard:
        return f"correct, charged {show_bytes(attempt.scorecard.charge)}: {attempt.scorecard}"
    return show_time(attempt.time_ms) if attempt.quiet_timing else clipped(attempt.advice or attempt.diagnosis, 300)


@dataclass(frozen=True)
class Choice:
    rank: int
    """Lower goes first: a first repair, improving the leader, new ideas, later repairs, improving others, restarts."""
    branch: Branch
    move: Move
    parent: LlmAttempt | None


def choose(branches: list[Branch], progress: Progress, count: int) -> list[Choice]:
    choices: list[Choice] = []
    bar = progress.bar
    for position, branch in enumerate(branches):
        expected_ms = branch.idea.expected_ms
        if not (choice := branch.next_move(progress)):
            continue
        if position and not branch.attempts and (expected_ms >= bar if expected_ms else progress.has_won):
            continue
        choices.append(choice)
        if expected_ms and not any(attempt.is_correct for attempt in branch.attempts):
            bar = min(bar, PROMISE * expected_ms)  # An idea that promises no more waits to see how this one does.
    return sorted(choices, key=lambda choice: choice.rank)[:count]
