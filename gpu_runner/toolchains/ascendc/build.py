"""How an AscendC kernel compiles and launches itself. Everything below the imports is copied into kernel.py."""

import ctypes
import os
import subprocess
import tempfile
from typing import Any

import torch


class _AscendLibrary:
    """`library.name(*arguments)` calls `extern "C" void name(void* stream, ...)` with torch's current stream.

    A tensor is passed as a pointer, an int as an int64_t and a float as a float.
    """

    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path)

    def __getattr__(self, name: str) -> Any:
        function = getattr(self._library, name)

        def call(*arguments: Any) -> None:
            stream = torch.get_device_module("npu").current_stream().npu_stream
            function(ctypes.c_void_p(stream), *map(_ascend_argument, arguments))

        return call


def _ascend_argument(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return ctypes.c_void_p(value.data_ptr())
    return ctypes.c_float(value) if isinstance(value, float) else ctypes.c_int64(value)


def build_ascendc(source: str, *options: str) -> _AscendLibrary:
    """Compile device and host code together, with CANN's bisheng, for a 910B."""
    home = os.environ.get("ASCEND_HOME_PATH", "/usr/local/Ascend/ascend-toolkit/latest")
    with tempfile.TemporaryDirectory() as folder:
        with open(os.path.join(folder, "kernel.asc"), "w", encoding="utf-8") as file:
            file.write(source)
        command = ["bisheng", "-x", "asc", "--npu-arch=dav-2201", "-std=c++17", "-O2", "-shared", "-fPIC", *options]
        command += ["kernel.asc", f"-I{home}/include", f"-L{home}/lib64", "-lruntime", "-lascendcl", "-o", "kernel.so"]
        try:
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        except OSError as error:
            raise RuntimeError(f"this kernel needs CANN; source its set_env.sh: {error}") from None
        if done.returncode:
            raise RuntimeError(f"the AscendC does not compile:\n{done.stderr}")
        return _AscendLibrary(os.path.join(folder, "kernel.so"))
