"""The decompositions that take an exported graph down to the operators that the generator lowers."""

import contextlib
from typing import Any

import torch

_LOWERED_WHOLE = ("roll", "silu", "mish", "elu", "leaky_relu", "hardtanh", "baddbmm")
"""Operators for which our own lowering, or the library, beats PyTorch's decomposition."""


def decompositions() -> Any:
    table = torch.export.default_decompositions()
    for name in _LOWERED_WHOLE:
        with contextlib.suppress(KeyError):
            table.pop(getattr(torch.ops.aten, name).default)
    return table
