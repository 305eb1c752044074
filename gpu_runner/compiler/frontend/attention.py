"""Decomposes causal attention so that it treats NaN and infinity as eager's fused CPU kernel does.

PyTorch's decomposition adds a mask of -inf, so a NaN in a later key reaches every row. The kernel overwrites those
scores instead. It also multiplies a row's weights by the values only up to the end of the row's own block of keys, so
a NaN in a value reaches no earlier block. Two operators stand for that. They are in the graph at every length, since
a hinted range needs one graph for all its sizes.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gpu_runner.compiler.lowering.ops.attention import KEY_BLOCK


def _withhold_nonfinite(values: Tensor) -> Tensor:
    """Replaces the NaNs and infinities after the first block of keys with zeros."""
    return torch.cat([values[:, :, :KEY_BLOCK], values[:, :, KEY_BLOCK:].nan_to_num(0, 0, 0)], 2)


def _restore_nonfinite(result: Tensor, values: Tensor) -> Tensor:
    """Adds what was withheld to the rows that attend to it. Earlier rows of its block weigh it by 0, to give NaN."""
    withheld = values.masked_fill(values.isfinite(), 0)
    withheld[:, :, :KEY_BLOCK] = 0
    rows, last = torch.arange(result.shape[2]), values.shape[2] - 1
    own, ends = rows.clamp(max=last), (rows // KEY_BLOCK * KEY_BLOCK + KEY_BLOCK - 1).clamp(max=last)
    counts = withheld.bool().cumsum(2)
    return (result + withheld.cumsum(2)[:, :, own]).masked_fill(counts[:, :, ends] > counts[:, :, own], math.nan)


@cache
def _operators() -> list[Any]:
    made = []
    for function in (_withhold_nonfinite, _restore_nonfinite):
        operator = torch.library.custom_op(f"fusewright::{function.__name__[1:]}", function, mutates_args=())
        operator.register_fake(lambda first, *_: first.new_empty(first.shape))
        made.append(operator)
    return made


def with_library_attention(table: Any) -> Any:
    """Keeps `scaled_dot_product_attention` whole in a table of decompositions. On a GPU it is the library's call."""
    table.pop(torch.ops.aten.scaled_dot_product_attention.default, None)
    return table


def with_causal_masking(usual: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the decomposition of `_scaled_dot_product_flash_attention_for_cpu` to handle `is_causal`."""
    withhold, restore = _operators()

    def decomposition(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        attn_mask: Tensor | None = None,
        scale: float | None = None,
    ) -> Any:
        if not is_causal:
            return usual(query, key, value, dropout_p, attn_mask=attn_mask, scale=scale)
        if query.dtype == torch.float64 or not query.numel():
            return NotImplemented
        q, k, v = query.float(), key.float(), value.float()
        if q.shape[1] != k.shape[1]:
            k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], 1) for t in (k, v))
        scores = q @ k.mT * (1 / math.sqrt(q.shape[3]) if scale is None else scale)
        scores = scores.masked_fill(torch.arange(k.shape[2]) > torch.arange(q.shape[2])[:, None], -math.inf)
        weights = torch.ops.aten._safe_softmax(scores if attn_mask is None else scores + attn_mask, -1)
        result = restore(weights @ withhold(v), v).to(query.dtype)
        # The kernel's result has the query's layout, which the views after it rely on.
        order = query.dim_order()
        return result.permute(order).contiguous().permute([order.index(d) for d in range(4)]), scores.logsumexp(-1)

    return decomposition
