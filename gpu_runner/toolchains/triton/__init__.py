"""Triton's toolchain, for NVIDIA's and AMD's GPUs."""

from gpu_runner.compiler.backends.building import WITH_TRITON
from gpu_runner.packages import installed
from gpu_runner.problem.source import imports, parse
from gpu_runner.targets import NVIDIA
from gpu_runner.toolchains.base import Dsl
from gpu_runner.toolchains.triton.configs import unreset_atomics


class Triton(Dsl):
    name = "triton"
    device = "cuda"
    targets = (*NVIDIA, "gfx942")
    emulator = True

    def recognises(self, source: str) -> bool:
        return imports(source, "triton")

    def likely_causes(self, source: str) -> list[str]:
        return list(unreset_atomics(parse(source, "")))

    def needs(self, code: str) -> str:
        return WITH_TRITON

    def toolchain(self, native: bool) -> dict[str, str]:
        advice = "It comes with PyTorch's builds for GPUs; without one, `pip install triton`."
        return installed(("triton", "triton-rocm", "pytorch-triton", "pytorch-triton-rocm"), self.name, advice)
