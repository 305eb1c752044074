"""The child that holds a kernel under examination. It never sees the problem file or an expected result."""

import copy
import importlib
import sys
from typing import Any

import torch
from torch import Tensor

from agent_runtime.contracts.problem import Problem
from gpu_runner.measure.bursts import Bursts
from gpu_runner.problem.backward.step import TrainingStep
from gpu_runner.problem.dropout import seeded
from gpu_runner.problem.frameworks import FRAMEWORKS
from gpu_runner.problem.loading import kernel_factory
from gpu_runner.problem.memory import poison_allocations, releasing_device_memory
from gpu_runner.problem.precision import set_tf32
from gpu_runner.problem.results import form_of, outputs_of
from gpu_runner.problem.source import imports
from gpu_runner.targets import TARGETS
from gpu_runner.toolchains.emulation import emulator
from gpu_runner.toolchains.emulation.base import Hardware
from gpu_runner.toolchains.triton import emulator as triton
from gpu_runner.verify.candidate.caller import Caller, Reply
from gpu_runner.verify.candidate.guards import guarded_call
from gpu_runner.verify.candidate.interpreter import Interpreter
from gpu_runner.verify.candidate.probe import Probe
from gpu_runner.verify.candidate.repeats import Known, back_to_back, from_two_threads, repeat
from gpu_runner.verify.candidate.scenarios import Scenarios


