"""Loads a library that was built ahead. Everything below the imports replaces the builder of a packed module."""

import contextlib
import ctypes
import hashlib
import os
import platform
import re
import sys

import torch


def _runnable_isas() -> list[str]:
    """The instruction sets that this CPU can run, widest first."""
    if sys.platform != "linux":
        return []
    if platform.machine() == "aarch64":
        return ["neon"]
    return {"AVX512": ["avx512", "avx2"], "AVX2": ["avx2"]}.get(torch.backends.cpu.get_cpu_capability(), [])


def _share_openmp() -> None:
    """The libraries name no OpenMP runtime. They take torch's, whatever its file is called, and share its threads."""
    if hasattr(ctypes.CDLL(None), "GOMP_parallel"):
        return
    loaded = []
    with contextlib.suppress(OSError), open("/proc/self/maps") as maps:
        loaded = re.findall(r"(?m)/.*/libg?i?omp[^/\n]*$", maps.read())
    ctypes.CDLL(loaded[0] if loaded else "libgomp.so.1", os.RTLD_GLOBAL)


def _load_packed(units: list[str], folder: str, order: tuple[str, ...]) -> ctypes.CDLL:
    """Loads what was built from these translation units, for the first instruction set in `order` that runs here."""
    name = hashlib.sha256("\0".join(units).encode()).hexdigest()[:16] + ".so"
    paths = {isa: os.path.join(folder, isa, name) for isa in order}
    built = [isa for isa in order if os.path.exists(paths[isa])]
    if not built:
        raise RuntimeError("the package has no library for this C++ source, which must be the text that was packed")
    asked = os.environ.get("FUSEWRIGHT_ISA", "").lower()
    usable = [isa for isa in built if isa in _runnable_isas() and asked in ("", isa)]
    if not usable:
        here = f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"
        here += f", FUSEWRIGHT_ISA={asked}" if asked else ""
        raise RuntimeError(f"the package has no library for this CPU ({here}), only for {' and '.join(built)}")
    try:
        _share_openmp()
        return ctypes.CDLL(paths[usable[0]])
    except OSError as error:
        raise RuntimeError(f"the package's {usable[0]} library cannot be loaded ({error})") from None
