"""Makes new values for every timed call from a seed, alike in every process."""

import random
from typing import Any

import torch
from torch import Tensor

from gpu_runner.problem.cases import PERIOD, copied_all, distinct_elements, scale_in_turn
from gpu_runner.problem.fp8 import is_fp8
from gpu_runner.problem.loading import tensors_in
from gpu_runner.problem.memory import memory_of

RIPPLES = (0.1, 0.0)
"""How much the factors vary within a tensor. 0 is for a reference that needs structure, such as symmetry."""
_POOL = 1 << 14


class Feed:
    """Scales each float by a factor below 1, so that signs, zeros, masks and ranges stay the problem's own.

    Drawing from the problem's distribution would take ten times as long as most kernels, and would empty the cache.
    """

    def __init__(self, base: list[Any], ripple: float) -> None:
        self.inputs: list[Any] = copied_all(base)
        self._pairs = [pair for pair in zip(tensors_in(base), tensors_in(self.inputs), strict=True) if pair[0].numel()]
        self._ripple = ripple
        self._pool = torch.rand(_POOL, dtype=torch.float32, device="cpu", generator=torch.Generator().manual_seed(0))
        self._in_order = [_keeps_its_order(tensor) for tensor, _ in self._pairs]

    def fill(self, seed: int) -> None:
        draw = random.Random(seed)
        for (base, live), in_order in zip(self._pairs, self._in_order, strict=True):
            if base.is_floating_point() or base.is_complex():
                start, scale = draw.randrange(_POOL - PERIOD), draw.uniform(0.6, 1)
                factors = self._pool[start : start + PERIOD].mul(-self._ripple * scale).add_(scale)
                factors = factors.to(base.device) if is_fp8(base.dtype) else factors.to(base)
                scale_in_turn(memory_of(base), factors, memory_of(live))
            elif in_order:
                memory_of(live).copy_(memory_of(base))
            else:
                values = distinct_elements(base)
                axis = max(range(values.dim()), key=values.size)
                distinct_elements(live).copy_(values.roll(draw.randrange(values.size(axis)), axis))


def _keeps_its_order(tensor: Tensor) -> bool:
    """Whether positions matter, as they do in masks and offsets. Labels and tokens can be rotated instead."""
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        return True
    return bool((tensor.flatten()[1:] >= tensor.flatten()[:-1]).all())
