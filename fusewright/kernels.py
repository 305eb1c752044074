"""For kernels written by hand. Those that Fusewright delivers hold their own copies of these."""

from gpu_runner.toolchains.ascendc.build import build_ascendc
from gpu_runner.toolchains.cuda.build import build_cuda

__all__ = ["build_ascendc", "build_cuda"]
