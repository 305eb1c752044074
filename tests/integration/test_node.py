"""The chart's pods on a real kubelet and containerd. The tests share one installation, and the last one removes it."""

import base64
import re
import time

import pytest

import fusewright
from tests.support.cluster import control_plane as cluster
from tests.support.cluster.node import IS_SET_APART, PROGRAMS, cluster_with_a_node
from tests.support.generating import problem
from tests.support.servers import eventually
from tests.support.unconfined import on_a_system_without

pytestmark = [pytest.mark.node, pytest.mark.skipif(not IS_SET_APART, reason="run by `make test-node`")]
pytestmark += [pytest.mark.needs(*cluster.PROGRAMS, *PROGRAMS)] if IS_SET_APART else []
PATIENCE_S = 600
RUNNER, KEEPER_POD = "fusewright-kernels-runner-1", "fusewright-kernels-keeper-1"
PROBLEM = problem("x: return x.clone()", "torch.rand(4, 33)")
KEEPER = """
import subprocess
from fusewright import Agent, Context

keeper = Agent("keeper", "Commits what it is told, and lists its commits.", capabilities=["log"])


@keeper.handler
async def commit(context: Context, message: str) -> str:
    git = ["git", "-c", "user.name=keeper", "-c", "user.email=keeper@example.test"]
    subprocess.run([*git, "init", "--quiet"], check=True)
    subprocess.run([*git, "commit", "--quiet", "--allow-empty", "--message", message], check=True)
    return " ".join(subprocess.check_output([*git, "log", "--reverse", "--format=%s"], text=True).split())
"""
SMALL = {"requests": {"cpu": "50m"}}
VALUES = {
    "orchestrator": {"replicas": 1, "resources": SMALL},
    "redis": {"resources": SMALL | {"limits": {"memory": "512Mi"}}},
    "runner": {"resources": SMALL | {"limits": {"cpu": "1"}}, "workspace": "2Gi"},
    "ownAgents": {"files": {"keeper.py": KEEPER}},
}


class Stack:
    def __init__(self, node):
        self.node, self.space = node, node.cluster.namespace("fusewright")

    def install(self, **values):
        self.space.install(**VALUES | values)
        self.node.publish(self.space)
        token = base64.b64decode(self.space.all("secrets")["fusewright-token"]["data"]["token"]).decode()
        self.pod("fusewright-orchestrator")
        address = self.space.all("services")["fusewright"]["spec"]["clusterIP"]
        self.client = fusewright.Client(f"{address}:8470", token)

    def pod(self, prefix, wanted=lambda pod: True):
        """Waits for one that is ready."""

        def ready():
            time.sleep(0.5)
            for name, pod in self.space.all("pods").items():
                is_ready = any(each["ready"] for each in pod["status"].get("containerStatuses", ()))
                if name.startswith(prefix) and is_ready and "deletionTimestamp" not in pod["metadata"] and wanted(pod):
                    return pod
            return None

        return eventually(ready, PATIENCE_S)

    def result(self, work):
        return self.client.wait(work, timeout_s=PATIENCE_S).payload

    def tell_keeper(self, message):
        return self.result(self.client.send_message("keeper", message=message))["message"]

    def judge(self):
        return self.result(self.client.verify(problem=PROBLEM, kernel=f"{PROBLEM}\nModelNew = Model", timing=False))


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with cluster_with_a_node(tmp_path_factory.mktemp("node")) as node:
        for name in ("first", "second"):
            node.add_volume(name)
        installed = Stack(node)
        installed.install()
        for replica in ("planner", "designer", "kernel-gen", "verifier", "runner", "keeper"):
            installed.pod(f"fusewright-kernels-{replica}-1")
        yield installed


def test_the_pods_optimise_a_problem_and_none_restarts(stack):
    source = problem("x: return torch.relu(x * 2 + 1) * x", "torch.randn(64, 1024)")
    receipt = stack.result(stack.client.optimize(source=source, airgap=True))["receipt"]
    assert receipt["outcome"] == "kernel" and all(gate["passed"] for gate in receipt["gates"])
    assert set(receipt["timing"]["baselines"]) == {"eager", "torch.compile"}
    assert "Landlock" in receipt["isolation"] and "not confined" not in receipt["isolation"]
    assert stack.client.status().healthy
    statuses = [each for pod in stack.space.all("pods").values() for each in pod["status"]["containerStatuses"]]
    assert [(each["ready"], each["restartCount"]) for each in statuses] == [(True, 0)] * 10


def test_redis_refuses_writes_before_it_reaches_its_containers_limit(stack):
    settings = stack.node.execute(stack.pod("fusewright-redis"), "cat", "/settings/redis.conf").stdout
    assert 128 << 20 <= int(re.search(r"^maxmemory (\d+)$", settings, re.MULTILINE)[1]) < 512 << 20


def test_without_landlock_the_runners_container_confines_but_only_as_the_stacks_own(stack):
    def isolation(*variables):
        code = "from gpu_runner.sandbox.processes import *; print(Confinement.required_by(Settings.from_environment()))"
        command = on_a_system_without("Landlock", "env", *variables, "python", "-c", code)
        return stack.node.execute(stack.pod(RUNNER), "python", *command[1:])

    assert "container without privileges; not confined: the container's files (no Landlock)" in isolation().stdout
    assert "has no Landlock" in isolation("FUSEWRIGHT_DISPOSABLE=").stderr


def test_a_runner_whose_workspace_is_nearly_full_finishes_its_job_and_starts_afresh(stack):
    before = stack.pod(RUNNER)
    assert stack.node.execute(before, "fallocate", "--length", "1540M", "/workspace/left").returncode == 0
    assert stack.judge()["verdict"]["accepted"]
    after = stack.pod(RUNNER, lambda pod: pod["status"]["containerStatuses"][0]["restartCount"])
    assert after["metadata"]["uid"] == before["metadata"]["uid"]
    assert after["status"]["containerStatuses"][0]["lastState"]["terminated"]["exitCode"] == 0
    assert "left" not in stack.node.execute(after, "ls", "/workspace").stdout.split()


def test_an_own_agents_commits_outlive_a_rollout_and_a_new_installation(stack):
    assert stack.tell_keeper("one") == "one"
    before = stack.pod(KEEPER_POD)["metadata"]["uid"]
    stack.install(ownAgents=VALUES["ownAgents"] | {"resources": {"limits": {"memory": "600Mi"}}})
    stack.pod(KEEPER_POD, lambda pod: pod["metadata"]["uid"] != before)
    assert stack.tell_keeper("two") == "one two"
    assert stack.space.helm("uninstall", "fusewright").returncode == 0
    eventually(lambda: time.sleep(0.5) or not stack.space.all("pods"), PATIENCE_S)
    stack.install(fleet={"teams": {"kernels": {"deployments": []}}})
    stack.pod(KEEPER_POD)
    assert stack.tell_keeper("three") == "one two three"
