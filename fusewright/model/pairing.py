"""Times whole models in turn, so that what slows the machine slows them all alike."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress

from torch import nn

from agent_runtime.contracts.verdict import Interval
from fusewright.model.workload import Workload, timed_by_layer
from gpu_runner.measure.contention import Monitor
from gpu_runner.measure.intervals import ratio
from gpu_runner.measure.rounds import PATIENCE_S, Rounds

FEWEST_ROUNDS, MOST_ROUNDS = 12, 400


@dataclass(frozen=True)
class Times:
    whole: list[float]
    calls: list[list[float]]
    """For each round, the time of each call of the watched layers, one layer after another."""


def time_interleaved(
    workload: Workload,
    models: Mapping[str, nn.Module],
    budget_s: float,
    waiting: Callable[[], None],
    sites: Sequence[str] = (),
) -> tuple[dict[str, Times], str | None]:
    """Returns each model's times in ms, and the contention that makes them unfit to quote, if there was any.

    The number of rounds is fixed beforehand: stopping when the result looks good would bias it.
    """
    names = list(models)
    layers = {name: {site: model.get_submodule(site) for site in sites} for name, model in models.items()}
    with workload.lease(waiting):
        monitor = Monitor([os.getpid()])
        round_ms = min(sum(workload(model)[1] for model in models.values()) for _ in range(2))
        wanted = min(max(int(1000 * budget_s / round_ms), FEWEST_ROUNDS), MOST_ROUNDS)
        rounds = Rounds[dict[str, tuple[float, dict[str, list[float]]]]](wanted, max(budget_s, PATIENCE_S))
        while rounds.needs_more:
            first = len(rounds.every) % len(names)
            with monitor.watching(os.getpid()) as stretch:
                taken = {n: timed_by_layer(workload, models[n], layers[n]) for n in names[first:] + names[:first]}
            rounds.add(taken, [stretch.disturbance])
    times = {name: Times([], []) for name in names}
    for taken in rounds.counted:
        for name, (whole_ms, by_site) in taken.items():
            times[name].whole.append(whole_ms)
            times[name].calls.append([span for spans in by_site.values() for span in spans])
    return times, rounds.contention


def ratio_at_sites(before: Times, after: Times, is_served: Sequence[bool]) -> Interval:
    """Returns the speed-up of the calls that a kernel serves, less what its guards cost the layers' other calls.

    Those may be a hundred times as many, and their noise would hide the gain. So each counts by its best round.
    """
    served = ([sum(compress(calls, is_served)) for calls in times.calls] for times in (before, after))
    least_before, least_after = (list(map(min, zip(*times.calls, strict=True))) for times in (before, after))
    toll = sum(new - old for old, new, own in zip(least_before, least_after, is_served, strict=True) if not own)
    return ratio(next(served), [time_ms + max(toll, 0) for time_ms in next(served)])
