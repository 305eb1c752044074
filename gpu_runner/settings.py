"""The one place where the runner reads its environment."""

import os
import platform
import shutil
import tempfile
from dataclasses import dataclass

import psutil

from agent_runtime.errors import InputError
from agent_runtime.units import parse_bytes


@dataclass(frozen=True)
class Settings:
    compiler: str
    memory_bytes: int
    """The most that one child process may use."""

    @staticmethod
    def from_environment() -> "Settings":
        given = os.environ.get("FUSEWRIGHT_MEMORY")
        try:
            memory = parse_bytes(given) if given else int(_available_bytes() * 0.8)
        except InputError as error:
            raise InputError(f"FUSEWRIGHT_MEMORY: {error}") from None
        return Settings(compiler=os.environ.get("CXX") or "c++", memory_bytes=memory)


def _available_bytes() -> int:
    limits = [int(psutil.virtual_memory().available)]
    # A container's limit does not show in the machine's figures.
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        try:
            with open(path) as file:
                limits.append(int(file.read()))
        except (OSError, ValueError):
            continue
    return min(limits)


def child_environment() -> dict[str, str]:
    return {
        **os.environ,
        "FUSEWRIGHT_STRICT": "1",
        # Asking CUDA itself whether it is there would make it unusable in every forked child.
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }


def host_name() -> str:
    """The same in every container on one machine, unless they are given different GPUs."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            host = file.read().strip()
    except OSError:
        host = platform.node()
    return host + os.environ.get("CUDA_VISIBLE_DEVICES", "")


def workspace_is_spent() -> bool:
    """A container's caches only grow, and the simplest way to empty them is to replace it."""
    usage = shutil.disk_usage(tempfile.gettempdir())
    return bool(os.environ.get("FUSEWRIGHT_DISPOSABLE")) and usage.used > 0.75 * usage.total
