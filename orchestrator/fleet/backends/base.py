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
    name: str
    handle: str
    revision: str
    running: bool
    is_settled: bool = True
    """Like the two below, it comes from a backend that supervises: whether the revision is the one that runs."""
    restarts: int = 0
    trouble: str = ""


class Backend(Protocol):
    supervises: bool
    """It restarts a replica that has died or is stuck, and `launch` changes one that exists."""

    def list(self) -> dict[str, Found]: ...

    def fingerprint(self, deployment: Deployment) -> str:
        """Changes when a replica launched now would differ from an earlier one of the same spec."""

    def launch(self, name: str, deployment: Deployment, revision: str) -> None: ...

    def drain(self, found: Found) -> None:
        """Ask it to finish its work and exit."""

    def remove(self, found: Found) -> None:
        """Kill it if need be, and leave nothing of it."""

    def explain(self, found: Found) -> str:
        """Why it ended."""


@runtime_checkable
class KeepsOutput(Protocol):
    """A backend from which a replica's last output can be read before the replica is removed."""

    def output(self, found: Found) -> str: ...


def remove_all(backend: Backend) -> None:
    """With no draining: what they had in hand is delivered again on the next start."""
    for found in backend.list().values():
        show_life()
        backend.remove(found)


def arguments(name: str, deployment: Deployment) -> list[str]:
    """For Python."""
    place = f"--team={deployment.team}" if deployment.team else "--standalone"
    if deployment.type == keys.RUNNER:
        return ["-P", "-m", "gpu_runner.service.serve", name]
    return [
        "-P",
        "-m",
        "agent_runtime.service.serve",
        name,
        deployment.type,
        f"--concurrency={deployment.concurrency}",
        place,
        *([f"--most-threads={deployment.limits.pids}"] if deployment.limits.pids else []),
    ]
