"""The public protocol and the mailboxes' guarantees, on a real server under the real ACLs."""

import json
import threading
import time

import pytest
import redis

from agent_runtime.builtin import AGENTS
from agent_runtime.bus.approvals import Approval, Approvals
from agent_runtime.bus.inbox import Inbox
from agent_runtime.bus.producer import Producer
from agent_runtime.contracts.envelope import Envelope
from agent_runtime.contracts.messages import Chat, Drafted, Limits
from agent_runtime.service.serve import agent_worker
from agent_runtime.service.worker import Worker
from orchestrator.redis_setup import ROLES
from tests.support.servers import eventually

WORK = {"payload_type": "design", "payload": {}}


@pytest.fixture(autouse=True)
def bridge(bus):
    bus.start_bridge()


def start_agent(bus, kind, name="replica"):
    bus.start(agent_worker(bus.connect("agent"), name, AGENTS[kind], True, 8))


def start_worker(bus, name, handle, **options):
    def answer(job):
        return job.message.reply("result", Chat(message=handle(job) or name))

    worker = Worker(bus.connect("agent"), name, "designer", ["designer"], answer, "", lease_ms=400, **options)
    return worker, bus.start(worker)


def dead_worker(bus, name="dead"):
    """Takes messages, and never answers or renews."""
    inbox = Inbox(bus.connect("agent"), name, ["designer"], lease_ms=0)
    inbox.open()
    return inbox


def test_every_agent_says_what_it_accepts_on_the_senders_trace(bus):
    for kind in AGENTS:
        start_agent(bus, kind, f"a-{kind}")
    for kind, agent in AGENTS.items():
        accepted = bus.publish(kind, {"version": "1.0", "trace_id": "t", "sender": "me", "payload": {"message": "hi"}})
        reply = bus.next_reply()
        assert [(r["payload_type"], r["trace_id"], r["recipient"]) for r in (accepted, reply)] == [
            ("accepted", "t", "me"),
            ("result", "t", "me"),
        ]
        assert f"`{agent.accepts}`" in reply["payload"]["message"]
        assert bus.result(accepted) == reply
    eventually(lambda: not any(bus.admin.xlen(key) for key in bus.admin.keys("fw:box:*") if "#" not in key))
    assert all(bus.admin.ttl(key) > 0 for pattern in ("fw:seen:*", "fw:result:*") for key in bus.admin.keys(pattern))


def test_messages_as_people_send_them_count_as_chat(bus):
    start_agent(bus, "planner")
    for sent in (
        "hello",
        "",
        "42",
        "[urgent] größe?",
        '{"message": "hi"}',
        '\ufeff {"payload_type": "chat", "payload": "hi", "colour": 1}\r\n',
        '{"version": 1, "timestamp": 1766620800, "trace_id": 7, "id": null, "sender": ""}',
        '{"version": "1.3", "recipient": "someone else"}',
    ):
        assert bus.result(bus.publish("planner", sent))["payload_type"] == "result"


def test_a_bad_message_gets_an_error_and_harms_nothing(bus):
    for agent, sent, cause in (
        ("planner", '{"payload": ', "broken JSON"),
        ("planner", '{"payload": "\\ud800"}', "broken JSON"),
        ("planner", '{"payload":' * 5000, "broken JSON"),
        ("planner", b"caf\xe9", "not UTF-8"),
        ("planner", "{}".encode("utf-16"), "not UTF-8"),
        ("planner", """'{"version": 1}'""", "inside single quotes"),
        ("planner", "[{}]", "JSON list"),
        ("planner", "x" * 4_000_001, "the limit is 4 MB"),
        ("planner", {"version": "2.0"}, "unknown envelope version"),
        ("planner", {"payload_type": "dance"}, "accepts plan, optimize, chat, cancel"),
        ("planner", {"payload_type": "plan", "payload": [1]}, "payload: Input should be a valid dict"),
        ("planner", {"id": "a/b"}, "`id` may hold only"),
        ("planner", {"id": "run.0.planner"}, "kept for the steps"),
        ("planner", {"type": "optimize", "payload": {"source": "x"}}, "no `payload_type`"),
        ("planner", {"trace_id": {}}, "`trace_id` must be text"),
        ("planner", {"payload_type": "optimize", "payload": {}}, "source: Field required"),
        ("planner", {"payload_type": "optimize", "payload": {"source": "x", "fit": "big"}}, "not a size"),
        ("planner", {"payload_type": "cancel", "payload": {"id": "x"}}, "no message or run"),
        ("designer", {"payload_type": "optimize"}, "designer accepts"),
        ("runner", {"payload_type": "verify"}, "runner accepts chat"),
        ("planner", {"payload": "x" * 4_000_001}, "the limit is 4 MB"),
        ("planner", {"payloadType": "optimize"}, "did you mean `payload_type`"),
        ("planner", {"payload": {"mesage": "hi"}}, "did you mean `message`"),
        ("planner", {"payload_type": "optimize", "payload": {"source": "x", "air_gap": True}}, "mean `airgap`"),
        ("planner", {"payload_type": "optimize", "payload": {"source": "x", "offline": True}}, "it takes source"),
        ("planner", {"payload_type": "optimize", "payload": {"source": "x"}, "airgap": True}, "inside `payload`"),
        ("planner", {"payload_type": "plan", "payload": {"problem": {"source": "x", "taget": "a"}}}, "mean `target`"),
        ("verifier", {"payload_type": "verify", "payload": {"kernel": "x", "timings": False}}, "mean `timing`"),
        ("nobody", "hello", "there is no agent nobody"),
    ):
        reply = bus.publish(agent, sent | {"sender": "me"} if isinstance(sent, dict) else sent)
        assert (reply["payload_type"], reply["recipient"]) == ("error", "me" if isinstance(sent, dict) else "anonymous")
        assert cause in reply["payload"]["message"]
    assert [key for key in bus.admin.keys("*") if not 0 < bus.admin.ttl(key) <= 60] == ["fw:bridges"]
    assert bus.publish("planner", "hello")["payload_type"] == "accepted"