class Candidate:
    caller: Caller
    bursts: Bursts

    def __init__(self, device: str, folder: str) -> None:
        self.device, self.folder = device, folder
        self.known: list[Known] = []
        self.hardware: Hardware | None = None

    def set_up(self, source: str, options: str, probe: str, absent: str | None, processors: int | None) -> None:
        """Installs the probe and any emulator. It runs none of the kernel's code, so a failure is the harness's.
        `options` is the problem without its source, and `absent` the target to emulate."""
        self.problem = problem = Problem.model_validate_json(options)
        set_tf32(problem.tf32)
        self.probe = Probe(probe, FRAMEWORKS.get(problem.framework))
        if absent and problem.dsl:
            self.hardware = emulator(problem.dsl, absent, compiling=False, processors=processors)
        elif self.device == "cpu" and "triton" in sys.modules and not torch.cuda.is_available():
            self.hardware = Hardware(next(iter(TARGETS.values())))
            triton.emulate_launches(self.hardware)  # Or its interpreter could be timed as if it were the kernel.
        elif imports(source, "tilelang"):  # What importing it changes is not the kernel's doing.
            importlib.import_module("tilelang")
        self.interpreter = Interpreter()
        poison_allocations(True)

    def skip_configs(self, labels: list[str]) -> None:
        assert self.hardware
        vars(self.hardware).update(skipped=dict.fromkeys(labels, ""))

    def cut_grid(self, kernel: str | None) -> None:
        assert self.hardware
        self.hardware.cut = kernel

    def load(self, source: str, filename: str, init_args: Tensor) -> None:
        self.build = kernel_factory(source, filename, self.problem, self.device, self.folder)
        self._init_args, self._filename = init_args, filename
        self.caller = self._own_caller = Caller(self.build(init_args), self.device, self.probe.watch)

    def rebuild(self, init_args: Tensor | None, source: str | None = None) -> None:
        """Switches to an instance made from other arguments and perhaps `source`, or with None back to the first."""
        self.caller = self._own_caller
        if init_args is not None:
            build = (
                kernel_factory(source, self._filename, self.problem, self.device, self.folder) if source else self.build
            )
            self.caller = Caller(build(init_args), self.device, self.probe.watch)

    @releasing_device_memory()
    def run(
        self,
        inputs: list[Any],
        state: dict[str, Tensor] | None,
        updated: list[str],
        in_place: bool,
        seed: int | None = None,
    ) -> Reply:
        """Makes one call. With no `state` the parameters stay as they are; `in_place` reuses the last inputs."""
        self.caller.prepare(inputs, state, updated, in_place, seed)
        return self.caller.call()

    @releasing_device_memory()
    def scenario(self, name: str, *args: Any) -> Reply:
        """Runs one of the `Scenarios` on the latest call's values."""
        caller, seed = self.caller, self.caller.given[-1].get("seed")
        assert isinstance(caller.model, TrainingStep)
        scenarios = Scenarios(caller.model, caller.given, caller.updated, caller.restore, lambda: seeded(seed))
        reply: Reply = getattr(scenarios, name)(*args)
        return reply

    def rehome(self) -> None:
        """Gives the parameters new tensors, as `.to()` and `load_state_dict(assign=True)` do. Tied ones stay tied."""
        state = self.caller.model.state_dict(keep_vars=True)
        self.caller.model.load_state_dict(copy.deepcopy(state), assign=True)

    def remember(self) -> None:
        """Keeps the latest call, which has been found right, so that repeats of it can be compared with it here."""
        self.known.append(Known(self.caller.given, self.caller.results, self.caller.seed))

    @releasing_device_memory()
    def repeat(self, fewest: int, budget_s: float) -> dict[str, Any]:
        return repeat(self.caller, self.known, fewest, budget_s)

    @releasing_device_memory()
    def back_to_back(self, fewest: int, budget_s: float) -> dict[str, Any]:
        return back_to_back(self.caller, self.known, fewest, budget_s)

    @releasing_device_memory()
    def from_two_threads(self, state: dict[str, Tensor] | None, fewest: int, budget_s: float) -> dict[str, Any]:
        """Calls the kernel from two threads. With a `state`, the second gets its own instance with that state."""
        second = self.caller
        if state is not None:
            second = Caller(self.build(self._init_args), self.device)
            second.prepare(self.known[0].inputs, state, self.caller.updated, in_place=False)
            second.forward(second.inputs)
        return from_two_threads((self.caller, second), self.known, fewest, budget_s)

    def forget(self) -> None:
        self.known.clear()

    def use_threads(self, count: int) -> int:
        """Sets the number of threads, and returns the number before."""
        before = torch.get_num_threads()
        torch.set_num_threads(count)
        return before

    def overwrite(self, state: dict[str, Tensor]) -> None:
        self.caller.overwrite(state)

    @releasing_device_memory()
    def guarded(self, placement: str) -> Reply:
        """Repeats the latest call with its memory fenced."""
        return guarded_call(self.caller, self.probe, placement)

    def side_effects(self) -> list[str]:
        return [*self.caller.harm_to_held(), *(f"it {change}" for change in self.interpreter.changes())]

    def operators(self) -> list[list[str]]:
        return self.probe.chains()

    def emulated(self) -> dict[str, Any]:
        if self.hardware:
            return self.hardware.report()
        return {"launches": [], "beyond": None, "blind_spots": [], "counts_processors": False}

    def get_set(
        self, inputs: list[Any], state: dict[str, Tensor], updated: list[str], ripple: float, probe: str
    ) -> None:
        poison_allocations(False)
        self.known.clear()
        self.caller.prepare(inputs, state, updated, in_place=False)
        self.bursts = Bursts(self.device, inputs, ripple, self.caller.restored, probe)

    def burst(self, _: str, seeds: list[int]) -> dict[str, Any]:
        return self.bursts.run(self.caller.model, seeds, self.probe.watch)

    def use_graph(self, _: str, wanted: bool) -> str | None:
        return self.bursts.use_graph(self.caller.model, wanted, self.probe.watch)

    def breakdown(self) -> list[dict[str, Any]]:
        return self.bursts.breakdown(self.caller.model)

    def last_timed(self) -> Reply:
        return {"form": form_of(self.bursts.last), "results": outputs_of(self.bursts.last)}

    def memory(self, seed: int) -> dict[str, int | None]:
        return self.bursts.memory(self.caller.model, seed, is_kernel=True)
