"""Counts what one replica has done since it started, for its heartbeat."""

import threading
from collections import deque

from agent_runtime.contracts.conversation import LlmUse
from agent_runtime.contracts.messages import Work

RECENT = 200


class Tally:
    def __init__(self) -> None:
        self._lock, self._recent = threading.Lock(), deque[tuple[float, bool]](maxlen=RECENT)
        self.handled = self._errors = self._tokens = 0
        self._usd = 0.0

    def count(self, duration_s: float, failed: bool) -> None:
        with self._lock:
            self._recent.append((duration_s, failed))
            self.handled, self._errors = self.handled + 1, self._errors + failed

    def charge(self, use: LlmUse) -> None:
        with self._lock:
            self._tokens, self._usd = self._tokens + use.usage.total_tokens, self._usd + (use.cost_usd or 0)

    def work(self) -> Work:
        with self._lock:
            times, failures = sorted(s for s, _ in self._recent), sum(failed for _, failed in self._recent)
        totals = Work(errors=self._errors, tokens=self._tokens, usd=self._usd)
        if not times:
            return totals
        median_s, p95_s = (round(times[int(share * len(times))], 4) for share in (0.5, 0.95))
        return totals.model_copy(update={"median_s": median_s, "p95_s": p95_s, "error_rate": failures / len(times)})
