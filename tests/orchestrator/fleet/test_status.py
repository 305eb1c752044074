"""Health, names and changes to the fleet, over HTTP and a real Redis. No replica runs: the tests send heartbeats."""

import time

import pytest

from agent_runtime.bundle import Listing
from agent_runtime.bus import keys
from agent_runtime.bus.journal import Journal
from agent_runtime.bus.presence import Presence
from agent_runtime.contracts.messages import Heartbeat
from agent_runtime.errors import InputError
from fusewright.cli import main
from orchestrator.fleet.agents import AgentsFolder
from orchestrator.fleet.autoscale import Autoscaler
from orchestrator.fleet.serve import FleetFile
from orchestrator.fleet.spec import DEFAULT_FLEET, Fleet
from orchestrator.fleet.store import FleetStore, Notes
from tests.support.servers import served

pytestmark = pytest.mark.stack


@pytest.fixture
def fleet(bus):
    with served(bus, None) as server:
        server.store = FleetStore(server.producer)
        server.store.roster.publish(Listing(files={"keeper": "keeper.md"}), None)
        server.store.apply(DEFAULT_FLEET)
        yield server


def beat(bus, *names, **fields):
    for name in names:
        heartbeat = Heartbeat(at=time.time(), activity="waiting", idle_s=0, handled=0, **fields)
        Presence(bus.connect("admin")).beat(name, heartbeat)
        bus.admin.persist(keys.beat(name))


def faults(bus, fleet, *others):
    """With every replica up that should be."""
    beat(bus, keys.RECONCILER, *others, *(name for name, want in fleet.store.wanted().items() if not want.stopped))
    status = fleet.client.status()
    assert status.healthy == (not status.faults)
    return list(status.faults)


@pytest.mark.parametrize("pool", ["runner", "verifier"])
def test_a_team_that_lacks_a_pool_is_not_healthy_and_says_why(bus, fleet, pool):
    assert faults(bus, fleet) == []
    for change, remedy in (
        (lambda: fleet.client.stop_agent(pool), f"start or scale up kernels-{pool}"),
        (lambda: fleet.client.scale_deployment(pool, max=0), f"start or scale up kernels-{pool}"),
        (lambda: fleet.client.delete_deployment(pool), f"fusewright create {pool}"),
    ):
        fleet.client.start_agent(pool)
        change()
        (fault,) = faults(bus, fleet)
        assert fault.startswith(f"no {pool} is running") and remedy in fault


def test_a_standalone_or_remote_runner_is_enough_and_so_is_a_range_from_zero(bus, fleet):
    fleet.client.scale_deployment("designer", min=0, max=2)
    fleet.client.stop_agent("kernels-runner")
    bus.admin.xadd(keys.box(keys.RUNNER), {"envelope": "{}"})
    fleet.client.create_deployment("runner", name="solo")
    assert faults(bus, fleet) == []
    fleet.client.delete_deployment("solo")
    assert faults(bus, fleet) == ["the runner pool has 1 message waiting and no replica to serve it"]
    assert faults(bus, fleet, "remote.far") == []


def test_a_missing_replicas_fault_gives_the_cause(fleet):
    fleet.store.note("kernels-runner-1", Notes(quick_deaths=1, last_error="it ran out of memory"))
    expected = "kernels-runner has 0 of 1 replicas ready; kernels-runner-1: it ran out of memory"
    assert expected in fleet.client.status().faults


@pytest.mark.parametrize("name", ["a-keeper-1", "a-keeper-12", "a-keeper", "a"])
def test_a_standalone_agent_and_a_team_cannot_share_a_name_whichever_comes_first(fleet, name):
    alone, team = {"type": "planner", "name": name}, {"type": "keeper", "team": "a"}
    for first, second in ((alone, team), (team, alone)):
        made = fleet.client.create_deployment(**first)
        before = fleet.store.deployments()
        with pytest.raises(InputError, match=name):
            fleet.client.create_deployment(**second)
        assert fleet.store.deployments() == before
        fleet.client.delete_deployment(made.name)


def test_nor_can_the_fleet_file_or_a_new_agents_file_displace_one(fleet, tmp_path):
    file, before = FleetFile(fleet.store, tmp_path / "fleet.yaml"), fleet.store.deployments()
    team = "teams: {a: {deployments: [type: keeper]}}\n"
    file.path.write_text(team + "agents: {a-keeper-1: {type: planner}}")
    file.follow(["keeper"])
    assert "kept for a replica of a-keeper" in fleet.store.fault() and fleet.store.deployments() == before
    file.path.write_text(team)
    for name, own in (("a-keeper-1", ["keeper"]), ("a-keeper", ["keeper"]), ("solo", ["keeper", "solo"])):
        made = fleet.client.create_deployment("planner", name=name)
        file.follow(own)
        assert name in fleet.store.fault() and fleet.store.deployments() == before | {name: made}
        fleet.client.delete_deployment(name)
    file.follow(["keeper"])
    assert (fleet.store.fault(), list(fleet.store.wanted())) == (None, ["a-keeper-1"])


