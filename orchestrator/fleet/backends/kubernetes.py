"""Replicas as Deployments, from the pod templates that the Helm chart provides. Kubernetes schedules and restarts.

Each replica has a Deployment of one pod, because its name is an address with a mailbox, which a pod's name is not.
"""

import contextlib
import hashlib
import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx2
import yaml
from lightkube import ApiError, Client, ConfigError
from lightkube.resources.apps_v1 import Deployment as Workload
from lightkube.resources.core_v1 import PersistentVolumeClaim, Pod
from lightkube.types import CascadeType, PatchType

from agent_runtime.builtin import POOLS
from agent_runtime.bus import keys
from orchestrator.fleet.backends.base import BackendError, Found, arguments
from orchestrator.fleet.backends.exits import OUT_OF_MEMORY
from orchestrator.fleet.spec import Deployment

STACK, MANAGER = "app.kubernetes.io/instance", "app.kubernetes.io/managed-by"
SELECTED, POOL = "fusewright/replica", "fusewright/pool"
NAME, REVISION, GPU = "fusewright/name", "fusewright/revision", "fusewright/gpu-resource"
CLAIM, ACCESS = "fusewright/claim", "fusewright/access-mode"
US = "fusewright-reconciler"


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        raise BackendError(f"Kubernetes says: {error.status.message}") from None
    except (ConfigError, httpx2.HTTPError, OSError) as error:
        raise BackendError(f"Kubernetes cannot be reached: {error}") from None


class KubernetesBackend:
    supervises = True

    def __init__(self, stack: str, templates: Path, owner: str | None = None, client: Client | None = None) -> None:
        """`stack` is the Helm release. When the Deployment `owner` is deleted, so are the replicas."""
        self.stack, self.templates, self.owner = stack, templates, owner
        logging.getLogger("httpx2").setLevel(logging.WARNING)  # Or it logs every request of every pass.
        with _translated():
            self.client = client or Client()
        self._ours = {STACK: stack, MANAGER: US}
        self._read: dict[str, str] = {}

    def list(self) -> dict[str, Found]:
        self._read.clear()
        with _translated():
            workloads: list[Any] = [w.to_dict() for w in self.client.list(Workload, labels=dict(self._ours))]
            pods: list[Any] = [pod.to_dict() for pod in self.client.list(Pod, labels=dict(self._ours))]
        by_replica: dict[str, list[Any]] = {}
        for pod in pods:
            by_replica.setdefault(pod["metadata"]["labels"].get(SELECTED, ""), []).append(pod)
        named = (w for w in workloads if NAME in w["metadata"].get("annotations", {}))
        found = (_found(workload, by_replica.get(workload["metadata"]["name"], [])) for workload in named)
        return {each.name: each for each in found}

    def fingerprint(self, deployment: Deployment) -> str:
        return json.dumps(self._template(deployment), sort_keys=True)

    def launch(self, name: str, deployment: Deployment, revision: str) -> None:
        """Creates the replica's Deployment, or changes it in place."""
        pod, own = self._template(deployment), self._object_name(name)
        labels = self._ours | {SELECTED: own, POOL: _label(deployment.type)}
        notes = {NAME: name, REVISION: revision}
        head = pod.setdefault("metadata", {})
        head["labels"] = (head.get("labels") or {}) | labels
        head["annotations"] = (head.get("annotations") or {}) | notes
        _fit(pod["spec"], name, deployment, head["annotations"].get(GPU, "nvidia.com/gpu"))
        with _translated():
            for template in pod.pop("volumeClaimTemplates", ()):
                pod["spec"]["volumes"].append(self._claimed(template, deployment.type))
            if head["annotations"].get(ACCESS) == "ReadWriteOnce":
                _keep_with_its_volume(pod)
            body = {
                "apiVersion": "apps/v1",
                "kind": "Deployment",
                "metadata": {"name": own, "labels": head["labels"], "annotations": notes} | self._ownership(),
                "spec": {
                    "replicas": 1,
                    "revisionHistoryLimit": 1,
                    # The old pod must give up its name and its GPU first.
                    "strategy": {"type": "Recreate"},
                    "selector": {"matchLabels": {STACK: self.stack, SELECTED: own}},
                    "template": pod,
                },
            }
            self.client.patch(Workload, own, body, patch_type=PatchType.APPLY, field_manager=US, force=True)

    def drain(self, found: Found) -> None:
        with _translated(), _if_it_exists():
            self.client.patch(Workload, found.handle, {"spec": {"replicas": 0}}, patch_type=PatchType.MERGE)

    def remove(self, found: Found) -> None:
        with _translated(), _if_it_exists():
            self.client.delete(Workload, found.handle, cascade=CascadeType.BACKGROUND)

    def explain(self, found: Found) -> str:
        return found.trouble or "its Deployment has no pod"

    def _claimed(self, template: dict[str, Any], agent: str) -> dict[str, Any]:
        """Returns the volume of an agent's claim, which is made if need be. Nothing owns it, so nothing deletes it."""
        volume = template["metadata"]["name"]
        name = self._object_name(f"{volume}-{agent}")
        labels = template["metadata"].get("labels", {}) | self._ours | {POOL: _label(agent)}
        # Looked for first, since a full quota would refuse even the one that exists.
        if not list(self.client.list(PersistentVolumeClaim, fields={"metadata.name": name})):
            claim: Any = PersistentVolumeClaim.from_dict(template | {"metadata": {"name": name, "labels": labels}})
            self.client.create(claim)
        return {"name": volume, "persistentVolumeClaim": {"claimName": name}}

    def _ownership(self) -> dict[str, Any]:
        if not self.owner:
            return {}
        uid = self.client.get(Workload, self.owner).to_dict()["metadata"]["uid"]
        return {"ownerReferences": [{"apiVersion": "apps/v1", "kind": "Deployment", "name": self.owner, "uid": uid}]}

    def _object_name(self, name: str) -> str:
        return _label(f"{self.stack}-{name}")

    def _template(self, deployment: Deployment) -> dict[str, Any]:
        """The template is read on every pass, so that a `helm upgrade` rolls the replicas."""
        kind = keys.RUNNER if deployment.type == keys.RUNNER else "agent" if deployment.type in POOLS else "own-agent"
        path = self.templates / f"{kind}.yaml"
        try:
            if kind not in self._read:
                self._read[kind] = json.dumps(yaml.safe_load(path.read_text(encoding="utf-8")))
            template: dict[str, Any] = json.loads(self._read[kind])
            template["spec"]["containers"][0]["image"]
        except (OSError, yaml.YAMLError, LookupError, TypeError) as error:
            raise BackendError(f"{path} is not a pod template: {error}") from None
        return template


