"""Routes messages between agents that run in this process, in place of the bus."""

import asyncio
import functools
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from agent_runtime.builtin import AGENTS
from agent_runtime.bus.connection import Connection
from agent_runtime.bus.producer import Producer
from agent_runtime.contracts.asking import Approval, Profile
from agent_runtime.contracts.envelope import Envelope
from agent_runtime.core.approving import by_callback
from agent_runtime.core.delegation import profile_of
from agent_runtime.core.dependencies import Dependencies, HeartbeatCallback, LocalStore, Store
from agent_runtime.core.tool import RUNNER_JOBS
from agent_runtime.custom.definition import Definition, runnable
from agent_runtime.errors import UndecidedError
from agent_runtime.service.dependencies import RedisStore, decided
from fusewright.local_operations import Local, usable_llms


class Home:
    """The state that a registry keeps from one message to the next."""

    def __init__(self, team: str, redis_url: str | None, approver: Callable[[Approval], Any] | None) -> None:
        self.team, self.approver, self.guarded = team, approver, set[Path]()
        self.producer = Producer(Connection(redis_url)) if redis_url else None
        if self.producer and not self.producer.connection.answers():
            _unreachable()
        self.memory: Store = RedisStore(self.producer, _unreachable) if self.producer else LocalStore()


class LocalTeam:
    """The team as one message sees it, with all that the message delegates."""

    def __init__(
        self,
        home: Home,
        agents: Mapping[str, Definition],
        approver: Callable[[Approval], Any] | None,
        emit: Callable[[Envelope], None],
        loop: asyncio.AbstractEventLoop | None,
    ) -> None:
        self.home, self.agents, self.emit = home, agents, emit
        callback, producer = approver or home.approver, home.producer
        asks = by_callback(callback, loop) if callback else functools.partial(decided, producer) if producer else None
        journal = home.memory if producer else LocalStore()
        self.dependencies = Dependencies(
            home.team, self, home.memory, journal, asks, tuple(home.guarded), loop, bool(approver)
        )

    def answer(self, request: Envelope, heartbeat: HeartbeatCallback) -> Envelope:
        self.emit(request)
        self.emit(reply := self.send(request, heartbeat))
        return reply

    def profiles(self) -> list[Profile]:
        cards = [agent.card for agent in AGENTS.values()] + [agent.card for agent in self.agents.values()]
        return list(map(profile_of, cards))

    def send(self, request: Envelope, heartbeat: HeartbeatCallback) -> Envelope:
        if request.recipient in AGENTS:
            started = time.monotonic()
            reply = _local().deliver(request, self.emit, heartbeat, self.dependencies)
            return reply.lasting(time.monotonic() - started)
        toolbox: dict[str, Any] = {name: functools.partial(_local().job, name, heartbeat) for name in RUNNER_JOBS}
        agent = runnable(self.agents[request.recipient])
        reply = agent.answer(request, toolbox, self.emit, usable_llms(), heartbeat, self.dependencies)
        return reply.lasting(reply.payload.get("duration_s", 0))

    def result(self, run_id: str) -> Envelope | None:
        return _local().result(run_id) or (self.home.producer.result(run_id) if self.home.producer else None)


@functools.cache
def _local() -> Local:
    """Returns the one `Local` that all agents share. It starts a runner only when one is needed."""
    return Local()


def _unreachable() -> NoReturn:
    raise UndecidedError("Redis does not answer, or refuses these credentials")
