"""The child that holds kernels. It never sees the problem file or an expected result."""

import sys
from typing import Any

import torch
from torch import Tensor

from agent_runtime.contracts.problem import Problem
from agent_runtime.errors import UndecidedError
from gpu_runner.child.clock import Clock, strict_float32
from gpu_runner.child.loading import construct, load_problem, run_module, unpacked
from gpu_runner.child.results import mutable_state, outputs_of
from gpu_runner.live import adopt


class Candidate:
    def __init__(self, device: str, folder: str) -> None:
        self.device, self.folder = device, folder
        self.models: dict[int, torch.nn.Module] = {}
        self.inputs: list[Any] = []
        self.clock: Clock | None = None

    def load(self, slot: int, source: str, filename: str, init_args: Tensor, options: str) -> None:
        """`options` is the problem without its source."""
        strict_float32()
        problem = Problem.model_validate_json(options)
        with torch.device(self.device):
            module = run_module(source, filename, self.folder)
        if not hasattr(module, "ModelNew"):
            raise AttributeError(f"{filename} defines no `ModelNew`")
        launchable = getattr(sys.modules.get("triton.runtime.jit"), "KernelInterface", ())
        if self.device == "cpu" and any(isinstance(value, launchable) for value in vars(module).values()):
            raise UndecidedError(f"cannot be decided: {filename} holds Triton kernels, which are only judged on a GPU")
        if problem.live:
            self.models[slot] = adopt(module.ModelNew, load_problem(problem, self.device, self.folder).model())
        else:
            self.models[slot] = construct(module.ModelNew, unpacked(init_args), self.device, problem.eval)

    def use(self, inputs: list[Any]) -> None:
        self.inputs = inputs

    def try_out(self, slot: int, source: str, init_args: Tensor, options: str) -> None:
        """Load a generated kernel and call it once, which is when Triton compiles."""
        if slot not in self.models:
            self.load(slot, source, "kernel.py", init_args, options)
            self._finished(self.models[slot](*self.inputs))

    def run(self, inputs: list[Any], state: dict[str, Tensor], updated: list[str]) -> dict[str, Tensor]:
        model, self.inputs = self.models[0], inputs
        model.load_state_dict(state)
        outputs = self._finished(model(*inputs))
        after = mutable_state(model, inputs)
        return outputs | {name: after[name] for name in updated}

    def time(self, slot: int) -> float:
        self.clock = self.clock or Clock(self.device)
        model, inputs = self.models[slot], self.inputs
        return self.clock.round_ms(lambda: model(*inputs))

    def last_timed(self) -> dict[str, Tensor]:
        assert self.clock
        return self._finished(self.clock.last)

    def _finished(self, returned: Any) -> dict[str, Tensor]:
        if self.device == "cuda":
            torch.cuda.synchronize()
        return outputs_of(returned)
