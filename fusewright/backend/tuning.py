"""`mode="max-autotune"` on a CPU: times the schedules of each distinct kernel by itself, and keeps the fastest."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from agent_runtime.contracts.schedule import Schedule
from fusewright.backend.executable import load_function
from gpu_runner.compiler import CompiledGraph
from gpu_runner.compiler.backends.function import render_trials
from gpu_runner.compiler.ir.expr import Buffer
from gpu_runner.compiler.ir.nest import Nest
from gpu_runner.compiler.tuning.kernels import kernel_schedules

ROUNDS, ROUND_S = 7, 0.002
LEAST_GAIN = 1.03
"""A schedule replaces the first only if it is this much faster, or noise would decide."""


def tuned_schedules(compiled: CompiledGraph) -> dict[str, Schedule]:
    program, trials = compiled.program, dict[str, list[Nest]]()
    for nest in replace(program, steps=program.steps[program.frozen :]).nests:
        if (kernel := compiled.identify(nest)) not in trials:
            variants = [replace(nest, schedule=each) for each in kernel_schedules(nest, compiled.schedule)]
            # Schedules that print the same code are one.
            distinct = {compiled.backend.identify(v, compiled.schedule): v for v in reversed(variants)}
            trials[kernel] = [variant for variant in variants if any(variant is kept for kept in distinct.values())]
    trials = {kernel: variants for kernel, variants in trials.items() if len(variants) > 1}
    if not trials:
        return {}
    nests = [variant for variants in trials.values() for variant in variants]
    packings = {buffer.name: step for step in program.steps[: program.frozen] for buffer in step.writes}
    makers = [step for step in packings.values() if isinstance(step, Nest) and step.template]
    makers = [step for step in makers if any(set(step.writes) & set(nest.reads) for nest in nests)]
    module = load_function(render_trials([*makers, *nests], compiled.backend, compiled.schedule))
    functions = dict(zip(map(id, [*makers, *nests]), module.TRIALS, strict=True))

    def bound(nest: Nest, tensors: dict[str, Any]) -> Callable[[], object]:
        """Gives a nest random tensors. Packed weights have a format, so those are packed from random ones."""
        for buffer in (*nest.reads, *nest.writes):
            if buffer.name not in tensors:
                tensors[buffer.name] = _random(buffer)
                if id(maker := packings.get(buffer.name)) in functions and maker is not nest:
                    assert isinstance(maker, Nest)
                    bound(maker, tensors)()
        given = [tensors[name] for name in dict.fromkeys(b.name for b in (*nest.reads, *nest.writes))]
        return lambda: functions[id(nest)](*given, *(symbol.example for symbol in nest.symbols))

    chosen = {}
    for kernel, variants in trials.items():
        tensors: dict[str, Any] = {}
        times = _median_times([bound(variant, tensors) for variant in variants])
        if min(times) * LEAST_GAIN < times[0]:
            chosen[kernel] = variants[times.index(min(times))].schedule or compiled.schedule
    return chosen


def _random(buffer: Buffer) -> Tensor:
    """Integers are 0, which is in range for any index."""
    return torch.rand(buffer.span.example, generator=torch.Generator()).to(getattr(torch, buffer.dtype))


def _median_times(calls: list[Callable[[], object]]) -> list[float]:
    """Times the calls in turn, so that a slow spell of the machine hits them alike."""

    def timed(call: Callable[[], object], count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            call()
        return (time.perf_counter() - start) / count

    count = math.ceil(ROUND_S / min(timed(call, 2) for call in calls))
    rounds = [[timed(call, count) for call in calls] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]
