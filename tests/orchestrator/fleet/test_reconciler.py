"""The reconciler on real processes and a real Redis. Only its clock is ours."""

import signal
import subprocess
import time

import psutil
import pytest

from agent_runtime.bus import keys
from agent_runtime.bus.journal import Journal
from agent_runtime.bus.producer import Producer
from orchestrator.fleet.backends.base import remove_all
from orchestrator.fleet.backends.process import ProcessBackend
from orchestrator.fleet.reconciler import Reconciler
from orchestrator.fleet.serve import FleetFile
from orchestrator.fleet.spec import Fleet, Replicas
from orchestrator.fleet.status import fleet_status
from orchestrator.fleet.store import FleetStore
from orchestrator.settings import ReplicaUrls
from tests.support.servers import eventually

pytestmark = pytest.mark.stack


class Rig:
    def __init__(self, bus, folder):
        self.folder, self.urls, self.skew_s = folder, ReplicaUrls(bus.urls["agent"], bus.urls["runner"]), 0
        self.store = FleetStore(Producer(bus.connect("reconciler")))
        self.restart()

    def restart(self):
        self.backend = ProcessBackend(self.folder, self.urls)
        self.reconciler = Reconciler(self.store, self.backend, lambda: time.time() + self.skew_s)

    def declare(self, *deployments, **agents):
        self.store.apply(Fleet(teams={"a": {"deployments": deployments}}, agents=agents))

    def pids(self):
        return {name: int(found.handle.split()[0]) for name, found in self.backend.list().items() if found.running}

    def agents(self):
        return {agent.id: agent for agent in fleet_status(self.store).agents}

    def until(self, check):
        return eventually(lambda: self.reconciler.reconcile() or check())

    def settle(self, *names):
        def settled():
            up = {a.id for a in self.agents().values() if a.state == "running" and not a.draining}
            wanted, found = self.store.wanted(), self.backend.list()
            return up == set(found) == set(names) and all(
                f.revision == self.reconciler.revision(wanted[n]) for n, f in found.items()
            )

        self.until(settled)
        self.reconciler.reconcile()
        return self.pids()


@pytest.fixture
def rig(bus, tmp_path):
    yield (made := Rig(bus, tmp_path))
    remove_all(made.backend)


ONE, TWO = "a-planner-1", "a-planner-2"


@pytest.mark.parametrize(
    ("blow", "cause"), [(signal.SIGKILL, "killed by signal 9"), (signal.SIGSTOP, "heartbeat stopped")]
)
def test_a_dead_or_wedged_replica_is_replaced_and_the_cause_shown(rig, bus, blow, cause):
    rig.declare({"type": "planner"})
    first = psutil.Process(rig.settle(ONE)[ONE])
    first.send_signal(blow)
    bus.admin.delete(keys.beat(ONE))  # As if it had expired, which takes five seconds.

    def restarts():
        if blow == signal.SIGSTOP:
            rig.skew_s += 1
        return rig.agents()[ONE].restarts

    rig.until(restarts)
    assert rig.settle(ONE)[ONE] != first.pid and not first.is_running()
    assert cause in rig.agents()[ONE].last_error
    assert [fields for _, fields in bus.admin.xrange(keys.EXITS)] == [
        {"replica": ONE, "cause": rig.agents()[ONE].last_error}
    ]


def test_a_crash_loop_backs_off_and_a_changed_spec_is_tried_at_once(rig, bus):
    rig.backend.urls = ReplicaUrls("nonsense", "")
    rig.declare({"type": "planner"})
    rig.until(lambda: rig.agents()[ONE].retry_in_s)
    crashing, began = rig.agents()[ONE], time.time()
    assert (crashing.state, crashing.activity, crashing.restarts) == ("error", "offline", 4)
    assert "exited with status 2: bad Redis URL" in crashing.last_error
    rig.reconciler.clock = lambda: began - 60
    rig.reconciler.reconcile()
    assert rig.backend.list() == {}
    rig.backend.urls = rig.urls
    rig.settle(ONE)
    assert (rig.backend.folder / f"{ONE}.log").read_text().count("bad Redis URL") == 4
    kept = [line.text for line in Journal(bus.connect("admin")).log(ONE) if "last output" in line.text]
    assert [text.count("bad Redis URL") for text in kept] == [1] * 4


