"""Times whole models in turn, so that what slows the machine slows them all alike."""

import os
from collections.abc import Callable, Mapping

from fusewright.model.workload import Workload
from gpu_runner.measure.contention import Monitor
from gpu_runner.measure.rounds import PATIENCE_S, Rounds

FEWEST_ROUNDS, MOST_ROUNDS = 12, 400


def time_interleaved(
    workload: Workload, runs: Mapping[str, Callable[[], float]], budget_s: float, waiting: Callable[[], None]
) -> tuple[dict[str, list[float]], str | None]:
    """Returns the times in ms that each run gives, and the contention that makes them unfit to quote, if any.

    The number of rounds is fixed beforehand: stopping when the result looks good would bias it.
    """
    names = list(runs)
    with workload.lease(waiting):
        monitor = Monitor([os.getpid()])
        round_ms = min(sum(run() for run in runs.values()) for _ in range(2))
        wanted = min(max(int(1000 * budget_s / round_ms), FEWEST_ROUNDS), MOST_ROUNDS)
        rounds = Rounds[dict[str, float]](wanted, max(budget_s, PATIENCE_S))
        while rounds.needs_more:
            first = len(rounds.every) % len(names)
            with monitor.watching(os.getpid()) as stretch:
                taken = {name: runs[name]() for name in names[first:] + names[:first]}
            rounds.add(taken, [stretch.disturbance])
    return {name: [taken[name] for taken in rounds.counted] for name in names}, rounds.contention
