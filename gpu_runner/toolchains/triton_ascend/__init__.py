"""Huawei's Triton for Ascend NPUs. It takes the name `triton`, so it needs an environment of its own."""

from gpu_runner.packages import installed
from gpu_runner.problem.source import imports
from gpu_runner.toolchains.base import Dsl

_ADVICE = "It replaces Triton, so `pip install triton-ascend ascendnpu-ir pybind11 'numpy<2.4'` in a new environment."


class TritonAscend(Dsl):
    name = "triton-ascend"
    device = "npu"
    targets = ("ascend910b",)
    emulator = True

    def recognises(self, source: str) -> bool:
        return imports(source, "triton")

    def needs(self, code: str) -> str:
        return "an Ascend NPU, torch_npu, CANN and triton-ascend"

    def toolchain(self, native: bool) -> dict[str, str]:
        """Returns the packages' versions. A machine with an NPU has its compiler from CANN, and needs no package."""
        found = installed(("triton-ascend",), self.name, _ADVICE)
        return found if native else found | installed(("ascendnpu-ir",), self.name, _ADVICE)
