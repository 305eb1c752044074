"""The files that Python, torch and the compilers need. A child can open these and its scratch folder, and no others."""

import glob
import importlib.util
import os
import shlex
import shutil
import site
import sys
from pathlib import Path

from gpu_runner.settings import Settings

_PROGRAMS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store", "/opt/rocm", "/opt/rh", "/opt/intel")
_CONFIGURATION = ("alternatives", "ld.so.cache", "ld.so.conf", "ld.so.conf.d", "localtime", "os-release", "passwd")
_DRIVERS = ("ascend_install.info", "hdcBasic.cfg")
_HARDWARE = ("cpuinfo", "meminfo", "stat", "version", "devices", "filesystems", "modules", "driver", "sys")
_ACCELERATORS = ("nvidia*", "kfd", "dri", "dxg", "davinci*", "devmm_svm", "hisi_hdc")
_DEVICES = ("null", "zero", "full", "random", "urandom", *_ACCELERATORS)
_PACKAGES = ("gpu_runner", "agent_runtime", "torch", "triton", "numpy")


def of_python() -> list[str]:
    """Returns this Python's own files. Being on `sys.path` is not enough, as a project folder may hold keys."""
    python = [os.path.join(prefix, part) for prefix in (sys.prefix, sys.base_prefix) for part in ("bin", "include")]
    python += [*glob.glob(f"{sys.prefix}/lib*"), *glob.glob(f"{sys.base_prefix}/lib*"), f"{sys.prefix}/pyvenv.cfg"]
    python += [*site.getsitepackages(), site.getusersitepackages()]
    for name in _PACKAGES:
        spec = importlib.util.find_spec(name)
        python += spec.submodule_search_locations or [] if spec else []
    return python + [path for path in sys.path if path and glob.glob(os.path.join(glob.escape(path), "*.dist-info"))]


def readable(settings: Settings) -> list[str]:
    return [
        *_PROGRAMS,
        *(f"/etc/{name}" for name in (*_CONFIGURATION, *_DRIVERS)),
        *(f"/proc/{name}" for name in _HARDWARE),
        "/sys",
        *(path for tool in (*shlex.split(settings.compiler)[:2], "cc", "g++", "nvcc") for path in _installation(tool)),
        *settings.readable,
    ]


def writable() -> list[str]:
    """Returns the devices that a child may write to, and /proc/self, through which CUDA names its threads."""
    return ["/proc/self", *(path for name in _DEVICES for path in glob.glob(f"/dev/{name}"))]


def _installation(tool: str) -> list[str]:
    """Returns a compiler's prefix, for its headers and libraries; or just the program, if that is somebody's home."""
    if not (found := shutil.which(tool)):
        return []
    program = Path(found).resolve()
    prefix = program.parent.parent
    is_toolchain = program.parent.name == "bin" and (prefix / "include").is_dir()
    is_personal = Path.home().is_relative_to(prefix) or prefix == Path.home() / ".local"
    return [str(prefix if is_toolchain and not is_personal else program)]
