"""CUDA C for NVIDIA's GPUs, built by nvcc or NVRTC and launched through the driver."""

import os
import re
import subprocess
from functools import cache
from pathlib import Path

from agent_runtime.errors import UndecidedError
from gpu_runner.compiler.backends.base import Support, copied_from
from gpu_runner.targets import NVIDIA
from gpu_runner.toolchains.base import Dsl
from gpu_runner.toolchains.cuda.compilers import _find_nvcc, _find_nvrtc

NVCC_ADVICE = "Install the CUDA toolkit, and put its nvcc on PATH or set CUDA_HOME."
_CUDA_SOURCES = re.compile(r"""cuda_sources\s*=(?!\s*(None|\[\]))|with_cuda\s*=\s*True|\.cu["']""")


class Cuda(Dsl):
    name = "cuda"
    device = "cuda"
    targets = NVIDIA
    emulator = True

    def recognises(self, source: str) -> bool:
        is_cuda = "__global__" in source or ("cpp_extension" in source and bool(_CUDA_SOURCES.search(source)))
        return is_cuda and "__aicore__" not in source and "kernel_operator.h" not in source

    def needs(self, code: str) -> str:
        return "an NVIDIA GPU and its driver, " + (
            "nvcc, a C++ compiler and ninja" if "cpp_extension" in code else "and nvcc or NVRTC"
        )

    def toolchain(self, native: bool) -> dict[str, str]:
        if nvcc := nvcc_version():
            return {"nvcc": nvcc}
        if nvrtc := _find_nvrtc():
            return {"nvrtc": os.path.basename(nvrtc).partition(".so.")[2]}
        raise UndecidedError(f"there is neither nvcc nor NVRTC. {NVCC_ADVICE} Or `pip install nvidia-cuda-nvrtc`.")

    def prepare(self, source: str, lasting: str, builds: str) -> None:
        is_bare = "no_implicit_headers" in source and not re.search(r'include\s*[<"](torch|ATen)/', source)
        if "cpp_extension" in source and not is_bare:
            from gpu_runner.toolchains.cuda.extension import headers  # It needs torch, which the agents' image lacks.

            headers.share(lasting, builds)

    def support(self, code: str) -> Support:
        if "build_cuda" not in code:
            return Support()
        parts = [copied_from(Path(__file__).with_name(name)) for name in ("compilers.py", "build.py")]
        return Support(tuple(i for p in parts for i in p.imports), "\n\n\n".join(p.definitions for p in parts))


def nvcc_version() -> str | None:
    return _version_of(nvcc) if (nvcc := _find_nvcc()) else None


@cache
def _version_of(nvcc: str) -> str:
    try:
        said = subprocess.run([nvcc, "--version"], capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError) as error:
        raise UndecidedError(f"{nvcc} could not be run: {error}") from None
    return found[1] if (found := re.search(r"\bV(\d[\d.]*)", said)) else "unknown"
