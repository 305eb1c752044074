"""Backup and restore, on a real Redis."""

import gzip
import json
import stat
from pathlib import Path

import pytest

from agent_runtime.builtin import AGENTS
from agent_runtime.bus import keys
from agent_runtime.bus.inbox import Inbox
from agent_runtime.bus.producer import Producer, Submission
from agent_runtime.service.serve import agent_worker
from benchmarks.simulated import simulated, verification
from orchestrator.fleet.spec import Fleet, Replicas
from orchestrator.fleet.store import FleetStore
from orchestrator.settings import BACKUP_URL
from tests.support.paths import STORED
from tests.support.servers import eventually

READ = {
    "string": lambda redis, key: redis.get(key),
    "hash": lambda redis, key: redis.hgetall(key),
    "set": lambda redis, key: redis.smembers(key),
    "zset": lambda redis, key: redis.zrange(key, 0, -1, withscores=True),
    "list": lambda redis, key: redis.lrange(key, 0, -1),
    "stream": lambda redis, key: redis.xrange(key),
}


@pytest.fixture
def command(cli, bus):
    return lambda *words: cli(*words, "--redis-url", bus.urls["backup"])


@pytest.fixture
def saved(bus, command):
    for words in json.loads((STORED / "v1/redis.json").read_text()):
        bus.admin.execute_command(*words)
    bus.admin.rpush("fw:memory:notes", "é", "\0")
    bus.admin.expire("fw:memory:notes", 1000)
    assert command("backup", "stack.gz").code == 0
    return Path("stack.gz")


def contents(redis):
    """A waiting message gets a new place in its mailbox, and what describes live processes is left out."""
    kept = (key for key in redis.keys("*") if not key.startswith(("fw:seen:", "fw:fleet:replicas")))
    found = {key: READ[redis.type(key)](redis, key) for key in kept}
    return {key: [f for _, f in value] if key.startswith("fw:box:") else value for key, value in found.items() if value}


def test_all_that_was_stored_comes_back_once_and_what_is_newer_stays(bus, command, saved):
    before = contents(bus.admin)
    assert stat.S_IMODE(saved.stat().st_mode) == 0o600
    bus.admin.flushall()
    for told in ("Restored 1 run", "Nothing was restored. Already there: 1 run"):
        assert command("restore", saved).out.startswith(told)
        assert contents(bus.admin) == before
    assert 900 < bus.admin.ttl("fw:memory:notes") <= 1000
    bus.admin.set("fw:result:finished", "newer")
    command("restore", saved)
    assert bus.admin.get("fw:result:finished") == "newer"


def test_a_restore_counts_only_what_the_stack_lacked(bus, command, saved):
    bus.admin.flushall()
    first = json.loads(command("restore", saved, "--json").out)
    assert first["added"] == first["keys"] and first["messages"]
    bus.admin.delete("fw:memory:notes")
    assert json.loads(command("restore", saved, "--json").out) == first | {"added": {"memory": 1}, "messages": 0}


def test_work_that_was_waiting_or_in_hand_is_done_by_a_stack_that_is_already_running(bus, command):
    producer = Producer(bus.connect("orchestrator"))
    producer.send_all([Submission(verification(f"m{k}", team), "verifier") for k, team in enumerate(("a", "b", None))])
    (lost := Inbox(bus.connect("agent"), "lost", ["verifier"])).open()
    assert lost.take(1, 1)
    bus.admin.sadd(keys.children("m0"), "a-job")
    command("backup", "stack.gz")
    bus.admin.flushall()
    bus.start(simulated(bus.connect("remote"), "remote.one", 0).worker)
    bus.start(agent_worker(bus.connect("agent"), "a-verifier-1", AGENTS["verifier"], True, 8))
    assert "3 messages still to be answered" in command("restore", "stack.gz").out
    assert [eventually(lambda k=k: producer.result(f"m{k}")).payload["finding"] for k in range(3)] == ["undecided"] * 3


def test_a_scaling_by_command_outlives_the_new_stacks_fleet_file(bus, command):
    store, fleet = (
        FleetStore(Producer(bus.connect("reconciler"))),
        Fleet(teams={"a": {"deployments": [{"type": "planner"}]}}),
    )
    store.apply(fleet)
    store.scale("a-planner", Replicas(min=3, max=3))
    command("backup", "stack.gz")
    bus.admin.flushall()
    store.apply(fleet)
    command("restore", "stack.gz")
    store.apply(fleet)
    assert len(store.wanted()) == 3


def unpacked(change):
    return lambda packed: change(gzip.decompress(packed))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda packed: packed[:-200], "is cut off"),
        (lambda packed: b"", "is empty"),
        (lambda packed: b"REDIS0010\xfa", "is not a backup"),
        (lambda packed: packed.decode("latin-1").encode("utf-16"), "saved as text"),
        (unpacked(lambda text: text.rpartition(b'{"end"')[0]), "is cut off"),
        (unpacked(lambda text: text.replace(b'"version": 1', b'"version": 9', 1)), "upgrade to open it"),
        (unpacked(lambda text: text.replace(b'"fw:runs"', b'"other"')), "not one of Fusewright's keys"),
        (unpacked(lambda text: text.replace(b'"type": "string"', b'"type": "hash"')), "is damaged at"),
    ],
)
def test_a_damaged_backup_is_refused_before_anything_is_written(bus, command, saved, damage, cause):
    saved.write_bytes(damage(saved.read_bytes()))
    bus.admin.flushall()
    done = command("restore", saved)
    assert (done.code, cause in done.err, bus.admin.keys("*")) == (2, True, []), done


def test_a_backup_that_was_unpacked_and_saved_by_an_editor_restores(bus, command, saved):
    saved.write_bytes(b"\xef\xbb\xbf" + gzip.decompress(saved.read_bytes()).replace(b"\n", b"\r\n") + b"\r\n")
    bus.admin.flushall()
    assert "Restored 1 run" in command("restore", saved).out


def test_a_backup_that_fails_leaves_the_earlier_one(bus, cli, saved):
    before = saved.read_bytes()
    done = cli("backup", saved, "--redis-url", bus.urls["remote"])
    assert done.code and "no permissions" in done.err
    assert saved.read_bytes() == before


def test_a_url_in_a_file_may_have_a_bom_but_must_be_utf8(bus, cli, monkeypatch):
    monkeypatch.setenv(f"{BACKUP_URL}_FILE", "url")
    Path("url").write_text(bus.urls["backup"] + "\r\n", "utf-16")
    assert "is not UTF-8" in cli("backup", "stack.gz").err
    Path("url").write_text(bus.urls["backup"] + "\r\n", "utf-8-sig")
    assert cli("backup", "stack.gz").code == 0
    done = cli("backup", "stack.gz", "--ca-file", "url")
    assert (done.code, "holds no certificate" in done.err) == (2, True)
