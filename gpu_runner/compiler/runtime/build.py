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


def _compiler() -> list[str]:
    isa = {"AVX512": ["-march=skylake-avx512"], "AVX2": ["-march=haswell"]}
    command = [*shlex.split(os.environ.get("CXX") or "c++"), *isa.get(torch.backends.cpu.get_cpu_capability(), [])]
    return [*command, "-std=c++17", "-O2", "-fopenmp", "-ffp-contract=off", "-fno-math-errno", "-fwrapv", "-Wno-psabi"]


def _cached(source: str, name: str) -> tuple[str, bytes, bool]:
    """The place in the cache for what is built from `source`, its key, and whether it is there whole."""
    key = hashlib.sha256(repr((source, _compiler(), platform.machine(), platform.libc_ver())).encode()).hexdigest()
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    path = os.path.join(os.environ.get("FUSEWRIGHT_CACHE") or os.path.join(home, "fusewright"), key[:32], name)
    # Loading half a library kills the process, so the file ends in a digest of the rest, which the loader ignores.
    with contextlib.suppress(OSError), open(path, "rb") as file:
        content = file.read()
        return path, key.encode(), hashlib.sha256(key.encode() + content[:-32]).digest() == content[-32:]
    return path, key.encode(), False


def _compile(source: str, name: str, options: list[str], folder: str) -> str:
    """Compile once per source, compiler command and instruction set, and share the result between processes."""
    cached, key, is_there = _cached(source, name)
    if is_there:
        return cached
    built = os.path.join(folder, key[:32].decode() + name)
    command = [*_compiler(), "-fPIC", *options, "-o", built]
    try:
        done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    except OSError as error:
        raise RuntimeError(f"this kernel needs a C++ compiler with OpenMP; install g++ or set CXX: {error}") from None
    if done.returncode:
        raise RuntimeError(f"{command[0]} could not compile the kernel:\n{done.stderr}")
    with contextlib.suppress(OSError), open(built, "rb") as file:  # The cache may be full or read-only.
        content = file.read()
        os.makedirs(os.path.dirname(cached), exist_ok=True)
        with tempfile.TemporaryDirectory(dir=os.path.dirname(cached)) as nearby:
            with open(os.path.join(nearby, name), "wb") as sealed:
                sealed.write(content + hashlib.sha256(key + content).digest())
            os.replace(sealed.name, cached)  # Atomic: no process sees half a file.
        return cached
    return built


def _build(source: str) -> ctypes.CDLL:
    cached, _, is_there = _cached(source, "kernel.so")
    if is_there:
        return ctypes.CDLL(cached)
    with tempfile.TemporaryDirectory() as folder:
        return ctypes.CDLL(_compile(source, "kernel.so", ["-shared", "-x", "c++", "-"], folder))
