"""Times the engines on one case, in turn."""

import contextlib
import os
import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from benchmarks.whole_models.engines import EAGER
from benchmarks.whole_models.workers import Worker, started

ROUNDS, BURST_S = 5, 0.3
LARGEST_ERROR = 1e-3
"""An engine whose output is further than this share of its largest value from eager's is not in float32."""


class Result(BaseModel):
    times_ms: dict[str, float]
    """The median of each engine's rounds, each of which counts as its median call."""
    errors: dict[str, float]
    held_bytes: dict[str, int]
    peak_bytes: dict[str, int]
    roofline_ms: float


def race(case: str, engines: Sequence[str], folder: Path) -> Result:
    with contextlib.ExitStack() as stack:

        def ready(engine: str) -> tuple[Worker, np.ndarray]:
            worker = stack.enter_context(started(case, engine, folder))
            worker.ask("prepare")
            return worker, worker.ask("result")

        with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 4)) as pool:
            prepared = dict(zip(engines[::-1], pool.map(ready, engines[::-1]), strict=True))
        workers, right = {engine: prepared[engine][0] for engine in engines}, prepared[EAGER][1]
        errors = {engine: float(abs(found - right).max() / abs(right).max()) for engine, (_, found) in prepared.items()}
        if wrong := [
            name for name, error in errors.items() if error > (LARGEST_ERROR if right.dtype.kind == "f" else 0)
        ]:
            raise SystemExit(f"on {case}, {wrong[0]} does not give eager's result")
        return _measured(workers, errors)


def _measured(workers: dict[str, Worker], errors: dict[str, float]) -> Result:
    rounds, bounds = [], []
    for _ in range(ROUNDS):
        rounds.append({name: statistics.median(worker.ask("burst", BURST_S)) for name, worker in workers.items()})
        bounds.append(workers[EAGER].ask("roofline_ms"))  # A shared machine's peaks come and go.
    memory = {name: worker.ask("memory") for name, worker in workers.items()}
    return Result(
        times_ms={name: statistics.median(each[name] for each in rounds) for name in workers},
        errors=errors,
        held_bytes={name: held for name, (held, _) in memory.items()},
        peak_bytes={name: peak for name, (_, peak) in memory.items()},
        roofline_ms=min(bounds),
    )
