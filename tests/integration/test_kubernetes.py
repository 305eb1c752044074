"""The chart and the backend, against a real API server with its controllers and its scheduler."""

import base64
import contextlib
import json
import os
import re
import subprocess
import time
from ipaddress import ip_address, ip_network

import pytest
import yaml
from lightkube import Client, KubeConfig

import fusewright
from agent_runtime.bus.producer import Producer
from agent_runtime.contracts.messages import Heartbeat, Limits
from orchestrator.fleet.backends.kubernetes import KubernetesBackend
from orchestrator.fleet.local_stack import free_port
from orchestrator.fleet.reconciler import Reconciler
from orchestrator.fleet.spec import Fleet, Replicas, Resources, Template
from orchestrator.fleet.status import fleet_status
from orchestrator.fleet.store import FleetStore
from tests.support.cluster.control_plane import PROGRAMS, ROOT, Container, control_plane
from tests.support.servers import eventually

pytestmark = [pytest.mark.cluster, pytest.mark.needs(*PROGRAMS)]
CONTROL = {"fusewright-orchestrator", "fusewright-proxy", "fusewright-reconciler"}
ACCOUNT, CHART = "fusewright-reconciler", ROOT / "deploy/chart"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as started:
        yield started


@pytest.fixture
def space(cluster, tmp_path):
    return cluster.namespace(tmp_path.name.replace("_", "-"))


def pod_of(workload):
    return workload["spec"]["template"]["spec"]


FOLDERS = {
    "FUSEWRIGHT_RELAY": [("shared", "box", False)],
    "FUSEWRIGHT_RECORD": [("shared", "calls", False)],
    "FUSEWRIGHT_SKILLS": [("shared", "advice", True), ("style", None, True)],
}


def folders_of(pod):
    """For each variable, what is mounted at its paths: the claim or ConfigMap, the folder, and whether read-only."""
    container, volumes = pod["containers"][0], {volume["name"]: volume for volume in pod.get("volumes", ())}
    mounted = {}
    for mount in container["volumeMounts"]:
        if mount["mountPath"].startswith("/folders"):
            volume = volumes[mount["name"]]
            source = (
                volume["configMap"]["name"] if "configMap" in volume else volume["persistentVolumeClaim"]["claimName"]
            )
            mounted[mount["mountPath"]] = (source, mount.get("subPath"), mount.get("readOnly", False))
    named = [each for each in container.get("env", ()) if each.get("value", "").startswith("/folders")]
    found = {each["name"]: [mounted.pop(path) for path in each["value"].split(":")] for each in named}
    return found | mounted


class Rig:
    """The reconciler under the chart's service account, with the chart's templates."""

    def __init__(self, space, bus, folder):
        self.space, self.skew_s, self.beating = space, 0, set()
        self.mounted = Container(space, pod_of(space.all("deployments")[ACCOUNT]), folder, {})
        config = KubeConfig.from_file(space.cluster.kubeconfig(space.name, space.token(ACCOUNT), space.name))
        self.backend = KubernetesBackend("fusewright", folder / "deploy", ACCOUNT, Client(config, trust_env=False))
        self.store = FleetStore(Producer(bus.connect("reconciler")))
        self.reconciler = Reconciler(self.store, self.backend, lambda: time.time() + self.skew_s)

    def declare(self, *deployments, **agents):
        self.store.apply(Fleet(teams={"a": {"deployments": deployments}}, agents=agents))
        return self.step()

    def step(self):
        for name in self.backend.list():
            self.reconciler.presence.leave(name)
        for name in self.beating:
            self.reconciler.presence.beat(name, Heartbeat(at=time.time(), activity="waiting", idle_s=0, handled=0))
        self.reconciler.reconcile()
        found = self.space.all("deployments")
        return {name.removeprefix("fusewright-"): each for name, each in found.items() if name not in CONTROL}

    def pods(self, replica):
        pods = self.space.all("pods").values()
        return [pod for pod in pods if pod["metadata"].get("annotations", {}).get("fusewright/name") == replica]

    def report(self, replica, status):
        """As a kubelet would."""
        (pod,) = eventually(lambda: self.pods(replica))
        path = f"{self.space.path('pods')}/{pod['metadata']['name']}/status"
        headers = {"Content-Type": "application/merge-patch+json"}
        self.space.cluster.admin.patch(path, json={"status": status}, headers=headers).raise_for_status()

    def come_up(self, replica):
        revision = self.backend.list()[replica].revision
        eventually(
            lambda: [p["metadata"]["annotations"]["fusewright/revision"] for p in self.pods(replica)] == [revision]
        )
        self.report(replica, {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]})
        self.beating.add(replica)
        eventually(lambda: self.backend.list()[replica].is_settled)

    def state(self, replica):
        self.step()
        return next(agent for agent in fleet_status(self.store).agents if agent.id == replica)


