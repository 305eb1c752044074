"""Approvals: records bound to exact arguments, with a deadline. Unanswered means denied.

An agent's credentials can write the request but not the decision, and a decision holds the request's digest, so a
request that is changed afterwards is not approved.
"""

import time

from agent_runtime.bus import keys
from agent_runtime.bus.journal import Journal
from agent_runtime.bus.producer import Producer
from agent_runtime.contracts.asking import Approval
from agent_runtime.errors import ConflictError, NotFoundError

MOST_LOOKED_AT = 50


class Approvals:
    def __init__(self, producer: Producer) -> None:
        self.producer, self.redis, self.journal = producer, producer.redis, Journal(producer.connection)

    def request(self, approval: Approval) -> None:
        """Asking again under the same id changes nothing."""
        kept_s = int(max(approval.deadline - time.time(), 0)) + self.producer.retention_s()
        if self.redis.set(keys.approval(approval.id), approval.model_dump_json(), nx=True, ex=kept_s):
            self.journal.event("approval", approval.id, f"{approval.agent} asks to {approval.tool}")
        self.redis.zadd(keys.APPROVALS, {approval.id: approval.deadline}, nx=True)

    def get(self, approval_id: str) -> Approval | None:
        stored, decision = self.redis.mget(keys.approval(approval_id), keys.decision(approval_id))
        if not stored:
            return None
        found = Approval.model_validate_json(stored)
        is_over = time.time() >= found.deadline or (found.message and self.redis.exists(keys.result(found.message)))
        unanswered = "expired" if is_over else "pending"
        state = "approved" if decision == found.digest else "denied" if decision else unanswered
        return found.model_copy(update={"state": state, "started": None})

    def unlist(self, approval_id: str) -> None:
        self.redis.zrem(keys.APPROVALS, approval_id)

    def withdraw(self, approval: Approval) -> None:
        """Ends a request that nobody waits for any more."""
        expired = approval.model_copy(update={"deadline": 0})
        self.redis.set(keys.approval(approval.id), expired.model_dump_json(), keepttl=True, xx=True)
        self.unlist(approval.id)

    def pending(self) -> list[Approval]:
        self.redis.zremrangebyscore(keys.APPROVALS, 0, time.time())
        found = map(self.get, self.redis.zrange(keys.APPROVALS, 0, -1))
        return [approval for approval in found if approval and approval.state == "pending"]

    def count(self) -> int:
        """Counts the pending requests. A message that was cancelled while no replica had it leaves a stale entry."""
        listed = int(self.redis.zcount(keys.APPROVALS, time.time(), "+inf"))
        return len(self.pending()) if 0 < listed <= MOST_LOOKED_AT else listed

    def decide(self, approval_id: str, approve: bool) -> Approval:
        """Giving the same answer again is harmless."""
        if not (found := self.get(approval_id)):
            raise NotFoundError(f"no approval has the id {approval_id[:200]}")
        wanted = "approved" if approve else "denied"
        kept_s = max(self.redis.ttl(keys.approval(approval_id)), 1)
        answer = found.digest if approve else "denied"
        if found.state == "pending" and self.redis.set(keys.decision(approval_id), answer, nx=True, ex=kept_s):
            self.journal.event("approval", approval_id, wanted)
        self.unlist(approval_id)
        if (decided := self.get(approval_id) or found).state != wanted:
            raise ConflictError(f"{approval_id} cannot be {wanted}: it is already {decided.state}")
        return decided
