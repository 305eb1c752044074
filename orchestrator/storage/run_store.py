"""The stack's runs and their traces, in Redis. Both expire a retention after their last change."""

import json
import time
from typing import Any, Literal

from agent_runtime.bus import keys
from agent_runtime.bus.journal import Journal
from agent_runtime.bus.producer import Producer
from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.envelope import Envelope, now
from agent_runtime.errors import CancelledError, NotFoundError


class RunSummary(Contract):
    id: str
    problem: str
    created: str
    state: Literal["running", "kernel", "partial", "unchanged", "unverified", "failed", "cancelled", "unfinished"]
    """An `unverified` run wrote a kernel that nothing could check. Only a run on disk can be `unfinished`."""
    detail: str
    speedup: float | None = None
    """The speed-up over the faster baseline, where one is claimed."""


def _order_key(run_id: str) -> str:
    """This cannot be another run's key, since no id holds a `#`."""
    return keys.run(f"{run_id}#order")


class RunStore:
    def __init__(self, producer: Producer) -> None:
        self.producer, self.redis = producer, producer.redis

    def note(self, message: Envelope) -> None:
        """Lists a run from the moment that it is accepted."""
        name = str(message.payload.get("filename", "problem.py"))
        summary = RunSummary(id=message.id, problem=name, created=now(), state="running", detail="waiting for its turn")
        retention_s = self.producer.retention_s()
        self.redis.set(_order_key(message.id), json.dumps(message.payload), nx=True, ex=retention_s)
        if self.redis.set(keys.run(message.id), summary.model_dump_json(), nx=True, ex=retention_s):
            self.redis.zadd(keys.RUNS, {message.id: time.time()}, nx=True)
            Journal(self.producer.connection).event("run", message.id, f"{name} was submitted")

    def save(self, summary: RunSummary, envelope: Envelope) -> None:
        retention_s = self.producer.retention_s()
        with self.redis.pipeline() as batch:
            batch.set(keys.run(summary.id), summary.model_dump_json(), ex=retention_s)
            batch.xadd(keys.trace(summary.id), {"envelope": envelope.model_dump_json()})
            batch.expire(keys.trace(summary.id), retention_s)
            batch.expire(_order_key(summary.id), retention_s)
            batch.zadd(keys.RUNS, {summary.id: time.time()}, nx=True)
            batch.execute()
        if summary.state != "running":
            Journal(self.producer.connection).event("run", summary.id, f"{summary.problem}: {summary.state}")
        self._summaries(self.redis.zrange(keys.RUNS, 0, 1))  # Keeps the index from outgrowing the runs.

    def newest(self, offset: int, limit: int) -> tuple[list[RunSummary], int]:
        """Returns a page of runs, and how many there are in all."""
        found = self._summaries(self.redis.zrevrange(keys.RUNS, offset, offset + limit - 1))
        return found, self.redis.zcard(keys.RUNS)

    def summary(self, run_id: str) -> RunSummary:
        if found := self._summaries([run_id]):
            return found[0]
        raise NotFoundError(f"there is no run {run_id}; finished runs are kept for a limited time")

    def order(self, run_id: str) -> dict[str, Any] | None:
        """Returns the payload that started the run, unless an agent delegated it or an earlier release took it."""
        stored = self.redis.get(_order_key(run_id))
        return dict(json.loads(stored)) if stored else None

    def trace(self, run_id: str) -> list[Envelope]:
        """Returns each envelope once, though a run that was taken over wrote its early steps again."""
        envelopes = (Envelope.model_validate_json(f["envelope"]) for _, f in self.redis.xrange(keys.trace(run_id)))
        return list({envelope.id: envelope for envelope in envelopes}.values())

    def _summaries(self, ids: list[str]) -> list[RunSummary]:
        stored = self.redis.mget([keys.run(run_id) for run_id in ids]) if ids else []
        if expired := [run_id for run_id, text in zip(ids, stored, strict=True) if not text]:
            self.redis.zrem(keys.RUNS, *expired)
        return [self._settled(RunSummary.model_validate_json(text)) for text in stored if text]

    def _settled(self, summary: RunSummary) -> RunSummary:
        """A run that was cancelled or went to the dead letters may have had nobody left to mark it."""
        if summary.state == "running" and (end := self.producer.result(summary.id)) and end.payload_type == "error":
            state = "cancelled" if end.payload["kind"] == CancelledError.__name__ else "failed"
            return summary.model_copy(update={"state": state, "detail": end.payload["message"]})
        return summary