@pytest.fixture
def rig(space, bus, tmp_path):
    space.install(runner={"gpus": 1, "nodeSelector": {"accelerator": "h100", "spot": False}})
    return Rig(space, bus, tmp_path)


def test_the_backend_creates_scales_rolls_and_deletes_under_the_charts_own_rbac(rig):
    def generations():
        return [each["metadata"]["generation"] for each in rig.step().values()]

    assert list(rig.declare({"type": "planner"})) == ["a-planner-1"]
    rig.store.scale("a-planner", Replicas(min=3, max=3))
    assert list(rig.step()) == ["a-planner-1", "a-planner-2", "a-planner-3"]
    for k in (1, 2, 3):
        rig.come_up(f"a-planner-{k}")
    before = generations()
    assert generations() == before

    rig.space.install(images={"agent": "registry.test/agent:2"})
    rig.mounted.mount()
    for k in (1, 2, 3):
        rig.step()
        images = [pod_of(each)["containers"][0]["image"] for each in rig.step().values()]
        assert images == ["registry.test/agent:2"] * k + ["fusewright-agent:latest"] * (3 - k)
        rig.come_up(f"a-planner-{k}")

    rig.store.scale("a-planner", Replicas(min=2, max=2))
    assert [each["spec"]["replicas"] for each in rig.step().values()] == [1, 1, 0]
    assert rig.state("a-planner-3").draining
    rig.beating.discard("a-planner-3")
    assert list(rig.step()) == ["a-planner-1", "a-planner-2"]
    rig.store.delete("a-planner")
    rig.beating.clear()
    assert rig.step() == {}
    eventually(lambda: not rig.pods("a-planner-1"))


def test_a_runner_asks_for_its_gpu_and_is_left_to_wait_for_one(rig):
    large = {"type": "runner", "limits": {"gpus": 2, "cpus": 1.5}, "node_selector": {"accelerator": "b200"}}
    made = rig.declare({"type": "runner"}, Big_One=large)
    usual, big = (pod_of(made[name]) for name in sorted(made))
    assert (usual["nodeSelector"], big["nodeSelector"]["accelerator"]) == (
        {"accelerator": "h100", "spot": "false"},
        "b200",
    )
    assert usual["containers"][0]["resources"]["limits"] == {"cpu": "4", "memory": "8Gi", "nvidia.com/gpu": "1"}
    assert big["containers"][0]["resources"]["requests"] == {"cpu": "1500m", "memory": "8Gi", "nvidia.com/gpu": "2"}
    assert {"name": "OMP_NUM_THREADS", "value": "1"} in big["containers"][0]["env"]
    eventually(lambda: "cannot be scheduled: no nodes available" in (rig.state("a-runner-1").last_error or ""))
    rig.skew_s = 86_400
    assert [each["metadata"]["uid"] for each in rig.step().values()] == [m["metadata"]["uid"] for m in made.values()]


def test_a_crash_is_reported_and_left_to_the_deployment(rig):
    made = rig.declare({"type": "planner"})["a-planner-1"]["metadata"]
    ended = {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}
    container = {"name": "agent", "image": "", "imageID": "", "ready": False, "restartCount": 4, "lastState": ended}
    eventually(lambda: rig.state("a-planner-1").last_error)
    rig.report("a-planner-1", {"containerStatuses": [container]})
    state = rig.state("a-planner-1")
    assert (state.state, state.restarts) == ("error", 4)
    assert state.last_error == "it ran out of memory"
    assert rig.step()["a-planner-1"]["metadata"]["uid"] == made["uid"]


