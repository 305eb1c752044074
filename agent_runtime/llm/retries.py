"""Decides which provider to try next, and when. The SDKs' own retries are off, since they know of no budget."""

import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from agent_runtime.llm.providers.failures import CallError

TRIES = 3
"""As in both SDKs. After these the next provider has its turn."""
TRIES_IF_BUSY = 10
"""A provider that is only busy charges nothing and will recover, so it is tried for about four minutes."""
FIRST_WAIT_S, LONGEST_BACKOFF_S = 1.0, 60.0
LONGEST_TURN_S = 120.0
"""If a provider asks for a longer wait than this, the others are tried meanwhile. OpenAI's SDK has the same limit."""


@dataclass
class _Standing:
    name: str
    tries: int = 0
    faults: int = 0
    """The failures that were more than the provider being busy."""
    ready_at: float = -math.inf
    is_given_up: bool = False

    @property
    def wait_s(self) -> float:
        return max(self.ready_at - time.monotonic(), 0)


class Retries:
    """The tries of one call, over a ladder of providers."""

    def __init__(self, ladder: Sequence[str]) -> None:
        self._standings = {name: _Standing(name) for name in ladder}

    def next(self, left_s: float, heartbeat: Callable[[], None]) -> str | None:
        """Waits until a provider may be tried, and returns it. Returns None if there is none within `left_s`."""
        hopeful = [s for s in self._standings.values() if not s.is_given_up and (not s.wait_s or s.wait_s < left_s)]
        if not hopeful:
            return None
        in_turn = (s for s in hopeful if s.tries < TRIES and s.wait_s <= LONGEST_TURN_S)
        chosen = next(in_turn, None) or min(hopeful, key=lambda standing: standing.ready_at)
        while wait_s := chosen.wait_s:
            heartbeat()
            time.sleep(min(wait_s, 0.2))
        return chosen.name

    def failed(self, name: str, error: CallError, was_billed: bool) -> None:
        standing = self._standings[name]
        backoff_s = min(FIRST_WAIT_S * 2**standing.tries, LONGEST_BACKOFF_S) * random.uniform(0.75, 1)
        standing.ready_at = time.monotonic() + (error.retry_after_s or backoff_s)
        standing.tries += 1
        standing.faults += was_billed or not error.is_busy
        standing.is_given_up = (
            error.should_retry is False or standing.faults >= TRIES or standing.tries >= TRIES_IF_BUSY
        )

    def outcome(self, name: str) -> str:
        """Says why the provider is not being tried again."""
        standing = self._standings[name]
        if not standing.is_given_up:
            return f"waiting {standing.wait_s:.0f} s to try again would pass the time limit"
        return f"tried {standing.tries} times" if standing.tries > 1 else "it asked not to be tried again"
