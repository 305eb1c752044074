"""TileLang for NVIDIA's GPUs."""

from agent_runtime.errors import UndecidedError
from gpu_runner.packages import installed
from gpu_runner.problem.source import imports
from gpu_runner.targets import NVIDIA
from gpu_runner.toolchains.base import Dsl
from gpu_runner.toolchains.cuda import NVCC_ADVICE, nvcc_version


class TileLang(Dsl):
    name = "tilelang"
    device = "cuda"
    targets = NVIDIA
    emulator = True

    def recognises(self, source: str) -> bool:
        return imports(source, "tilelang")

    def needs(self, code: str) -> str:
        return "TileLang, an NVIDIA GPU and nvcc"

    def toolchain(self, native: bool) -> dict[str, str]:
        found = installed(("tilelang",), self.name, "`pip install tilelang` installs it beside any torch.")
        if not (nvcc := nvcc_version()):
            raise UndecidedError(f"TileLang compiles with nvcc, and there is none. {NVCC_ADVICE}")
        return found | {"nvcc": nvcc}
