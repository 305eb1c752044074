"""Precompiles torch's headers, which cuts the time to compile a file of host code from 25 s to 5.

The supervisor builds them, from this package's text alone, in a folder that children can only read. So no kernel can
change what the next one is built with.
"""

import contextlib
import fcntl
import hashlib
import shlex
import shutil
import subprocess
import sysconfig
import time
from functools import cache
from pathlib import Path

import torch

from gpu_runner.settings import Variables

INCLUDE = Path(__file__).with_name("include")
_HEADER = "torch_api.h"
_LEAST_FREE_BYTES = 2_000_000_000
"""They take about 550 MB."""
_UNUSED_S = 7 * 24 * 3600
_LIMIT_S = 600


def torch_flags() -> list[str]:
    include = Path(torch.__file__).with_name("include")
    folders = (include, include / "torch/csrc/api/include", sysconfig.get_path("include", scheme="posix_prefix"))
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    flags = ["-std=c++20", "-w", "-DTORCH_API_INCLUDE_EXTENSION_H", abi]
    return flags + [flag for folder in folders for flag in ("-isystem", str(folder))]


def host_compiler() -> list[str]:
    """Returns the command for host code. -O0 is quickest, and inlines nothing that the runtime replaces."""
    return [*shlex.split(Variables.read().compiler), "-fPIC", "-O0", *torch_flags()]


def share(lasting: str, builds: str) -> None:
    """Precompiles the headers in `lasting`, once, and links them into a job's `builds`. Without them it is slower."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        folder = Path(lasting, _name())
        with open(Path(lasting, "headers.lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not _is_whole(folder):
                _precompile(folder)
            folder.touch()
        Path(builds, folder.name).symlink_to(folder)


def header_in(builds: Path) -> Path:
    """Returns the header to include first, which has its precompiled form beside it if that was shared."""
    shared = builds / _name() / _HEADER
    return shared if shared.exists() else INCLUDE / _HEADER


@cache
def _name() -> str:
    command = host_compiler()
    version = subprocess.run([*command, "--version"], capture_output=True, timeout=60).stdout
    built_from = (command, version, torch.__version__, torch.version.git_version, (INCLUDE / _HEADER).read_text())
    return f"headers-{hashlib.sha256(repr(built_from).encode()).hexdigest()[:32]}"


def _is_whole(folder: Path) -> bool:
    try:
        return int((folder / "size").read_text()) == (folder / f"{_HEADER}.gch").stat().st_size
    except (OSError, ValueError):
        return False


def _precompile(folder: Path) -> None:
    for other in folder.parent.glob("headers-*"):
        if other == folder or other.stat().st_mtime < time.time() - _UNUSED_S:
            shutil.rmtree(other)
    if shutil.disk_usage(folder.parent).free < _LEAST_FREE_BYTES:
        raise OSError("there is no room for precompiled headers")
    folder.mkdir()
    header, built = shutil.copy(INCLUDE / _HEADER, folder), folder / f"{_HEADER}.gch"
    command = [*host_compiler(), "-x", "c++-header", header, "-o", str(built)]
    subprocess.run(command, capture_output=True, check=True, timeout=_LIMIT_S)
    (folder / "size").write_text(str(built.stat().st_size))
