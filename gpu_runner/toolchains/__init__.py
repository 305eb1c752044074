"""The toolchain of each DSL that kernels are written in, with its emulator."""

from gpu_runner.compiler import BACKENDS
from gpu_runner.toolchains.ascendc import AscendC
from gpu_runner.toolchains.base import Dsl
from gpu_runner.toolchains.cpp import Cpp
from gpu_runner.toolchains.cuda import Cuda
from gpu_runner.toolchains.tilelang import TileLang
from gpu_runner.toolchains.triton import Triton
from gpu_runner.toolchains.triton_ascend import TritonAscend

DSLS: dict[str, Dsl] = {dsl.name: dsl for dsl in (Cpp(), Triton(), Cuda(), TileLang(), TritonAscend(), AscendC())}
"""The first DSL for each device is that device's default."""
GENERATED = tuple(BACKENDS)
"""The DSLs that the compiler writes. Only LLMs and people write the others."""
