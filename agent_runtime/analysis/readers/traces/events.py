"""Sorts a trace's events in a temporary database, since they come in any order and may not fit in memory."""

import sqlite3
import zlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from agent_runtime.analysis.digest import Kind
from agent_runtime.analysis.readers.operators import Work, runtime_role

BATCH, MOST_LABELS, LONGEST_NAME = 20_000, 40_000, 400
LONGEST_US = 1e13
_TABLES = {
    "host": "start REAL, stop REAL, lane INT, label INT, correlation INT",
    "device": "start REAL, stop REAL, lane INT, label INT, correlation INT",
    "spans": "start REAL, stop REAL, name TEXT",
    "launches": "correlation INTEGER PRIMARY KEY, start REAL, stop REAL, owner INT, instance INT",
}


@dataclass(frozen=True, slots=True)
class Label:
    """What the events of one kernel, operator or call at one shape have in common."""

    name: str
    kind: Kind = "other"
    shapes: str = ""
    work: Work = field(default_factory=Work)
    role: str = ""
    ranks: int = 0
    counters: dict[str, float] = field(default_factory=dict)


def bounded(name: str) -> str:
    """Shortens a name. Templates may differ only after a thousand characters, so the end is kept as a checksum."""
    return name if len(name) <= LONGEST_NAME else f"{name[:LONGEST_NAME]}...{zlib.crc32(name.encode()):08x}"


class EventLog:
    def __init__(self, heartbeat: Callable[[], None] = lambda: None) -> None:
        self.labels: list[Label] = []
        self.counts = dict.fromkeys(_TABLES, 0)
        self.devices: set[Hashable] = set()
        self.steps: list[tuple[float, float]] = []
        self.is_crowded = False
        self._heartbeat, self._known, self._lanes = heartbeat, dict[Hashable, int](), dict[Hashable, int]()
        self._waiting: dict[str, list[tuple[Any, ...]]] = {table: [] for table in _TABLES}
        self._database = sqlite3.connect("")
        self._database.executescript("PRAGMA journal_mode = OFF; PRAGMA cache_size = -32000;")
        for table, columns in _TABLES.items():
            self._database.execute(f"CREATE TABLE {table} ({columns})")

    def close(self) -> None:
        self._database.close()

    def label(self, name: str, details: Hashable, make: Callable[[], Label]) -> int:
        """Returns a label's index. Past a limit, shapes are dropped and then names, so that memory stays bounded."""
        if (found := self._known.get((name, details))) is not None:
            return found
        made = make()
        if len(self.labels) >= MOST_LABELS:
            self.is_crowded, details = True, made.kind
            if (name, details) not in self._known and len(self.labels) >= 2 * MOST_LABELS:
                name = "(others)"
            made = Label(bounded(name), made.kind, role=made.role)
        if (found := self._known.setdefault((name, details), len(self.labels))) == len(self.labels):
            self.labels.append(made)
        return found

    def on_host(self, thread: Hashable, start: float, stop: float, label: int, correlation: int | None = None) -> None:
        self.add("host", (start, stop, self._lanes.setdefault(("host", thread), len(self._lanes)), label, correlation))

    def call(self, thread: Hashable, start: float, stop: float, name: str, correlation: int | None) -> None:
        label = self.label(name, "call", lambda: Label(bounded(name), role=runtime_role(name)))
        self.on_host(thread, start, stop, label, correlation)

    def on_device(
        self, device: Hashable, stream: Hashable, start: float, stop: float, label: int, correlation: int | None
    ) -> None:
        self.add(
            "device", (start, stop, self._lanes.setdefault((device, stream), len(self._lanes)), label, correlation)
        )

    def add(self, table: str, row: tuple[Any, ...]) -> None:
        (waiting := self._waiting[table]).append(row)
        self.counts[table] += 1
        if len(waiting) >= BATCH:
            self._flush(table)

    def select(self, query: str, *values: float) -> Iterator[tuple[Any, ...]]:
        for table in _TABLES:
            self._flush(table)
        cursor = self._database.execute(query, values)
        while rows := cursor.fetchmany(BATCH):
            self._heartbeat()
            yield from rows

    def _flush(self, table: str) -> None:
        if waiting := self._waiting[table]:
            places = ",".join("?" * len(waiting[0]))
            self._database.executemany(f"INSERT OR REPLACE INTO {table} VALUES ({places})", waiting)
            waiting.clear()
            self._heartbeat()
