"""The one place where the runner reads its environment."""

import contextlib
import importlib.metadata
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import psutil
from pydantic import ByteSize, Field

from agent_runtime.environment import Environment
from agent_runtime.errors import InputError
from agent_runtime.units import Size

SHARED_HEADERS = "include"
"""The folder of a child's build cache in which its compiler looks for headers first."""
_TOOLCHAIN_PATHS = ("LD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH", "CUDA_HOME", "CUDA_PATH", "ASCEND_HOME_PATH")
_INTERPRETER = "FUSEWRIGHT_PYTHON_"


class Variables(Environment):
    """The runner's variables as the user wrote them. `Settings` holds what they come to on this machine."""

    compiler: str = Field("c++", validation_alias="CXX")
    cache_home: str = Field("", validation_alias="XDG_CACHE_HOME")
    cache: str = ""
    memory: Annotated[ByteSize | None, Size] = None
    readable: str = ""
    pass_env: str = ""
    confine: str = ""
    """Only `0` turns confinement off."""
    child_log: str = ""
    disposable: str = ""
    workspace: str | None = None
    workspace_size: Annotated[ByteSize | None, Size] = None


@dataclass(frozen=True)
class Settings:
    compiler: str
    memory_bytes: int
    """The most that one child process may use."""
    cache: str
    readable: tuple[str, ...] = ()
    """The paths that children may read beyond the usual places of Python and the compilers."""
    confine: bool = True
    child_log: str | None = None
    """A file that gets what children print, and their tracebacks. It is for debugging, and is never evidence."""
    trusted: bool = False
    """Whether children will run only the caller's own code and the generator's, which need no confinement."""
    disposable: bool = False
    """Whether this is a container that the stack made for one runner."""
    workspace: str | None = None
    """The scratch volume of such a container, if it outlives the container."""
    workspace_bytes: int | None = None
    """That volume's limit, if its file system does not show it."""
    interpreters: Mapping[str, str] = field(default_factory=dict)
    """The Python of each toolchain that cannot share ours, by the variable that names it."""

    @staticmethod
    def from_environment() -> "Settings":
        given = Variables.read()
        caches = given.cache_home or os.path.expanduser("~/.cache")
        paths = os.pathsep.join([given.readable, *(os.environ.get(name, "") for name in _TOOLCHAIN_PATHS)])
        return Settings(
            compiler=given.compiler,
            memory_bytes=int(given.memory or _available_bytes() * 0.8),
            cache=os.path.abspath(given.cache or os.path.join(caches, "fusewright")),
            readable=tuple(os.path.abspath(os.path.expanduser(path)) for path in paths.split(os.pathsep) if path),
            confine=given.confine != "0",
            child_log=os.path.abspath(os.path.expanduser(given.child_log)) if given.child_log else None,
            disposable=bool(given.disposable),
            workspace=given.workspace,
            workspace_bytes=given.workspace_size,
            interpreters={k: v for k, v in os.environ.items() if k.startswith(_INTERPRETER) and v.strip()},
        )

    def interpreter(self, toolchain: str) -> str | None:
        """Returns a toolchain's own Python, or None. The variable may name a program or an environment's folder."""
        if not (given := self.interpreters.get(variable := interpreter_variable(toolchain))):
            return None
        path = os.path.expanduser(given.strip())
        if not (found := shutil.which(os.path.join(path, "bin", "python") if os.path.isdir(path) else path)):
            raise InputError(f"{variable} is {given!r}, which is neither a Python nor an environment's folder")
        return os.path.abspath(found)  # Not resolved: an environment's Python is a link to the system's.


def interpreter_variable(toolchain: str) -> str:
    return _INTERPRETER + toolchain.upper().replace("-", "_")


def _available_bytes() -> int:
    limits = [int(psutil.virtual_memory().available)]
    # A container's limit does not show in the machine's figures.
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def settle_in(folder: str, cache: str) -> None:
    """Points everything in a child that writes files at the two folders where it may."""
    os.chdir(folder)
    tempfile.tempdir = folder
    os.environ.update(
        HOME=folder,
        # For the ninja that load_inline runs, which is beside this Python whether or not its environment is active.
        PATH=os.pathsep.join([os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)]),
        TMPDIR=folder,
        CPATH=os.pathsep.join(filter(None, [os.path.join(cache, SHARED_HEADERS), os.environ.get("CPATH")])),
        FUSEWRIGHT_CACHE=cache,
        TRITON_CACHE_DIR=os.path.join(cache, "triton"),
        TORCHINDUCTOR_CACHE_DIR=os.path.join(cache, "inductor"),
        TORCH_EXTENSIONS_DIR=os.path.join(cache, "extensions"),
    )
    redirect_inductor_headers()


def triton_cache() -> str:
    return os.environ["TRITON_CACHE_DIR"]


def redirect_inductor_headers() -> None:
    """Moves Inductor's headers into our cache. It fixes their folder on import, whatever its cache's setting."""
    cache = os.environ["FUSEWRIGHT_CACHE"]
    if inductor := sys.modules.get("torch._inductor.codecache"):
        vars(inductor).update(_HEADER_DIR=f"{cache}/headers", _HEADER_LOCK_DIR=f"{cache}/headers/locks")


def interpret_triton(always: bool) -> None:
    """Turns Triton's interpreter on or off. Triton reads the setting on import, so a change unloads it."""
    if os.environ.get("TRITON_INTERPRET") != (wanted := str(int(always))):
        os.environ["TRITON_INTERPRET"] = wanted
        for name in [n for n in sys.modules if n.partition(".")[0] == "triton" and not n.startswith("triton._C")]:
            del sys.modules[name]


def is_strict() -> bool:
    """Returns whether falling back to PyTorch is an error."""
    return os.environ.get("FUSEWRIGHT_STRICT") == "1"


def threads_may_spin() -> bool:
    return os.environ.get("OMP_WAIT_POLICY", "").lower() == "active"


def host_name() -> str:
    """Returns an id for this machine that is the same in every container on it."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return platform.node()


def visible_devices() -> str:
    return os.environ.get("CUDA_VISIBLE_DEVICES", "")


def timing_conditions() -> tuple[object, ...]:
    """Returns what a stored time depends on besides the code. None of it changes with a reboot."""
    variables = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "ATEN_CPU_CAPABILITY", "CUDA_VISIBLE_DEVICES", "CXX")
    versions = [found.version for found in importlib.metadata.distributions(name="torch")]
    return platform.node(), len(os.sched_getaffinity(0)), versions, *map(os.environ.get, variables)
