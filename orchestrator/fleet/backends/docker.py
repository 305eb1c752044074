"""Replicas as confined containers. A label says which are ours."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import docker
from docker.errors import APIError, DockerException, NotFound
from docker.types import DeviceRequest

from agent_runtime.builtin import POOLS
from agent_runtime.bus import keys
from agent_runtime.process import REDIS_URL
from orchestrator.fleet.backends.agent_settings import FOLDERS, AgentSettings
from orchestrator.fleet.backends.base import BackendError, Found, arguments
from orchestrator.fleet.backends.exits import OUT_OF_MEMORY, TAIL_LINES, exit_cause
from orchestrator.fleet.backends.gpus import ON_THE_CPU, GpuAssignments
from orchestrator.fleet.spec import Deployment
from orchestrator.settings import ReplicaUrls, ServerSettings, llm_variables

STACK, REPLICA, REVISION = "fusewright.stack", "fusewright.replica", "fusewright.revision"
GPUS = "fusewright.gpus"
USER, DATA = "10001:10001", "/data"
CDI_GPU = "nvidia.com/gpu="
KILLED = 137
DEPLOY_FOLDER, PROXY = Path("/deploy"), "http://proxy:8888"
"""These, and the names of the images, networks and shared volume, are those that docker-compose.yml gives."""


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except APIError as error:
        raise BackendError(f"Docker says: {error.explanation or error}") from None
    except (DockerException, OSError) as error:
        raise BackendError(f"Docker cannot be reached: {error}") from None


class DockerBackend:
    supervises = False

    def __init__(self, urls: ReplicaUrls, gpus: GpuAssignments | None = None) -> None:
        self.stack, self.urls, self.gpus = ServerSettings.read().stack, urls, gpus or GpuAssignments()
        self.agent_settings = AgentSettings(DEPLOY_FOLDER, llm_variables())
        with _translated():
            self.api: Any = docker.from_env().api
            self.engine: dict[str, Any] = self.api.info()
        self._images: dict[str, str] = {}

    def list(self) -> dict[str, Found]:
        self._images.clear()
        with _translated():
            listed = self.api.containers(all=True, filters={"label": [f"{STACK}={self.stack}", REPLICA]})
        self.gpus.observe({c["Labels"][REPLICA]: c["Labels"].get(GPUS, "").split() for c in listed})
        return {
            (name := c["Labels"][REPLICA]): Found(
                name, c["Id"], c["Labels"].get(REVISION, ""), c["State"] in ("running", "paused")
            )
            for c in listed
            if c["State"] != "removing"
        }

    def fingerprint(self, deployment: Deployment) -> str:
        image = self._image(deployment)
        if image not in self._images:
            with _translated():
                self._images[image] = self.api.inspect_image(image)["Id"]
        return f"{self._images[image]} {sorted(self._environment(deployment).items())}"

    def launch(self, name: str, deployment: Deployment, revision: str) -> None:
        count = deployment.limits.gpus if deployment.type == keys.RUNNER else 0
        if count == 0 or (count is None and not has_gpus(self.engine)):
            return self._launch(name, deployment, revision, [])
        gpus = self.gpus.choose(name, count or 1, _listed_gpus(self.engine) or None)
        try:
            self._launch(name, deployment, revision, gpus)
        except BackendError as error:
            if not re.search("gpu|nvidia|device", str(error).replace(name, ""), re.IGNORECASE):
                raise
            asked, holders = f"Docker would not give it GPU {', '.join(gpus)}", self.gpus.holders(name)
            if holders:
                asked += f", so there may be more runners than GPUs ({holders})"
            raise BackendError(f"{asked}; {ON_THE_CPU}. {error}") from None

    def _launch(self, name: str, deployment: Deployment, revision: str, gpus: Sequence[str]) -> None:
        is_runner, limits = deployment.type == keys.RUNNER, deployment.limits
        # One's own agent may run git and MCP servers, and its files must outlive a container.
        is_own = deployment.type not in POOLS
        memory = limits.memory or (self.engine["MemTotal"] * 3 // 4 if is_runner else (512 if is_own else 256) << 20)
        cpus = min(limits.cpus or (self.engine["NCPU"] if is_runner else 1), self.engine["NCPU"])
        # A runner builds kernels in its workspace and loads them from there.
        workspace = "exec,size=2g" if is_runner else "noexec,size=64m"
        volumes = [f"{self.stack}-data-{deployment.type}:{DATA}"] if is_own else []
        if self.agent_settings.uses_folders and not is_runner:
            volumes.append(f"{self.stack}_folders:{FOLDERS}")
        confinement = self.api.create_host_config(
            read_only=True,
            tmpfs={"/workspace": f"{workspace},nosuid,nodev,mode=1777"},
            ipc_mode="none",  # No writable /dev/shm.
            cap_drop=["ALL"],
            security_opt=["no-new-privileges"],
            mem_limit=memory,
            memswap_limit=memory,
            nano_cpus=int(cpus * 1e9),
            pids_limit=limits.pids or (max(1024, 32 * self.engine["NCPU"]) if is_runner else 1024 if is_own else 256),
            binds=volumes or None,
            init=True,
            network_mode=f"{self.stack}_bus",
            device_requests=[_request(self.engine, gpus)] if gpus else None,
            log_config={"Type": "json-file", "Config": {"max-size": "10m"}},
        )
        with _translated():
            container = self.api.create_container(
                self._image(deployment),
                ["python", *arguments(name, deployment)],
                name=f"{self.stack}-{name}",
                user=USER,
                working_dir=DATA if is_own else None,
                environment=self._environment(deployment),
                labels={STACK: self.stack, REPLICA: name, REVISION: revision, GPUS: " ".join(gpus)},
                host_config=confinement,
                use_config_proxy=False,
            )["Id"]
            try:
                if not is_runner:
                    self.api.connect_container_to_network(container, f"{self.stack}_egress")
                self.api.start(container)
            except APIError:
                self.api.remove_container(container, force=True)
                raise
        self.gpus.assign(name, list(gpus))

    def drain(self, found: Found) -> None:
        with _translated(), contextlib.suppress(APIError):  # It may have just exited.
            self.api.kill(found.handle, "SIGTERM")

    def remove(self, found: Found) -> None:
        with _translated(), contextlib.suppress(NotFound):
            self.api.remove_container(found.handle, force=True, v=True)

    def explain(self, found: Found) -> str:
        with _translated():
            state = self.api.inspect_container(found.handle)["State"]
        # The flag is also set when the kernel killed only a child, which a runner survives.
        is_oom = state["OOMKilled"] and state["ExitCode"] == KILLED
        return OUT_OF_MEMORY if is_oom else exit_cause(state["ExitCode"], self.output(found))

    def output(self, found: Found) -> str:
        with _translated():
            return str(self.api.logs(found.handle, tail=TAIL_LINES).decode(errors="replace").rstrip())

    def _image(self, deployment: Deployment) -> str:
        return f"{self.stack}-runner" if deployment.type == keys.RUNNER else f"{self.stack}-agent"

    def _environment(self, deployment: Deployment) -> dict[str, str]:
        environment = {REDIS_URL: self.urls.of(deployment.type)}
        if deployment.type != keys.RUNNER:
            proxies = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"), PROXY)
            given = self.agent_settings
            own = {} if deployment.type in POOLS else given.for_own_agents | {"FUSEWRIGHT_HOME": f"{DATA}/home"}
            return own | environment | proxies | given.for_agents
        # More threads than its share of the processor would be throttled in the middle of a timing.
        cpus = deployment.limits.cpus
        threads = {"OMP_NUM_THREADS": str(min(max(int(cpus), 1), self.engine["NCPU"]))} if cpus else {}
        return environment | threads | {"FUSEWRIGHT_DISPOSABLE": "1"}


def has_gpus(engine: dict[str, Any]) -> bool:
    """NVIDIA's toolkit shows up as a runtime, or on newer engines as CDI devices."""
    return "nvidia" in (engine.get("Runtimes") or {}) or bool(_listed_gpus(engine))


def _listed_gpus(engine: dict[str, Any]) -> list[str]:
    """Returns the GPUs' numbers. CDI also lists each by its UUID, and one device named `all`."""
    devices = (device.get("ID", "") for device in engine.get("DiscoveredDevices") or ())
    names = {device.removeprefix(CDI_GPU) for device in devices if device.startswith(CDI_GPU)}
    numbers = sorted(filter(str.isdigit, names), key=int)
    return numbers or sorted(names - {"all"}) or sorted(names)


def _request(engine: dict[str, Any], gpus: Sequence[str]) -> DeviceRequest:
    """Asks for GPUs by id, since a `count` of N would give every container the first N."""
    if "nvidia" not in (engine.get("Runtimes") or {}) and _listed_gpus(engine):
        return DeviceRequest(driver="cdi", device_ids=[CDI_GPU + gpu for gpu in gpus])
    return DeviceRequest(device_ids=list(gpus), capabilities=[["gpu"]])
