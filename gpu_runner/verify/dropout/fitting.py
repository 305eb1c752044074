"""Recovers dropout masks from what a kernel returned under one seed, on several inputs.

The reference is differentiable in a mask that is relaxed to real numbers, so the mask is a least-squares solution.
It is believed only if every element comes out close to dropped or to kept, and those roundings explain the results.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Observe = Callable[[list[Tensor]], list[Tensor]]
"""Gives the reference's results on one trial's inputs, as a differentiable function of the relaxed masks."""
ROUNDS, ITERATIONS_A_ROUND, HISTORY = 25, 6, 12
PROBES = 4
NEAR = 0.25
"""How far from dropped or kept an element may be, as a share of the distance between the two."""
UNEXPLAINED = 1e-3
"""The share of the starting squared error that the rounded masks may leave, for rounding in half precision."""


@dataclass
class Trial:
    observe: Observe
    seen: list[Tensor]
    """The kernel's results, in the same order."""

    def error(self, masks: list[Tensor]) -> Tensor:
        pairs = zip(self.observe(masks), self.seen, strict=True)
        return torch.stack([((own - seen) * _weight(seen)).square().sum() for own, seen in pairs]).sum()


def _weight(result: Tensor) -> float:
    return 1 / (float(result.detach().double().square().mean().sqrt()) or 1)


def undecided_masks(shapes: Sequence[Sequence[int]], device: str) -> list[Tensor]:
    return [torch.full(tuple(shape), 0.5, dtype=torch.float64, device=device) for shape in shapes]


@torch.enable_grad()
def sensitivities(observe: Observe, start: list[Tensor]) -> list[Tensor]:
    """Estimates how much each element of each mask moves the results: the diagonal of the Gauss-Newton matrix."""
    masks = [mask.clone().requires_grad_() for mask in start]
    results, totals = [r for r in observe(masks) if r.requires_grad], [torch.zeros_like(mask) for mask in start]
    for _ in range(PROBES if results else 0):
        probes = [torch.randn_like(result) * _weight(result) for result in results]
        slopes = torch.autograd.grad(results, masks, probes, retain_graph=True, materialize_grads=True)
        for total, slope in zip(totals, slopes, strict=True):
            total.addcmul_(slope, slope, value=1 / PROBES)
    return totals


def fitted(trials: list[Trial], start: list[Tensor], sensitivity: list[Tensor], deadline: float) -> list[Tensor] | None:
    """Returns which elements are kept, or None if the trials do not settle that. An element
    that moves no result counts as kept."""
    scales = [torch.where(each > 0, each.rsqrt(), 0) for each in sensitivity]
    search = _Search(trials, start, scales)
    first, before = search.error(), torch.inf
    for _ in range(ROUNDS):
        error = search.advance()
        masks = [mask for mask in map(_rounded, search.masks(), sensitivity) if mask is not None]
        if len(masks) == len(start) and (check := _Search(trials, masks, scales)).error() <= UNEXPLAINED * first:
            # An element that moves the results very little may have been rounded the wrong way, which only shows now.
            if check.longest_step() <= NEAR:
                return [mask > 0 for mask in masks]
            search, error = check, torch.inf
        elif not error < 0.95 * before or time.monotonic() > deadline:
            break
        before = error
    return None


class _Search:
    """Minimises the squared error by L-BFGS, over steps from `start` that are scaled to move the results alike."""

    def __init__(self, trials: list[Trial], start: list[Tensor], scales: list[Tensor]) -> None:
        self._trials, self._start, self._scales = trials, start, scales
        self._steps = [torch.zeros_like(mask, requires_grad=True) for mask in start]
        self._optimiser = torch.optim.LBFGS(
            self._steps, max_iter=ITERATIONS_A_ROUND, history_size=HISTORY, line_search_fn="strong_wolfe"
        )

    def masks(self) -> list[Tensor]:
        return [mask + scale * step for mask, scale, step in zip(self._start, self._scales, self._steps, strict=True)]

    def error(self) -> float:
        """Returns the error, and leaves its gradient on the steps."""
        for step in self._steps:
            step.grad = torch.zeros_like(step)
        total = 0.0
        with torch.enable_grad():
            for trial in self._trials:  # One at a time, so that only one trial's activations are held.
                (error := trial.error(self.masks())).backward(inputs=self._steps)
                total += float(error.detach())
        return total

    def advance(self) -> float:
        """Takes a few steps, and returns the error before them."""
        return float(self._optimiser.step(self.error))

    def longest_step(self) -> float:
        """Returns how far Newton's method would move any one element, by the gradient that `error` left."""
        pairs = zip(self._steps, self._scales, strict=True)
        return max(float((step.grad * scale).abs().max()) / 2 for step, scale in pairs if step.grad is not None)


def _rounded(mask: Tensor, sensitivity: Tensor) -> Tensor | None:
    """Rounds to 0 and to one other level, which is not 1 for a kernel that scales what it keeps wrongly."""
    mask, matters = mask.detach(), sensitivity > 0
    if not matters.any():
        return torch.ones_like(mask)
    level = mask[matters].square().sum() / mask[matters].sum()
    rounded = torch.where(matters & (mask < level / 2), 0, level)
    return rounded if (mask - rounded)[matters].abs().max() <= NEAR * level else None
