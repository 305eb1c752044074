"""The child that calls a kernel once at the problem's real shapes, and has each launch compiled instead of run."""

import re
from pathlib import Path
from typing import Any

from agent_runtime.contracts.problem import Problem
from gpu_runner.measure.traffic.scoring import score_call
from gpu_runner.problem.hollow import Hollow, hollow_if_large
from gpu_runner.problem.loading import load_kernel, load_problem
from gpu_runner.problem.precision import set_tf32
from gpu_runner.settings import triton_cache
from gpu_runner.toolchains.emulation import emulator

_NARROW_PRODUCT = re.compile(r"arith\.(muli|shli) [^\n]*: (tensor<[\dx]+x)?i32\b")


class Compiler:
    def __init__(self, device: str, folder: str) -> None:
        self.folder = folder

    def load(self, given: str, target: str) -> None:
        self.problem = Problem.model_validate_json(given)
        assert self.problem.dsl
        self._memory = hollow_if_large(self.problem, self.folder)
        with self._memory:
            loaded = load_problem(self.problem, "cpu", self.folder)
            self.init_args, self.inputs = loaded.packed_init_args(), loaded.judged_inputs(0)
        self.hardware = emulator(self.problem.dsl, target, compiling=True)
        set_tf32(self.problem.tf32)

    def compile(self, source: str, filename: str, grids_only: bool = False) -> tuple[list[str], list[str]]:
        """Returns the autotune configs that do not fit, and the notes for the verdict."""
        self.hardware.grids_only = grids_only
        with self._memory:
            self._model = load_kernel(source, filename, self.init_args, self.problem, "cpu", self.folder)
            self._model(*self.inputs)
        return list(self.hardware.skipped), list(self.hardware.remarks)

    def score(self) -> str:
        """Calls the compiled kernel again, and returns that call's scorecard as JSON."""
        with self._memory:
            return score_call(self._model, self.inputs, self.hardware).model_dump_json()

    def offsets(self) -> tuple[int, list[str] | None]:
        """Returns the most elements in any tensor of the call, and the kernels that multiply 32-bit integers. Only
        Triton's IR is read, so for another DSL those are unknown."""
        assert isinstance(self._memory, Hollow)
        files = list(Path(triton_cache()).rglob("*.ttir"))
        narrow = sorted({file.stem for file in files if _NARROW_PRODUCT.search(file.read_text())})
        return self._memory.most_elements, narrow if files else None

    def emulated(self) -> dict[str, Any]:
        return self.hardware.report()
