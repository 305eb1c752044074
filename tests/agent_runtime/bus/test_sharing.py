"""One queue in front of many runners, on a real Redis. The runners are simulated, behind the real service."""

import json
import threading
from dataclasses import replace

import pytest
import redis

from agent_runtime.builtin import AGENTS
from agent_runtime.bus.blobs import MARK, Blobs
from agent_runtime.bus.inbox import Inbox
from agent_runtime.bus.presence import Presence
from agent_runtime.bus.producer import Producer, Submission
from agent_runtime.contracts.messages import Chat, Heartbeat, Offer
from agent_runtime.errors import InputError, UndecidedError
from agent_runtime.service.serve import MOST_WAITING, agent_worker
from benchmarks.simulated import ADDRESS, MACHINE, PREPARED, runner_job, simulated, verification
from orchestrator.fleet.leadership import DeposedError, Leadership
from orchestrator.redis_setup import TlsEndpoint
from tests.support.servers import eventually

OTHER = MACHINE.model_copy(update={"name": "another processor"})


@pytest.fixture
def producer(bus):
    return Producer(bus.connect("agent"))


def runners_inbox(bus, name, machine=MACHINE, **options):
    inbox = Inbox(bus.connect("remote"), name, [ADDRESS], kinds={ADDRESS: machine.kind}, **options)
    inbox.open()
    return inbox


def answer(inbox, letter, text="", took_s=0):
    return inbox.commit(letter, letter.message.reply("result", Chat(message=text)), took_s=took_s)


def teams_served(bus, count, took_s):
    inbox, served = runners_inbox(bus, "one"), []
    for _ in range(count):
        (letter,) = inbox.take(1, 1)
        served.append(letter.message.team)
        answer(inbox, letter, took_s=took_s[letter.message.team])
    return served


def test_teams_get_equal_time_and_one_that_was_away_has_saved_none_up(bus, producer):
    producer.send_all([runner_job(producer, f"b{k}", "benchmark") for k in range(250)])
    took_s = {"benchmark": 10, "engineer": 2}
    assert set(teams_served(bus, 20, took_s)) == {"benchmark"}
    producer.send_all([runner_job(producer, f"e{k}", "engineer") for k in range(100)])
    served = teams_served(bus, 60, took_s)
    assert served[0] == "engineer" and 9 <= served.count("benchmark") <= 11


def test_a_long_queue_that_fills_the_verifier_does_not_starve_another_team(bus):
    order, producer, gate = [], Producer(bus.connect("orchestrator")), threading.Semaphore(0)

    def work(job):
        order.append(job.source.split()[1])
        gate.acquire(timeout=60)

    producer.send_all([Submission(verification(f"b{k}", "benchmark"), "verifier") for k in range(250)])
    bus.start(simulated(bus.connect("remote"), "remote.one", work).worker)
    bus.start(agent_worker(bus.connect("agent"), "a-verifier-1", AGENTS["verifier"], True, 8))
    eventually(lambda: order and producer.backlog(ADDRESS) == 8 + MOST_WAITING)
    producer.send(Submission(verification("mine", "engineer"), "verifier"))
    eventually(lambda: producer.backlog(ADDRESS) == 9 + MOST_WAITING)
    gate.release(2)
    assert eventually(lambda: producer.result("mine")).payload["diagnosis"].endswith("this runner is simulated")
    assert order[1] == "mine"
    for _, stop in bus.running[1:]:
        stop()
    gate.release(250)
    bus.running[1][0].join(60)


