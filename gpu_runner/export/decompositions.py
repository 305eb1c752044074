"""The decompositions that take an exported graph down to the operators that the generator lowers."""

import contextlib
from typing import Any

import torch

from gpu_runner.export.attention import with_causal_masking

_LOWERED_WHOLE = ("roll", "silu", "mish", "elu", "leaky_relu", "hardtanh", "baddbmm")
"""Operators for which our own lowering, or the library, beats PyTorch's decomposition."""
_UNLIKE_EAGER = (
    # The variance overflows where the deviation does not.
    "std.correction",
    "std_mean.correction",
    # They would accept the negative indices that eager refuses.
    "index_add.default",
    "index_copy.default",
)
"""Operators whose decompositions differ from eager on some values."""


def decompositions() -> Any:
    aten, table = torch.ops.aten, torch.export.default_decompositions()
    for name in (*_LOWERED_WHOLE, *_UNLIKE_EAGER):
        packet, _, overload = name.partition(".")
        with contextlib.suppress(KeyError):
            table.pop(getattr(getattr(aten, packet), overload or "default"))
    attention = aten._scaled_dot_product_flash_attention_for_cpu.default
    table[attention] = with_causal_masking(table[attention])
    return table
