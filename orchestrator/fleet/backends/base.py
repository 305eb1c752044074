"""What a backend provides. It sees, and so can touch, only what its own stack launched."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from agent_runtime.bus import keys
from agent_runtime.process import show_life
from orchestrator.fleet.spec import Deployment


class BackendError(Exception):
    """The backend could not do it. The text says why."""


@dataclass(frozen=True)
class Found:
    """A replica as its backend finds it."""

    name: str
    handle: str
    revision: str
    running: bool
    is_settled: bool = True
    """Whether `revision` is the one that runs. Only a backend that supervises sets this and the two below."""
    restarts: int = 0
    trouble: str = ""


class Backend(Protocol):
    supervises: bool
    """Whether the backend itself restarts a dead or stuck replica. Its `launch` then updates one that exists."""

    def list(self) -> dict[str, Found]: ...

    def fingerprint(self, deployment: Deployment) -> str:
        """Returns text that changes when a replica launched now would differ from an earlier one of the same spec."""

    def launch(self, name: str, deployment: Deployment, revision: str) -> None: ...

    def drain(self, found: Found) -> None:
        """Asks the replica to finish its work and exit."""

    def remove(self, found: Found) -> None:
        """Kills the replica if need be, and leaves nothing of it."""

    def explain(self, found: Found) -> str:
        """Returns why the replica ended."""


@runtime_checkable
class KeepsOutput(Protocol):
    """A backend from which a replica's last output can be read before the replica is removed."""

    def output(self, found: Found) -> str: ...


def remove_all(backend: Backend) -> None:
    """Removes every replica without draining. Their unfinished messages are delivered again on the next start."""
    for found in backend.list().values():
        show_life()
        backend.remove(found)


def arguments(name: str, deployment: Deployment) -> list[str]:
    """Returns the arguments to `python` that start the replica."""
    place = f"--team={deployment.team}" if deployment.team else "--standalone"
    if deployment.type == keys.RUNNER:
        return ["-P", "-m", "gpu_runner.service.serve", name]
    options = [f"--concurrency={deployment.concurrency}", place]
    if deployment.limits.pids:
        options.append(f"--most-threads={deployment.limits.pids}")
    return ["-P", "-m", "agent_runtime.service.serve", name, deployment.type, *options]
