"""One replica of an agent: `python -m agent_runtime.service.serve NAME TYPE`."""

import argparse
import logging
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from agent_runtime.builtin import AGENTS
from agent_runtime.builtin.kernel_gen import WRITE
from agent_runtime.bus.approvals import Approvals
from agent_runtime.bus.connection import Connection, retry
from agent_runtime.bus.roster import Roster
from agent_runtime.contracts.asking import Approval
from agent_runtime.contracts.envelope import Envelope
from agent_runtime.core.agent import Agent
from agent_runtime.core.dependencies import Dependencies, HeartbeatCallback
from agent_runtime.core.loop.readiness import ready_llms
from agent_runtime.core.tool import runner_tools
from agent_runtime.errors import LeaseLost
from agent_runtime.llm.settings import LlmSettings
from agent_runtime.process import act_as, on_stop, redis_url, serve
from agent_runtime.service.dependencies import BusTeam, RedisStore, close_journal, decided
from agent_runtime.service.job import Job
from agent_runtime.service.remote_runner import RemoteRunner
from agent_runtime.service.worker import Worker

CONFIRMATION_S = 86_400
MOST_GUESTS = 16
MOST_WAITING = 128
"""Twice the runners that one replica should keep busy, so that each has its next job queued."""


def dependencies_of(job: Job, team: str, guarded: tuple[Path, ...] = ()) -> Dependencies:
    def approver(approval: Approval, heartbeat: HeartbeatCallback) -> str:
        def waiting() -> None:
            heartbeat()
            if job.is_draining():  # The answer may take a day, and its successor can wait for it just as well.
                raise LeaseLost

        return decided(job.producer, approval, waiting, job.waiting_for)

    store = RedisStore(job.producer, job.waiting)
    return Dependencies(team, BusTeam(job, team), store, store, approver, guarded)


def _traced(handle: Callable[[Job], Envelope]) -> Callable[[Job], Envelope]:
    def handle_in_trace(job: Job) -> Envelope:
        with job.traced():
            return handle(job)

    return handle_in_trace


def own_worker(
    connection: Connection,
    name: str,
    kind: str,
    team: str | None,
    concurrency: int,
    llms: LlmSettings | None = None,
) -> Worker:
    """Makes the worker of a custom agent, whose definition comes from the roster."""
    from agent_runtime.service.following import Follower  # Late, to keep the built-in agents' memory small.

    follower = Follower(Roster(connection), kind, name)

    def handle(job: Job) -> Envelope:
        job.is_in_a_run, job.afterwards = False, lambda: close_journal(job.producer, job.message.id)
        job.emit(job.message)
        version = follower.ready(job.heartbeat)
        dependencies = dependencies_of(job, team or name, (version.origin,))
        reply = version.agent.answer(
            job.message, runner_tools(RemoteRunner(job)), job.emit, llms, job.heartbeat, dependencies
        )
        if reply.payload_type == "error":
            return reply.model_copy(
                update={"payload": reply.payload | {"message": version.named(reply.payload["message"])}}
            )
        return reply.lasting(reply.payload["duration_s"])

    def on_beat() -> None:
        follower.follow()
        if follower.current:
            worker.introduction = follower.current.agent.introduction(name, True)

    addresses, starting = [name, kind] if team else [name], f"I am {name}, and my definition has not loaded."
    worker = Worker(
        connection,
        name,
        kind,
        addresses,
        _traced(handle),
        starting,
        concurrency,
        on_beat=on_beat,
        converses=True,
        most_waiting=MOST_WAITING,
    )
    return worker


def _analysed(job: Job, llms: LlmSettings | None) -> Envelope:
    """The analysis agents hold no state and need no runner, so their mail comes to the planner's replicas."""
    from agent_runtime.analysis.agents.analysts import ANALYSTS, ROOT  # Late, to keep an idle replica's memory small.

    job.is_in_a_run, started = False, time.monotonic()
    agent = ANALYSTS.get(job.message.recipient, ROOT).agent
    return agent.answer(job.message, {}, job.emit, llms, job.heartbeat).lasting(time.monotonic() - started)


def agent_worker(
    connection: Connection,
    name: str,
    agent: Agent[Any, Any],
    pooled: bool,
    concurrency: int,
    llms: LlmSettings | None = None,
) -> Worker:
    def handle(job: Job) -> Envelope:
        if job.message.payload_type == "analyze":
            return _analysed(job, llms)
        runner, started = RemoteRunner(job), time.monotonic()
        job.is_in_a_run = not job.message.callers
        if job.message.payload_type == WRITE.name:
            job.afterwards = lambda: close_journal(job.producer, job.message.id)
        dependencies = replace(dependencies_of(job, name), queued_s=lambda: runner.queued_s)
        reply = agent.answer(job.message, runner_tools(runner), job.emit, llms, job.heartbeat, dependencies)
        if reference := job.message.payload_type == "chat" and reply.payload.get("reference"):
            asked = Approval(
                id=job.message.id,
                agent=name,
                tool="optimize",
                arguments={"source": reference},
                reason=f"Is this what was meant by: {reply.payload['described']['description']}",
                deadline=time.time() + CONFIRMATION_S,
            )
            retry(lambda: Approvals(job.producer).request(asked), job.waiting)
        return reply.lasting(time.monotonic() - started - runner.queued_s)

    introduction = agent.introduction(name, bool(llms))
    return Worker(
        connection,
        name,
        agent.name,
        [name, agent.name] if pooled else [name],
        _traced(handle),
        introduction,
        concurrency,
        converses=bool(llms),
        most_waiting=MOST_WAITING,
        guests=min(concurrency, MOST_GUESTS),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("type")
    parser.add_argument("--team", default="kernels")
    parser.add_argument("--standalone", action="store_true", help="serve its own name only, not its type's pool")
    parser.add_argument("--concurrency", type=int, default=8)
    parser.add_argument("--most-threads", type=int, help="its container's limit on pids, if that is not the default")
    args = parser.parse_args()
    found = ready_llms()
    llms = None if isinstance(found, str) else found
    connection, team = Connection(redis_url()), None if args.standalone else args.team
    if args.type in AGENTS:
        worker = agent_worker(connection, args.name, AGENTS[args.type], bool(team), args.concurrency, llms)
    else:
        worker = own_worker(connection, args.name, args.type, team, args.concurrency, llms)
    if args.most_threads:  # A waiting message has up to four threads, and half are left for those that work.
        worker.most_waiting = min(worker.most_waiting, args.most_threads // 8)
    act_as(args.type)
    logging.root.addHandler(worker.recent_log)
    logging.getLogger(__name__).info("%s", found if isinstance(found, str) else f"models: {', '.join(found.ladder)}")
    on_stop(worker.drain)
    worker.run()


if __name__ == "__main__":
    serve(main)
