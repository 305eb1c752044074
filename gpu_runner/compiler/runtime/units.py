"""How a graph's module compiles its kernels. Everything below the imports is copied into it."""

import ctypes
import tempfile
from concurrent.futures import ThreadPoolExecutor

import torch

from gpu_runner.compiler.runtime.build import _cached, _compile


def _build_units(units: list[str]) -> ctypes.CDLL:
    """Compile the translation units that are not in the cache, side by side, and link them all."""
    whole = "\0".join(units)
    cached, _, is_there = _cached(whole, "graph.so")
    if is_there:
        return ctypes.CDLL(cached)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(torch.get_num_threads()) as pool:
        objects = pool.map(lambda unit: _compile(unit, "unit.o", ["-c", "-x", "c++", "-"], folder), units)
        return ctypes.CDLL(_compile(whole, "graph.so", ["-shared", *objects], folder))
