"""Dead letters as an operator meets them: over HTTP and on the command line, on a real Redis."""

import json

import pytest

from agent_runtime.builtin import AGENTS
from agent_runtime.bus import keys
from agent_runtime.bus.inbox import MOST_DELIVERIES, Inbox
from agent_runtime.bus.journal import Journal
from agent_runtime.service.serve import agent_worker
from benchmarks.simulated import ADDRESS, PREPARED, simulated
from fusewright import InputError
from gpu_runner.service.serve import Service
from orchestrator.serve import run_worker
from tests.support.generating import problem
from tests.support.searching import skip_timing
from tests.support.servers import eventually


def kill_its_workers(bus, address, role="agent", **options):
    """Five workers each take the next message, and die."""
    for k in range(MOST_DELIVERIES):
        inbox = Inbox(bus.connect(role), f"w{k}/process", [address], lease_ms=0, **options)
        inbox.open()
        assert inbox.reclaim() if k else eventually(lambda inbox=inbox: inbox.take(1, 0.1))
        Journal(bus.connect("reconciler")).note_exit(f"w{k}", f"killed by signal {k + 1}")


def give_up(worker):
    """The sixth worker finds the message, and makes it a dead letter."""
    worker._inbox.open()
    worker._inbox.lease_ms = 0
    worker._admit(worker._inbox.reclaim())


def replica(bus, kind, name=None):
    return agent_worker(bus.connect("agent"), name or f"a-{kind}-1", AGENTS[kind], name in (None, kind), 1)


def start(bus, kind):
    bus.start(replica(bus, kind))


def bury(bus, api, recipient, *ids):
    for message_id in ids:
        api.client.send_message(recipient, message=f"Text of {message_id}", id=message_id, sender="ci", wait_s=0)
        kill_its_workers(bus, recipient)
        give_up(replica(bus, "designer", recipient))
        assert "5 workers died" in api.client.get_result(message_id).payload["message"]


def test_they_are_explained_newest_first_and_can_be_discarded_or_replayed(bus, api, cli):
    bury(bus, api, "designer", "first", "second", "third")
    page = api.client.list_dead_letters(offset=1, limit=1)
    (dead,) = page.items
    assert (page.total, dead.message.sender, dead.content, dead.run_id) == (3, "ci", "Text of second", None)
    assert [(d.worker, d.cause) for d in dead.deaths] == [(f"w{k}", f"killed by signal {k + 1}") for k in range(5)]
    listed = cli("dead-letters", "--limit", 1).out
    assert all(text in listed for text in ("Text of third", "from ci", "killed by signal 5", "--offset 1"))
    assert cli("dead-letters", "--discard", "third").code == 0
    assert "replayed or discarded" in cli("dead-letters", "--replay", "third").err
    start(bus, "designer")
    assert "I am a-designer-1" in cli("dead-letters", "--replay", "second").out
    assert api.client.get_result("second.replay").payload_type == "result"
    assert [dead.message.id for dead in api.client.list_dead_letters().items] == ["first"]


def test_a_replay_for_an_agent_that_is_gone_is_refused_and_the_letter_stays(bus, api):
    bus.admin.hset(keys.ADDRESSES, "solo", "designer")
    bury(bus, api, "solo", "mine")
    bus.admin.hdel(keys.ADDRESSES, "solo")
    bus.admin.hset(keys.DEPLOYMENTS, "a-planner", json.dumps({"type": "planner", "team": "a"}))
    with pytest.raises(InputError, match="solo is gone"):
        api.client.replay_dead_letter("mine")
    bus.admin.hset(keys.DEPLOYMENTS, "a-designer", json.dumps({"type": "designer", "team": "a"}))
    start(bus, "designer")
    assert "I am a-designer-1" in api.client.wait(api.client.replay_dead_letter("mine")).payload["message"]


def test_replaying_a_runners_job_verifies_again_for_whoever_asked(bus, api):
    service = simulated(bus.connect("remote"), "remote.one", 0)
    service.worker._upkeep()
    start(bus, "verifier")
    payload = {"problem": PREPARED.model_dump(mode="json"), "kernel": "# My kernel.\n" * 30}
    sent = api.client.send_message("verifier", payload_type="verify", payload=payload, wait_s=0)
    kill_its_workers(bus, ADDRESS, "remote", kinds={ADDRESS: PREPARED.machine.kind})
    give_up(service.worker)
    assert "5 workers died" in api.client.wait(sent, check=False).payload["message"]
    (dead,) = api.client.list_dead_letters().items
    assert "# My kernel." in dead.content and "# A problem" in dead.content
    bus.start(simulated(bus.connect("remote"), "remote.two", 0).worker)
    again = api.client.replay_dead_letter(dead.message.id)
    assert (again.id, api.client.wait(again).payload["finding"]) == (f"{sent.id}.replay", "undecided")


@pytest.mark.stack
def test_replaying_a_step_resumes_its_run_after_the_steps_that_had_finished(bus, api, runner, monkeypatch):
    inspected, inspect = [], runner.inspect
    monkeypatch.setattr(runner, "inspect", lambda given: inspected.append(given) or inspect(given))
    skip_timing(runner, monkeypatch)
    bus.start(run_worker(bus.connect("orchestrator")))
    bus.start(Service(bus.connect("runner"), "a-runner-1", runner).worker)
    for kind in ("planner", "kernel-gen", "verifier"):
        start(bus, kind)
    run = api.client.optimize(problem("x: return x.relu() * 2", "torch.randn(4, 9)"), dsl="cpp", airgap=True)
    kill_its_workers(bus, "designer")
    give_up(replica(bus, "designer"))
    assert "5 workers died" in api.client.wait(run, check=False).payload["message"]
    (dead,) = api.client.list_dead_letters().items
    start(bus, "designer")
    again = api.client.replay_dead_letter(dead.message.id)
    assert (dead.run_id, api.client.wait(again).payload["run_id"], len(inspected)) == (run.id, f"{run.id}.replay", 1)
    states = {summary.id: summary.state for summary in api.client.list_runs().items}
    assert states == {run.id: "failed", again.id: "kernel"}
    assert api.client.view_run(again.id).summary.state == "kernel"
