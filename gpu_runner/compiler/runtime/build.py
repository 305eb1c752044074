"""How a generated kernel compiles itself. Everything below the imports is copied into kernel.py."""

import contextlib
import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile

import torch


def _build(source: str) -> ctypes.CDLL:
    """Compile once per source, compiler command and instruction set, and share the result between processes."""
    isa = {"AVX512": ["-march=skylake-avx512"], "AVX2": ["-march=haswell"]}
    command = [*shlex.split(os.environ.get("CXX") or "c++"), *isa.get(torch.backends.cpu.get_cpu_capability(), [])]
    command += ["-std=c++17", "-O2", "-fopenmp", "-ffp-contract=off", "-fno-math-errno", "-fwrapv", "-Wno-psabi"]
    key = hashlib.sha256(repr((source, command, platform.machine(), platform.libc_ver())).encode()).hexdigest()
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    cache = os.path.join(os.environ.get("FUSEWRIGHT_CACHE") or os.path.join(home, "fusewright"), key[:32])
    cached = os.path.join(cache, "kernel.so")
    # Loading half a library kills the process, so the file ends in a digest of the rest, which the loader ignores.
    with contextlib.suppress(OSError), open(cached, "rb") as file:
        content = file.read()
        if hashlib.sha256(key.encode() + content[:-32]).digest() == content[-32:]:
            return ctypes.CDLL(cached)
    with tempfile.TemporaryDirectory() as folder:
        built = os.path.join(folder, "kernel.so")
        command += ["-shared", "-fPIC", "-x", "c++", "-", "-o", built]
        try:
            done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
        except OSError as error:
            raise RuntimeError(
                f"this kernel needs a C++ compiler with OpenMP; install g++ or set CXX: {error}"
            ) from None
        if done.returncode:
            raise RuntimeError(f"{command[0]} could not compile the kernel:\n{done.stderr}")
        with contextlib.suppress(OSError), open(built, "rb") as file:  # The cache may be full or read-only.
            content = file.read()
            os.makedirs(cache, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=cache) as nearby:
                with open(os.path.join(nearby, "kernel.so"), "wb") as sealed:
                    sealed.write(content + hashlib.sha256(key.encode() + content).digest())
                os.replace(sealed.name, cached)  # Atomic: no process sees half a file.
            return ctypes.CDLL(cached)
        return ctypes.CDLL(built)
