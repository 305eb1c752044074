"""`fusewright up`, driven through the command line, the API and a browser."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from unittest import mock

import psutil
import pytest

from orchestrator.api.http.app import PAGE_FILES, application
from tests.integration.test_optimize import SLOW_IN_EAGER
from tests.support.paths import STORED
from tests.support.servers import eventually

pytestmark = pytest.mark.stack
NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextlib.contextmanager
def up(data, *flags, **environment):
    command = [sys.executable, "-m", "fusewright", "up", "--port", "0", "--data", data, "--json", *flags]
    environment = os.environ | {"FUSEWRIGHT_HOME": str(data / "home")} | environment
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=environment, start_new_session=True
    ) as process:
        try:
            process.link = json.loads("".join(iter(process.stdout.readline, "}\n")) + "}")["link"]
            yield process
        finally:
            os.killpg(process.pid, signal.SIGINT)
    assert process.returncode == 0
    eventually(lambda: not parts_of(data))


def parts_of(data, marker=""):
    """Found by their environment, since a replica outlives the reconciler that started it."""
    processes = psutil.process_iter(["environ", "cmdline", "status"])
    found = [p for p in processes if (p.info["environ"] or {}).get("FUSEWRIGHT_HOME") == str(data / "home")]
    return [p for p in found if marker in " ".join(p.info["cmdline"]) and p.pid != os.getpid()]


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    data = tmp_path_factory.mktemp("stack")
    with up(data, SOME_API_KEY="secret") as process:
        process.data = data
        yield process


@pytest.fixture
def command(cli, stack, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_URL", stack.link)
    eventually(lambda: cli("status", "--json").json.get("healthy"))
    return cli


def states(command):
    return {agent["id"]: agent["state"] for agent in command("status", "--json").json.get("agents", [])}


def test_a_run_survives_the_death_of_every_part(command, stack, tmp_path):
    (tmp_path / "p.py").write_text(SLOW_IN_EAGER)
    run_id = command("send", "planner", "--problem", "p.py", "--no-wait", "--json").json["id"]

    def is_generating():
        own = [run for run in command("runs", "--json").json["items"] if run["id"] == run_id]
        assert all(run["state"] == "running" for run in own), own
        return any("kernel-gen" in run["detail"] for run in own)

    eventually(is_generating)
    (redis,) = (child for child in psutil.Process(stack.pid).children() if child.name().endswith("-server"))
    redis.kill()
    for marker in ("orchestrator.serve", "orchestrator.fleet.serve", "kernels-kernel-gen-1", "kernels-runner-1"):
        (part,) = parts_of(stack.data, marker)
        part.kill()
    eventually(lambda: command("status", "--json").code == 0)
    done = command("fetch", run_id, "--out", "o")
    assert done.code == 0, done
    assert json.loads((tmp_path / "o/receipt.json").read_text())["outcome"] == "kernel"
    trace = command("runs", run_id, "--json").json["trace"]
    assert [e["recipient"] for e in trace if e["sender"] == "orchestrator"] == [
        "planner",
        "designer",
        "kernel-gen",
        "verifier",
    ]
    (tmp_path / "o/kernel.py").write_text("# mine")
    assert "kept" in command("fetch", run_id, "--out", "o").err
    assert [file.read_text() for file in (tmp_path / "o").glob("kernel_*.py")] == ["# mine"]
    assert "had already finished" in command("cancel", run_id).out


def test_a_wedged_orchestrator_is_replaced(command, stack):
    (wedged,) = parts_of(stack.data, "orchestrator.serve")
    wedged.suspend()
    eventually(lambda: not wedged.is_running())
    eventually(lambda: command("status", "--check").code == 0)


def test_the_fleet_is_changed_by_command(command):
    assert command("create", "verifier", "--name", "solo", "--memory", "128MB").code == 0
    assert command("scale", "kernels-designer", "2").code == 0
    assert "I am solo" in command("send", "solo", "who", "are", "you?").out
    assert "I am kernels-designer-2" in command("send", "kernels-designer-2", "hello").out
    for words, expected in (
        (("stop", "solo"), "stopped"),
        (("restart", "solo"), "running"),
        (("delete", "solo"), None),
    ):
        assert command(*words).code == 0
        eventually(lambda expected=expected: states(command).get("solo") == expected)
    assert "No dead letters" in command("dead-letters").out


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["send", "nobody", "hi"], "there is no agent nobody"),
        (["send", "designer", "--type", "design"], "partition: Field required"),
        (["send", "planner", "--type", "plan", "--payload", "{"], "--payload"),
        (["scale", "kernels", "2"], "names several deployments"),
        (["scale", "planner", "3-1"], "min 3 is above max 1"),
        (["create", "planner", "--team", "kernels"], "exists already"),
        (["create", "poet", "--team", "a"], "unknown type"),
        (["create", "planner", "--team", "<b>"], "is not a name"),
        (["create", "planner", "--name", "kernels"], "cannot both be named"),
        (["stop", "nobody"], "there is no deployment"),
        (["fetch", "nothing"], "no message has the id"),
        (["dead-letters", "--replay", "nothing"], "no dead letter"),
    ],
)
def test_a_bad_command_names_the_cause(command, words, cause):
    done = command(*words)
    assert (done.code, cause in done.err) == (2, True), done


def test_every_route_but_health_and_the_page_needs_the_token(stack):
    def status(method, path, token):
        request = urllib.request.Request(
            stack.link.partition("/#")[0] + path, method=method, headers={"Authorization": f"Bearer {token}"}
        )
        try:
            return NO_PROXY.open(request).status
        except urllib.error.HTTPError as error:
            return error.code

    routes = application(mock.Mock(), "", bool).routes
    guarded = [
        (method, route.path)
        for route in routes
        for method in route.methods
        if route.path not in (*PAGE_FILES, "/healthz")
    ]
    assert len(guarded) > 10
    assert {status(method, path, token) for method, path in guarded for token in ("", "wrong")} == {401}
    assert {status("GET", path, "") for path in (*PAGE_FILES, "/healthz")} == {200}


def test_the_runner_gets_no_keys_and_its_children_no_password(command, stack):
    (runner,), (planner,) = parts_of(stack.data, "kernels-runner-1"), parts_of(stack.data, "kernels-planner-1")
    assert ("SOME_API_KEY" in runner.environ(), "SOME_API_KEY" in planner.environ()) == (False, True)
    (zygote,) = runner.children()
    assert not any("redis://" in value for value in zygote.environ().values())


def test_a_second_stack_cannot_share_the_data_or_the_port(cli, stack):
    assert "another `fusewright up`" in cli("up", "--data", stack.data, "--port", "0").err
    assert "cannot listen on port" in cli("up", "--port", stack.link.split(":")[2].partition("/")[0]).err


@pytest.mark.parametrize("server", [pytest.param("Redis", marks=pytest.mark.needs("redis-server")), "Valkey"])
def test_mail_and_the_token_outlive_the_stack(cli, tmp_path, monkeypatch, server):
    path = os.environ["PATH"] if server == "Redis" else ""
    data, fleet = tmp_path / "data", tmp_path / "fleet.yaml"
    monkeypatch.setenv("FUSEWRIGHT_HOME", str(data / "home"))
    fleet.write_text("teams: {}")
    with up(data, "--fleet", fleet, PATH=path) as first:
        assert cli("send", "planner", "hello", "--id", "kept", "--no-wait").code == 0
    assert server in (data / "redis.log").read_text()
    assert cli("status", "--url", first.link).code == 3
    fleet.write_text("teams: {a: {deployments: [type: planner]}}")
    with up(data, "--fleet", fleet, PATH=path) as second:
        assert "I am a-planner-1" in cli("fetch", "kept").out
    assert first.link.partition("#")[2] == second.link.partition("#")[2]


def test_data_stored_by_an_earlier_release_opens_whole_on_a_given_server(cli, bus, tmp_path):
    for release in sorted(STORED.glob("v*/redis.json")):
        bus.admin.flushall()
        for words in json.loads(release.read_text()):
            bus.admin.execute_command(*words)
        with up(
            tmp_path / release.parent.name, "--redis-url", bus.urls["admin"], "--fleet", release.with_name("fleet.yaml")
        ) as stack:
            url = ("--url", stack.link)
            assert "I am old-designer" in cli("fetch", "waiting", *url).out
            assert cli("fetch", "finished", "--json", *url).json["payload"]["outcome"] == "unchanged"
            assert cli("runs", "finished", "--json", *url).json["trace"][0]["recipient"] == "planner"
            assert cli("fetch", "unfinished", "--json", *url).json["payload"]["outcome"] == "unchanged"
            assert "poison" in cli("dead-letters", *url).out
            agents = cli("status", "--json", *url).json["agents"]
            assert [(a["id"], a["state"] == "stopped") for a in agents] == [
                ("old-designer-1", False),
                ("old-designer-2", True),
                ("solo", True),
            ]
    assert bus.admin.get("fw:version") == "1"
