"""A message that waits for a teammate, a person or a runner keeps no other from its turn. On a real Redis."""

import asyncio
import json
import threading
from collections import Counter

import pytest

from agent_runtime.builtin import AGENTS
from agent_runtime.bus import keys
from agent_runtime.bus.approvals import Approvals
from agent_runtime.bus.inbox import Inbox
from agent_runtime.bus.presence import Presence
from agent_runtime.bus.producer import Producer, Submission
from agent_runtime.contracts.envelope import Envelope
from agent_runtime.custom.definition import runnable
from agent_runtime.service.serve import agent_worker, dependencies_of
from agent_runtime.service.worker import Worker
from benchmarks.simulated import ADDRESS, PREPARED, simulated, verification
from fusewright import Agent, tool
from orchestrator.serve import run_worker
from tests.support.servers import eventually


@pytest.fixture
def producer(bus):
    return Producer(bus.connect("orchestrator"))


def deploy(bus, agent, most_waiting):
    """One replica with one slot."""
    ready = runnable(agent)

    def handle(job):
        job.is_in_a_run = False
        return ready.answer(job.message, {}, job.emit, None, job.heartbeat, dependencies_of(job, "a"))

    bus.admin.hset(keys.DEPLOYMENTS, agent.name, json.dumps({"type": agent.name, "team": "a"}))
    options = {"lease_ms": 2000, "converses": True, "most_waiting": most_waiting}
    worker = Worker(bus.connect("agent"), f"a-{agent.name}-1", agent.name, [agent.name], handle, "", **options)
    bus.start(worker)
    return worker


def chat(producer, agent, text, message_id):
    names = {"id": message_id, "trace_id": message_id, "sender": "me", "recipient": agent}
    producer.send(Submission(Envelope(**names, payload_type="chat", payload={"message": text}), agent))
    return message_id


def answer(producer, message_id):
    return eventually(lambda: producer.result(message_id)).payload["message"]


@pytest.mark.parametrize("most_waiting", [128, 1])
def test_agents_that_ask_each_other_do_not_deadlock_and_still_work_on_one_message_at_a_time(
    bus, producer, most_waiting
):
    working, most = Counter(), Counter()

    def asking(name, other):
        async def handle(context, message):
            if message == "Ask.":
                message = (await context.delegate(other, "Answer.")).message
            working[name] += 1
            most[name] = max(most[name], working[name])
            await asyncio.sleep(0.02)
            working[name] -= 1
            return f"{message} {name}"

        return Agent(name, delegates=[other], handler=handle)

    sent = {chat(producer, name, "Ask.", f"{name}{k}"): name for name in "xy" for k in range(4)}
    for pair in ("xy", "yx"):
        bus.admin.hset(keys.DEPLOYMENTS, pair[1], json.dumps({"type": pair[1], "team": "a"}))
        deploy(bus, asking(*pair), most_waiting)
    assert [answer(producer, one) for one in sent] == [*["Answer. y x"] * 4, *["Answer. x y"] * 4]
    assert most == {"x": 1, "y": 1}


def test_approvals_beyond_what_a_replica_keeps_are_parked_and_each_still_ends_once(bus, producer):
    done, approvals = [], Approvals(producer)

    @tool(approval=True)
    def push(name: str) -> str:
        done.append(name)
        return "pushed"

    def handle(context, message):
        return "hello" if message == "hello" else context.call_tool("push", name=message)

    worker = deploy(bus, Agent("careful", tools=[push], handler=handle), 2)
    for k in range(6):
        chat(producer, "careful", f"m{k}", f"m{k}")
    assert answer(producer, chat(producer, "careful", "hello", "other")) == "hello"
    eventually(lambda: len(approvals.pending()) == 6 and bus.admin.hlen("fw:box:careful#parked") == 4)
    beats = Presence(producer.connection).heartbeats
    eventually(lambda: beats([worker.name])[worker.name].waiting_for == {"an approval": 2})
    assert producer.cancel("m5") and producer.backlog("careful") == 5
    for approval in approvals.pending():
        approvals.decide(approval.id, approval.message != "m4")
    assert [answer(producer, f"m{k}") for k in range(4)] == ["pushed"] * 4 and "was denied" in answer(producer, "m4")
    assert sorted(done) == ["m0", "m1", "m2", "m3"]
    eventually(lambda: not bus.admin.exists("fw:box:careful#parked"))


def test_a_parked_approval_expires(bus, producer):
    careful = Agent(
        "careful",
        tools=["memory"],
        approve=["recall"],
        limits={"approval_s": 1.5},
        handler=lambda context, message: context.call_tool("recall"),
    )
    deploy(bus, careful, 1)
    sent = [chat(producer, "careful", "Go.", f"m{k}") for k in range(2)]
    assert all("got no answer in time" in answer(producer, one) for one in sent)


def test_a_verifier_with_one_slot_keeps_many_runners_busy(bus, producer):
    together = threading.Barrier(6)
    for k in range(6):
        bus.start(simulated(bus.connect("remote"), f"remote.r{k}", lambda job: together.wait(60)).worker)
    bus.start(agent_worker(bus.connect("agent"), "a-verifier-1", AGENTS["verifier"], True, 1))
    producer.send_all([Submission(verification(f"m{k}"), "verifier") for k in range(6)])
    assert {eventually(lambda k=k: producer.result(f"m{k}")).payload.get("finding") for k in range(6)} == {"undecided"}


def test_cancelling_a_run_cancels_its_steps_and_jobs_though_no_worker_lives_to_pass_it_on(bus, producer):
    service = simulated(bus.connect("remote"), "remote.one", 0)
    service.worker._upkeep()  # It has made its offer, and takes nothing.
    runs = run_worker(bus.connect("orchestrator"))
    planner = agent_worker(bus.connect("agent"), "a-planner-1", AGENTS["planner"], True, 1)
    threads = [bus.start(runs), bus.start(planner)]
    names = {"id": "run", "trace_id": "t", "sender": "me", "recipient": "planner", "payload_type": "optimize"}
    producer.send(Submission(Envelope(**names, payload={"source": PREPARED.problem.source}), keys.ORCHESTRATOR))
    eventually(lambda: producer.backlog(ADDRESS))
    for worker, thread in zip((runs, planner), threads, strict=True):
        worker.drain()
        worker._renew = lambda jobs: [setattr(job, "state", "lost") for job in jobs]
        thread.join(30)
    assert producer.cancel("run")
    assert [producer.backlog(address) for address in (keys.ORCHESTRATOR, "planner", ADDRESS)] == [0, 0, 0]
    restarted = Inbox(bus.connect("remote"), "remote.two", [ADDRESS], 0, {ADDRESS: PREPARED.machine.kind})
    restarted.open()
    assert (restarted.take(1, 0), restarted.reclaim()) == ([], None)
    late = Submission(verification("job-late"), ADDRESS, internal=True, parent="run")
    assert str(producer.send_all([late])[0]) == "cancelled"
