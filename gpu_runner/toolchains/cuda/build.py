"""How a CUDA kernel loads and launches itself. Everything below the imports is copied into kernel.py."""

import ctypes
import functools
import operator
import re
import struct
from typing import Any

import torch

from gpu_runner.toolchains.cuda.compilers import _with_nvcc, _with_nvrtc

_MAX_DYNAMIC_SHARED = 8


class _CudaModule:
    """`module.name[grid, block](*arguments)` launches a kernel on torch's current stream.

    A third item in the brackets is the bytes of dynamic shared memory. A tensor is passed as a pointer, and a number
    as the type that the kernel declares.
    """

    def __init__(self, source: str, options: tuple[str, ...]) -> None:
        self._source, self._options = source, options
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._loaded: dict[int, tuple[ctypes.c_void_p, dict[str, str]]] = {}
        self._functions: dict[tuple[int, str], tuple[ctypes.c_void_p, list[tuple[str, str]]]] = {}
        self._module()

    def __getattr__(self, name: str) -> "_CudaKernel":
        if name.startswith("__"):
            raise AttributeError(name)
        return _CudaKernel(self, name)

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._driver, function)(*arguments):
            self._driver.cuGetErrorString(status, ctypes.pointer(text := ctypes.c_char_p()))
            raise RuntimeError(f"{function} failed: {(text.value or b'').decode()} ({status})")

    def _module(self) -> tuple[ctypes.c_void_p, dict[str, str]]:
        """Loads the module on the current device. Returns it with each entry's parameters, as PTX declares them."""
        device = torch.cuda.current_device()
        torch.cuda.set_device(device)  # A new thread has no context until then.
        if device in self._loaded:
            return self._loaded[device]
        torch.cuda.synchronize()
        options = ["-arch=sm_{}{}".format(*torch.cuda.get_device_capability()), "-std=c++17", "-lineinfo"]
        failure = RuntimeError("this kernel needs nvcc, or NVRTC (pip install nvidia-cuda-nvrtc)")
        for compiler in (_with_nvcc, _with_nvrtc):  # A toolkit may be newer than the driver, and torch's NVRTC is not.
            ptx, cubin = compiler(self._source, [*options, *self._options]) or (b"", b"")
            for image in filter(None, (cubin, ptx)):
                try:
                    self._call("cuModuleLoadData", ctypes.pointer(module := ctypes.c_void_p()), image)
                except RuntimeError as error:
                    failure = error
                else:
                    entries = dict(re.findall(r"\.entry\s+(\S+?)\s*\(([^)]*)\)", ptx.decode()))
                    return self._loaded.setdefault(device, (module, entries))
        raise failure

    def _function(self, name: str) -> tuple[ctypes.c_void_p, list[tuple[str, str]]]:
        module, entries = self._module()
        if (key := (torch.cuda.current_device(), name)) not in self._functions:
            found = [entry for entry in entries if re.match(rf"{name}$|_Z(N\w*?)?{len(name)}{name}", entry)]
            if len(found) != 1:
                raise AttributeError(
                    f"{len(found)} __global__ functions are called {name}, among {', '.join(entries)}; each use of a "
                    'template needs its own extern "C" __global__ function'
                )
            self._call("cuModuleGetFunction", ctypes.pointer(function := ctypes.c_void_p()), module, found[0].encode())
            types = re.findall(r"\.param\s+(?:\.align \d+\s+)?\.([a-z]\d+)[^,\[]*(\[\d+\])?", entries[found[0]])
            self._functions[key] = function, types
        return self._functions[key]

    def _launch(self, name: str, grid: Any, block: Any, shared_bytes: int, *arguments: Any) -> None:
        function, types = self._function(name)
        if len(arguments) != len(types):
            raise TypeError(f"{name} takes {len(types)} arguments, and was given {len(arguments)}")
        packed = [_cuda_argument(value, *kind, k) for k, (value, kind) in enumerate(zip(arguments, types, strict=True))]
        shapes = (given if isinstance(given, tuple | list) else [given] for given in (grid, block))
        sizes, shared_bytes = [operator.index(n) for shape in shapes for n in (*shape, 1, 1)[:3]], int(shared_bytes)
        if 0 in sizes[:3]:
            return
        if shared_bytes:  # More than 48 kB in all has to be asked for.
            self._call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED, shared_bytes)
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        pointers = (ctypes.c_char_p * len(packed))(*packed)
        self._call("cuLaunchKernel", function, *sizes, shared_bytes, stream, pointers, None)


class _CudaKernel:
    def __init__(self, module: _CudaModule, name: str) -> None:
        self._module, self._name = module, name

    def __getitem__(self, shape: tuple[Any, ...]) -> Any:
        return functools.partial(self._module._launch, self._name, *(*shape, 0)[:3])


def _cuda_argument(value: Any, kind: str, count: str, position: int) -> bytes:
    """PTX tells floats from integers by `f`, or leaves it open with `b`. A struct or a half is passed as its bytes."""
    size = int(kind[1:]) // 8 * int(count.strip("[]") or 1)
    if count or isinstance(value, bytes):
        if not isinstance(value, bytes) or len(value) != size:
            raise TypeError(f"argument {position} must be {size} bytes, as struct.pack gives")
        return value
    value = value.item() if type(value).__module__ == "numpy" else value
    if isinstance(value, torch.Tensor):
        if size != 8 or kind[0] == "f" or value.get_device() != torch.cuda.current_device():
            raise TypeError(f"argument {position} is not a pointer, or its tensor is not on the current GPU")
        value = value.data_ptr()
    if kind[0] == "f" or (kind[0] == "b" and isinstance(value, float)):
        return struct.pack("f" if size == 4 else "d", value)
    if not isinstance(value := 0 if value is None else value, int) or not -(256**size) // 2 <= value < 256**size:
        raise TypeError(f"argument {position} is an integer of {8 * size} bits, and was given {value!r}")
    return value.to_bytes(size, "little", signed=value < 0)


def build_cuda(source: str, *options: str) -> _CudaModule:
    """Compile `__global__` functions for the current GPU, with nvcc or else NVRTC."""
    return _CudaModule(source, options)
