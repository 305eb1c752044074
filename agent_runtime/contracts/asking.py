"""A custom agent's request and result, and the records of its notes, events and approvals."""

from typing import Any, Literal

from pydantic import Field

from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.card import Effect, Scope
from agent_runtime.contracts.conversation import Outcome
from agent_runtime.contracts.problem import sha256


class Turn(Contract):
    role: Literal["system", "user", "assistant"]
    content: str


class Ask(Contract):
    """The payload of a `chat` message to a custom agent."""

    message: str = Field(default="", max_length=200_000)
    data: Any = None
    session: str | None = Field(default=None, min_length=1, max_length=200, coerce_numbers_to_str=True)
    history: tuple[Turn, ...] | None = None
    """If this is given, it replaces the session's transcript."""


class Evidence(Contract):
    sources: tuple[str, ...] = ()
    confidence: float | None = Field(default=None, ge=0, le=1)
    reasoning: str = ""


class Result(Contract):
    """An agent's answer. Unless the `outcome` is `done`, it is incomplete."""

    message: str = ""
    data: Any = None
    outcome: Outcome = "done"
    evidence: Evidence = Evidence()
    agent: str = ""
    duration_s: float = 0
    """The working time, without the time spent waiting for approval."""
    tokens: int = 0
    usd: float = 0
    """`tokens` and `usd` include what its delegates spent. An LLM with no price adds nothing."""

    def __str__(self) -> str:
        return self.message


class Profile(Contract):
    name: str
    description: str
    capabilities: tuple[str, ...] = ()
    confidence: float = 0.5
    scopes: tuple[Effect, ...] = ()


class Note(Contract):
    text: str
    scope: Scope
    agent: str
    at: float


class Emitted(Contract):
    """The payload of an `event` envelope."""

    name: str
    data: dict[str, Any] = {}


class Approval(Contract):
    id: str
    agent: str
    tool: str
    arguments: dict[str, Any]
    reason: str = ""
    deadline: float
    """The deadline in seconds since the epoch."""
    state: Literal["pending", "approved", "denied", "expired"] = "pending"
    started: str | None = None
    """In the answer to a decision, the run that it began."""
    message: str | None = None
    """The id of the message that waits for the answer, if one does."""

    @property
    def digest(self) -> str:
        return sha256(self.model_dump_json(include={"agent", "tool", "arguments"}))
