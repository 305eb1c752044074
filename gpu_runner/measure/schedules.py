"""The child that builds and times the generator's schedules. The gates check the winner afterwards."""

import statistics
from typing import Any

import torch
from torch import Tensor

from agent_runtime.contracts.problem import Problem
from gpu_runner.measure.bursts import Bursts
from gpu_runner.problem.feed import RIPPLES
from gpu_runner.problem.loading import load_kernel
from gpu_runner.problem.precision import set_tf32

TIMED_CALLS = 7


class Timer:
    inputs: list[Any]
    bursts: Bursts

    def __init__(self, device: str, folder: str) -> None:
        self.device, self.folder = device, folder
        self.models: dict[int, torch.nn.Module] = {}

    def use(self, inputs: list[Any]) -> None:
        self.inputs = inputs

    def get_set(self, probe: str) -> None:
        self.bursts = Bursts(self.device, self.inputs, RIPPLES[-1], {}, probe)

    def try_out(self, slot: int, source: str, init_args: Tensor, options: str) -> None:
        """Loads a generated kernel and calls it once, which is when Triton compiles."""
        if slot not in self.models:
            problem = Problem.model_validate_json(options)
            set_tf32(problem.tf32)
            self.models[slot] = load_kernel(source, "kernel.py", init_args, problem, self.device, self.folder)
            self.models[slot](*self.inputs)
            torch.get_device_module(self.device).synchronize()

    def time(self, slot: int) -> float:
        calls_ms: list[float] = self.bursts.run(self.models[slot], list(range(TIMED_CALLS + 1)))["calls_ms"]
        return statistics.median(calls_ms[1:])
