"""Emulates CUDA C with no GPU. The kernel's own launcher runs unchanged, and calls the driver that is written here."""

import ctypes
import math
import re
import tempfile
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.utils.cpp_extension

from agent_runtime.contracts.verdict import Resources
from gpu_runner.toolchains.cuda.ptx import Allocation, Program, UnsupportedError
from gpu_runner.toolchains.cuda.ptx.translate import HAS_FENCES
from gpu_runner.toolchains.emulation import cubin
from gpu_runner.toolchains.emulation.base import Hardware

_NO_BINARY_FOR_GPU = 209
_STATIC_SHARED_BYTES = 48 * 1024


def compile_launches(hardware: Hardware) -> None:
    _Driver(hardware, runs=False).install()


def emulate_launches(hardware: Hardware) -> None:
    _Driver(hardware, runs=True).install()


@dataclass
class _Function:
    name: str
    program: Program
    usage: cubin.Usage
    allowed_shared_bytes: int = field(init=False)

    @property
    def label(self) -> str:
        """The kernel's name without C++'s mangling, unless that is what tells two apart."""
        if not (found := re.match(r"_Z(\d+)(\w+)", self.name)):
            return self.name
        plain = found[2][: int(found[1])]
        return plain if self.program.ptx.count(f".entry _Z{found[1]}{plain}") == 1 else self.name

    def __post_init__(self) -> None:
        self.allowed_shared_bytes = _STATIC_SHARED_BYTES - self.usage.static_shared_bytes


class _Driver:
    """A replacement for libcuda. Its handles are positions in lists, counted from 1."""

    def __init__(self, hardware: Hardware, runs: bool) -> None:
        self.hardware, self.runs = hardware, runs
        self._cubin = b""
        self._modules: list[tuple[Program, bytes]] = []
        self._functions: list[_Function] = []
        self._allocations: deque[Allocation] = deque(maxlen=256)

    def install(self) -> None:
        load, data_ptr = ctypes.CDLL, torch.Tensor.data_ptr

        def library(name: Any, *rest: Any, **options: Any) -> Any:
            if str(name).startswith("libcuda.so"):
                return self
            return self._needs_runtime() if _has_device_code(name) else load(name, *rest, **options)

        def pointer(tensor: torch.Tensor) -> int:
            """Records the tensor's bounds, since a launch gives the driver only its address."""
            storage = tensor.untyped_storage()
            self._allocations.appendleft(Allocation(storage.data_ptr(), storage.nbytes(), list(tensor.shape)))
            return data_ptr(tensor)

        def inline(*given: Any, build: Any = torch.utils.cpp_extension.load_inline, **named: Any) -> Any:
            return self._needs_runtime() if named.get("cuda_sources") or any(given[2:3]) else build(*given, **named)

        vars(ctypes).update(CDLL=library)
        vars(torch.utils.cpp_extension).update(load_inline=inline)
        torch.Tensor.data_ptr = pointer  # type: ignore[method-assign,assignment]

    def _needs_runtime(self) -> None:
        self.hardware.give_up(
            "it launches through the CUDA runtime, as load_inline does, and that needs a GPU; "
            "a kernel built with fusewright.kernels.build_cuda can be emulated"
        )

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("cu"):
            raise AttributeError(name)
        self.hardware.give_up(f"it calls the driver's {name}, which is not emulated")

    def cuGetErrorString(self, status: int, text: Any) -> int:
        text.contents.value = b"the emulated driver runs PTX"
        return 0

    def cuModuleLoadData(self, module: Any, image: bytes) -> int:
        """Loads PTX. A cubin is read and refused, so that the launcher goes on to its PTX."""
        if image.startswith(b"\x7fELF"):
            self._cubin = image
            return _NO_BINARY_FOR_GPU
        self._modules.append((Program(image.decode()), self._cubin))
        module.contents.value = len(self._modules)
        return 0

    def cuModuleGetFunction(self, function: Any, module: Any, name: bytes) -> int:
        program, image = self._modules[module.value - 1]
        self._functions.append(_Function(name.decode(), program, cubin.usage(image, name.decode())))
        function.contents.value = len(self._functions)
        return 0

    def cuFuncSetAttribute(self, function: Any, attribute: int, value: int) -> int:
        self._functions[function.value - 1].allowed_shared_bytes = value
        return 0

    def cuLaunchKernel(self, handle: Any, *given: Any) -> int:
        function = self._functions[handle.value - 1]
        grid, block, dynamic, parameters, usage = given[:3], given[3:6], given[6], given[8], function.usage
        self.hardware.launch(
            Resources(
                kernel=function.label,
                grid=grid,
                threads=math.prod(block),
                registers=usage.registers,
                spilled_bytes=usage.spilled_bytes,
                shared_bytes=usage.static_shared_bytes + dynamic,
            )
        )
        bound = function.program.most_threads(function.name)
        if min(*grid, *block) < 1 or block[2] > 64 or math.prod(block) > bound:
            raise RuntimeError(f"{function.name} takes up to {bound} threads, and cannot run as {grid} of {block}")
        if dynamic > function.allowed_shared_bytes:
            raise RuntimeError(f"{function.name} asks for more than 48 kB of shared memory without opting in")
        if self.runs:
            if HAS_FENCES.search(function.program.ptx):
                self.hardware.blind_spots["its fences are trusted to order what its blocks share"] = None
            try:
                launch = (*grid, *block, dynamic, self.hardware.backwards)
                function.program.run(function.name, launch, parameters, self._allocations)
            except UnsupportedError as error:
                self.hardware.give_up(f"{function.name} uses {error}, which is not emulated")
        return 0


def _has_device_code(path: object) -> bool:
    """Returns whether it is a library that nvcc has just linked, in the one place where a kernel can write."""
    try:
        file = Path(str(path)).absolute()
        return file.is_relative_to(tempfile.gettempdir()) and b".nv_fatbin" in file.read_bytes()
    except OSError:
        return False