@contextlib.contextmanager
def _if_it_exists() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.status.code != 404:
            raise


def _label(text: str) -> str:
    """Returns a name that Kubernetes accepts. Ours may have capitals and underscores, and be longer."""
    if re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", text):
        return text
    stem = re.sub(r"[^a-z0-9-]", "-", text.lower())[:54].strip("-")
    return f"{stem}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def _fit(pod: dict[str, Any], name: str, deployment: Deployment, gpu: str) -> None:
    """What the fleet says of a deployment overrides the chart's defaults."""
    container, given = pod["containers"][0], deployment.limits
    container["command"] = ["python", *arguments(name, deployment)]
    resources = container["resources"] = container.get("resources") or {}
    limits = resources["limits"] = resources.get("limits") or {}
    requests = resources["requests"] = resources.get("requests") or {}
    cpu = given.cpus and f"{given.cpus * 1000:.0f}m"
    for key, value in {"memory": given.memory, "cpu": cpu, gpu: given.gpus}.items():
        if value is not None:
            limits[key] = requests[key] = str(value)
    if deployment.node_selector:
        pod["nodeSelector"] = (pod.get("nodeSelector") or {}) | deployment.node_selector
    if deployment.type == keys.RUNNER and "cpu" in limits:
        # More threads than its share of the processor would be throttled in the middle of a timing.
        share = str(limits["cpu"])
        threads = int(float(share[:-1]) / 1000 if share.endswith("m") else float(share))
        others = [entry for entry in container.get("env") or () if entry["name"] != "OMP_NUM_THREADS"]
        container["env"] = [*others, {"name": "OMP_NUM_THREADS", "value": str(max(threads, 1))}]


def _keep_with_its_volume(pod: dict[str, Any]) -> None:
    """Only one node can mount a ReadWriteOnce volume, and the scheduler does not allow for that by itself."""
    (claim,) = (each["persistentVolumeClaim"] for each in pod["spec"]["volumes"] if each["name"] == "data")
    mark = {CLAIM: _label(claim["claimName"])}
    pod["metadata"]["labels"] |= mark
    together = {"labelSelector": {"matchLabels": mark}, "topologyKey": "kubernetes.io/hostname"}
    # A claim of folders may already keep all the agents on one node.
    pod["spec"].setdefault("affinity", {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [together]}})


def _found(workload: Any, pods: list[Any]) -> Found:
    head, status = workload["metadata"], workload.get("status", {})
    is_current = status.get("observedGeneration") == head["generation"]
    counts = [status.get(count, 0) for count in ("replicas", "updatedReplicas", "availableReplicas")]
    containers = [each for pod in pods for each in pod.get("status", {}).get("containerStatuses", ())]
    return Found(
        name=head["annotations"][NAME],
        handle=head["name"],
        revision=head["annotations"].get(REVISION, ""),
        running=workload["spec"].get("replicas") == 1,
        is_settled=is_current and counts == [1, 1, 1],
        restarts=sum(each.get("restartCount", 0) for each in containers),
        trouble=next(_troubles(status, pods, containers), "")[:300],
    )


def _troubles(status: Any, pods: list[Any], containers: list[Any]) -> Iterator[str]:
    for condition in status.get("conditions", ()):
        if (condition["type"], condition["status"]) == ("ReplicaFailure", "True"):
            yield f"its pod was refused: {condition.get('message', '')}"
    for container in containers:
        waiting = container.get("state", {}).get("waiting", {})
        if waiting.get("reason") not in (None, "ContainerCreating", "PodInitializing", "CrashLoopBackOff"):
            yield f"{waiting['reason']}: {waiting.get('message', '')}"
        if ended := container.get("state", {}).get("terminated") or container.get("lastState", {}).get("terminated"):
            said = ended.get("message", "").strip().rpartition("\n")[2]
            if ended.get("reason") == "OOMKilled":
                yield OUT_OF_MEMORY
            elif ended["exitCode"]:
                yield f"it exited with status {ended['exitCode']}" + (f": {said}" if said else "")
    for condition in (each for pod in pods for each in pod.get("status", {}).get("conditions", ())):
        if (condition["type"], condition["status"]) == ("PodScheduled", "False"):
            yield f"its pod cannot be scheduled: {condition.get('message', '')}"
