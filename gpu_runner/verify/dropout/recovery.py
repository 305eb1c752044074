"""Searches for a kernel's masks at one set of shapes, in the reference's process.

It sets trials, which are inputs and parameters for the kernel to be called on under one seed, and is told the results.
"""

import functools
import itertools
import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from gpu_runner.problem.backward.step import GRADIENT, TrainingStep, is_gradient, named_outputs, tiled
from gpu_runner.problem.cases import copied_all
from gpu_runner.problem.dropout import with_masks
from gpu_runner.problem.loading import tensors_in
from gpu_runner.problem.precision import in_float64, widened
from gpu_runner.problem.results import outputs_of
from gpu_runner.verify.dropout import fitting
from gpu_runner.verify.dropout.masks import GENERATORS, Draw, Found, applying, drawn_by, placeholder, relaxing

FEWEST_TRIALS, MOST_TRIALS, IDLE_TRIALS = 6, 64, 6
"""Trials are added until every element of the masks has shown, or the last few showed no more of them."""
EQUATIONS = 4
"""A fit has this many results for each element of the masks."""
MOST_BYTES = 1_000_000_000
FEWEST_TO_MATCH = 32
"""Fewer results than this could match a generator's masks by chance."""
SAME = 1e-10
"""A `distance` that only rounding can leave."""


class Trial(NamedTuple):
    arguments: list[Any]
    state: dict[str, Tensor]


class Recovery:
    def __init__(
        self, step: TrainingStep, wide: TrainingStep, draws: list[Draw], trials: Iterator[Trial], device: str
    ) -> None:
        """`wide` is the reference in float64."""
        self._step, self._wide, self._draws, self._more, self._device = step, wide, draws, trials, device
        self._trials = [next(trials)]
        self._seen: list[dict[str, Tensor]] = []
        self._start: list[Tensor] = []
        self._sensitivity: list[Tensor] = []
        self._names: list[str] = []
        """The results that are being fitted."""
        self._count = 0
        """The number of trials that are being fitted."""

    def next_trial(self) -> Trial | None:
        """Returns a trial that the kernel has not been called on yet."""
        return self._trials[len(self._seen)] if len(self._seen) < len(self._trials) else None

    def observe(self, results: dict[str, Tensor]) -> None:
        self._seen.append(results)

    def by_known_generator(self) -> tuple[str, Found] | None:
        """Finds a generator whose masks explain the first trial's outputs or its gradients."""
        trial, seen = self._trials[0], self._seen[0]
        unrelated = self._eager(trial, with_masks(placeholder))
        for generator in GENERATORS:
            masks = drawn_by(generator, self._draws, self._device, trial.arguments[-1]["seed"])
            results = self._eager(trial, applying(masks))
            if distance(seen, results, list(results)) <= SAME:
                return generator, Found(masks)
            for names in (_names(results, gradients=False), _names(results, gradients=True)):
                apart = distance(unrelated, results, names)
                is_telling = apart > 0 and sum(results[name].numel() for name in names) >= FEWEST_TO_MATCH
                if is_telling and distance(seen, results, names) <= fitting.UNEXPLAINED * apart:
                    return generator, Found(masks)
        return None

    def plan_fit(self, gradients: bool) -> bool:
        """Sets the trials that a fit to the outputs, or to the gradients, needs. Returns whether it can be done."""
        results = self._eager(self._trials[0], with_masks(placeholder))
        self._names = _names(results, gradients)
        elements = sum(draw.like.numel() for draw in self._draws)
        equations = max(sum(results[name].numel() for name in self._names), 1)
        fewest = max(FEWEST_TRIALS, math.ceil(EQUATIONS * elements / equations))
        trial_bytes = sum(t.nbytes for t in tensors_in([self._trials[0].arguments, self._trials[0].state, results]))
        search_bytes = 8 * elements * (2 * fitting.HISTORY + 10)
        most = min(MOST_TRIALS, (MOST_BYTES - search_bytes) // trial_bytes)
        if fewest > most:
            return False
        self._start = fitting.undecided_masks([draw.like.shape for draw in self._draws], self._device)
        self._sensitivity, unseen = [torch.zeros_like(mask) for mask in self._start], list[int]()
        for count in itertools.count(1):
            if count > len(self._trials):
                self._trials.append(next(self._more))
            try:
                more = fitting.sensitivities(functools.partial(self._relaxed, self._trials[count - 1]), self._start)
            except RuntimeError:  # A fit to the gradients needs the reference's second derivative.
                return False
            self._sensitivity = [total + each for total, each in zip(self._sensitivity, more, strict=True)]
            unseen.append(sum(int((total == 0).sum()) for total in self._sensitivity))
            is_settled = not unseen[-1] or unseen[-1 - IDLE_TRIALS : -IDLE_TRIALS] == unseen[-1:]
            if count >= most or (count >= fewest and is_settled):
                break
        del self._trials[max(count, len(self._seen)) :]
        self._count = count
        return unseen[-1] < elements

    def fit(self, limit_s: float) -> Found | None:
        pairs = list(zip(self._trials, self._seen, strict=True))[: self._count]
        trials = [
            fitting.Trial(functools.partial(self._relaxed, trial), [seen[name] for name in self._names])
            for trial, seen in pairs
        ]
        kept = fitting.fitted(trials, self._start, self._sensitivity, time.monotonic() + limit_s)
        unseen = [total == 0 for total in self._sensitivity]
        return Found(kept, unseen if any(each.any() for each in unseen) else None) if kept else None

    def _eager(self, trial: Trial, masks: Any) -> dict[str, Tensor]:
        self._step.load_state_dict(trial.state)
        with masks:
            return outputs_of(self._step(*copied_all(trial.arguments)))

    def _relaxed(self, trial: Trial, masks: list[Tensor]) -> list[Tensor]:
        """Returns the results that are being fitted, in float64, with a graph that leads to the masks."""
        self._wide.load_state_dict(trial.state)
        *inputs, request = tree_map_only(Tensor, widened, trial.arguments)
        with torch.enable_grad(), in_float64():
            with relaxing(masks, self._device):
                forward = self._wide.forward_pass(inputs, request["updates_inputs"])
            results = named_outputs(forward.returned)
            if any(map(is_gradient, self._names)):
                upstream, wanted = request["upstream_gradients"], request["wanted"]
                roots, seeds = [results[k] for k in upstream], [tiled(t, results[k].shape) for k, t in upstream.items()]
                found = torch.autograd.grad(roots, [forward.sources[k] for k in wanted], seeds, create_graph=True)
                results = {GRADIENT + name: gradient for name, gradient in zip(wanted, found, strict=True)}
        return [results[name] for name in self._names]


def _names(results: dict[str, Tensor], gradients: bool) -> list[str]:
    return [name for name, t in results.items() if is_gradient(name) == gradients and t.is_floating_point()]


def distance(found: dict[str, Tensor], right: dict[str, Tensor], names: list[str]) -> float:
    """Returns the sum of the results' squared relative errors."""
    total = 0.0
    for name in names:
        exact = right[name].double()
        error = (found[name].double() - exact).masked_fill(~exact.isfinite(), 0)
        total += float(error.square().sum()) / (float(exact.nan_to_num(0, 0, 0).square().sum()) or 1)
    return total
