"""How a graph's module compiles its kernels. Everything below the imports is copied into it."""

import ctypes
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor

import torch

from gpu_runner.compiler.runtime.build import _cached, _compile, _compiler


def _build_units(units: list[str], helpers: str) -> ctypes.CDLL:
    """Compile the translation units that are not in the cache, side by side, and link them all."""
    whole = "\0".join(units)
    cached, _, is_there = _cached(whole, "graph.so")
    if is_there:
        return ctypes.CDLL(cached)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(torch.get_num_threads()) as pool:
        missing = [unit for unit in units if unit.startswith(helpers) and not _cached(unit, "unit.o")[2]]
        shortcut = _precompiled(helpers, folder) if len(missing) > 3 else []

        def built(unit: str) -> str:
            return _compile(unit, "unit.o", [*(shortcut if unit in missing else []), "-c", "-x", "c++", "-"], folder)

        return ctypes.CDLL(_compile(whole, "graph.so", ["-shared", *pool.map(built, units)], folder))


def _precompiled(helpers: str, folder: str) -> list[str]:
    """Parsing the helpers takes longer than a small kernel does, so it is done once. They have an include guard."""
    with open(header := os.path.join(folder, "helpers.h"), "w") as file:
        file.write(helpers)
    try:
        subprocess.run([*_compiler(), "-fPIC", "-x", "c++-header", header], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):  # Compiling the first unit will say what is wrong.
        return []
    return ["-include", header]
