"""The real Dockerfile and compose file on a real engine. The tests share one stack, and the last takes it down."""

import gzip
import json
import os
import runpy
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import docker
import pytest
import torch

from agent_runtime.bus.connection import Connection
from agent_runtime.process import trusting
from orchestrator.fleet.local_stack import free_port
from tests.support.paths import ROOT
from tests.support.servers import eventually

pytestmark = pytest.mark.containers
PROJECT = "fusewright-test"
AGENTS = ["kernels-planner-1", "kernels-designer-1", "kernels-kernel-gen-1", "kernels-verifier-1"]
RUNNER = "kernels-runner-1"
SETTINGS = '[models]\nladder = ["openai"]\nbudget.tokens = 12345\n'


class Stack:
    def __init__(self, deploy):
        self.engine, self.deploy = docker.from_env(), deploy
        self.environment = os.environ | {
            "COMPOSE_PROJECT_NAME": PROJECT,
            "FUSEWRIGHT_PORT": str(free_port()),
            "FUSEWRIGHT_DEPLOY": str(deploy),
            "FUSEWRIGHT_AGENTS": str(deploy / "agents"),
            "FUSEWRIGHT_RELAY": str(deploy / "relay"),
            "FUSEWRIGHT_RECORD": str(deploy / "calls"),
            "FUSEWRIGHT_SKILLS": str(deploy / "skills"),
            "FUSEWRIGHT_EGRESS": "allowed.test",
            "OPENAI_API_KEY": "not-a-real-key",
            "FUSEWRIGHT_REDIS_MEMORY": "512MiB",
        }

    def compose(self, *words, text=True, **options):
        done = subprocess.run(
            ["docker", "compose", *words], cwd=ROOT, env=self.environment, capture_output=True, text=text, **options
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def container(self, name):
        return self.engine.containers.get(f"{PROJECT}-{name}")

    def python(self, name, code):
        status, printed = self.container(name).exec_run(["python", "-c", code])
        assert status == 0, printed.decode()
        return json.loads(printed)

    def command(self, *words):
        return json.loads(
            self.container("orchestrator-1").exec_run(["fusewright", *words, "--json"], stderr=False).output
        )

    def settled(self):
        return eventually(lambda: (status := self.command("status")).get("healthy") and status["agents"], 120)

    def all(self):
        return [c for c in self.engine.containers.list(all=True, ignore_removed=True) if c.name.startswith(PROJECT)]


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    started = Stack(shutil.copytree(ROOT / "deploy", tmp_path_factory.mktemp("compose") / "deploy"))
    (started.deploy / "agents").mkdir(mode=0o700)
    for folder in ("relay", "calls", "skills"):
        (started.deploy / folder).mkdir()
    (started.deploy / "skills/SKILL.md").write_text("---\nname: ours\ndescription: Our style.\n---\nUse tabs.")
    (started.deploy / "fusewright.toml").write_text(SETTINGS)
    (started.deploy / "agents.env").write_bytes(b'# Secrets\r\nexport A_WORD="two words" # why\r\n')
    for path in started.deploy.iterdir():  # Private to a user who is not the reconciler's.
        path.chmod(0o700 if path.is_dir() else 0o600)
        os.chown(path, os.getuid() or 1000, -1)
    try:
        started.compose("up", "--detach", "--wait")
        started.settled()
        yield started
    finally:
        started.compose("down", "--volumes", "--remove-orphans")
        for container in started.all():
            container.remove(force=True)
        for volume in started.engine.volumes.list(filters={"name": f"{PROJECT}-data-"}):
            volume.remove(force=True)


def test_a_publication_yields_a_verified_kernel_though_an_agent_is_killed(stack, tmp_path):
    source = (ROOT / "examples/bias_swiglu.py").read_text()
    envelope = {
        "version": "1.0",
        "trace_id": "t",
        "sender": "me",
        "payload_type": "optimize",
        "payload": {"source": source, "airgap": True},
    }
    words = [
        "docker",
        "compose",
        "run",
        "--rm",
        "-T",
        "--name",
        f"{PROJECT}-listener",
        "redis-cli",
        "subscribe",
        "agent.planner.out",
    ]
    with subprocess.Popen(
        words, cwd=ROOT, env=stack.environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True
    ) as listener:
        try:
            next(line for line in listener.stdout if line == "1\n")
            stack.compose(
                "run", "--rm", "-T", "redis-cli", "-x", "publish", "agent.planner.in", input=json.dumps(envelope)
            )
            replies = (json.loads(line) for line in listener.stdout if line.startswith("{"))
            assert next(replies)["payload_type"] == "accepted"
            eventually(
                lambda: [run for run in stack.command("runs")["items"] if run["detail"] == "with the verifier"], 180
            )
            stack.container("kernels-verifier-1").kill()
            result = next(replies)
        finally:
            stack.container("listener").kill()
    assert (result["payload_type"], result["trace_id"]) == ("result", "t"), result
    receipt = result["payload"]["receipt"]
    assert (receipt["outcome"], [gate["passed"] for gate in receipt["gates"]]) == ("kernel", [True] * 5)
    assert "Landlock" in receipt["isolation"] and "not confined" not in receipt["isolation"]
    assert set(receipt["timing"]["baselines"]) == {"eager", "torch.compile"}
    (tmp_path / "kernel.py").write_text(result["payload"]["kernel"])
    kernel, device = runpy.run_path(str(tmp_path / "kernel.py")), receipt["machine"]["device"]
    model, x = kernel["ModelNew"](*kernel["get_init_inputs"]()).to(device), kernel["get_inputs"]()[0].to(device)
    with torch.no_grad():
        torch.testing.assert_close(model(x), kernel["Model"].forward(model, x))
    (verifier,) = (agent for agent in stack.settled() if agent["type"] == "verifier")
    assert (verifier["restarts"], "SIGKILL" in verifier["last_error"]) == (1, True)
    assert "its last output" in str(stack.command("api", "agent-logs", "kernels-verifier-1"))


LOOK_AROUND = """
import json, os, tempfile
def writable(folder):
    try:
        tempfile.NamedTemporaryFile(dir=folder).close()
        return True
    except OSError:
        return False
mounts = [line.split() for line in open("/proc/mounts")]
folders = {"/app", "/tmp", "/var/tmp", "/dev/shm", *(m[1] for m in mounts if m[2] != "mqueue")}
status = dict(line.split(":\\t", 1) for line in open("/proc/self/status").read().splitlines() if ":\\t" in line)
print(json.dumps([os.getuid(), sorted(filter(writable, folders)), int(status["CapBnd"], 16), status["NoNewPrivs"]]))
"""


@pytest.mark.parametrize("name", [*AGENTS, RUNNER])
def test_replicas_are_unprivileged_read_only_and_limited(stack, name):
    assert stack.python(name, LOOK_AROUND) == [10001, ["/workspace"], 0, "1"]
    limits = stack.container(name).attrs["HostConfig"]
    assert min(limits["Memory"], limits["NanoCpus"], limits["PidsLimit"]) > 0


def test_only_the_reconciler_has_the_socket_and_only_loopback_has_a_port(stack):
    running = {c.name.removeprefix(f"{PROJECT}-"): c.attrs for c in stack.all() if c.status == "running"}
    assert [name for name, c in running.items() if any("docker.sock" in m["Destination"] for m in c["Mounts"])] == [
        "reconciler-1"
    ]
    published = [
        (name, b["HostIp"])
        for name, c in running.items()
        for bs in c["NetworkSettings"]["Ports"].values()
        for b in bs or ()
    ]
    assert published == [("orchestrator-1", "127.0.0.1")]
    assert sorted(n for n, c in running.items() if "not-a-real-key" in str(c["Config"]["Env"])) == sorted(
        [*AGENTS, "reconciler-1"]
    )
    for name in ("redis-1", RUNNER):
        assert list(running[name]["NetworkSettings"]["Networks"]) == [f"{PROJECT}_bus"]
    assert stack.engine.networks.get(f"{PROJECT}_bus").attrs["Internal"]


def test_secrets_are_generated_and_each_is_readable_only_by_its_user(stack):
    code = (
        "import glob, json, os; print(json.dumps(sorted(f for f in glob.glob('/secrets/*') if os.access(f, os.R_OK))))"
    )
    assert stack.python("orchestrator-1", code) == [
        "/secrets/orchestrator.url",
        "/secrets/redis.conf",
        "/secrets/token",
    ]
    assert b"NOAUTH" in stack.container("redis-1").exec_run(["redis-cli", "ping"]).output
    for name, outcome in ((AGENTS[3], "refused"), (RUNNER, "written")):
        code = """
import os, redis
try:
    redis.Redis.from_url(os.environ["FUSEWRIGHT_REDIS_URL"]).set("fw:verdict:test", 1, ex=1)
    print('"written"')
except redis.exceptions.NoPermissionError:
    print('"refused"')
"""
        assert stack.python(name, code) == outcome


def test_agents_reach_only_configured_hosts_and_the_runner_nothing(stack):
    """The outside world is a container of ours on the proxy's outer network."""
    network = stack.engine.networks.get(f"{PROJECT}_outside")
    world = stack.engine.containers.run(
        f"{PROJECT}-agent",
        ["python", "-m", "http.server", "8000"],
        detach=True,
        name=f"{PROJECT}-world",
        network_mode=network.name,
    )
    try:
        network.disconnect(world)
        network.connect(world, aliases=["allowed.test", "other.test"])
        world.reload()
        address = world.attrs["NetworkSettings"]["Networks"][network.name]["IPAddress"]

        def reach(name, host, proxy):
            return stack.python(
                name,
                f"""
import json, urllib.request as u
try:
    print(u.build_opener(u.ProxyHandler({proxy})).open("http://{host}:8000/", timeout=3).status)
except OSError as error:
    print(json.dumps(getattr(error, "code", "unreachable")))
""",
            )

        eventually(lambda: reach(AGENTS[0], "allowed.test", None) == 200)
        assert [reach(AGENTS[0], host, None) for host in ("other.test", address)] == [403, 403]
        assert [reach(name, address, {}) for name in ("proxy-1", AGENTS[0], RUNNER)] == [
            200,
            "unreachable",
            "unreachable",
        ]
        proxy = stack.container("proxy-1").attrs["NetworkSettings"]["Networks"][f"{PROJECT}_egress"]["IPAddress"]
        assert reach(RUNNER, "allowed.test", {"http": f"http://{proxy}:8888"}) == "unreachable"
    finally:
        world.remove(force=True)


def test_an_agent_can_load_every_providers_sdk_within_its_memory(stack):
    code = "import agent_runtime.core.loop.engine, agent_runtime.llm.providers.messages, "
    code += "agent_runtime.llm.providers.responses, agent_runtime.core.loop.prompting"
    assert stack.python(AGENTS[0], f"{code}; print(1)") == 1
    assert "models: openai" in stack.container(AGENTS[0]).logs().decode()


ASK_THE_RELAY = """
import json
from agent_runtime.contracts.conversation import Request
from agent_runtime.core.loop.readiness import ready_llms
from agent_runtime.core.skills import load_skills
from agent_runtime.llm.fallback import ProviderFallback
settings = ready_llms({"ladder": "relay", "providers.relay.timeout_s": 120})
request = Request(run="r", step="ask.0", system=load_skills(settings.skills)["ours"].text, messages=())
print(json.dumps(ProviderFallback(settings).complete(request).text))
"""


def test_the_relay_recordings_and_skills_work_from_private_folders_that_no_replica_mounts(stack):
    asked, recorded = stack.deploy / "relay/r.ask.0.request.md", stack.deploy / "calls/ask.0.json"
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(stack.python, AGENTS[2], ASK_THE_RELAY)
        eventually(lambda: asked.exists() or (reply.done() and reply.result()))
        assert "Use tabs." in asked.read_text()
        (answer := asked.with_name("r.ask.0.reply.md")).touch(0o600)
        answer.write_text("Gladly.")
        assert reply.result() == "Gladly."
    owner = asked.parent.stat().st_uid
    eventually(lambda: recorded.exists() and recorded.stat().st_uid == owner)
    assert (asked.stat().st_uid, json.loads(recorded.read_text())["reply"]["text"]) == (owner, "Gladly.")
    mounts = {name: [m.get("Name") for m in stack.container(name).attrs["Mounts"]] for name in (AGENTS[2], RUNNER)}
    assert mounts == {AGENTS[2]: [f"{PROJECT}_folders"], RUNNER: []}


def test_private_settings_are_read_and_broken_ones_neither_lift_the_cap_nor_start(stack):
    before = stack.container(AGENTS[0])
    assert f"FUSEWRIGHT_MODEL_SETTINGS={SETTINGS}" in before.attrs["Config"]["Env"]
    (stack.deploy / "fusewright.toml").write_text("[models")
    try:
        eventually(lambda: "/deploy/fusewright.toml" in str(stack.command("status")["faults"]))
        status, said = stack.container("reconciler-1").exec_run("python -m orchestrator.fleet.serve docker")
        assert (status, b"/deploy/fusewright.toml" in said) == (2, True), said
    finally:
        (stack.deploy / "fusewright.toml").write_text(SETTINGS)
    stack.settled()
    assert stack.container(AGENTS[0]).id == before.id


def test_redis_stops_short_of_its_containers_memory(stack):
    code = "import redis; print(redis.from_url(open('/secrets/orchestrator.url').read()).info()['maxmemory'])"
    assert 0 < 2 * stack.python("orchestrator-1", code) < stack.container("redis-1").attrs["HostConfig"]["Memory"]


def test_a_runner_whose_gpus_the_engine_refuses_says_so_and_does_not_run(stack):
    def error():
        return next(agent["last_error"] for agent in stack.command("status")["agents"] if agent["id"] == "greedy")

    stack.command("create", "runner", "--name", "greedy", "--gpus", "64")
    try:
        assert "GPU" in eventually(error)
        assert f"{PROJECT}-greedy" not in [c.name for c in stack.all() if c.status == "running"]
    finally:
        stack.command("delete", "greedy")


EXITS = """
import json, redis
exits = redis.from_url(open('/secrets/reconciler.url').read(), decode_responses=True).xrange('fw:fleet:exits')
print(json.dumps([fields['cause'] for _, fields in exits if fields['replica'] == 'orchestrator']))
"""


def test_a_frozen_orchestrator_or_reconciler_is_restarted(stack):
    """Its heartbeat's file is aged, to save the wait. The signal goes to every process in that container."""
    for name in ("orchestrator-1", "reconciler-1"):
        frozen = stack.container(name)
        frozen.exec_run(["bash", "-c", "kill -STOP -1; touch -d '1 minute ago' /workspace/heartbeat"])
        eventually(lambda frozen=frozen: frozen.reload() or frozen.attrs["RestartCount"], 120)
        if name == "orchestrator-1":
            assert "wedged" in eventually(lambda: stack.python("reconciler-1", EXITS))[0]
    eventually(lambda: stack.container("reconciler-1").status == "running")
    stack.settled()


KEEPER = """import os
from fusewright import Agent

keeper = Agent("keeper", tools=["files", "code"], approve=["read_file"])

@keeper.handler
async def handle(context, message):
    await context.call_tool("write_file", path="kept", content=os.environ["A_WORD"])
    return (await context.call_tool("run_code", code="await read_file('kept')"))["value"]
"""


def test_ones_own_agent_keeps_its_files_and_its_approval_when_its_container_is_killed(stack):
    (stack.deploy / "agents/keeper.py").write_text(KEEPER)
    eventually(lambda: "kernels-keeper-1" in str(stack.settled()))
    sent = stack.command("send", "keeper", "Go.", "--no-wait")
    (asked,) = eventually(lambda: stack.command("approvals")["items"])
    assert stack.python("kernels-keeper-1", LOOK_AROUND) == [10001, ["/data", "/workspace"], 0, "1"]
    assert stack.container("kernels-keeper-1").exec_run(["git", "--version"]).exit_code == 0
    assert "two words" not in str(stack.container(AGENTS[0]).attrs["Config"]["Env"])
    stack.container("kernels-keeper-1").kill()
    stack.command("approve", asked["id"])
    assert stack.command("fetch", sent["id"])["payload"]["message"] == "two words"
    (stack.deploy / "agents/keeper.py").unlink()
    eventually(lambda: not any("keeper" in container.name for container in stack.all()))


def test_the_reconciler_adopts_rolls_what_changed_and_leaves_strangers_alone(stack):
    def ids():
        return {c.labels["fusewright.replica"]: c.id for c in stack.all() if "fusewright.replica" in c.labels}

    before = ids()
    stranger = stack.engine.containers.run(
        f"{PROJECT}-agent", ["sleep", "600"], detach=True, name=f"{PROJECT}-solo", network_mode="none"
    )
    try:
        stack.compose("restart", "--no-deps", "reconciler")
        fleet = stack.deploy / "fleet.yaml"
        changed = fleet.read_text().replace("type: designer", "{type: designer, limits: {memory: 128MiB}}")
        fleet.write_text(changed + "agents: {solo: {type: planner}}\n")
        eventually(lambda: "already in use" in str(stack.command("status")["agents"]))
        assert stack.container("solo").id == stranger.id
    finally:
        stranger.remove(force=True)
    eventually(lambda: ids().get(AGENTS[1], before[AGENTS[1]]) != before[AGENTS[1]])
    stack.settled()
    assert {name for name, _ in ids().items() - before.items()} == {AGENTS[1], "solo"}
    assert stack.container(AGENTS[1]).attrs["HostConfig"]["Memory"] == 128 << 20


def test_a_backup_goes_out_and_back_in_through_a_pipe(stack):
    command = ("exec", "-T", "reconciler", "fusewright")
    packed = stack.compose(*command, "backup", "-", text=False)
    assert b'"key": "fw:runs"' in gzip.decompress(packed)
    assert b"Already there: 1 run" in stack.compose(*command, "restore", "-", input=packed, text=False)


def test_down_leaves_nothing_and_accepted_work_is_there_after_up_with_a_door_for_runners(stack, tmp_path):
    stack.command("stop", "solo")
    eventually(lambda: f"{PROJECT}-solo" not in [c.name for c in stack.all()])
    stack.command("send", "solo", "--id", "kept", "--no-wait")
    stack.compose("down")
    assert (stack.all(), stack.engine.networks.list(names=[PROJECT])) == ([], [])
    stack.environment |= {
        "COMPOSE_FILE": "docker-compose.yml:deploy/remote-runners.yml",
        "FUSEWRIGHT_RUNNERS": "127.0.0.1",
        "FUSEWRIGHT_RUNNERS_BIND": "127.0.0.1",
    }
    stack.compose("up", "--detach", "--wait")
    stack.command("start", "solo")
    assert "I am solo" in stack.command("fetch", "kept")["payload"]["message"]
    url, certificate = (
        stack.compose("exec", "-T", "reconciler", "cat", f"/secrets/{f}") for f in ("remote.url", "tls.crt")
    )
    (tmp_path / "tls.crt").write_text(certificate)
    assert Connection(trusting(url, tmp_path / "tls.crt")).redis.ping()
