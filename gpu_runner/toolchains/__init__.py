"""The languages that kernels are written in."""

from gpu_runner.toolchains.ascendc import AscendC
from gpu_runner.toolchains.base import Dsl, Generated
from gpu_runner.toolchains.cpp import Cpp
from gpu_runner.toolchains.cuda import Cuda
from gpu_runner.toolchains.tilelang import TileLang
from gpu_runner.toolchains.triton import Triton
from gpu_runner.toolchains.triton_ascend import TritonAscend

_GENERATED: tuple[Generated, ...] = (Cpp(), Triton())
_WRITTEN_BY_MODELS: tuple[Dsl, ...] = (Cuda(), TileLang(), TritonAscend(), AscendC())
GENERATED = {dsl.name: dsl for dsl in _GENERATED}
DSLS: dict[str, Dsl] = {dsl.name: dsl for dsl in (*_GENERATED, *_WRITTEN_BY_MODELS)}
"""The first for each device is its default."""
