"""Emulates CUDA C with no GPU. The kernel's own launcher runs unchanged, and calls the driver that is written here, or
the runtime in extension/."""

import ctypes
import re
import tempfile
from pathlib import Path
from typing import Any

import torch

from gpu_runner.toolchains.cuda.device import Device, Function
from gpu_runner.toolchains.cuda.extension.loader import Loader
from gpu_runner.toolchains.cuda.ptx import Program
from gpu_runner.toolchains.emulation.base import Hardware

_NO_BINARY_FOR_GPU = 209


def compile_launches(hardware: Hardware) -> None:
    _install(Device(hardware, runs=False))


def emulate_launches(hardware: Hardware) -> None:
    _install(Device(hardware, runs=True))


def _install(device: Device) -> None:
    load, data_ptr, driver, loader = ctypes.CDLL, torch.Tensor.data_ptr, _Driver(device), Loader(device)

    def library(name: Any, *rest: Any, **options: Any) -> Any:
        if str(name).startswith("libcuda.so"):
            return driver
        if loader.has_built(str(name)) or _has_device_code(name):
            device.hardware.give_up(
                "it opens a library of CUDA through ctypes, and that needs a GPU; a module from load_inline, or from "
                "fusewright.kernels.build_cuda, can be emulated"
            )
        return load(name, *rest, **options)

    def pointer(tensor: torch.Tensor) -> int:
        storage, start = tensor.untyped_storage(), data_ptr(tensor)
        integer_bytes = tensor.nbytes if tensor.is_contiguous() and not tensor.is_floating_point() else 0
        device.memory.record(storage.data_ptr(), storage.nbytes(), tensor.shape, range(start, start + integer_bytes))
        return start

    loader.install()
    vars(ctypes).update(CDLL=library)
    torch.Tensor.data_ptr = pointer  # type: ignore[method-assign,assignment]


class _Driver:
    """A replacement for libcuda. Its handles are positions in lists, counted from 1."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._cubin = b""
        self._modules: list[tuple[Program, bytes]] = []
        self._functions: list[Function] = []

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("cu"):
            raise AttributeError(name)
        self._device.hardware.give_up(f"it calls the driver's {name}, which is not emulated")

    def cuGetErrorString(self, status: int, text: Any) -> int:
        text.contents.value = b"the emulated driver runs PTX"
        return 0

    def cuModuleLoadData(self, module: Any, image: bytes) -> int:
        """Loads PTX. A cubin is read and refused, so that the launcher goes on to its PTX."""
        if image.startswith(b"\x7fELF"):
            self._cubin = image
            return _NO_BINARY_FOR_GPU
        self._modules.append((Program(image.decode(), self._device.memory), self._cubin))
        module.contents.value = len(self._modules)
        return 0

    def cuModuleGetFunction(self, function: Any, module: Any, name: bytes) -> int:
        program, image = self._modules[module.value - 1]
        self._functions.append(Function(name.decode(), _label(name.decode(), program), program, image))
        function.contents.value = len(self._functions)
        return 0

    def cuFuncSetAttribute(self, function: Any, attribute: int, value: int) -> int:
        self._functions[function.value - 1].allowed_shared_bytes = value
        return 0

    def cuLaunchKernel(self, handle: Any, *given: Any) -> int:
        self._device.launch(self._functions[handle.value - 1], given[:3], given[3:6], given[6], given[8])
        return 0


def _label(entry: str, program: Program) -> str:
    """Returns the kernel's name without C++'s mangling, unless that is what tells two apart."""
    if not (found := re.match(r"_Z(\d+)(\w+)", entry)):
        return entry
    plain = found[2][: int(found[1])]
    return plain if program.ptx.count(f".entry _Z{found[1]}{plain}") == 1 else entry


def _has_device_code(path: object) -> bool:
    """Returns whether it is a library that nvcc has just linked, in the one place where a kernel can write."""
    try:
        file = Path(str(path)).absolute()
        return file.is_relative_to(tempfile.gettempdir()) and b".nv_fatbin" in file.read_bytes()
    except OSError:
        return False
