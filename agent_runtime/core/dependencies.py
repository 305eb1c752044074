"""What an agent depends on: its storage, its teammates and its approver."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from agent_runtime.contracts.asking import Approval, Profile
from agent_runtime.contracts.envelope import Envelope

HeartbeatCallback = Callable[[], None]
"""This is called while waiting, and can end the work by raising."""
Approver = Callable[[Approval, HeartbeatCallback], str]
"""Waits for the answer, and returns the approval's final state."""


class Store(Protocol):
    def get(self, table: str, key: str) -> str | None: ...

    def all(self, table: str) -> dict[str, str]: ...

    def put(self, table: str, key: str, text: str, lasting: bool = False) -> None:
        """A table that is not `lasting` may expire some days after its last change."""

    def claim(self, table: str, key: str, text: str) -> str:
        """Stores the text only if the key is new, and returns what is there now."""

    def drop(self, table: str, names: Sequence[str]) -> None: ...


class Team(Protocol):
    def profiles(self) -> list[Profile]: ...

    def send(self, request: Envelope, heartbeat: HeartbeatCallback) -> Envelope:
        """Returns the `result` or the `error`."""

    def result(self, run_id: str) -> Envelope | None: ...


class LocalStore:
    def __init__(self) -> None:
        self._tables, self._lock = defaultdict[str, dict[str, str]](dict), threading.Lock()

    def get(self, table: str, key: str) -> str | None:
        return self._tables.get(table, {}).get(key)

    def all(self, table: str) -> dict[str, str]:
        with self._lock:
            return dict(self._tables.get(table, {}))

    def put(self, table: str, key: str, text: str, lasting: bool = False) -> None:
        with self._lock:
            self._tables[table][key] = text

    def claim(self, table: str, key: str, text: str) -> str:
        with self._lock:
            return self._tables[table].setdefault(key, text)

    def drop(self, table: str, names: Sequence[str]) -> None:
        with self._lock:
            for key in names:
                self._tables[table].pop(key, None)


@dataclass(frozen=True)
class Dependencies:
    team_name: str = "local"
    team: Team | None = None
    memory: Store = field(default_factory=LocalStore)
    journal: Store = field(default_factory=LocalStore)
    approver: Approver | None = None
    guarded: tuple[Path, ...] = ()
    """Folders that define agents, which none of them may write to."""
    loop: asyncio.AbstractEventLoop | None = None
    """Where handlers and async tools run, if the caller has a loop of its own."""
    approver_prevails: bool = False
    """Whether the approver was given for this one message, and so replaces an agent's own."""
    queued_s: Callable[[], float] = lambda: 0
    """Returns how long the message has waited in runners' queues so far, which no time budget counts."""
