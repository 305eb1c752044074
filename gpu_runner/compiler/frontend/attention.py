"""Keeps `scaled_dot_product_attention` whole, for a template kernel or the library to run."""

from typing import Any

import torch
from torch import Tensor


def with_lengths_tied(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Stands in a table of decompositions. It tells the tracer that there are as many values as keys, which PyTorch's
    fused kernels leave unsaid, so that a cache's keys and values get one symbol for their length."""
    if key.dim() > 1 and value.dim() > 1:
        torch._check(key.shape[-2] == value.shape[-2], lambda: "attention needs as many values as keys")
    return NotImplemented
