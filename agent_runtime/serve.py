"""One replica of an agent: `python -m agent_runtime.serve NAME TYPE`."""

import argparse
import logging
import time
from typing import Any

from agent_runtime.agent import Agent
from agent_runtime.agents import AGENTS
from agent_runtime.bus.approvals import Approval, Approvals
from agent_runtime.bus.connection import Connection, patiently
from agent_runtime.contracts.envelope import Envelope
from agent_runtime.llm.readiness import ready_models
from agent_runtime.llm.settings import ModelSettings
from agent_runtime.process import act_as, on_stop, redis_url, serve
from agent_runtime.remote_runner import RemoteRunner
from agent_runtime.tools import runner_tools
from agent_runtime.worker import Job, Worker

CONFIRMATION_S = 86_400


def agent_worker(
    connection: Connection,
    name: str,
    agent: Agent[Any, Any],
    pooled: bool,
    concurrency: int,
    models: ModelSettings | None = None,
) -> Worker:
    def handle(job: Job) -> Envelope:
        runner, started = RemoteRunner(job), time.monotonic()
        reply = agent.answer(job.message, runner_tools(runner), job.emit, models, job.pulse)
        if reference := job.message.payload_type == "chat" and reply.payload.get("reference"):
            asked = Approval(
                id=job.message.id,
                agent=name,
                tool="optimize",
                arguments={"source": reference},
                reason=f"Is this what was meant by: {job.message.payload['message']}",
                deadline=time.time() + CONFIRMATION_S,
            )
            patiently(lambda: Approvals(job.post).request(asked), job.waiting)
        return reply.lasting(time.monotonic() - started - runner.queued_s)

    introduction = agent.introduction(name, bool(models))
    return Worker(
        connection,
        name,
        agent.name,
        [name, agent.name] if pooled else [name],
        handle,
        introduction,
        concurrency,
        converses=bool(models),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("type", choices=AGENTS)
    parser.add_argument("--standalone", action="store_true", help="serve its own name only, not its type's pool")
    parser.add_argument("--concurrency", type=int, default=8)
    args = parser.parse_args()
    found = ready_models()
    models = None if isinstance(found, str) else found
    worker = agent_worker(
        Connection(redis_url()), args.name, AGENTS[args.type], not args.standalone, args.concurrency, models
    )
    act_as(args.type)
    logging.root.addHandler(worker.recent_log)
    logging.getLogger(__name__).info("%s", found if isinstance(found, str) else f"models: {', '.join(found.ladder)}")
    on_stop(worker.drain)
    worker.run()


if __name__ == "__main__":
    serve(main)
