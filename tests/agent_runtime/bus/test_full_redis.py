"""A real Redis that has run out of memory or disk."""

import contextlib
import os
import threading

import pytest

from agent_runtime.bus import keys
from agent_runtime.bus.connection import Connection, retry
from agent_runtime.bus.journal import Journal
from agent_runtime.bus.presence import Presence
from agent_runtime.bus.producer import Producer, Submission
from agent_runtime.contracts.envelope import Envelope
from agent_runtime.contracts.messages import Chat
from agent_runtime.errors import BusyError, UndecidedError
from agent_runtime.service.worker import Worker
from orchestrator.fleet.backends.exits import LogFile
from orchestrator.fleet.leadership import Leadership
from orchestrator.fleet.local_stack import LONGEST_BACKOFF_S, Part, free_port
from tests.support.servers import eventually, served

pytestmark = pytest.mark.stack


@contextlib.contextmanager
def limited(bus, most_bytes):
    before = bus.admin.config_get("maxmemory")["maxmemory"]
    bus.admin.config_set("maxmemory", most_bytes)
    try:
        yield
    finally:
        bus.admin.config_set("maxmemory", before)


def test_a_full_redis_refuses_new_work_and_all_else_goes_on(bus):
    def handle(job):
        job.emit(job.message)
        return job.message.reply("result", Chat(message="done"))

    with served(bus, None) as api:
        kept, unwanted = (api.client.send_message("planner", message="work", wait_s=0).id for _ in range(2))
        with limited(bus, 1):
            with pytest.raises(BusyError, match=r"memory is full.*FUSEWRIGHT_REDIS_MEMORY"):
                api.client.send_message("planner", message="more", wait_s=0)
            assert api.client.cancel(unwanted).cancelled
            api.client.create_deployment("planner", team="a")
            Leadership(bus.connect("reconciler")).hold()
            Journal(bus.connect("reconciler")).note_exit("a-planner-1", "a cause")
            bus.start(Worker(bus.connect("agent"), "a-planner-1", "planner", ["planner"], handle, "", converses=True))
            assert eventually(lambda: api.producer.result(kept)).payload["message"] == "done"
            eventually(lambda: Presence(api.producer.connection).heartbeats(["a-planner-1"]))
            status = api.client.status()
            assert "memory is full" in status.faults[0] and api.client.list_events().total == 1
        assert api.client.send_message("planner", message="more").payload["message"] == "done"
        assert not any("memory" in fault for fault in api.client.status().faults)


def test_a_step_of_accepted_work_waits_for_room(bus):
    producer, has_waited = Producer(bus.connect("agent")), threading.Event()
    step = Submission(
        Envelope(trace_id="t", sender="a", recipient="b", payload_type="chat", payload={}), "b", internal=True
    )
    sending = threading.Thread(target=retry, args=(lambda: producer.send(step), has_waited.set), daemon=True)
    with limited(bus, 1):
        sending.start()
        assert has_waited.wait(60)
    sending.join(60)
    assert bus.admin.xlen(keys.box("b")) == 1


def test_a_full_disk_is_named_in_errors_and_a_part_that_it_ends_backs_off(tmp_path, monkeypatch):
    disk = list(os.statvfs(tmp_path))
    monkeypatch.setattr(os, "statvfs", lambda _: os.statvfs_result([*disk[:3], 0, 0, *disk[5:]]))
    monkeypatch.setenv("FUSEWRIGHT_REDIS_FOLDER", str(tmp_path))
    with pytest.raises(UndecidedError, match="the disk is full"):
        Connection(f"redis://127.0.0.1:{free_port()}").check()
    monkeypatch.setattr("orchestrator.fleet.local_stack.STEADY_S", 3600)
    part, delays = Part("redis", ["false"], dict(os.environ), LogFile(tmp_path / "redis.log")), []
    for _ in range(7):
        part.start()
        assert "the disk is full" in eventually(part.ending)
        part.back_off()
        delays.append(part.delay_s)
    assert delays == [1, 2, 4, 8, 16, LONGEST_BACKOFF_S, LONGEST_BACKOFF_S]


def test_the_bridge_refuses_before_the_limit_and_past_it_and_still_acknowledges_a_repeat(bus):
    bus.start_bridge()
    first = {"id": "first", "payload": "hello"}
    assert bus.publish("planner", first)["payload_type"] == "accepted"
    for most in (int(1.15 * bus.admin.info("memory")["used_memory"]), 1):
        with limited(bus, most):
            assert "memory is full" in bus.publish("planner", "more")["payload"]["message"]
            assert "there is no agent" in bus.publish("nobody", "more")["payload"]["message"]
            assert bus.publish("planner", first)["payload_type"] == "accepted"
    assert bus.admin.xlen(keys.box("planner")) == 1
    assert bus.publish("planner", "more")["payload_type"] == "accepted"
