"""An index of the verifications that were asked for outside runs. Each verdict is its message's result."""

import time
from typing import Any, Literal

from agent_runtime.bus import keys
from agent_runtime.bus.producer import Producer
from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.envelope import Envelope, Failure, now
from agent_runtime.errors import CancelledError, UndecidedError


class VerdictSummary(Contract):
    id: str
    problem: str
    kernel: str
    created: str
    state: Literal["running", "accepted", "rejected", "undecided", "cancelled", "failed"] = "running"
    detail: str = ""


class VerdictStore:
    def __init__(self, producer: Producer) -> None:
        self.producer, self.redis = producer, producer.redis

    def note(self, message: Envelope) -> None:
        problem = message.payload.get("problem")
        summary = VerdictSummary(
            id=message.id,
            problem=_filename(problem, "problem.py"),
            kernel=_filename(message.payload, "kernel.py"),
            created=now(),
        )
        retention_s = self.producer.retention_s()
        with self.redis.pipeline() as batch:
            batch.set(keys.verification(message.id), summary.model_dump_json(), nx=True, ex=retention_s)
            batch.zadd(keys.VERIFICATIONS, {message.id: time.time()}, nx=True)
            batch.zremrangebyscore(keys.VERIFICATIONS, 0, time.time() - retention_s)
            batch.execute()

    def newest(self, offset: int, limit: int) -> tuple[list[VerdictSummary], int]:
        ids = self.redis.zrevrange(keys.VERIFICATIONS, offset, offset + limit - 1)
        stored = self.redis.mget([key(one) for one in ids for key in (keys.verification, keys.result)]) if ids else []
        pairs = list(zip(stored[::2], stored[1::2], strict=True))
        if expired := [one for one, (text, _) in zip(ids, pairs, strict=True) if not text]:
            self.redis.zrem(keys.VERIFICATIONS, *expired)
        return [_settled(text, result) for text, result in pairs if text], self.redis.zcard(keys.VERIFICATIONS)


def _filename(given: Any, otherwise: str) -> str:
    return str(given.get("filename") or otherwise)[:200] if isinstance(given, dict) else otherwise


def _settled(text: str, result: str | None) -> VerdictSummary:
    summary = VerdictSummary.model_validate_json(text)
    if not result:
        return summary
    reply = Envelope.model_validate_json(result)
    if reply.payload_type == "error":
        error = reply.read(Failure).error()
        states = ((CancelledError, "cancelled"), (UndecidedError, "undecided"))
        state, detail = next((name for kind, name in states if isinstance(error, kind)), "failed"), str(error)
    else:
        finding, detail = reply.payload.get("finding"), str(reply.payload.get("diagnosis"))
        state = finding if finding in ("rejected", "undecided") else "accepted"
    return summary.model_copy(update={"state": state, "detail": detail})
