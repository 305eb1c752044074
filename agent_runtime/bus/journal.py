"""Keeps what operators read, all of it bounded: the stack's events, each replica's recent log, and LLM costs."""

import logging
from collections import deque
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Literal

from pydantic import Field

from agent_runtime.bus import keys
from agent_runtime.bus.connection import Connection
from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.conversation import LlmUse
from agent_runtime.contracts.envelope import now
from agent_runtime.process import LogFormatter
from agent_runtime.text import one_line

MOST_EVENTS, MOST_LINES, LONGEST_LINE, LOG_TTL_S = 2000, 200, 2000, 86_400
MOST_EXITS = 10_000
Kind = Literal["run", "fleet", "approval"]


class Event(Contract):
    id: str
    at: str
    kind: Kind
    subject: str
    text: str


class LogLine(Contract):
    at: str = Field(default_factory=now)
    level: str
    text: str


class Spending(Contract):
    calls: int = 0
    tokens: int = 0
    usd: float = 0
    unpriced_tokens: int = 0
    """The tokens of LLMs that have no known price, and so are not in `usd`."""

    def plus(self, other: "Spending") -> "Spending":
        return Spending(**{name: value + getattr(other, name) for name, value in self})

    @classmethod
    def of(cls, use: LlmUse) -> "Spending":
        tokens = use.usage.total_tokens
        return cls(calls=1, tokens=tokens, usd=use.cost_usd or 0, unpriced_tokens=tokens if use.cost_usd is None else 0)


class Journal:
    def __init__(self, connection: Connection) -> None:
        self.redis = connection.redis

    def event(self, kind: Kind, subject: str, text: str) -> None:
        fields = {"at": now(), "kind": kind, "subject": one_line(subject), "text": one_line(text)[:LONGEST_LINE]}
        self.redis.xadd(keys.EVENTS, fields, maxlen=MOST_EVENTS, approximate=False)

    def newest(self, offset: int, limit: int) -> tuple[list[Event], int]:
        found = self.redis.xrevrange(keys.EVENTS, count=offset + limit)[offset:]
        return [Event(id=entry, **fields) for entry, fields in found], self.redis.xlen(keys.EVENTS)

    def after(self, event_id: str) -> list[Event]:
        return [Event(id=entry, **fields) for entry, fields in self.redis.xrange(keys.EVENTS, f"({event_id}")]

    def note_exit(self, replica: str, cause: str) -> None:
        """Records why a replica ended, so that a dead letter can say how each of its workers died."""
        self.redis.xadd(keys.EXITS, {"replica": replica, "cause": one_line(cause)[:LONGEST_LINE]}, maxlen=MOST_EXITS)

    def write_log(self, replica: str, lines: Sequence[LogLine]) -> None:
        key, texts = keys.log(replica), (line.model_dump_json() for line in lines)
        self.redis.pipeline().lpush(key, *texts).ltrim(key, 0, MOST_LINES - 1).expire(key, LOG_TTL_S).execute()

    def log(self, replica: str) -> list[LogLine]:
        lines = [LogLine.model_validate_json(text) for text in self.redis.lrange(keys.log(replica), 0, -1)]
        return sorted(lines, key=lambda line: line.at, reverse=True)

    def charge(self, pool: str, spent: Spending) -> None:
        with self.redis.pipeline() as batch:
            for name, value in spent:
                batch.hincrbyfloat(keys.SPENDING, f"{pool} {name}", value)
            batch.execute()

    def spending(self) -> dict[str, Spending]:
        """Returns what each pool has spent since the stack was first started."""
        pools: dict[str, dict[str, float]] = {}
        for field, value in self.redis.hgetall(keys.SPENDING).items():
            pool, _, name = field.rpartition(" ")
            pools.setdefault(pool, {})[name] = float(value)
        return {pool: Spending.model_validate(totals) for pool, totals in sorted(pools.items())}


class RecentLog(logging.Handler):
    """Holds a process's log lines until its next heartbeat."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self.setFormatter(LogFormatter())
        self._lines: deque[LogLine] = deque(maxlen=MOST_LINES)

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record)[-LONGEST_LINE:]
        at = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        self._lines.append(LogLine(at=at, level=record.levelname.lower(), text=text))

    def taken(self) -> list[LogLine]:
        return [self._lines.popleft() for _ in range(len(self._lines))]