def test_every_pod_passes_the_restricted_level_and_uninstalling_removes_the_replicas(rig):
    rig.space.install(
        remoteRunners={"enabled": True, "host": "hub.test", "tlsSecret": "tls"},
        agents={"keysSecret": "keys", "models": 'note = "$(HOME)"'},
        ownAgents={"secret": "mine", "dataClaim": "files"},
        folders={"claim": "shared", "relay": "box", "record": "calls", "skills": "advice", "skillConfigMaps": "style"},
    )
    rig.mounted.mount()
    rig.declare({"type": "planner"}, {"type": "runner"}, {"type": "reviewer"})
    parts = {"orchestrator", "reconciler", "proxy", "redis", "agent", "runner"}

    def admitted():
        return {pod["metadata"]["labels"]["app.kubernetes.io/component"] for pod in rig.space.all("pods").values()}

    eventually(lambda: admitted() == parts and rig.pods("a-reviewer-1"))
    refused = rig.space.cluster.admin.post(
        rig.space.path("pods"), json={"metadata": {"name": "p"}, "spec": {"containers": [{"name": "c", "image": "i"}]}}
    )
    assert "violates PodSecurity" in refused.text
    for pod in rig.space.all("pods").values():
        part, container = pod["metadata"]["labels"]["app.kubernetes.io/component"], pod["spec"]["containers"][0]
        assert {"livenessProbe", "readinessProbe"} <= container.keys() and container["resources"]["limits"]["memory"]
        assert any("serviceaccount" in mount["mountPath"] for mount in container["volumeMounts"]) == (
            part == "reconciler"
        )
        assert ("envFrom" in container) == (part == "agent")
        assert folders_of(pod["spec"]) == (FOLDERS if part == "agent" else {})
        if part == "agent":
            (rule,) = pod["spec"]["affinity"]["podAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
            assert rule["labelSelector"]["matchLabels"] == {"fusewright/folders": "fusewright"}
            assert pod["metadata"]["labels"]["fusewright/folders"] == "fusewright"
    policies = {name[11:]: each["spec"] for name, each in rig.space.all("networkpolicies").items()}
    assert policies.keys() == parts and all(each["policyTypes"] == ["Ingress", "Egress"] for each in policies.values())
    assert [port["port"] for rule in policies["runner"]["egress"] for port in rule["ports"]] == [53, 53, 6379]
    assert "ingress" not in policies["runner"] and "egress" not in policies["redis"]
    assert rig.space.helm("uninstall", "fusewright").returncode == 0
    eventually(lambda: not rig.space.all("deployments"))
    assert list(rig.space.all("persistentvolumeclaims")) == ["data-fusewright-redis-0"]


def test_an_own_agents_replicas_share_a_claim_and_a_node_and_the_claim_outlives_them(rig):
    def claims():
        found = rig.space.all("persistentvolumeclaims")
        return {name: each["metadata"] for name, each in found.items() if "redis" not in name}

    def claim_of(pod):
        return [each["persistentVolumeClaim"]["claimName"] for each in pod["volumes"] if each["name"] == "data"]

    made = rig.declare({"type": "reviewer", "replicas": 2}, {"type": "planner"}, solo={"type": "Note_Taker"})
    before, (other,) = claims(), claim_of(pod_of(made["solo"]))
    assert before.keys() == {"fusewright-data-reviewer", other} and "affinity" not in pod_of(made["a-planner-1"])
    for name in ("a-reviewer-1", "a-reviewer-2"):
        template = made[name]["spec"]["template"]
        (rule,) = template["spec"]["affinity"]["podAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
        assert claim_of(template["spec"]) == ["fusewright-data-reviewer"]
        assert rule["labelSelector"]["matchLabels"].items() <= template["metadata"]["labels"].items()
    rig.space.install(ownAgents={"accessMode": "ReadWriteMany", "storage": "3Gi"})
    rig.mounted.mount()
    rolled = pod_of(rig.step()["a-reviewer-1"])
    assert claim_of(rolled) == ["fusewright-data-reviewer"] and "affinity" not in rolled
    assert rig.declare() == {} and rig.space.helm("uninstall", "fusewright").returncode == 0
    assert claims() == before and not any("ownerReferences" in claim for claim in before.values())


def test_the_account_can_do_nothing_else(rig):
    account, space = rig.space.cluster.client(rig.space.token(ACCOUNT)), rig.space
    assert account.get(space.path("deployments")).status_code == 200
    forbidden = [
        account.get(space.path("secrets")),
        account.post(space.path("pods"), json={}),
        account.get(f"{space.path('pods')}/fusewright-redis-0/log"),
        account.delete(f"{space.path('statefulsets')}/fusewright-redis"),
        account.delete(f"{space.path('persistentvolumeclaims')}/data-fusewright-redis-0"),
        account.get("/apis/apps/v1/namespaces/default/deployments"),
    ]
    assert [reply.status_code for reply in forbidden] == [403] * 6


def test_secrets_outlive_an_upgrade_and_an_external_redis_replaces_the_charts(space):
    def secrets():
        return {name: each["data"] for name, each in space.all("secrets").items() if name.startswith("fusewright-")}

    space.install()
    before = secrets()
    space.install(orchestrator={"replicas": 3})
    assert secrets() == before and len(before) == 2
    refused = space.helm("template", CHART, values={"redis": {"external": {"enabled": True}}})
    assert "needs redis.existingSecret" in refused.stderr
    space.install(redis={"existingSecret": "ours", "external": {"enabled": True, "caSecret": "ca", "port": 6390}})
    assert (space.all("statefulsets"), list(secrets())) == ({}, ["fusewright-token"])
    assert space.all("networkpolicies")["fusewright-runner"]["spec"]["egress"][1]["ports"][0]["port"] == 6390


def test_one_name_serves_for_a_list_and_maps_of_ones_own_take_any_key(space):
    space.install(
        orchestrator={"hosts": "hub.example", "nodeSelector": {"any/label": 1}},
        images={"pullSecrets": "login"},
        ownAgents={"files": {"any.md": "text"}, "resources": {"limits": {"vendor.test/device": 1}}},
        fleet={"teams": {"kernels": None, "ours": {"deployments": [{"type": "runner", "node_selector": {"a": "b"}}]}}},
    )
    pod = pod_of(space.all("deployments")["fusewright-orchestrator"])
    assert pod["imagePullSecrets"] == [{"name": "login"}]
    assert any(each.get("value", "").endswith(",hub.example") for each in pod["containers"][0]["env"])


@pytest.mark.parametrize(
    "setting, named",
    [
        ("runners.gpus=1", "runners"),
        ("runner.gpu=1", "gpu"),
        ("redis.external.enable=true", "enable"),
        ("agents.resources.limit.memory=1Gi", "limit"),
        ("runner.resources.limits.memroy=1Gi", "memroy"),
        ("runner.tolerations[0].efect=NoSchedule", "efect"),
        ("networkPolicy.dashboardFrom[0].podSelector.matchLabel.app=ingress", "matchLabel"),
        ("fleet.teams.kernels.deployments[0].replica=2", "replica"),
        ("networkPolicy.enabled=flase", "enabled"),
        ("runner.workspace=4GB", "workspace"),
    ],
)
def test_a_misspelt_value_is_refused_by_name(setting, named):
    done = subprocess.run(["helm", "template", CHART, "--set", setting], capture_output=True, text=True)
    assert done.returncode and re.search(rf"schema.*\b{named}\b", done.stderr, re.DOTALL), done.stderr


def test_a_recording_can_come_from_a_config_map_and_a_folder_needs_a_claim():
    def rendered(setting):
        return subprocess.run(["helm", "template", CHART, "--set", setting], capture_output=True, text=True)

    documents = yaml.safe_load_all(rendered("folders.replayConfigMap=calls").stdout)
    (text,) = (each["data"]["agent.yaml"] for each in documents if each and "agent.yaml" in (each.get("data") or {}))
    pod = yaml.safe_load(text)["spec"]
    assert folders_of(pod) == {"FUSEWRIGHT_REPLAY": [("calls", None, True)]} and "affinity" not in pod
    assert "folders.relay needs folders.claim" in rendered("folders.relay=box").stderr


def test_the_charts_schema_knows_the_fields_of_a_fleet_file():
    schema = json.loads((CHART / "values.schema.json").read_text())
    fleet, deployment = schema["properties"]["fleet"]["properties"], schema["definitions"]["deployment"]["properties"]
    assert (fleet.keys(), deployment.keys()) == (Fleet.model_fields.keys(), Template.model_fields.keys())
    assert fleet["limits"]["properties"].keys() == Limits.model_fields.keys()
    assert deployment["limits"]["properties"].keys() == Resources.model_fields.keys()


def test_dns_is_allowed_to_pods_and_to_resolvers_on_the_node_but_not_to_the_internet():
    rendered = yaml.safe_load_all(subprocess.check_output(["helm", "template", CHART]))
    policies = [each["spec"] for each in rendered if each and each["kind"] == "NetworkPolicy"]
    rules = [policy["egress"][0] for policy in policies if "egress" in policy]
    assert rules == [rules[0]] * 5 and {"namespaceSelector": {}} in rules[0]["to"]
    assert rules[0]["ports"] == [{"port": 53, "protocol": "UDP"}, {"port": 53, "protocol": "TCP"}]
    blocks = [ip_network(peer["ipBlock"]["cidr"]) for peer in rules[0]["to"] if "ipBlock" in peer]
    assert ip_network("169.254.0.0/16") in blocks
    services = ["10.96.0.10", "172.20.0.10", "100.64.0.10", "34.118.224.10", "fd00::a"]
    allowed = [text for text in [*services, "203.0.113.1"] if any(ip_address(text) in block for block in blocks)]
    assert allowed == services


@pytest.mark.needs("redis-server", "redis-cli")
def test_the_pods_commands_files_and_probes_make_a_working_stack_as_local_processes(space, tmp_path):
    space.install(fleet={"teams": {"kernels": {"deployments": [{"type": "planner"}]}}})
    redis_port, port = free_port(), free_port()
    places = {"fusewright-redis:6379": f"127.0.0.1:{redis_port}", "@127.0.0.1/": f"@127.0.0.1:{redis_port}/"}
    redis = pod_of(space.all("statefulsets")["fusewright-redis"])
    assert Container(space, redis, tmp_path / "redis", places, "initContainers").start().wait() == 0
    with contextlib.ExitStack() as running:

        def start(name, pod, *more, **variables):
            container = Container(space, pod, tmp_path / name, places)
            running.callback(running.enter_context(container.start(*more, **variables)).kill)
            probe = "readinessProbe" if name == "redis" else "livenessProbe"
            eventually(lambda: container.passes(probe))
            return container

        control = {name[11:]: pod_of(each) for name, each in space.all("deployments").items()}
        waiting = Container(space, control["orchestrator"], tmp_path / "orchestrator", places, "initContainers").start()
        running.callback(running.enter_context(waiting).kill)
        start("redis", redis, "--port", str(redis_port), "--bind", "127.0.0.1")
        assert waiting.wait() == 0
        start("orchestrator", control["orchestrator"], "--host=127.0.0.1", f"--port={port}")
        config = space.cluster.kubeconfig(space.name, space.token(ACCOUNT), space.name)
        start("reconciler", control["reconciler"], KUBECONFIG=str(config), no_proxy="127.0.0.1")
        planner = start(
            "planner", pod_of(eventually(lambda: space.all("deployments").get("fusewright-kernels-planner-1")))
        )
        token = base64.b64decode(space.all("secrets")["fusewright-token"]["data"]["token"]).decode()
        client = fusewright.Client(f"127.0.0.1:{port}", token)
        assert "kernels-planner-1" in client.send_message("planner").payload["message"]
        eventually(lambda: [fault.partition(",")[0] for fault in client.status().faults] == ["no runner is running"])
        assert [path.name for path in (tmp_path / "planner/redis").iterdir()] == ["agent.url"]
    os.utime(tmp_path / "planner/workspace/pulse", (0, time.time() - 40))
    assert not planner.passes("livenessProbe")
