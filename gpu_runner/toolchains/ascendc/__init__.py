"""AscendC for Ascend NPUs. Only CANN can compile or run it, so without an NPU a kernel is unchecked."""

import os
import shutil
from pathlib import Path

from agent_runtime.errors import UndecidedError
from gpu_runner.compiler.backends.base import Support, copied_from
from gpu_runner.toolchains.base import Dsl

ADVICE = "Install CANN 8.3 or later and torch_npu on a machine with an NPU, and source CANN's set_env.sh."


class AscendC(Dsl):
    name = "ascendc"
    device = "npu"
    targets = ("ascend910b",)

    def recognises(self, source: str) -> bool:
        return "__aicore__" in source or "kernel_operator.h" in source

    def needs(self, code: str) -> str:
        return "an Ascend NPU, torch_npu and CANN's compiler"

    def toolchain(self, native: bool) -> dict[str, str]:
        if not native:
            return {}
        if not (compiler := shutil.which("bisheng")):
            raise UndecidedError(f"CANN's compiler, bisheng, is not on PATH. {ADVICE}")
        return {"bisheng": os.path.realpath(compiler)}  # CANN's version is in the path.

    def support(self, code: str) -> Support:
        return copied_from(Path(__file__).with_name("build.py")) if "build_ascendc" in code else Support()
