"""Times whole models in turn, so that what slows the machine slows them all alike."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from agent_runtime.contracts.verdict import Interval
from gpu_runner.intervals import interval
from gpu_runner.lease import device_lease
from gpu_runner.whole.workload import Workload, timed_by_layer

FEWEST_ROUNDS, MOST_ROUNDS = 12, 400


@dataclass(frozen=True)
class Times:
    whole: list[float]
    at_sites: list[float]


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
    with device_lease(workload.device.type, waiting):
        round_ms = min(sum(workload(model)[1] for model in models.values()) for _ in range(2))
        for k in range(min(max(int(1000 * budget_s / round_ms), FEWEST_ROUNDS), MOST_ROUNDS)):
            for name in names[k % len(names) :] + names[: k % len(names)]:
                whole_ms, by_site = timed_by_layer(workload, models[name], layers[name])
                times[name].whole.append(whole_ms)
                times[name].at_sites.append(sum(map(sum, by_site.values())))
    return times


def ratio(before: Sequence[float], after: Sequence[float]) -> Interval:
    return interval([b / a for b, a in zip(before, after, strict=True)])
