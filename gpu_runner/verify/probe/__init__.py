"""Builds this folder's C++ against the installed torch, once. Only children load it."""

import fcntl
import hashlib
import os
import shlex
import subprocess
from pathlib import Path

import torch

from agent_runtime.errors import UndecidedError

_SOURCES = ("probe.cpp", "pool.cpp")
_DIGEST_BYTES = 32


def torch_build() -> tuple[str, int, str]:
    """Returns where this process's torch is, its C++ ABI, and its version."""
    version = f"{torch.__version__} {torch.version.git_version}"
    return str(Path(torch.__file__).parent), int(torch.compiled_with_cxx11_abi()), version


def build_probe(compiler: str, folder: str, against: tuple[str, int, str] | None = None) -> str:
    """Returns the library's path. `against` is another Python's `torch_build()`."""
    place, abi, version = against or torch_build()
    home = Path(place)
    command = [*shlex.split(compiler), "-std=c++20", "-O1", "-shared", "-fPIC", "-w", f"-I{home / 'include'}"]
    command += [f"-D_GLIBCXX_USE_CXX11_ABI={abi}", "-x", "c++", "-"]
    command += [f"-L{home / 'lib'}", f"-Wl,-rpath,{home / 'lib'}", "-ltorch_cpu", "-lc10"]
    source = b"\n".join(Path(__file__).with_name(name).read_bytes() for name in _SOURCES)
    key = hashlib.sha256(repr((source, command, version)).encode()).hexdigest()
    library, partial = Path(folder, f"{key[:32]}.so"), Path(folder, "partial.so")
    with open(os.path.join(folder, "lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not _is_whole(library, key):
            try:
                done = subprocess.run([*command, "-o", partial], input=source, capture_output=True, timeout=300)
                lines = done.stderr.decode(errors="replace").splitlines() or [f"exit status {done.returncode}"]
                failure = done.returncode and next((line for line in lines if "error" in line), lines[0])
            except (OSError, subprocess.TimeoutExpired) as error:
                failure = str(error)
            if failure and "No space left" in failure:
                raise UndecidedError(f"cannot be decided: the disk is full, so nothing can be built in {folder}")
            if failure:
                raise UndecidedError(
                    f"cannot be decided: watching a kernel takes a C++20 compiler, and `{compiler}` failed "
                    f"({failure}). Install g++ 10 or later, or point CXX at one."
                )
            content = partial.read_bytes()
            partial.write_bytes(content + _digest(content, key))
            partial.replace(library)
    return str(library)


def _is_whole(library: Path, key: str) -> bool:
    """Checks the digest at the library's end, which the loader ignores. Loading half a library kills the process."""
    try:
        content = library.read_bytes()
    except OSError:
        return False
    return _digest(content[:-_DIGEST_BYTES], key) == content[-_DIGEST_BYTES:]


def _digest(content: bytes, key: str) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()
