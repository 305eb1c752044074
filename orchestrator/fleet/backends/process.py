"""Replicas as local processes. A record on disk says which are ours; nothing confines them."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from agent_runtime.bus import keys
from agent_runtime.bus.room import full_disk
from agent_runtime.process import REDIS_URL
from agent_runtime.version import VERSION
from orchestrator.fleet.backends.base import BackendError, Found, arguments
from orchestrator.fleet.backends.exits import OUT_OF_MEMORY, LogFile, OomKills, exit_cause
from orchestrator.fleet.backends.gpus import GpuAssignments, local_gpus
from orchestrator.fleet.spec import Deployment
from orchestrator.settings import VISIBLE_GPUS, ReplicaUrls, inherited_environment


class ProcessBackend:
    supervises = False

    def __init__(self, data: Path, urls: ReplicaUrls, gpus: GpuAssignments | None = None) -> None:
        self.gpus, self._oom_kills = gpus or GpuAssignments(), OomKills()
        self.folder, self.urls = data / "replicas", urls
        self.folder.mkdir(parents=True, exist_ok=True)
        self._children: dict[str, subprocess.Popen[bytes]] = {}

    def list(self) -> dict[str, Found]:
        found, assigned = {}, {}
        self._oom_kills.look()
        for path in self.folder.glob("*.json"):
            pid, born, revision, *assigned[path.stem] = json.loads(path.read_text())
            self._log(path.stem).trim()
            handle = f"{pid} {born}"
            found[path.stem] = Found(path.stem, handle, revision, _process(handle) is not None)
        self.gpus.observe(assigned)
        return found

    def fingerprint(self, deployment: Deployment) -> str:
        return f"{VERSION} {sys.executable} {self.urls.of(deployment.type)}"

    def launch(self, name: str, deployment: Deployment, revision: str) -> None:
        is_runner, limits = deployment.type == keys.RUNNER, deployment.limits
        environment = inherited_environment(with_keys=not is_runner) | {REDIS_URL: self.urls.of(deployment.type)}
        if is_runner:  # The collector's headers hold its key, and a runner sends no spans.
            environment = {key: value for key, value in environment.items() if not key.startswith("OTEL_")}
        if is_runner and limits.memory:
            environment["FUSEWRIGHT_MEMORY"] = str(limits.memory)
        if is_runner and limits.cpus:
            environment["OMP_NUM_THREADS"] = str(max(int(limits.cpus), 1))
        gpus: list[str] = []
        if is_runner and limits.gpus == 0:
            environment[VISIBLE_GPUS] = ""
        elif is_runner and ((present := local_gpus()) or limits.gpus):
            gpus = self.gpus.choose(name, limits.gpus or 1, present)
            environment[VISIBLE_GPUS] = ",".join(gpus)

        def record() -> None:
            """The child writes its own record, so that no replica is unrecorded even if the reconciler dies now."""
            staged = self.folder / f"{name}.new"
            staged.write_text(json.dumps([os.getpid(), _birth(os.getpid()), revision, *gpus]))
            staged.replace(self.folder / f"{name}.json")

        try:
            with self._log(name).open() as log:
                self._children[name] = subprocess.Popen(
                    [sys.executable, *arguments(name, deployment)],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env=environment,
                    start_new_session=True,
                    preexec_fn=record,
                )
        except (OSError, subprocess.SubprocessError) as error:
            raise BackendError(full_disk(self.folder) or str(error)) from None
        self.gpus.assign(name, gpus)

    def drain(self, found: Found) -> None:
        _signal(found, signal.SIGTERM)

    def remove(self, found: Found) -> None:
        _signal(found, signal.SIGKILL)
        if child := self._children.pop(found.name, None):
            child.wait()
        (self.folder / f"{found.name}.json").unlink(missing_ok=True)

    def explain(self, found: Found) -> str:
        status = child.wait() if (child := self._children.get(found.name)) else None
        return OUT_OF_MEMORY if self._oom_kills.explains(status) else exit_cause(status, self.output(found))

    def output(self, found: Found) -> str:
        return self._log(found.name).tail()

    def _log(self, name: str) -> LogFile:
        return LogFile(self.folder / f"{name}.log")


def _birth(pid: int) -> str:
    """Returns the boot and the clock tick on which the process started. With its pid, they identify it for good."""
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}/{ticks}"


def _process(handle: str) -> psutil.Process | None:
    pid, born = handle.split()
    with contextlib.suppress(psutil.Error, OSError):
        if _birth(int(pid)) == born and (process := psutil.Process(int(pid))).status() != psutil.STATUS_ZOMBIE:
            return process
    return None


def _signal(found: Found, number: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        if process := _process(found.handle):
            process.send_signal(number)
