"""Rotates a decoder's queries and keys, and appends the keys and values to its cache."""

import torch
from torch import Tensor


def rotate_half(x: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat((-second, first), dim=-1)


def rope_and_cache(
    q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, k_cache: Tensor, v_cache: Tensor
) -> Tensor:
    """Heads are (batch, heads, tokens, width). `cos` and `sin` have a row for each position that the caches have."""
    cos, sin = cos[positions], sin[positions]
    q = q * cos + rotate_half(q) * sin
    k = k * cos + rotate_half(k) * sin
    k_cache.index_copy_(2, positions, k)
    v_cache.index_copy_(2, positions, v)
    return q
