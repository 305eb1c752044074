"""Waits for keys to appear. One thread polls for all the waiters, so many cost little more than one."""

import threading
import time
from collections.abc import Callable, Sequence

from agent_runtime.bus.connection import BusError, Connection

SHORTEST_POLL_S, LONGEST_POLL_S, HEARTBEAT_S = 0.002, 0.2, 0.2


class Watcher:
    def __init__(self, connection: Connection) -> None:
        self.redis = connection.redis
        self._watches: dict[threading.Event, Sequence[str]] = {}
        self._lock, self._joined = threading.Lock(), threading.Event()
        self._is_polling = False

    def wait(self, keys: Sequence[str], waiting: Callable[[], None], until: float = float("inf")) -> None:
        """Returns when one of the keys exists, at the time `until`, or when Redis fails. `waiting` can raise."""
        waiting()
        woken = threading.Event()
        with self._lock:
            if not self._is_polling:
                threading.Thread(target=self._poll, daemon=True).start()
            self._watches[woken], self._is_polling = keys, True
        self._joined.set()
        try:
            while not woken.wait(HEARTBEAT_S) and time.time() < until:
                waiting()
        finally:
            with self._lock:
                self._watches.pop(woken, None)

    def _poll(self) -> None:
        """Polls quickly after a waiter has joined, since many answers come at once, and then more and more slowly."""
        pause_s = SHORTEST_POLL_S
        while watches := self._current():
            self._wake(watches)
            # The more that wait, the more a poll costs, and the less a few milliseconds matter to each.
            time.sleep(SHORTEST_POLL_S * (1 + len(watches) / 10))
            pause_s = SHORTEST_POLL_S if self._joined.wait(pause_s) else min(2 * pause_s, LONGEST_POLL_S)
            self._joined.clear()

    def _current(self) -> dict[threading.Event, Sequence[str]]:
        with self._lock:
            self._is_polling = bool(self._watches)
            return dict(self._watches)

    def _wake(self, watches: dict[threading.Event, Sequence[str]]) -> None:
        names = list({key for keys in watches.values() for key in keys})
        try:
            present = {key for key, value in zip(names, self.redis.mget(names), strict=True) if value is not None}
        except BusError:  # Each waiter meets the error itself, and knows whether to retry.
            present = set(names)
        with self._lock:
            for woken, keys in watches.items():
                if not present.isdisjoint(keys):
                    self._watches.pop(woken, None)
                    woken.set()
