"""The decompositions for a graph that is differentiated."""

from collections.abc import Callable
from typing import Any

import torch

aten = torch.ops.aten
Table = dict[Any, Callable[..., Any]]

_LOWERED_WHOLE = {getattr(aten, f"{name}_backward").default for name in ("elu", "gelu", "hardswish", "hardtanh")}
"""Gradients for which our own lowering beats PyTorch's decomposition."""


def for_training(table: Table) -> Table:
    """Adapts the table for inference. It applies after autograd, so every derivative is eager's own."""
    return {op: how for op, how in table.items() if op not in _LOWERED_WHOLE}
