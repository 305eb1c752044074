"""The emulated CUDA runtime. An extension's calls arrive here by name, with their arguments as 64-bit words."""

import bisect
import ctypes
import inspect
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gpu_runner.compiler.runtime.build import _build
from gpu_runner.problem.memory import LIBC
from gpu_runner.targets import CUDA_BLOCK_REGISTERS, MOST_THREADS
from gpu_runner.toolchains.cuda.device import MOST_THREADS_ALONG_Z, STATIC_SHARED_BYTES, Device, Function
from gpu_runner.toolchains.cuda.extension import symbols
from gpu_runner.toolchains.cuda.extension.builder import Unit
from gpu_runner.toolchains.cuda.extension.symbols import Signature
from gpu_runner.toolchains.cuda.ptx import Allocation, Program, UnsupportedError

_ANSWER = ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64), ctypes.c_void_p)
_MESSAGE_BYTES = 1000
_INVALID_VALUE, _MAX_DYNAMIC_SHARED, _DEVICE_TO_HOST, _PROCESSOR_COUNT = 1, 8, 2, 16
_RESERVED_SHARED_BYTES, _RESIDENT_BLOCKS = 1024, 32
_NO_EFFECT = re.compile(
    r"cuda(SetDevice|(Device|Stream|Event)Synchronize|Event(Create|CreateWithFlags|Record|Destroy)|StreamWaitEvent"
    r"|(Func|Device)Set(Cache|SharedMem)Config|Profiler(Start|Stop))|nvtx\w+"
)
"""Every launch has ended when it returns, and there is one device and one stream."""
_LIBRARIES = {"cublas": "cuBLAS", "cudnn": "cuDNN"}


class _Place(ctypes.Structure):
    """`Dl_info`."""

    _fields_ = (("path", ctypes.c_char_p), ("base", ctypes.c_uint64), ("rest", ctypes.c_uint64 * 2))


