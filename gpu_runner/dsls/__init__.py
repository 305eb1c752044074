"""The languages that kernels are written in."""

from gpu_runner.dsls.base import Dsl
from gpu_runner.dsls.cpp import Cpp
from gpu_runner.dsls.triton import Triton

DSLS: dict[str, Dsl] = {dsl.name: dsl for dsl in (Cpp(), Triton())}