def test_the_team_is_the_one_given_or_else_the_sender(bus, api, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_TEAM", "vision #1")
    bus.start_bridge()
    for stated in ({"sender": "ci"}, {"sender": "ci", "team": "speech"}, {}):
        bus.publish("verifier", {"payload_type": "verify", "payload": {}} | stated)
    api.client.verify("problem", "kernel")
    api.client.verify("problem", "kernel", team="équipe")
    assert bus.admin.smembers("fw:box:verifier#lanes") == {"##ci", "##speech", "##vision__1", "##équipe"}
    assert api.producer.backlog("verifier") == 5


def test_a_runs_jobs_wait_for_its_kind_of_machine_until_none_is_left(bus, producer):
    beat = Heartbeat(at=0, activity="waiting", idle_s=0, handled=0, offers=(Offer(dsl="cpp", machine=MACHINE),))
    Presence(bus.connect("remote")).beat("remote.one", beat)
    producer.send_all([runner_job(producer, "pinned"), runner_job(producer, "free", kind="")])
    other = runners_inbox(bus, "other", OTHER)
    assert [letter.message.id for letter in other.take(5, 0)] == ["job-free"]
    bus.admin.delete(f"fw:offer:{ADDRESS}#{MACHINE.kind}")
    assert [letter.message.id for letter in other.take_in_turn(5)] == ["job-pinned"]


def test_a_late_result_is_discarded_even_before_the_new_holder_has_one(bus, producer):
    producer.send(runner_job(producer, "moved", "a"))
    first, second = runners_inbox(bus, "first"), runners_inbox(bus, "second", lease_ms=0)
    (letter,), again = first.take(1, 1), second.reclaim()
    assert not answer(first, letter, "late") and producer.result("job-moved") is None
    assert answer(second, again, "stands") and not answer(first, letter, "later")
    assert producer.result("job-moved").payload == {"message": "stands"}


def test_a_source_is_stored_once_and_checked_when_it_is_read(bus, producer):
    source = "a kernel\n" * 100
    references = [Blobs(producer).stow({"source": source, "seed": seed}) for seed in (1, 2)]
    assert all(list(each) == [MARK] for each in references)
    assert [Blobs(producer).fetch(each) for each in references] == [{"source": source, "seed": seed} for seed in (1, 2)]
    (stored,) = (key for key in bus.admin.keys("fw:blob:*") if "kernel" in bus.admin.get(key))
    bus.admin.set(stored, json.dumps("another kernel"))
    for cause in ("does not match its hash", "no longer stored"):
        with pytest.raises(UndecidedError, match=cause):
            Blobs(producer).fetch(references[0])


def test_a_job_from_a_release_without_hashes_is_answered_without_them(bus, producer):
    bus.start(simulated(bus.connect("remote"), "remote.one", 0).worker)
    hashed = runner_job(producer, "hashed")
    payload = {"prepared": PREPARED.model_dump(mode="json"), "source": "x"}
    plain = replace(hashed, message=hashed.message.model_copy(update={"id": "job-plain", "payload": payload}), kind="")
    producer.send_all([hashed, plain])
    assert list(eventually(lambda: producer.result("job-hashed")).payload) == [MARK]
    assert eventually(lambda: producer.result("job-plain")).payload["evidence"] == "unchecked"


@pytest.mark.parametrize(
    "command",
    [
        "GET fw:result:someones-run",
        "SET fw:result:someones-run x",
        "XRANGE fw:box:planner - +",
        "HGETALL fw:own:notes",
        "HSET fw:fleet:deployments a b",
        "SET fw:beat:orchestrator x",
        "PUBLISH agent.verifier.out x",
        "SCAN 0",
    ],
)
def test_a_remote_runners_password_opens_only_the_jobs(bus, command):
    with pytest.raises(redis.exceptions.NoPermissionError):
        bus.connect("remote").redis.execute_command(*command.split())


def test_two_orchestrators_take_each_publication_once_and_a_deliberate_repeat_twice(bus, producer):
    work = {"payload_type": "design", "payload": {}}
    bus.start_bridge()
    bus.publish("designer", work)
    bus.start_bridge()
    for _ in range(20):
        bus.client.publish("agent.designer.in", json.dumps(work))
        bus.client.publish("agent.nobody.in", "hello")
    bus.client.publish("agent.last.in", "hello")
    replies = [bus.next_reply()["payload_type"] for _ in range(41)]

    def both_have_heard_the_last():
        heard = [bus.admin.hgetall(key) for key in bus.admin.keys("fw:heard:*")]
        return any(fields["taken"] == "1" and len(fields) == 4 for fields in heard)

    eventually(both_have_heard_the_last)
    assert (replies.count("accepted"), producer.backlog("designer"), bus.replies.get_message(timeout=0.1)) == (
        20,
        21,
        None,
    )


def test_one_reconciler_leads_until_it_resigns_or_its_lease_ends(bus):
    first, second = (Leadership(bus.connect("reconciler"), 60_000) for _ in range(2))
    for leader, other, end in ((first, second, first.resign), (second, first, lambda: bus.admin.flushall())):
        leader.hold()
        with pytest.raises(DeposedError):
            other.hold()
        end()
        other.hold()
        with pytest.raises(DeposedError):
            leader.hold()


def test_the_address_for_runners_is_read_as_people_write_it():
    written = ("hub", " Hub:6380 ", "rediss://hub:6380/", "10.0.0.1:7", "::1", "[::1]:7")
    assert [str(TlsEndpoint.at(text)) for text in written] == [*["hub:6380"] * 3, "10.0.0.1:7", "[::1]:6380", "[::1]:7"]
    for text in ("", "0.0.0.0", "hub:port", "a b"):
        with pytest.raises(InputError, match="HOST:PORT"):
            TlsEndpoint.at(text)


def test_a_runner_that_is_locked_out_says_so_and_says_when_it_is_back(bus, caplog):
    caplog.set_level("INFO")
    bus.start(simulated(bus.connect("remote"), "remote.one", 0).worker)
    eventually(lambda: bus.admin.exists("fw:beat:remote.one"))
    bus.admin.execute_command("ACL", "SETUSER", "remote", "off")
    try:
        bus.admin.client_kill_filter(user="remote")
        eventually(lambda: "invalid username-password pair" in caplog.text)
    finally:
        bus.admin.execute_command("ACL", "SETUSER", "remote", "on")
    eventually(lambda: "reached Redis" in caplog.text)