class Runtime:
    def __init__(self, device: Device, open_library: Any) -> None:
        self._device, self._hardware, self._memory = device, device.hardware, device.memory
        self._libraries: dict[str, tuple[list[symbols.Symbol], list[tuple[Unit, Program]]]] = {}
        self._functions: dict[tuple[str, str], Function] = {}
        self._variables: dict[tuple[str, str], Allocation] = {}
        self._on_host: set[int] = set()
        self._last_error = 0
        # The pointer is in a library of its own, so that it is set before an extension's static objects are made.
        holder = open_library(_build("void* fusewright_answer;")._name, os.RTLD_GLOBAL)
        self._callback = _ANSWER(self._answer)
        ctypes.c_void_p.in_dll(holder, "fusewright_answer").value = ctypes.cast(self._callback, ctypes.c_void_p).value

    def add(self, library: Path, units: Iterable[Unit]) -> None:
        programs = [(unit, Program(unit.ptx, self._memory)) for unit in units]
        self._libraries[os.path.realpath(library)] = symbols.defined_in(library), programs

    def _answer(self, name: bytes, words: Any, message: int) -> int:
        try:
            return self._call(name.decode(), words)
        except (RuntimeError, OSError) as error:  # C++ throws it again, through the host code and into Python.
            text = str(error)
        except Exception as error:  # noqa: BLE001  Nothing can be raised through C, and this is no fault of the kernel's.
            text = f"its call of {name.decode()} could not be emulated ({type(error).__name__}: {error})"
            try:
                self._hardware.give_up(text)
            except NotImplementedError:
                text = text[:_MESSAGE_BYTES]
        encoded = text.encode()[: _MESSAGE_BYTES - 1].decode(errors="ignore").encode() + b"\0"
        ctypes.memmove(message, encoded, len(encoded))
        return -1

    def _call(self, name: str, words: Any) -> int:
        plain = re.sub(r"(Async|WithFlags)?(_v2)?(_ptsz|_ptds)?$", "", name)
        if _NO_EFFECT.fullmatch(plain):
            return 0
        if library := next((label for prefix, label in _LIBRARIES.items() if name.startswith(prefix)), None):
            if self._device.runs and not re.search("Create|Destroy|Set", name):
                self._hardware.give_up(f"it calls {library}'s {name}, which needs a GPU")
            return 0
        if plain.startswith("cudaStreamCreate"):
            self._hardware.give_up("it uses a second stream, and the order of its work cannot be emulated")
        if not (method := getattr(self, plain, None)):
            self._hardware.give_up(f"it calls {name}, which is not emulated")
        status: int = method(*words[: len(inspect.signature(method).parameters)]) or 0
        if status and name.startswith("cuda") and "Error" not in name:
            self._last_error = status
        return status

    # What runtime.cpp and as_if_on_gpu.h ask.

    def record(self, start: int, size_bytes: int, shape: int, rank: int, data: int, integer_bytes: int) -> None:
        sizes = list((ctypes.c_int64 * rank).from_address(shape)) if rank else []
        self._memory.record(start, size_bytes, sizes, range(data, data + integer_bytes))

    def keep_on_host(self, start: int, is_kept: int) -> None:
        (self._on_host.add if is_kept else self._on_host.discard)(start)

    def launch(self, kernel: int, grid: int, block: int, arguments: int, shared_bytes: int) -> None:
        function = self._function_at(kernel)
        given = ctypes.cast(arguments, ctypes.POINTER(ctypes.c_void_p))
        for k, parameter in enumerate(function.program.module.functions[function.name].parameters):
            for found in self._memory.pointed_at(given[k], parameter.size_bytes) if self._on_host else ():
                if found.start in self._on_host:
                    raise RuntimeError(
                        f"argument {k} of {function.label} is {found.name} on the CPU, since it was made with no "
                        "device; pass an input's `options()`"
                    )
        sizes = (tuple((ctypes.c_uint32 * 3).from_address(each)) for each in (grid, block))
        self._device.launch(function, next(sizes), next(sizes), shared_bytes, given)

    def attribute(self, number: int) -> int:
        """Returns a `cudaDeviceAttr`."""
        if number == _PROCESSOR_COUNT:
            return self._hardware.processors
        target = self._hardware.target
        major, minor = target.capability or (0, 0)
        known = dict(enumerate((MOST_THREADS, MOST_THREADS, MOST_THREADS, MOST_THREADS_ALONG_Z, *target.grid), 1))
        known |= {8: STATIC_SHARED_BYTES, 9: 1 << 16, 10: target.warp, 12: CUDA_BLOCK_REGISTERS, 38: target.l2_bytes}
        known |= {39: target.resident_threads, 75: major, 76: minor, 81: target.shared_bytes + _RESERVED_SHARED_BYTES}
        known |= {82: CUDA_BLOCK_REGISTERS, 97: target.shared_bytes, 106: _RESIDENT_BLOCKS}
        if number not in known:
            self._hardware.give_up(f"it asks for the device's attribute {number}, which is not known here")
        return known[number]

    def usage(self, kernel: int, into: int) -> None:
        function = self._function_at(kernel)
        registers, threads = function.usage.registers or 0, function.program.most_threads(function.name)
        threads = min(threads, CUDA_BLOCK_REGISTERS // _warp_registers(function) * 32)
        figures: list[Any] = [registers, function.usage.static_shared_bytes, threads, function.allowed_shared_bytes]
        (ctypes.c_long * 4).from_address(into)[:] = figures

    # CUDA's own functions. The upper half of a word that holds an `int` is undefined.

    def cudaGetLastError(self) -> int:
        status, self._last_error = self._last_error, 0
        return status

    def cudaPeekAtLastError(self) -> int:
        return self._last_error

    def cudaGetDevice(self, into: int) -> None:
        ctypes.c_int.from_address(into).value = 0

    def cudaGetDeviceCount(self, into: int) -> None:
        ctypes.c_int.from_address(into).value = 1

    def cudaDeviceGetAttribute(self, into: int, number: int) -> None:
        ctypes.c_int.from_address(into).value = self.attribute(_int(number))

    def cudaFuncSetAttribute(self, kernel: int, attribute: int, value: int) -> int:
        function = self._function_at(kernel)
        if _int(attribute) == _MAX_DYNAMIC_SHARED:
            if _int(value) + function.usage.static_shared_bytes > self._hardware.target.shared_bytes:
                return _INVALID_VALUE
            function.allowed_shared_bytes = _int(value)
        return 0

    def cudaOccupancyMaxActiveBlocksPerMultiprocessor(self, into: int, kernel: int, threads: int, shared: int) -> None:
        function, target, warps = self._function_at(kernel), self._hardware.target, max(-(-_int(threads) // 32), 1)
        shared += function.usage.static_shared_bytes + _RESERVED_SHARED_BYTES
        resident_warps = min(target.resident_threads // 32, CUDA_BLOCK_REGISTERS // _warp_registers(function))
        blocks = min(resident_warps // warps, (target.shared_bytes + _RESERVED_SHARED_BYTES) // shared)
        ctypes.c_int.from_address(into).value = min(blocks, _RESIDENT_BLOCKS)

    def cudaMalloc(self, into: int, size_bytes: int) -> None:
        made = self._memory.allocate(size_bytes, "a buffer from cudaMalloc")
        if self._device.runs:
            ctypes.memset(made.start, 0xFF, size_bytes)  # NaN, until it is written.
        ctypes.c_uint64.from_address(into).value = made.start

    def cudaFree(self, start: int) -> int:
        return 0 if not start or self._memory.free(start) else _INVALID_VALUE

    cudaMallocManaged = cudaMallocHost = cudaHostAlloc = cudaMalloc
    cudaFreeHost = cudaFree

    def cudaMemset(self, start: int, value: int, size_bytes: int) -> None:
        self._require_within(self._memory.containing(start), start, size_bytes, "cudaMemset")
        if self._device.runs:
            ctypes.memset(start, value & 0xFF, size_bytes)

    def cudaMemcpy(self, to: int, start: int, size_bytes: int, kind: int) -> None:
        """Only the sides that `kind` puts on the device are checked: a freed tensor's memory may now be the host's."""
        for address, kinds in ((to, (1, 3)), (start, (2, 3))):
            if _int(kind) in kinds:
                self._require_within(self._memory.containing(address), address, size_bytes, "cudaMemcpy")
        if self._device.runs or (_int(kind) == _DEVICE_TO_HOST and size_bytes <= 1 << 20):
            ctypes.memmove(to, start, size_bytes)

    def cudaMemcpyToSymbol(self, symbol: int, start: int, size_bytes: int, offset: int) -> None:
        place = self._variable_at(symbol)
        self._require_within(place, place.start + offset, size_bytes, "cudaMemcpyToSymbol")
        ctypes.memmove(place.start + offset, start, size_bytes)

    def cudaMemcpyFromSymbol(self, to: int, symbol: int, size_bytes: int, offset: int) -> None:
        place = self._variable_at(symbol)
        self._require_within(place, place.start + offset, size_bytes, "cudaMemcpyFromSymbol")
        ctypes.memmove(to, place.start + offset, size_bytes)

    def cudaGetSymbolAddress(self, into: int, symbol: int) -> None:
        ctypes.c_uint64.from_address(into).value = self._variable_at(symbol).start

    def _require_within(self, place: Allocation | None, start: int, size_bytes: int, call: str) -> None:
        if size_bytes and not place:
            raise RuntimeError(f"{call} is given an address that is not in the device's memory")
        if place and (end := start + size_bytes - place.start) > place.size_bytes:
            raise RuntimeError(
                f"{call} goes out of bounds: to byte {end} of {place.name}, which has {place.size_bytes}"
            )

    def _symbol_at(self, address: int) -> tuple[str, str]:
        """Returns the extension that an address lies in, and the demangled name of the function or variable there."""
        LIBC.dladdr(ctypes.c_void_p(address), ctypes.byref(place := _Place()))
        if (path := os.path.realpath(os.fsdecode(place.path or b"/"))) not in self._libraries:
            raise UnsupportedError("the address is not that of a kernel or a device variable")
        table = self._libraries[path][0]
        return path, table[bisect.bisect_right(table, address - place.base, key=lambda s: s.offset) - 1].name

    def _function_at(self, address: int) -> Function:
        path, name = key = self._symbol_at(address)
        if key not in self._functions:
            entries = [
                (entry, (entry, unit, program))
                for unit, program in self._libraries[path][1]
                for entry, function in program.module.functions.items()
                if function.is_entry
            ]
            entry, unit, program = _named(name, entries)
            self._functions[key] = Function(entry, Signature.of(name).name, program, unit.cubin, unit.source)
        return self._functions[key]

    def _variable_at(self, address: int) -> Allocation:
        path, name = key = self._symbol_at(address)
        if key not in self._variables:
            programs = [program for _, program in self._libraries[path][1]]
            program, variable = _named(name, [(v.name, (each, v)) for each in programs for v in each.module.globals])
            self._variables[key] = program.place_of(variable)
        return self._variables[key]


def _named(wanted: str, mangled: list[tuple[str, Any]]) -> Any:
    """Returns the item whose name in the PTX is `wanted` in C++. The parameters matter only between overloads."""
    signature = Signature.of(wanted)
    signatures = map(Signature.of, symbols.demangled([name for name, _ in mangled]))
    found = [(each, item) for each, (_, item) in zip(signatures, mangled, strict=True) if each.name == signature.name]
    if len(found) > 1:
        found = [(each, item) for each, item in found if each == signature]
    if len(found) != 1:
        raise UnsupportedError(f"{len(found)} things in the device code are called {signature.name}")
    return found[0][1]


def _int(word: int) -> int:
    return ctypes.c_int32(word).value


def _warp_registers(function: Function) -> int:
    return -(-(function.usage.registers or 1) // 8) * 256
