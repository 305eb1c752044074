"""The languages that kernels are written in."""

from gpu_runner.dsls.ascendc import AscendC
from gpu_runner.dsls.base import Dsl, Generated
from gpu_runner.dsls.cpp import Cpp
from gpu_runner.dsls.cuda import Cuda
from gpu_runner.dsls.tilelang import TileLang
from gpu_runner.dsls.triton import Triton
from gpu_runner.dsls.triton_ascend import TritonAscend

_GENERATED: tuple[Generated, ...] = (Cpp(), Triton())
_WRITTEN_BY_MODELS: tuple[Dsl, ...] = (Cuda(), TileLang(), TritonAscend(), AscendC())
GENERATED = {dsl.name: dsl for dsl in _GENERATED}
DSLS: dict[str, Dsl] = {dsl.name: dsl for dsl in (*_GENERATED, *_WRITTEN_BY_MODELS)}
"""The first for each device is its default."""
