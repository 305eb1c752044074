"""Chooses the next attempts. An idea is kept apart from its code, so that a bug does not bury it."""

from dataclasses import dataclass, field

from agent_runtime.contracts.search import Idea, LlmAttempt, Move
from agent_runtime.contracts.tasks import Sketch, Tried
from agent_runtime.core.replies import clipped
from agent_runtime.units import show_time

REPAIRS, MOST_FAILURES = 2, 5
"""These count failures in a row. After the repairs, the code is thrown away and written afresh from the sketch."""
GAIN, IN_REACH = 0.97, 2.0
"""An idea is improved while its last attempt took this share of its earlier best, and is this near the best of all."""


@dataclass
class Branch:
    number: int
    idea: Idea
    sketch: Sketch | None = None
    attempts: list[LlmAttempt] = field(default_factory=list)
    turns: int = 0
    """How many moves were begun, including those that came to no attempt."""
    closed: bool = False

    def next_move(self, best_ms: float) -> "Choice | None":
        if self.closed:
            return None
        if not self.attempts:
            return Choice(2, self, "write", None)
        *earlier, last = self.attempts
        if last.is_correct:
            is_gaining = all(last.time_ms < GAIN * attempt.time_ms for attempt in earlier)
            if is_gaining and last.timing and last.time_ms < IN_REACH * best_ms:
                return Choice(1 if last.time_ms <= best_ms else 4, self, "improve", last)
            return None
        failures = next((k for k, a in enumerate(reversed(self.attempts)) if a.is_correct), len(self.attempts))
        if failures >= MOST_FAILURES or (failures > REPAIRS and not any(a.code for a in self.attempts)):
            return None
        if last.code and failures != REPAIRS + 1:
            return Choice(0 if failures == 1 else 3, self, "repair", last)
        good = min((a for a in earlier if a.is_correct), key=lambda a: a.time_ms, default=None)
        return Choice(5, self, "improve" if good else "write", good)

    def told(self) -> Tried:
        """Returns a line for each attempt. An idea whose code was never correct has not been shown to be bad."""
        lines = [
            f"{a.move}: {show_time(a.time_ms) if a.quiet_timing else clipped(a.advice or a.diagnosis, 300)}"
            for a in self.attempts
        ]
        if lines and not any(a.is_correct for a in self.attempts):
            lines.append("its code was never correct, so its speed is unknown")
        return Tried(idea=self.idea.title, results=tuple(lines) or ("not tried yet",))


@dataclass(frozen=True)
class Choice:
    rank: int
    """Lower goes first: a first repair, improving the leader, new ideas, later repairs, improving others, restarts."""
    branch: Branch
    move: Move
    parent: LlmAttempt | None


def choose(branches: list[Branch], best_ms: float, count: int) -> list[Choice]:
    choices = filter(None, (branch.next_move(best_ms) for branch in branches))
    return sorted(choices, key=lambda choice: choice.rank)[:count]
