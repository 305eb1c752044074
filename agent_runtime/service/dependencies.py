"""An agent's dependencies on the bus: tables in Redis, teammates behind mailboxes, and people at the dashboard."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from agent_runtime.builtin import AGENTS
from agent_runtime.bus import keys
from agent_runtime.bus.approvals import Approvals
from agent_runtime.bus.connection import retry
from agent_runtime.bus.producer import Producer, Submission
from agent_runtime.bus.roster import Roster
from agent_runtime.contracts.asking import Approval, Profile
from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.envelope import Envelope
from agent_runtime.core.delegation import profile_of
from agent_runtime.core.dependencies import HeartbeatCallback
from agent_runtime.errors import FusewrightError, NotFoundError
from agent_runtime.service.job import APPROVAL, Job, Wait
from agent_runtime.telemetry.local import here

LONGEST_WAIT_S = 30 * 86_400
"""The longest wait for an approval, which a journal must outlast."""


class RedisStore:
    def __init__(self, producer: Producer, waiting: HeartbeatCallback = lambda: None) -> None:
        self.producer, self.redis, self.waiting = producer, producer.redis, waiting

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
        extra_s = LONGEST_WAIT_S if name.startswith(_OF_A_MESSAGE) else 0
        return (batch if lasting else batch.expire(name, self.producer.retention_s() + extra_s)).execute()

    def _done(self, action: Callable[[], Any]) -> Any:
        return retry(action, self.waiting)


_OF_A_MESSAGE = (keys.own("journal:"), keys.own("spent:"))


def close_journal(producer: Producer, message_id: str) -> None:
    """Lets the journal expire in an hour. A worker that has lost the message, and does not know yet, still needs it."""
    for prefix in _OF_A_MESSAGE:
        producer.redis.expire(prefix + message_id, 3600)


class _Placed(Contract):
    type: str
    team: str | None = None


def _deployments(producer: Producer) -> list[_Placed]:
    return list(map(_Placed.model_validate_json, producer.redis.hvals(keys.DEPLOYMENTS)))


def is_deployed(producer: Producer, pool: str) -> bool:
    """Whether some team's deployment serves that pool. A standalone agent serves none."""
    return any(placed.type == pool and placed.team for placed in _deployments(producer))


class BusTeam:
    def __init__(self, job: Job, name: str) -> None:
        """What is sent belongs to the job: it waits its turn as that tenant's work, and is cancelled with the job."""
        self.job, self.producer, self.name = job, job.producer, name

    def profiles(self) -> list[Profile]:
        known = {name: profile_of(agent.card) for name, agent in AGENTS.items()}
        known |= retry(Roster(self.producer.connection).profiles)
        deployed = retry(lambda: _deployments(self.producer))
        members = sorted({placed.type for placed in deployed if placed.team == self.name} - {keys.RUNNER})
        # One that is still starting has not said what it does, but it can be written to.
        return [known.get(name) or Profile(name=name, description="") for name in members]

    def send(self, request: Envelope, heartbeat: HeartbeatCallback) -> Envelope:
        if not retry(lambda: is_deployed(self.producer, request.recipient), heartbeat):
            raise NotFoundError(f"the fleet has no {request.recipient}")
        address = keys.ORCHESTRATOR if request.payload_type == "optimize" else request.recipient
        asked = self.job.message
        request = request.model_copy(update={"team": asked.team, "traceparent": here().traceparent})
        submission = Submission(request, address, internal=True, parent=asked.id)
        retry(lambda: self.producer.send(submission), heartbeat)
        if reply := retry(lambda: self.producer.result(request.id), heartbeat):
            return reply
        with self.job.waiting_for(Wait(request.recipient, (keys.result(request.id),))):
            return self.producer.wait(request.id, heartbeat)

    def result(self, run_id: str) -> Envelope | None:
        return retry(lambda: self.producer.result(run_id))


def decided(
    producer: Producer,
    approval: Approval,
    heartbeat: HeartbeatCallback,
    waiting_for: Callable[[Wait], AbstractContextManager[object]] = nullcontext,
) -> str:
    """Waits for the dashboard, the command line or the API, within `waiting_for`."""
    approvals = Approvals(producer)
    wait = Wait(APPROVAL, (keys.decision(approval.id), keys.result(approval.message or "")), approval.deadline)
    retry(lambda: approvals.request(approval), heartbeat)
    try:
        while (found := retry(lambda: approvals.get(approval.id), heartbeat)) and found.state == "pending":
            with waiting_for(wait):
                producer.watcher.wait(wait.keys, heartbeat, wait.deadline)
    except FusewrightError:
        retry(lambda: approvals.withdraw(approval))
        raise
    retry(lambda: approvals.unlist(approval.id), heartbeat)
    return "expired" if not found else found.state if found.digest == approval.digest else "denied"
