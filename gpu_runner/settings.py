"""The one place where the runner reads its environment."""

import importlib.metadata
import os
import platform
import re
import shutil
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field

import psutil

from agent_runtime.errors import InputError
from agent_runtime.units import parse_bytes

_FOR_TOOLCHAINS = re.compile(
    r"PATH|HOME|USER|LANG|TZ|TMPDIR|CC|CXX|CPATH|MAX_JOBS|SDKROOT|VIRTUAL_ENV|CONDA_PREFIX|\w*(LIBRARY|INCLUDE)_PATH"
    r"|(LC|OMP|MKL|OPENBLAS|ONEDNN|ATEN|CUDA|CUBLAS|CUDNN|NVIDIA|HIP|ROCM|ROCR|HSA|TORCH|PYTORCH|TRITON)_\w+|PYTHON\w+"
    r"|(ASCEND|NVCC|MS)_\w+"
)
# Binding threads would leave every child on the one core that its parent was bound to.
_NEVER = re.compile(r".*(KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL).*|OMP_(PROC_BIND|PLACES)|TRITON_(INTERPRET|\w+_DIR)")
_TOOLKIT_HOMES = ("CUDA_HOME", "CUDA_PATH", "ASCEND_HOME_PATH")
_INTERPRETER = "FUSEWRIGHT_PYTHON_"


@dataclass(frozen=True)
class Settings:
    compiler: str
    memory_bytes: int
    """The most that one child process may use."""
    cache: str
    readable: tuple[str, ...] = ()
    """What children may read beyond the usual places of Python and the compilers."""
    confine: bool = True
    trusted: bool = False
    """Whether children will run only the caller's own code and the generator's, which need no confinement."""
    disposable: bool = False
    """Whether this is a container that the stack made for one runner."""
    workspace: str | None = None
    """The scratch volume of such a container, if it outlives the container."""
    workspace_bytes: int | None = None
    """That volume's limit, if its file system does not show it."""
    interpreters: Mapping[str, str] = field(default_factory=dict)
    """By the variable that names it, the Python of each toolchain that cannot share ours."""

    @staticmethod
    def from_environment() -> "Settings":
        caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        lists = ("FUSEWRIGHT_READABLE", "LD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH", *_TOOLKIT_HOMES)
        paths = [path for name in lists for path in os.environ.get(name, "").split(os.pathsep) if path]
        return Settings(
            compiler=os.environ.get("CXX") or "c++",
            memory_bytes=_size("FUSEWRIGHT_MEMORY") or int(_available_bytes() * 0.8),
            cache=os.path.abspath(os.environ.get("FUSEWRIGHT_CACHE") or os.path.join(caches, "fusewright")),
            readable=tuple(os.path.abspath(os.path.expanduser(path)) for path in paths),
            confine=os.environ.get("FUSEWRIGHT_CONFINE") != "0",
            disposable=bool(os.environ.get("FUSEWRIGHT_DISPOSABLE")),
            workspace=os.environ.get("FUSEWRIGHT_WORKSPACE"),
            workspace_bytes=_size("FUSEWRIGHT_WORKSPACE_SIZE"),
            interpreters={k: v for k, v in os.environ.items() if k.startswith(_INTERPRETER) and v.strip()},
        )

    def interpreter(self, toolchain: str) -> str | None:
        """The setting may be a program, or the folder of an environment."""
        if not (given := self.interpreters.get(variable := interpreter_variable(toolchain))):
            return None
        path = os.path.expanduser(given.strip())
        if not (found := shutil.which(os.path.join(path, "bin", "python") if os.path.isdir(path) else path)):
            raise InputError(f"{variable} is {given!r}, which is neither a Python nor an environment's folder")
        return os.path.abspath(found)  # Not resolved: an environment's Python is a link to the system's.


def interpreter_variable(toolchain: str) -> str:
    return _INTERPRETER + toolchain.upper().replace("-", "_")


def _size(variable: str) -> int | None:
    try:
        return parse_bytes(given) if (given := os.environ.get(variable)) else None
    except InputError as error:
        raise InputError(f"{variable}: {error}") from None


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


def child_environment(own_python: bool = True) -> dict[str, str]:
    """Only what toolchains read, and the names in FUSEWRIGHT_PASS_ENV: any other variable may be a secret."""
    asked = os.environ.get("FUSEWRIGHT_PASS_ENV", "").replace(",", " ").split()
    return {
        **{
            k: v
            for k, v in os.environ.items()
            if k in asked or (_FOR_TOOLCHAINS.fullmatch(k) and not _NEVER.fullmatch(k))
            if own_python or k not in ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV")
        },
        "USER": os.environ.get("USER", "fusewright"),
        "FUSEWRIGHT_STRICT": "1",
        # Asking CUDA itself whether it is there would make it unusable in every forked child.
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }


def settle_in(folder: str, cache: str) -> None:
    """Point everything in a child that writes files at the two folders where it may."""
    os.chdir(folder)
    tempfile.tempdir = folder
    os.environ.update(
        HOME=folder,
        # For the ninja that load_inline runs, which is beside this Python whether or not its environment is active.
        PATH=os.pathsep.join([os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)]),
        TMPDIR=folder,
        FUSEWRIGHT_CACHE=cache,
        TRITON_CACHE_DIR=os.path.join(cache, "triton"),
        TORCHINDUCTOR_CACHE_DIR=os.path.join(cache, "inductor"),
        TORCH_EXTENSIONS_DIR=os.path.join(cache, "extensions"),
    )
    redirect_inductor_headers()


def redirect_inductor_headers() -> None:
    """Inductor chooses their folder when it is imported, and not by its own cache's setting."""
    cache = os.environ["FUSEWRIGHT_CACHE"]
    if inductor := sys.modules.get("torch._inductor.codecache"):
        vars(inductor).update(_HEADER_DIR=f"{cache}/headers", _HEADER_LOCK_DIR=f"{cache}/headers/locks")


def interpret_triton(always: bool) -> None:
    """Triton decides how its own helpers run when it is imported, so a change of mind makes it import again."""
    if os.environ.get("TRITON_INTERPRET") != (wanted := str(int(always))):
        os.environ["TRITON_INTERPRET"] = wanted
        for name in [n for n in sys.modules if n.partition(".")[0] == "triton" and not n.startswith("triton._C")]:
            del sys.modules[name]


def threads_may_spin() -> bool:
    return os.environ.get("OMP_WAIT_POLICY", "").lower() == "active"


def host_name() -> str:
    """The same in every container on one machine."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return file.read().strip()
    except OSError:
        return platform.node()


def visible_devices() -> str:
    return os.environ.get("CUDA_VISIBLE_DEVICES", "")


def timing_conditions() -> tuple[object, ...]:
    """What a stored time depends on besides the code. It outlasts a reboot."""
    variables = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "ATEN_CPU_CAPABILITY", "CUDA_VISIBLE_DEVICES", "CXX")
    versions = [found.version for found in importlib.metadata.distributions(name="torch")]
    return platform.node(), len(os.sched_getaffinity(0)), versions, *map(os.environ.get, variables)
