"""An agent's surroundings on the bus: tables in Redis, teammates behind mailboxes, and people at the dashboard."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from agent_runtime.agents import AGENTS
from agent_runtime.bus import keys
from agent_runtime.bus.approvals import Approvals
from agent_runtime.bus.connection import patiently
from agent_runtime.bus.post import Post, Posting
from agent_runtime.bus.roster import Roster
from agent_runtime.contracts.asking import Approval, Profile
from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.envelope import Envelope
from agent_runtime.delegation import profile_of
from agent_runtime.errors import FusewrightError, NotFoundError
from agent_runtime.site import Pulse

POLL_S = 0.2
LONGEST_WAIT_S = 30 * 86_400
"""For an approval. A journal must outlast it."""


class RedisStore:
    def __init__(self, post: Post, waiting: Pulse = lambda: None) -> None:
        self.post, self.redis, self.waiting = post, post.redis, waiting

    def get(self, table: str, key: str) -> str | None:
        found: str | None = self._done(lambda: self.redis.hget(keys.own(table), key))
        return found

    def all(self, table: str) -> dict[str, str]:
        return dict(self._done(lambda: self.redis.hgetall(keys.own(table))))

    def put(self, table: str, key: str, text: str, lasting: bool = False) -> None:
        name = keys.own(table)
        self._done(lambda: self._expiring(self.redis.pipeline().hset(name, key, text), name, lasting))

    def claim(self, table: str, key: str, text: str) -> str:
        name = keys.own(table)
        return str(
            self._done(lambda: self._expiring(self.redis.pipeline().hsetnx(name, key, text).hget(name, key), name))[1]
        )

    def drop(self, table: str, names: Sequence[str]) -> None:
        if names:
            self._done(lambda: self.redis.hdel(keys.own(table), *names))

    def _expiring(self, batch: Any, name: str, lasting: bool = False) -> Any:
        extra_s = LONGEST_WAIT_S * name.startswith(_OF_A_MESSAGE)
        return (batch if lasting else batch.expire(name, self.post.retention_s() + extra_s)).execute()

    def _done(self, action: Callable[[], Any]) -> Any:
        return patiently(action, self.waiting)


_OF_A_MESSAGE = (keys.own("journal:"), keys.own("spent:"))


def close_journal(post: Post, message_id: str) -> None:
    """Not at once: a worker that has lost the message, and does not know yet, must still find what was done."""
    for prefix in _OF_A_MESSAGE:
        post.redis.expire(prefix + message_id, 3600)


class _Placed(Contract):
    type: str
    team: str | None = None


class BusTeam:
    def __init__(self, post: Post, name: str, charged: str | None = None) -> None:
        """What is sent waits its turn as the work of the team that is `charged`."""
        self.post, self.name, self.charged = post, name, charged

    def profiles(self) -> list[Profile]:
        known = {name: profile_of(agent.card) for name, agent in AGENTS.items()}
        known |= patiently(Roster(self.post.connection).profiles)
        members = sorted({placed.type for placed in self._deployed() if placed.team == self.name} - {keys.RUNNER})
        # One that is still starting has not said what it does, but it can be written to.
        return [known.get(name) or Profile(name=name, description="") for name in members]

    def send(self, request: Envelope, pulse: Pulse) -> Envelope:
        if not any(placed.type == request.recipient and placed.team for placed in self._deployed()):
            raise NotFoundError(f"the fleet has no {request.recipient}")
        address = keys.ORCHESTRATOR if request.payload_type == "optimize" else request.recipient
        posting = Posting(request.model_copy(update={"team": self.charged}), address, internal=True)
        patiently(lambda: self.post.send(posting), pulse)
        return self.post.wait(request.id, pulse)

    def result(self, run_id: str) -> Envelope | None:
        return patiently(lambda: self.post.result(run_id))

    def _deployed(self) -> list[_Placed]:
        return list(map(_Placed.model_validate_json, patiently(lambda: self.post.redis.hvals(keys.DEPLOYMENTS))))


def decided(post: Post, approval: Approval, pulse: Pulse) -> str:
    """Waits for the dashboard, the command line or the API."""
    approvals = Approvals(post)
    patiently(lambda: approvals.request(approval), pulse)
    try:
        while (found := patiently(lambda: approvals.get(approval.id), pulse)) and found.state == "pending":
            pulse()
            time.sleep(POLL_S)
    except FusewrightError:
        patiently(lambda: approvals.withdraw(approval))
        raise
    patiently(lambda: approvals.unlist(approval.id), pulse)
    return "expired" if not found else found.state if found.digest == approval.digest else "denied"
