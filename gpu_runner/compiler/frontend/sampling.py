"""Decomposes `multinomial` as eager computes it, so that under one seed a kernel picks eager's samples."""

from typing import Any

import torch
from torch import Tensor


def multinomial(weights: Tensor, count: int, replacement: bool = False, *, generator: Any = None) -> Any:
    """Each class's weight is divided by exponential noise, and the largest quotients win. PyTorch draws the noise.

    Eager refuses weights that are negative, not finite or all zero. Here those become an index out of range.
    """
    if generator is not None or (replacement and count != 1):
        return NotImplemented
    noise = torch.ops.aten.exponential.default(torch.empty_like(weights))
    scores = weights / noise
    chosen = scores.argmax(-1, keepdim=True) if count == 1 else scores.topk(count).indices
    largest = torch.where(weights >= 0, weights, torch.inf).amax(-1, keepdim=True)
    is_invalid = (largest == 0) | (largest == torch.inf)
    return chosen + torch.zeros_like(is_invalid, dtype=torch.long).gather(-1, is_invalid.long())
