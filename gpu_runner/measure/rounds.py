"""Decides which rounds of a benchmark count, and how long to repeat those that other work disturbed."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

FEWEST_QUIET = 8
"""Fewer rounds give no 99% interval."""
QUIET_SHARE = 0.25
"""If quiet rounds are rarer than this, they are gaps in a busy machine, and say little about a quiet one."""
REPEATING_S, PATIENCE_S = 2.0, 3.0
SPARE_ROUNDS = 4
FEWEST_TO_GIVE_UP = 6
Round = TypeVar("Round")


@dataclass
class Rounds(Generic[Round]):
    wanted: int
    patience_s: float = PATIENCE_S
    """After this long, a machine that has hardly been quiet is given up on, even short of the wanted rounds."""
    quiet: list[Round] = field(default_factory=list)
    every: list[Round] = field(default_factory=list)
    _causes: list[str] = field(default_factory=list)
    _repeating_since: float = 0

    def __post_init__(self) -> None:
        self._start = time.monotonic()

    def add(self, taken: Round, disturbances: Sequence[str | None]) -> None:
        self.every.append(taken)
        if cause := next(filter(None, disturbances), None):
            self._causes.append(cause)
        else:
            self.quiet.append(taken)
        if len(self.every) == self.wanted:
            self._repeating_since = time.monotonic()

    @property
    def needs_more(self) -> bool:
        """Whether to run another. Disturbed rounds are repeated briefly, and slow ones if a few more would do."""
        is_hopeless = len(self.every) >= FEWEST_TO_GIVE_UP and len(self.quiet) < QUIET_SHARE * len(self.every)
        if is_hopeless and time.monotonic() - self._start > self.patience_s:
            return False
        if len(self.every) < self.wanted:
            return True
        if len(self.quiet) >= self.wanted:
            return False
        spare = self.wanted + SPARE_ROUNDS - len(self.every)
        return time.monotonic() - self._repeating_since < REPEATING_S or 0 < FEWEST_QUIET - len(self.quiet) <= spare

    @property
    def disturbed(self) -> int:
        return len(self._causes)

    @property
    def contention(self) -> str | None:
        """The reason why the rounds support no figure, if too few were quiet."""
        if not self._causes or len(self.quiet) >= max(FEWEST_QUIET, QUIET_SHARE * len(self.every)):
            return None
        return f"{statistics.mode(self._causes)} in {self.disturbed} of {len(self.every)} rounds"

    @property
    def counted(self) -> list[Round]:
        """The rounds to report: the quiet ones, or under contention all of them, as a rough guide."""
        return self.every if self.contention else self.quiet
