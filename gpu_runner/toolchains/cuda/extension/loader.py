"""Takes over `torch.utils.cpp_extension` at the point where `load` and `load_inline` have their files, and build."""

import ctypes
import inspect
import os
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import torch.utils.cpp_extension as extensions

from gpu_runner.settings import Variables
from gpu_runner.toolchains.cuda.device import Device
from gpu_runner.toolchains.cuda.extension import symbols
from gpu_runner.toolchains.cuda.extension.builder import Builder, Request
from gpu_runner.toolchains.cuda.extension.failures import CannotBuildError
from gpu_runner.toolchains.cuda.extension.runtime import Runtime

_ONE_MEMORY = "the emulator has one memory, so it does not notice host code that reads through a pointer into the GPU's"
_FLAGS = ("extra_cflags", "extra_cuda_cflags", "extra_ldflags", "extra_include_paths")


class Loader:
    def __init__(self, device: Device) -> None:
        self._device, self._open_library = device, ctypes.CDLL
        self._signature = inspect.signature(extensions._jit_compile)
        self._versions: dict[str, dict[object, Any]] = {}
        """For each name, what was loaded from each text."""
        self._built: set[str] = set()

    def install(self) -> None:
        vars(extensions).update(
            _jit_compile=self._load,
            _check_and_build_extension_h_precompiler_headers=lambda *_: None,  # `use_pch` writes among torch's files.
        )

    def has_built(self, path: str) -> bool:
        return os.path.realpath(path) in self._built

    @cached_property
    def _runtime(self) -> Runtime:
        return Runtime(self._device, self._open_library)

    def _load(self, *positional: Any, **named: Any) -> Any:
        given = self._signature.bind(*positional, **named).arguments
        if given["is_standalone"]:
            self._device.hardware.give_up("it builds a program of its own, and that needs a GPU")
        files = tuple(Path(source).absolute() for source in given["sources"])
        flags = [tuple(map(str, given[name] or ())) for name in _FLAGS]
        versions = self._versions.setdefault(given["name"], {})
        if (key := (*(file.read_bytes() for file in files), *flags)) not in versions:
            name = f"{given['name']}_v{len(versions)}" if versions else given["name"]  # As torch does.
            versions[key] = self._imported(Request(name, files, *flags), given["is_python_module"])
        return versions[key]

    def _imported(self, request: Request, is_python_module: bool) -> Any:
        hardware = self._device.hardware
        try:
            library, units = Builder(request, hardware.target.name, Path(Variables.read().cache)).build()
        except CannotBuildError as error:
            hardware.give_up(str(error))
        self._runtime.add(library, units)
        hardware.blind_spots[_ONE_MEMORY] = None
        try:
            loaded = extensions._import_module_from_library(request.name, str(library.parent), is_python_module)
        except (ImportError, OSError) as error:
            if not (missing := re.search(r"undefined symbol: (\w+)", f"{error} {error.__cause__}")):
                raise
            name = symbols.demangled([missing[1]])[0]
            if re.match(r"(\S+ )?(at|c10|torch)::(\w+::)*(cuda|native)::", name):
                hardware.give_up(f"it calls {name.partition('(')[0]}, which only torch's CUDA build has")
            raise ImportError(f"the extension uses {name}, and nothing defines that") from None
        self._built.add(os.path.realpath(library))
        return loaded
