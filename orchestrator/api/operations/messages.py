"""Operations on messages: sending and following them, dead letters, and approvals."""

from typing import Any

from pydantic import ConfigDict, Field

from agent_runtime.builtin.planner import PLANNER
from agent_runtime.bus.approvals import Approvals
from agent_runtime.bus.producer import Producer
from agent_runtime.contracts.asking import Approval
from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.envelope import Envelope
from agent_runtime.contracts.messages import Cancelled
from agent_runtime.errors import NotFoundError
from orchestrator.api.dead_letters import DeadLetters, ExplainedLetter
from orchestrator.api.intake import submit
from orchestrator.api.operations.base import Key, Limit, Offset, Page, Pending, Tenant, Wait, operation


class Outgoing(Contract):
    """Over HTTP the body is read like a publication on `agent.<name>.in`, so plain text will do."""

    model_config = ConfigDict(extra="allow")

    message: str | None = Field(default=None, description="A chat message.")
    payload_type: str | None = Field(default=None, description="Such as `plan` or `verify`, in place of `message`.")
    payload: dict[str, Any] | None = None
    id: str | None = None
    trace_id: str | None = None
    sender: str | None = None


class Decision(Contract):
    model_config = ConfigDict(extra="forbid")

    approve: bool = Field(strict=True)


@operation("POST", "/v1/agents/{name}/messages", "run")
def send_message(
    producer: Producer, name: str, body: Outgoing, idempotency_key: Key = None, wait_s: Wait = 30, team: Tenant = None
) -> Envelope | Pending:
    """Send a message to a pool, a replica or a standalone agent."""
    sent = submit(producer, name, {"team": team, **vars(body), **(body.model_extra or {})}, idempotency_key)
    return sent if isinstance(sent, Envelope) else Pending(id=sent)


@operation("GET", "/messages/{message_id}", "read")
def get_result(producer: Producer, message_id: str, wait_s: Wait = 0) -> Envelope | Pending:
    """The result of a message, a run or a verification, by its id."""
    if reply := producer.result(message_id):
        return reply
    if not producer.was_accepted(message_id):
        raise NotFoundError(f"no message has the id {message_id[:200]}; results are kept for a limited time")
    return Pending(id=message_id)


@operation("GET", "/messages/{message_id}/trace", "read")
def get_trace(producer: Producer, message_id: str, offset: Offset = 0, limit: Limit = 1000) -> Page[Envelope]:
    """The steps that one of the team's own agents has taken for a message so far. Parent ids make them a tree."""
    return Page[Envelope].of(producer.steps(message_id), offset, limit)


@operation("POST", "/messages/{message_id}/cancel", "write")
def cancel(producer: Producer, message_id: str) -> Cancelled:
    """Stop a run or a message, on the runner too."""
    return Cancelled(id=message_id, cancelled=producer.cancel(message_id))


@operation("GET", "/dead-letters", "read")
def list_dead_letters(producer: Producer, offset: Offset = 0, limit: Limit = 50) -> Page[ExplainedLetter]:
    """Messages that five workers died with, newest first: their content, their run, and how each worker died."""
    items, total = DeadLetters(producer).newest(offset, limit)
    return Page[ExplainedLetter](items=items, total=total)


@operation("POST", "/dead-letters/{message_id}/replay", "run", 202)
def replay_dead_letter(producer: Producer, message_id: str) -> Pending:
    """Send a dead letter again, or resume the run that it belongs to. `get_result` has the outcome under the new id."""
    return Pending(id=DeadLetters(producer).replay(message_id))


@operation("DELETE", "/dead-letters/{message_id}", "write")
def discard_dead_letter(producer: Producer, message_id: str) -> ExplainedLetter:
    """Remove a dead letter for good."""
    return DeadLetters(producer).discard(message_id)


@operation("GET", "/approvals", "read")
def list_approvals(producer: Producer, offset: Offset = 0, limit: Limit = 50) -> Page[Approval]:
    """What agents are waiting for a person to allow, oldest first."""
    return Page[Approval].of(Approvals(producer).pending(), offset, limit)


@operation("POST", "/approvals/{approval_id}", "run")
def decide_approval(producer: Producer, approval_id: str, body: Decision) -> Approval:
    """Allow or refuse it. The first answer stands. Allowing a reference that the planner wrote starts its run."""
    decided = Approvals(producer).decide(approval_id, body.approve)
    if decided.state == "approved" and decided.tool == "optimize" and not decided.message:
        confirmation = {"message": f"confirm {decided.id}", "sender": "approval"}
        started = submit(producer, PLANNER.name, confirmation, f"{decided.id[:190]}.run")
        return decided.model_copy(update={"started": started})
    return decided
