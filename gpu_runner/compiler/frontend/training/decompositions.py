"""The decompositions for a graph that is differentiated."""

from collections.abc import Callable
from typing import Any

import torch

aten = torch.ops.aten
Table = dict[Any, Callable[..., Any]]

_LOWERED_WHOLE = {getattr(aten, f"{name}_backward").default for name in ("elu", "gelu", "hardswish", "hardtanh")}
"""Gradients for which our own lowering beats PyTorch's decomposition."""
_LOWERED_WHOLE |= {aten.nll_loss_forward.default, aten.nll_loss_backward.default}
_LOWERED_WHOLE |= {aten._log_softmax_backward_data.default, aten.native_layer_norm_backward.default}


def for_training(table: Table) -> Table:
    """Adapts the table for inference. It applies after autograd, so every derivative is eager's own."""
    return {op: how for op, how in table.items() if op not in _LOWERED_WHOLE}
