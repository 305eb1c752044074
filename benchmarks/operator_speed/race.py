"""Times one case through four entry points.

`eager` is the function itself, `inductor` is `torch.compile(f)`, and `fusewright` is the same with our back end. Those
two go through Dynamo's guards and AOTAutograd's wrapper, which take tens of microseconds once the operator has flushed
the caches. A model pays that once for a whole graph. `kernel` is our generated `call` alone, which allocates the
results and runs the kernels, as eager's operator does.
"""

import ctypes
import random
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from pydantic import Field

from agent_runtime.contracts.base import Contract
from benchmarks.operator_speed.cases import CASES
from benchmarks.operator_speed.inputs import Inputs
from fusewright.backend.records import records_of

FEWEST_ROUNDS = 5
CLEAR_WIN, LONGER = 1.1, 5
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


class Result(Contract):
    case: str
    layout: str
    size: str
    shape: tuple[int, ...]
    median_us: dict[str, float] = Field(default_factory=dict)
    """By entry point. It lacks `inductor` if that was not raced."""
    left_to_pytorch: tuple[str, ...] = ()
    failure: str = ""

    @property
    def key(self) -> tuple[str, str, str]:
        return self.case, self.layout, self.size

    @property
    def speedup(self) -> float:
        """The smaller gain of the two like-for-like races: `kernel` with `eager`, and `fusewright` with `inductor`."""
        us, pairs = self.median_us, (("eager", "kernel"), ("inductor", "fusewright"))
        return min((us[theirs] / us[ours] for theirs, ours in pairs if theirs in us), default=0.0)

    @property
    def speedup_with_dynamo(self) -> float:
        """The gain of a lone operator under torch.compile over the faster of the two peers."""
        us = self.median_us
        return min((us[theirs] / us["fusewright"] for theirs in ("eager", "inductor") if theirs in us), default=0.0)


def keep_freed_memory() -> None:
    """Stops glibc from returning large blocks to the system, after which page faults would be most of what is timed."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def medians(sides: Mapping[str, Callable[[], Any]], seconds: float) -> dict[str, float]:
    """The sides take turns in a shuffled order, so that a drift in the machine's speed meets them all. A turn's first
    call is not timed, since it finds the caches as another side left them."""
    times: dict[str, list[float]] = {side: [] for side in sides}
    rounds, order, end = 0, random.Random(0), time.perf_counter() + seconds
    while rounds < FEWEST_ROUNDS or time.perf_counter() < end:
        rounds += 1
        for side, call in order.sample(list(sides.items()), len(sides)):
            call()
            for _ in range(2):
                start = time.perf_counter()
                call()
                times[side].append(time.perf_counter() - start)
    return {side: round(1e6 * statistics.median(found), 1) for side, found in times.items()}


@torch.no_grad()
def race(name: str, layout: str, size: str, with_inductor: bool, seconds: float) -> Result:
    """The back end compares its first calls with eager's, so a wrong kernel is a failure and has no time."""
    case = CASES[name]
    inputs = Inputs(layout, size, case.rank, case.elements)
    result, tensors = Result(case=name, layout=layout, size=size, shape=inputs.shape), case.draw(inputs)
    torch.compiler.reset()
    # Dynamo keeps its graphs with a function's code, so each compiler gets a function of its own.
    ours = torch.compile(lambda *given: case.function(*given), backend="fusewright", fullgraph=True)
    sides = {"fusewright": ours, "eager": case.function}
    if with_inductor:
        sides["inductor"] = torch.compile(lambda *given: case.function(*given))
    for function in (*sides.values(), ours):
        function(*tensors)
    record = records_of(ours)[-1]
    if record.reason or not (executable := record.executable):
        return result.model_copy(update={"failure": record.reason})
    assert record.example and executable.positions is not None
    given = record.example.arguments(())
    calls = {"kernel": partial(executable.module.call, [given[k] for k in executable.positions])}
    calls |= {side: partial(function, *tensors) for side, function in sides.items()}
    left = tuple(op.op for op in executable.compiled.program.partition().delegated)
    result = result.model_copy(update={"median_us": medians(calls, seconds), "left_to_pytorch": left})
    if result.speedup < CLEAR_WIN:  # Noise would decide. The longer race counts, whether it is better or worse.
        result = result.model_copy(update={"median_us": medians(calls, LONGER * seconds)})
    return result