def test_only_a_changed_spec_is_rolled_out_and_one_replica_at_a_time(rig):
    rig.declare({"type": "planner"}, solo={"type": "designer"})
    before = rig.settle(ONE, "solo")
    rig.declare({"type": "planner", "replicas": 2}, solo={"type": "designer"})
    scaled = rig.settle(ONE, TWO, "solo")
    assert before.items() <= scaled.items()

    def rolled():
        assert any(rig.agents()[name].state == "running" and not rig.agents()[name].draining for name in (ONE, TWO))
        return not {scaled[ONE], scaled[TWO]} & set(rig.pids().values())

    rig.declare({"type": "planner", "replicas": 2, "concurrency": 2}, solo={"type": "designer"})
    rig.until(rolled)
    assert rig.settle(ONE, TWO, "solo")["solo"] == before["solo"]
    assert [agent.restarts for agent in rig.agents().values()] == [0, 0, 0]


def test_after_its_own_restart_it_adopts_its_replicas_and_keeps_changes_made_by_command(rig):
    rig.declare({"type": "planner"})
    rig.store.scale("a-planner", Replicas(min=2, max=2))
    before = rig.settle(ONE, TWO)
    rig.restart()
    rig.declare({"type": "planner"})
    assert rig.settle(ONE, TWO) == before


def test_a_stale_record_never_gets_a_stranger_killed(rig):
    with subprocess.Popen(["sleep", "60"]) as stranger:
        (rig.backend.folder / "gone.json").write_text(f'[{stranger.pid}, "an-earlier-boot/1", ""]')
        rig.until(lambda: rig.backend.list() == {})
        assert stranger.poll() is None
        stranger.kill()


def test_stop_start_restart_and_delete(rig, bus):
    bus.start_bridge()
    rig.declare({"type": "planner", "replicas": 2})
    rig.settle(ONE, TWO)
    rig.store.stop("a")
    rig.settle()
    assert {(agent.state, agent.activity) for agent in rig.agents().values()} == {("stopped", "offline")}
    kept, moved = bus.publish(ONE, "hello"), bus.publish(TWO, "hello")
    rig.store.start(ONE)
    before = rig.settle(ONE)
    assert ONE in bus.result(kept)["payload"]["message"]
    rig.store.restart(ONE)
    assert rig.settle(ONE) != before
    rig.store.scale("planner", Replicas(max=1))
    rig.settle(ONE)
    assert ONE in bus.result(moved)["payload"]["message"]
    rig.store.delete("a-planner")
    rig.settle()
    assert (rig.agents(), rig.store.addresses()) == ({}, {})
    bus.publish("planner", "hello")
    assert "the planner pool has 1 message waiting and no replica to serve it" in fleet_status(rig.store).faults


def test_a_pool_grows_with_its_backlog_and_shrinks_after_a_calm(rig, bus):
    bus.start_bridge()
    rig.declare({"type": "planner", "replicas": {"min": 0, "max": 2}, "concurrency": 1})
    rig.settle()
    sent = [bus.publish("planner", "hello") for _ in range(5)]
    rig.settle(ONE, TWO)
    assert [bus.result(accepted)["payload_type"] for accepted in sent] == ["result"] * 5
    rig.settle(ONE, TWO)
    rig.skew_s = 31
    rig.settle()


def test_a_replica_is_created_then_running_then_idle(rig, monkeypatch):
    rig.declare({"type": "planner"})
    assert rig.agents()[ONE].state == "created"
    rig.settle(ONE)
    monkeypatch.setattr("orchestrator.fleet.status.IDLE_S", 0.1)
    assert eventually(lambda: rig.agents()[ONE].state == "idle") and rig.agents()[ONE].activity == "waiting"


def test_a_broken_edit_of_the_file_is_reported_and_changes_nothing(rig, tmp_path):
    file = FleetFile(rig.store, tmp_path / "fleet.yaml")
    for text, wanted, fault in (
        ("agents: {x: {type: planner}}", ["x"], None),
        ("agents: [", ["x"], "line 1"),
        ("teams: {}", [], None),
    ):
        file.path.write_text(text)
        file.follow()
        assert list(rig.store.wanted()) == wanted
        assert fault in rig.store.fault() if fault else rig.store.fault() is None
