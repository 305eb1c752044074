"""Gives each runner GPUs of its own, and its replacement the same ones."""

import re
import shutil
import subprocess
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from agent_runtime.units import counted
from orchestrator.fleet.backends.base import BackendError
from orchestrator.settings import visible_gpus

ON_THE_CPU = "set its `limits` to {gpus: 0} to run it on the CPU"


class GpuAssignments:
    def __init__(self, wanted: Callable[[], Collection[str]] | None = None) -> None:
        """`wanted` names the replicas that should be running. Their GPUs stay reserved across a restart."""
        self._wanted = wanted
        self._assigned: dict[str, list[str]] = {}
        self._existing: set[str] = set()

    def observe(self, existing: dict[str, list[str]]) -> None:
        """Takes the GPUs of each replica that exists, which is how a new reconciler learns of them."""
        self._assigned |= existing
        self._existing = set(existing)

    def choose(self, name: str, count: int, present: Sequence[str] | None) -> list[str]:
        """With `present` unknown, GPUs are handed out by number, and the engine refuses one that is not there."""
        others = self._held_by_others(name)
        candidates = [str(k) for k in range(len(others) + count)] if present is None else present
        own = [gpu for gpu in self._assigned.get(name, ()) if present is None or gpu in present]
        free = [gpu for gpu in dict.fromkeys([*own, *candidates]) if gpu not in others]
        if len(free) >= count:
            return free[:count]
        if not others:
            raise BackendError(f"it needs {counted(count, 'GPU')}, and this machine has {len(free)}; {ON_THE_CPU}")
        raise BackendError(
            f"there are more runners than GPUs: it needs {count}, and {len(free)} of {len(candidates)} are free "
            f"({self.holders(name)}); scale the runners down, or {ON_THE_CPU}"
        )

    def assign(self, name: str, gpus: list[str]) -> None:
        """Records the GPUs of a replica that has started."""
        self._assigned = {other: [gpu for gpu in held if gpu not in gpus] for other, held in self._assigned.items()}
        self._assigned[name] = gpus
        self._existing.add(name)

    def holders(self, name: str) -> str:
        """Describes which other replicas hold which GPUs."""
        return ", ".join(f"{holder} has {gpu[:12]}" for gpu, holder in self._held_by_others(name).items())

    def _held_by_others(self, name: str) -> dict[str, str]:
        holding = {*self._existing, *(self._wanted() if self._wanted else self._assigned)} - {name}
        return {gpu: other for other in sorted(holding) for gpu in self._assigned.get(other, ())}


def local_gpus() -> list[str]:
    """Returns this machine's GPUs by id, since CUDA and nvidia-smi number them differently."""
    if (visible := visible_gpus()) is not None:
        return visible
    if not (program := shutil.which("nvidia-smi")):
        return []
    try:
        done = subprocess.run([program, "-L"], capture_output=True, text=True, errors="replace", timeout=20)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BackendError(f"nvidia-smi failed: {error}; {ON_THE_CPU}") from None
    found = re.findall(r"^GPU \d+:.*\(UUID: (GPU-[\w-]+)\)", done.stdout, re.MULTILINE)
    # The program alone proves nothing: many images have it and no GPU.
    if done.returncode and not found and any(Path("/dev").glob("nvidia[0-9]*")):
        raise BackendError(f"nvidia-smi failed: {(done.stdout + done.stderr).strip()[:200]}; {ON_THE_CPU}")
    return found
