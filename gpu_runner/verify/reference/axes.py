"""Says which slices of an operator's operands give a slice of its result. An operator that is not here has no rule."""

import math
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils._pytree import tree_leaves

Axes = list[int | None]
"""For each tensor operand, the axis along which it is sliced, or None if all of it is needed."""


def _names(text: str) -> set[str]:
    return set(text.split())


RESHAPES = _names("view _unsafe_view reshape squeeze unsqueeze")
_BROADCASTS = _names("_to_copy clone detach alias copy fill where masked_fill expand zeros_like ones_like full_like")
_REDUCTIONS = _names("sum mean amax amin prod var std var_mean std_mean logsumexp linalg_vector_norm any all select")
_ALONG = _names(
    """_softmax _log_softmax _safe_softmax cumsum cumprod logcumsumexp flip roll glu slice slice_scatter split
    split_with_sizes cat gather index_select index_copy index_add scatter scatter_add"""
)
"""These work along the axes that their `dim` or `dims` names, and treat each position on any other axis alike."""
_BY_SAMPLE = _names("convolution avg_pool2d avg_pool3d _adaptive_avg_pool2d max_pool2d_with_indices")


def name_of(node: Node) -> str:
    return str(node.target.overloadpacket.__name__) if isinstance(node.target, torch._ops.OpOverload) else ""


def operands_of(node: Node) -> list[Node]:
    return [leaf for leaf in tree_leaves([list(node.args), dict(node.kwargs)]) if isinstance(leaf, Node)]


def results_of(node: Node) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(node.meta.get("val")) if isinstance(leaf, Tensor)]


def shape_of(node: Node) -> torch.Size:
    return results_of(node)[0].shape


def argument(node: Node, name: str) -> Any:
    assert isinstance(node.target, torch._ops.OpOverload)
    for k, parameter in enumerate(node.target._schema.arguments):
        if parameter.name == name:
            return node.args[k] if k < len(node.args) else node.kwargs.get(name, parameter.default_value)
    return None


def named_axes(node: Node) -> list[int]:
    """Returns the axes of its first operand that an operator works along. To name none is to name all."""
    rank = len(shape_of(operands_of(node)[0]))
    given = next(
        (dims for name in ("dim", "dims") if (dims := argument(node, name)) not in (None, [], ())), range(rank)
    )
    return [axis % max(rank, 1) for axis in ([given] if isinstance(given, int) else given)]


def operand_axes(node: Node, axis: int, parts: int) -> Axes | None:
    """Returns how to slice the operands for one of `parts` slices of the result along `axis`, or None if unknown."""
    operands = operands_of(node)
    if not operands or not all(map(results_of, operands)):
        return None
    if node.target is operator.getitem:
        return [axis] if operand_axes(operands[0], axis, parts) else None
    if not (name := name_of(node)):
        return None
    shape, shapes = shape_of(node), [shape_of(operand) for operand in operands]
    if any(result.shape[axis : axis + 1] != shape[axis : axis + 1] for result in results_of(node)):
        return None
    rank, others = len(shape), [None] * (len(shapes) - 1)

    def broadcast(own: torch.Size) -> int | None:
        at = axis - rank + len(own)
        return at if at >= 0 and own[at] == shape[axis] else None

    if name in _BROADCASTS or torch.Tag.pointwise in node.target.tags:  # type: ignore[union-attr]
        return list(map(broadcast, shapes))
    if name in RESHAPES:
        return _reshaped(shapes[0], shape, axis, parts)
    if name in ("permute", "transpose", "t"):
        return [_order(node, name, rank)[axis]]
    if name in _REDUCTIONS:
        kept = [at for at in range(len(shapes[0])) if rank == len(shapes[0]) or at not in named_axes(node)]
        return None if kept[axis] in named_axes(node) else [kept[axis]]
    if name in _ALONG and len(shapes[0]) == rank and axis not in named_axes(node):
        is_alike = all(own[axis] == shape[axis] for own in shapes if len(own) == rank)
        return [axis if len(own) == rank else None for own in shapes] if is_alike else None
    if name in ("mm", "bmm", "addmm", "baddbmm"):
        return [*map(broadcast, shapes[:-2]), None if axis == rank - 1 else axis, None if axis == rank - 2 else axis]
    if name in ("native_layer_norm", "_fused_rms_norm") and axis < rank - len(argument(node, "normalized_shape")):
        return [axis, *others]
    if name == "constant_pad_nd" and axis < rank - len(argument(node, "pad")) // 2:
        return [axis]
    if (name in ("tril", "triu") and axis < rank - 2) or (name in _BY_SAMPLE and axis == 0):
        return [axis, *others]
    if name == "embedding":
        return [1, None] if axis == rank - 1 else [None, axis]
    if name == "_scaled_dot_product_flash_attention_for_cpu" and axis == 0:
        return list(map(broadcast, shapes))
    return None


def _reshaped(old: torch.Size, new: torch.Size, axis: int, parts: int) -> Axes | None:
    """Finds the axis that starts at the same place in a row-major order, if its slices have the same ends."""
    for at, length in enumerate(old):
        if length > 1 and math.prod(old[:at]) == math.prod(new[:axis]):
            return [at] if length == new[axis] or not (length % parts or new[axis] % parts) else None
    return None


def _order(node: Node, name: str, rank: int) -> list[int]:
    if name == "permute":
        return [axis % rank for axis in argument(node, "dims")]
    order = list(range(rank))
    first, second = (0, -1) if name == "t" else (argument(node, "dim0"), argument(node, "dim1"))
    order[first], order[second] = order[second], order[first]
    return order