def test_the_error_for_a_message_that_cannot_be_read_whole_has_its_senders_ids(bus):
    large, short = ({"id": name, "trace_id": "t", "sender": "me"} for name in ("large", "short"))
    for ids, sent in (
        (large, json.dumps({"payload": "x" * 4_000_001} | large)),
        (short, json.dumps(short | {"payload": "cut short"})[:-5]),
    ):
        reply = bus.publish("planner", sent)
        assert [reply[key] for key in ("payload_type", "parent_id", "trace_id", "recipient")] == [
            "error",
            *ids.values(),
        ]


def test_a_draft_that_is_confirmed_in_several_ways_starts_one_run(bus, api):
    asked = Envelope(id="draft", trace_id="t", sender="me", recipient="planner", payload_type="chat", payload={})
    bus.admin.set("fw:result:draft", asked.reply("result", Drafted(reference="class Model: ...")).model_dump_json())
    Approvals(Producer(bus.connect("agent"))).request(
        Approval(id="draft", agent="a", tool="optimize", arguments={}, deadline=time.time() + 99)
    )
    accepted = [bus.publish("planner", {"id": name, "message": "confirm draft"}) for name in ("first", "second")]
    assert [(one["parent_id"], one["payload"]["id"]) for one in accepted] == [("first", "first"), ("second", "first")]
    assert api.client.decide_approval("draft", True).started == "first"
    assert api.client.send_message("planner", message="confirm draft", wait_s=0).id == "first"
    assert (api.producer.backlog("orchestrator"), api.client.list_runs().total) == (1, 1)


def test_one_id_is_one_piece_of_work_and_a_deliberate_repeat_is_another(bus):
    for message in ({"id": "x"}, {"id": "x"}, "again", "again"):
        assert bus.publish("planner", message)["payload_type"] == "accepted"
    assert "already used" in bus.publish("planner", {"id": "x", "message": "other"})["payload"]["message"]
    assert bus.admin.xlen("fw:box:planner") == 3
    start_agent(bus, "planner")
    first, *_ = (bus.next_reply() for _ in range(3))
    assert bus.publish("planner", {"id": "x"})["payload_type"] == "accepted"
    assert bus.next_reply() == first


@pytest.mark.parametrize(
    ("limit", "refusal"), [("mailbox", "is full at 2"), ("messages_per_minute", "rate limit of 2")]
)
def test_past_a_limit_a_message_is_refused_not_dropped(bus, limit, refusal):
    Producer(bus.connect("reconciler")).set_limits(Limits(**{limit: 2}))
    *taken, refused = (bus.publish("planner", "hello") for _ in range(3))
    assert (refused["payload"]["kind"], refusal in refused["payload"]["message"]) == ("BusyError", True)
    start_agent(bus, "planner")
    assert [bus.result(accepted)["payload_type"] for accepted in taken] == ["result"] * 2


def test_a_waiting_message_is_cancelled_at_once_and_its_trace_is_not(bus):
    bus.admin.hset("fw:addresses", "gone", "designer")
    first, second = (bus.publish("gone", WORK | {"id": number, "trace_id": 1}) for number in (1, 2))
    Producer(bus.connect("reconciler")).retire("gone", "designer")
    assert bus.publish("designer", {"payload_type": "cancel", "payload": {"id": 1}})["payload"]["cancelled"]
    assert (bus.result(first)["payload"]["kind"], bus.admin.xlen("fw:box:designer")) == ("CancelledError", 1)
    start_worker(bus, "late", lambda job: None)
    assert bus.result(second)["payload"] == {"message": "late"}


