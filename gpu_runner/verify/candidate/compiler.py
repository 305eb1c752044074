"""The child that calls a kernel once at the problem's real shapes, and has each launch compiled instead of run."""

from typing import Any

from agent_runtime.contracts.problem import Problem
from gpu_runner.problem.hollow import hollow_if_large
from gpu_runner.problem.loading import load_kernel, load_problem
from gpu_runner.problem.precision import set_tf32
from gpu_runner.toolchains.emulation import emulator


class Compiler:
    def __init__(self, device: str, folder: str) -> None:
        self.folder = folder

    def load(self, given: str, target: str) -> None:
        self.problem = Problem.model_validate_json(given)
        assert self.problem.dsl
        self._memory = hollow_if_large(self.problem, self.folder)
        with self._memory:
            loaded = load_problem(self.problem, "cpu", self.folder)
            self.init_args, self.inputs = loaded.packed_init_args(), loaded.inputs(0)
        self.hardware = emulator(self.problem.dsl, target, compiling=True)
        set_tf32(self.problem.tf32)

    def compile(self, source: str, filename: str) -> tuple[list[str], list[str]]:
        """Returns the autotune configs that do not fit, and the notes for the verdict."""
        with self._memory:
            load_kernel(source, filename, self.init_args, self.problem, "cpu", self.folder)(*self.inputs)
        return list(self.hardware.skipped), list(self.hardware.remarks)

    def emulated(self) -> dict[str, Any]:
        return self.hardware.report()
