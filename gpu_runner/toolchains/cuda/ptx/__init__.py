"""Runs PTX on the CPU, by translating it to C++. What is checked is thus what NVIDIA's compiler made of the kernel."""

import ctypes
import math
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from gpu_runner.compiler.runtime.build import _build
from gpu_runner.targets import MOST_THREADS
from gpu_runner.toolchains.cuda.ptx.memory import Allocation, Memory
from gpu_runner.toolchains.cuda.ptx.parse import Module, UnsupportedError, Variable, parse
from gpu_runner.toolchains.cuda.ptx.translate import initial_bytes, plain_name, translate

__all__ = ["Allocation", "Memory", "Program", "UnsupportedError"]
_FAULT, _UNSUPPORTED = 1, 2


class _Region(ctypes.Structure):
    _fields_ = (("start", ctypes.c_uint64), ("size", ctypes.c_uint64), ("name", ctypes.c_char_p))


class Program:
    def __init__(self, ptx: str, memory: Memory) -> None:
        self.ptx, self._memory = ptx, memory
        self._placed: dict[str, Allocation] = {}
        self._built: dict[str, tuple[Module, ctypes.CDLL]] = {}

    @cached_property
    def module(self) -> Module:
        return parse(self.ptx)

    def place_of(self, variable: Variable) -> Allocation:
        """Returns the memory of a `__device__` or `__constant__` variable, which all of the entries share."""
        if variable.name not in self._placed:
            first = initial_bytes(variable)
            place = self._memory.allocate(variable.size_bytes, f"`{plain_name(variable.name)}`")
            ctypes.memmove(place.start, first, len(first))
            self._placed[variable.name] = place
        return self._placed[variable.name]

    def most_threads(self, entry: str) -> int:
        """Returns the largest block that the entry's `__launch_bounds__` allow."""
        found = re.search(rf"\.entry\s+{re.escape(entry)}\s*\([^{{]*\.maxntid\s+([\d, ]+)", self.ptx)
        return math.prod(map(int, found[1].split(","))) if found else MOST_THREADS

    def run(self, entry: str, launch: Sequence[int], parameters: Any) -> None:
        """Runs a kernel, and raises `RuntimeError` for a fault. `launch` is the grid, the block, the dynamic shared
        bytes and whether to run the blocks backwards."""
        part, library = self._library_for(entry)
        addresses = ctypes.cast(parameters, ctypes.POINTER(ctypes.c_void_p))
        reached = {place: place.name for place in map(self.place_of, part.globals)}
        for k, parameter in enumerate(part.functions[entry].parameters):
            for found in self._memory.pointed_at(addresses[k], parameter.size_bytes):
                reached.setdefault(found, f"argument {k}, {found.name}")
        for table in [place.table for place in reached if place.table]:
            for found in self._memory.pointed_at(table.start, len(table)):
                reached.setdefault(found, found.name)
        regions = [_Region(place.start, place.size_bytes, name.encode()) for place, name in reached.items()]
        message = ctypes.create_string_buffer(500)
        given = ((ctypes.c_uint32 * 8)(*launch), addresses, (_Region * len(regions))(*regions), len(regions))
        status = library.launch(*given, message)
        if status == _UNSUPPORTED:
            raise UnsupportedError(message.value.decode())
        if status == _FAULT:
            raise RuntimeError(message.value.decode())

    def _library_for(self, entry: str) -> tuple[Module, ctypes.CDLL]:
        """Builds one entry at a time, since most instantiations of a template are never launched."""
        if entry not in self._built:
            part = self.module.part_for(entry)
            self._built[entry] = part, _build(translate(part))
        part, library = self._built[entry]
        # Two programs with the same entry share one loaded library, so the addresses are set for every launch.
        addresses = (ctypes.c_uint64 * len(part.globals)).in_dll(library, "variable_at")
        addresses[:] = [self.place_of(variable).start for variable in part.globals]
        return part, library