def test_a_dead_workers_message_is_taken_over_and_its_late_result_discarded(bus):
    accepted, late = bus.publish("designer", WORK), dead_worker(bus)
    (letter,) = late.take(1, 1)
    release = threading.Event()
    start_worker(bus, "heir", lambda job: release.wait(30) and None)
    eventually(
        lambda: bus.admin.xpending_range("fw:box:designer", "workers", "-", "+", 1)[0]["consumer"].startswith("heir/")
    )
    assert late.renew({letter: False}) == ["lost"]
    release.set()
    assert bus.next_reply()["payload"] == {"message": "heir"}
    assert not late.commit(letter, letter.message.reply("result", Chat(message="late")))
    assert bus.result(accepted)["payload"] == {"message": "heir"}
    assert bus.replies.get_message(timeout=0.2) is None


def test_a_lease_is_renewed_through_a_long_job(bus):
    handled = []

    def slowly(job):
        handled.append(job.letter.deliveries)
        time.sleep(1.5)

    for name in ("one", "two"):
        start_worker(bus, name, slowly)
    bus.result(bus.publish("designer", WORK))
    assert handled == [1]


def test_a_suspect_message_is_handled_alone(bus):
    dying, together = dead_worker(bus), []
    sent = [bus.publish("designer", WORK)]
    dying.take(1, 1)
    dying.reclaim()
    time.sleep(0.5)
    sent += [bus.publish("designer", WORK) for _ in range(3)]

    def note(job):
        time.sleep(0.2)
        together.append((job.letter.deliveries, sum(other.started for other in worker._jobs)))

    worker, _ = start_worker(bus, "careful", note, concurrency=4)
    assert len([bus.result(accepted) for accepted in sent]) == 4
    assert (3, 1) in together and max(count for _, count in together) > 1


def test_a_stuck_handler_stops_the_heartbeat_and_loses_its_message(bus, monkeypatch):
    monkeypatch.setattr("agent_runtime.bus.presence.HEARTBEAT_TTL_S", 1)
    release = threading.Event()
    start_worker(bus, "stuck", lambda job: release.wait(60) and None, stall_s=0.3)
    accepted = bus.publish("designer", WORK)
    eventually(
        lambda: bus.admin.xpending("fw:box:designer", "workers")["pending"] if bus.admin.exists("fw:beat:stuck") else 0
    )
    start_worker(bus, "heir", lambda job: None)
    assert bus.result(accepted)["payload"] == {"message": "heir"}
    eventually(lambda: not bus.admin.exists("fw:beat:stuck"))
    release.set()


def test_draining_finishes_the_work_in_hand_and_takes_no_more(bus):
    began, release = threading.Event(), threading.Event()
    worker, thread = start_worker(bus, "leaving", lambda job: began.set() or (release.wait(30) and None))
    first = bus.publish("designer", WORK)
    began.wait(30)
    worker.drain()
    bus.publish("designer", WORK)
    release.set()
    thread.join(30)
    assert bus.result(first)["payload"] == {"message": "leaving"}
    assert (thread.is_alive(), bus.admin.xlen("fw:box:designer")) == (False, 1)


def test_a_handlers_exception_is_an_error_result_and_the_worker_lives(bus):
    start_worker(bus, "buggy", lambda job: 1 / 0)
    for _ in range(2):
        assert "ZeroDivisionError" in bus.ask("designer", "design", {})["payload"]["message"]


def test_a_retired_replicas_mail_goes_to_its_pool_and_is_answered_on_its_channel(bus):
    bus.admin.hset("fw:addresses", "a-planner-2", "planner")
    bus.publish("a-planner-2", "hello")
    Producer(bus.connect("reconciler")).retire("a-planner-2", "planner")
    start_agent(bus, "planner")
    assert bus.next_reply()["sender"] == "a-planner-2"
    assert bus.publish("a-planner-2", "hello")["payload"]["kind"] == "NotFoundError"


@pytest.mark.parametrize("role", sorted(ROLES.keys() - {"backup"}))
def test_only_runners_can_write_verdicts(bus, role):
    server = bus.connect(role).redis
    for write in (
        lambda: server.set("fw:verdict:x", 1),
        lambda: server.eval("return redis.call('SET', 'fw:verdict:x', 1)", 0),
        lambda: server.set(own := f"fw:result:job-{role}", 1) and server.execute_command("COPY", own, "fw:verdict:y"),
    ):
        if role in ("runner", "remote"):
            assert write()
        else:
            with pytest.raises(redis.ResponseError):
                write()
    for command in ("FLUSHALL", "CONFIG SET appendonly no", "ACL SETUSER intruder on"):
        with pytest.raises(redis.exceptions.NoPermissionError):
            server.execute_command(*command.split())


def test_agents_cannot_change_the_fleet_and_clients_cannot_answer_for_agents(bus):
    for attempt in (
        lambda: bus.connect("agent").redis.hset("fw:fleet:deployments", "x", "{}"),
        lambda: bus.connect("runner").redis.hset("fw:fleet:deployments", "x", "{}"),
        lambda: bus.client.publish("agent.verifier.out", json.dumps({})),
        lambda: bus.client.set("fw:result:x", 1),
    ):
        with pytest.raises(redis.exceptions.NoPermissionError):
            attempt()
    with pytest.raises(redis.AuthenticationError):
        redis.Redis.from_url("redis://" + bus.urls["client"].rpartition("@")[2]).ping()
