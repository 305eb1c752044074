"""The envelope of every message and event. Parent ids make a run's log a tree."""

import os
from datetime import UTC, datetime
from typing import Any, TypeVar

from pydantic import Field, ValidationError

from agent_runtime.contracts.base import Contract, explain
from agent_runtime.errors import BY_NAME, FusewrightError, InputError

Payload = TypeVar("Payload", bound=Contract)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def new_id() -> str:
    return os.urandom(16).hex()


class Caller(Contract):
    """An agent that is waiting for this work, and the limits that it set."""

    agent: str
    id: str
    """The id of the message that it is working on."""
    depth: int
    tokens: int | None = None
    usd: float | None = None
    left_s: float | None = None


class Envelope(Contract):
    version: str = "1.0"
    timestamp: str = Field(default_factory=now)
    trace_id: str
    sender: str
    recipient: str
    payload_type: str
    payload: dict[str, Any]
    id: str = Field(default_factory=new_id)
    parent_id: str | None = None
    duration_s: float | None = None
    """On a reply: how long the work took, without its time in queues."""
    callers: tuple[Caller, ...] = ()
    """The callers, outermost first. Delegated work has them, and so does a step within a tool call."""
    team: str | None = None
    """The tenant whose work this is. Tenants take turns."""
    traceparent: str | None = Field(default=None, exclude_if=lambda given: given is None)
    """The OpenTelemetry span that this work is part of, as W3C Trace Context writes it."""

    def lasting(self, seconds: float) -> "Envelope":
        return self.model_copy(update={"duration_s": round(max(seconds, 0), 3)})

    def read(self, kind: type[Payload]) -> Payload:
        try:
            return kind.model_validate(self.payload)
        except ValidationError as error:
            raise InputError(f"bad `{self.payload_type}` payload: {explain(error)}") from None

    def raise_if_error(self) -> None:
        if self.payload_type == "error":
            raise self.failure()

    def failure(self) -> FusewrightError:
        return self.read(Failure).error()

    def reply(self, payload_type: str, payload: Contract) -> "Envelope":
        return Envelope(
            trace_id=self.trace_id,
            sender=self.recipient,
            recipient=self.sender,
            payload_type=payload_type,
            payload=payload.model_dump(mode="json"),
            parent_id=self.id,
        )


class Failure(Contract):
    """The payload of an `error` envelope."""

    kind: str
    message: str

    @classmethod
    def of(cls, error: FusewrightError) -> "Failure":
        return cls(kind=type(error).__name__, message=str(error))

    def error(self) -> FusewrightError:
        return BY_NAME.get(self.kind, FusewrightError)(self.message)


class ToolUse(Contract):
    """The payload of a `tool` envelope."""

    tool: str
    duration_s: float
    error: str | None = None
    arguments: str | None = None
    result: str | None = None
    """Only the start of `arguments` and of `result` is kept."""