def test_a_minimum_that_is_left_out_stays(fleet):
    def bounds(method, path, body):
        return tuple(fleet.http.request(method, f"/api/deployments/{path}", json=body).json()["replicas"].values())

    assert bounds("POST", "kernels-planner/scale", {"min": 3, "max": 4}) == (3, 4)
    assert bounds("POST", "kernels-planner/scale", {"max": 8}) == (3, 8)
    assert bounds("PATCH", "kernels-planner", {"replicas": {"max": 6}}) == (3, 6)
    assert bounds("PATCH", "kernels-planner", {"concurrency": 2}) == (3, 6)
    assert bounds("POST", "kernels-planner/scale", {"max": 2}) == (2, 2)
    assert bounds("PATCH", "kernels-planner", {"replicas": 0}) == (0, 0)
    assert fleet.client.scale_deployment("planner", max=5).replicas.min == 0


def test_a_misspelt_field_is_refused_at_any_depth(fleet):
    before = fleet.store.deployments()
    for method, path, body in (
        ("POST", "", {"type": "planner", "team": "b", "misspelt": 2}),
        ("POST", "", {"type": "planner", "team": "b", "limits": {"misspelt": 2}}),
        ("PATCH", "/kernels-planner", {"misspelt": 2}),
        ("PATCH", "/kernels-planner", {"limits": {"misspelt": None}}),
        ("PATCH", "/kernels-planner", {"replicas": {"misspelt": 2, "max": 3}}),
        ("POST", "/kernels-planner/scale", {"misspelt": 2, "max": 3}),
    ):
        answer = fleet.http.request(method, f"/api/deployments{path}", json=body)
        assert (answer.status_code, "misspelt" in answer.text) == (422, True), body
    assert fleet.store.deployments() == before


def test_an_agent_whose_file_or_folder_cannot_be_read_is_a_fault_and_keeps_its_replicas(fleet, tmp_path):
    folder = AgentsFolder(fleet.store.roster, tmp_path / "agents")
    folder.folder.mkdir()
    (card := folder.folder / "keeper.md").write_text("---\nname: keeper\ndescription: Keeps.\n---\nKeep it.")
    assert (folder.follow(), fleet.store.faults()) == (["keeper"], [])
    card.unlink()
    card.symlink_to("/not/in/the/container.md")
    assert folder.follow() == ["keeper"] and "links to /not/in" in fleet.store.faults()[0]
    card.unlink()
    folder.folder.rmdir()
    folder.folder.touch()
    assert folder.follow() == ["keeper"] and "Not a directory" in fleet.store.faults()[0]


def test_users_text_cannot_forge_an_event(fleet):
    Journal(fleet.producer.connection).event("run", "a\nb.py", "failed: \x1b[2J\u2028\udc80")
    (event,) = fleet.client.list_events().items
    assert (event.subject, event.text) == (r"a\nb.py", r"failed: \x1b[2J\u2028\udc80")


def test_messages_that_only_wait_are_shown_and_add_no_replicas(bus, fleet, capsys):
    def replicas_after(seconds):
        scaler.adjust(fleet.store.wanted(), seconds)
        return sum(name.startswith("kernels-verifier") for name in fleet.store.wanted())

    scaler = Autoscaler(fleet.store)
    fleet.client.edit_deployment("kernels-verifier", concurrency=2, replicas={"min": 0, "max": 9})
    for _ in range(10):
        bus.admin.xadd(keys.box("verifier"), {"envelope": "{}"})
    beat(bus, "kernels-verifier-1", waiting_for={"runner": 5, "approval": 1})
    assert replicas_after(0) == 2
    assert main(["status", "--url", fleet.link]) == 0 and "5 for runner, 1 for approval" in capsys.readouterr().out
    bus.admin.hset(f"{keys.box('verifier')}#parked", mapping=dict.fromkeys("abcd", "{}"))
    assert replicas_after(60) == 1


@pytest.mark.parametrize(("types", "is_needed"), [([], True), (["verifier"], True), (["keeper"], False)])
def test_only_a_fleet_of_ones_own_agents_needs_no_runner(bus, fleet, types, is_needed):
    fleet.store.apply(Fleet(teams={"a": {"deployments": [{"type": kind} for kind in types]}}))
    assert [fault.startswith("no runner is running") for fault in faults(bus, fleet)] == ([True] if is_needed else [])
