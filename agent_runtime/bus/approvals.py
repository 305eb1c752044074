"""Approvals: records bound to exact arguments, with a deadline. Unanswered means denied.

An agent's credentials can write the request but not the decision, and a decision holds the request's digest, so a
request that is changed afterwards is not approved.
"""

import time
from typing import Any, Literal

from agent_runtime.bus import keys
from agent_runtime.bus.journal import Journal
from agent_runtime.bus.post import Post
from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.problem import sha256
from agent_runtime.errors import ConflictError, NotFoundError


class Approval(Contract):
    id: str
    agent: str
    tool: str
    arguments: dict[str, Any]
    reason: str = ""
    deadline: float
    """Seconds since the epoch."""
    state: Literal["pending", "approved", "denied", "expired"] = "pending"
    started: str | None = None
    """In the answer to a decision, the run that it began."""

    @property
    def digest(self) -> str:
        return sha256(self.model_dump_json(include={"agent", "tool", "arguments"}))


class Approvals:
    def __init__(self, post: Post) -> None:
        self.post, self.redis, self.journal = post, post.redis, Journal(post.connection)

    def request(self, approval: Approval) -> None:
        """Asking again under the same id changes nothing."""
        kept_s = int(max(approval.deadline - time.time(), 0)) + self.post.retention_s()
        if self.redis.set(keys.approval(approval.id), approval.model_dump_json(), nx=True, ex=kept_s):
            self.journal.event("approval", approval.id, f"{approval.agent} asks to {approval.tool}")
        self.redis.zadd(keys.APPROVALS, {approval.id: approval.deadline}, nx=True)

    def get(self, approval_id: str) -> Approval | None:
        stored, decision = self.redis.mget(keys.approval(approval_id), keys.decision(approval_id))
        if not stored:
            return None
        found = Approval.model_validate_json(stored)
        unanswered = "pending" if time.time() < found.deadline else "expired"
        state = "approved" if decision == found.digest else "denied" if decision else unanswered
        return found.model_copy(update={"state": state, "started": None})

    def pending(self) -> list[Approval]:
        self.redis.zremrangebyscore(keys.APPROVALS, 0, time.time())
        found = map(self.get, self.redis.zrange(keys.APPROVALS, 0, -1))
        return [approval for approval in found if approval and approval.state == "pending"]

    def count(self) -> int:
        return int(self.redis.zcount(keys.APPROVALS, time.time(), "+inf"))

    def decide(self, approval_id: str, approve: bool) -> Approval:
        """Giving the same answer again is harmless."""
        if not (found := self.get(approval_id)):
            raise NotFoundError(f"no approval has the id {approval_id[:200]}")
        wanted = "approved" if approve else "denied"
        kept_s = max(self.redis.ttl(keys.approval(approval_id)), 1)
        answer = found.digest if approve else "denied"
        if found.state == "pending" and self.redis.set(keys.decision(approval_id), answer, nx=True, ex=kept_s):
            self.journal.event("approval", approval_id, wanted)
        self.redis.zrem(keys.APPROVALS, approval_id)
        if (decided := self.get(approval_id) or found).state != wanted:
            raise ConflictError(f"{approval_id} cannot be {wanted}: it is already {decided.state}")
        return decided
