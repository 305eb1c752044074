"""Runs PTX on the CPU, by translating it to C++. What is checked is thus what NVIDIA's compiler made of the kernel."""

import ctypes
import math
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from gpu_runner.compiler.runtime.build import _build
from gpu_runner.targets import MOST_THREADS
from gpu_runner.toolchains.cuda.ptx.parse import Module, UnsupportedError, parse
from gpu_runner.toolchains.cuda.ptx.translate import translate

__all__ = ["Allocation", "Program", "UnsupportedError"]
_FAULT, _UNSUPPORTED = 1, 2


class Allocation(NamedTuple):
    start: int
    size_bytes: int
    shape: list[int]


class _Region(ctypes.Structure):
    _fields_ = (("start", ctypes.c_uint64), ("size", ctypes.c_uint64), ("name", ctypes.c_char_p))


class Program:
    def __init__(self, ptx: str) -> None:
        self.ptx = ptx

    @cached_property
    def _module(self) -> Module:
        return parse(self.ptx)

    @cached_property
    def _library(self) -> ctypes.CDLL:
        return _build(translate(self._module))

    def most_threads(self, entry: str) -> int:
        """Returns the largest block that the entry's `__launch_bounds__` allow."""
        found = re.search(rf"\.entry\s+{re.escape(entry)}\s*\([^{{]*\.maxntid\s+([\d, ]+)", self.ptx)
        return math.prod(map(int, found[1].split(","))) if found else MOST_THREADS

    def run(self, entry: str, launch: Sequence[int], parameters: Any, known: Iterable[Allocation]) -> None:
        """Runs a kernel, and raises `RuntimeError` for a fault. `launch` is the grid, the block, the dynamic shared
        bytes and whether to run the blocks backwards. `known` has the newest allocation first."""
        addresses = ctypes.cast(parameters, ctypes.POINTER(ctypes.c_void_p))
        regions: dict[int, _Region] = {}
        for k, parameter in enumerate(self._module.functions[entry].parameters):
            for word in (ctypes.c_uint64 * (parameter.size_bytes // 8)).from_address(addresses[k]):
                if found := next((a for a in known if a.start <= word < a.start + a.size_bytes), None):
                    name = f"argument {k}, a {found.shape} tensor".encode()
                    regions.setdefault(found.start, _Region(found.start, found.size_bytes, name))
        message = ctypes.create_string_buffer(500)
        given = ((ctypes.c_uint32 * 8)(*launch), parameters, (_Region * len(regions))(*regions.values()), len(regions))
        status = self._library[f"launch_{list(self._module.functions).index(entry)}"](*given, message)
        if status == _UNSUPPORTED:
            raise UnsupportedError(message.value.decode())
        if status == _FAULT:
            raise RuntimeError(f"in {entry}, {message.value.decode()}")
