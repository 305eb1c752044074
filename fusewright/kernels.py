"""The builders for kernels written by hand. A kernel that Fusewright delivers holds its own copy of them."""

from gpu_runner.toolchains.ascendc.build import build_ascendc
from gpu_runner.toolchains.cuda.build import build_cuda

__all__ = ["build_ascendc", "build_cuda"]
