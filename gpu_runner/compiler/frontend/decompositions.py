"""The decompositions that take an exported graph down to the operators that the compiler lowers."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gpu_runner.compiler.frontend.attention import with_causal_masking

_LOWERED_WHOLE = ("roll", "silu", "mish", "elu", "leaky_relu", "hardtanh", "baddbmm")
"""Operators for which our own lowering, or the library, beats PyTorch's decomposition."""
_TENSOR_ENDS = ("Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor")
_UNLIKE_EAGER = (
    # The variance overflows where the deviation does not.
    "std.correction",
    "std_mean.correction",
    # The product overflows unless it is fused with the sum.
    "lerp.Scalar",
    "lerp.Tensor",
    # The outer product overflows before `alpha` can shrink it.
    "addr.default",
    # They would accept the negative indices that eager refuses.
    "index_add.default",
    "index_copy.default",
    # They accept negative indices, and would become `index_copy`.
    "index_fill.int_Scalar",
    "index_fill.int_Tensor",
    # They would accept ends that the dtype cannot hold.
    *(f"{name}.{ends}" for name in ("linspace", "logspace") for ends in _TENSOR_ENDS),
    # They would treat NaN and infinity differently.
    "_softmax_backward_data.default",
    "upsample_linear1d.default",
    "upsample_linear1d.vec",
    "multi_margin_loss.default",
    "multilabel_margin_loss_forward.default",
    # They would differ on a negative index, and on the sign of a zero.
    "_unsafe_masked_index.default",
    "native_dropout_backward.default",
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
    entropy = aten.binary_cross_entropy.default
    table[entropy] = _with_range_check(table[entropy])
    norm, loss = aten.linalg_vector_norm.default, aten.nll_loss_forward.default
    usual_norm = table[norm] if norm in table else torch._decomp.decomposition_table[norm]
    table[norm], table[loss] = _with_single_terms(usual_norm), _summed_from_zero(table[loss])
    return table


def _with_single_terms(usual: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Eager takes a norm of one element as its size, with no power that could overflow."""

    def decomposition(x: Tensor, ord: float = 2, dim: Any = None, *args: Any, **kwargs: Any) -> Tensor:
        sizes = [x.shape[axis] for axis in dim] if dim and x.dim() else x.shape
        is_single = ord != 0 and all(isinstance(size, int) and size == 1 for size in sizes)
        return usual(x, 1 if is_single else ord, dim, *args, **kwargs)

    return decomposition


def _summed_from_zero(usual: Callable[..., Any]) -> Callable[..., Any]:
    """Eager adds the unreduced loss of an unbatched input to 0, so it is never -0."""

    def decomposition(given: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Any:
        loss, total = usual(given, target, weight, reduction, ignored)
        return loss.sum() if given.dim() == 1 and not reduction else loss, total

    return decomposition


def _with_range_check(usual: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Eager refuses a probability outside [0, 1]. Here one becomes an index out of range, which a kernel checks."""

    def decomposition(given: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        is_outside = ~((given >= 0) & (given <= 1) & (target >= 0) & (target <= 1))
        zero = given.new_zeros(1).gather(0, is_outside.any().long().view(1))
        return usual(given, target, *args, **kwargs) - zero[0]

    return decomposition
