"""Times whole models in turn, so that what slows the machine slows them all alike."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress

from torch import nn

from agent_runtime.contracts.verdict import Interval
from gpu_runner.intervals import interval
from gpu_runner.whole.workload import Workload, timed_by_layer

FEWEST_ROUNDS, MOST_ROUNDS = 12, 400


@dataclass(frozen=True)
class Times:
    whole: list[float]
    calls: list[list[float]]
    """For each round, those of the sites, one site after another."""


def in_turn(
    workload: Workload,
    models: Mapping[str, nn.Module],
    budget_s: float,
    waiting: Callable[[], None],
    sites: Sequence[str] = (),
) -> dict[str, Times]:
    """In ms. The number of rounds is fixed beforehand: stopping when the result looks good would bias it."""
    times, names = {name: Times([], []) for name in models}, list(models)
    layers = {name: {site: model.get_submodule(site) for site in sites} for name, model in models.items()}
    with workload.lease(waiting):
        round_ms = min(sum(workload(model)[1] for model in models.values()) for _ in range(2))
        for k in range(min(max(int(1000 * budget_s / round_ms), FEWEST_ROUNDS), MOST_ROUNDS)):
            for name in names[k % len(names) :] + names[: k % len(names)]:
                whole_ms, by_site = timed_by_layer(workload, models[name], layers[name])
                times[name].whole.append(whole_ms)
                times[name].calls.append([span for spans in by_site.values() for span in spans])
    return times


def ratio(before: Sequence[float], after: Sequence[float]) -> Interval:
    return interval([b / a for b, a in zip(before, after, strict=True)])


def ratio_at_sites(before: Times, after: Times, is_served: Sequence[bool]) -> Interval:
    """Of the calls that a kernel serves, which are also charged with what its checks cost the layers' other calls.

    Those may be a hundred times as many, and their noise would hide the gain. So each counts by its best round.
    """
    served = ([sum(compress(calls, is_served)) for calls in times.calls] for times in (before, after))
    least_before, least_after = (list(map(min, zip(*times.calls, strict=True))) for times in (before, after))
    toll = sum(new - old for old, new, own in zip(least_before, least_after, is_served, strict=True) if not own)
    return ratio(next(served), [time_ms + max(toll, 0) for time_ms in next(served)])
