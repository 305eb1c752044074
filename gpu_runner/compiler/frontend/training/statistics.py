"""Splits a softmax or a norm into its statistics, and a pointwise operator that applies them.

The backward graph can then have the result from the input and two numbers for each row. So a cross-entropy never writes
its log-probabilities, nor a group norm the input of the activation after it.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from gpu_runner.compiler.frontend.training.editing import Editor, replace
from gpu_runner.compiler.frontend.training.prices import is_fused, readers_of, value_of

aten = torch.ops.aten


@torch.library.custom_op("fusewright::softmax_statistics", mutates_args=())
def softmax_statistics(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Returns each row's safe max, which is never -inf, and its sum of `exp(x - safe_max)`, both in float32."""
    return _softmax_statistics(x, dim)


def _softmax_statistics(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    top = x.float().amax(dim, keepdim=True).clamp_min(torch.finfo(torch.float32).min)
    return top.contiguous(), (x - top).exp().sum(dim, keepdim=True).contiguous()


@torch.library.custom_op("fusewright::softmax_given", mutates_args=())
def softmax_given(x: Tensor, top: Tensor, total: Tensor, log: bool) -> Tensor:
    return (x - top - total.log() if log else (x - top).exp() / total).to(x.dtype).contiguous()


@torch.library.custom_op("fusewright::layer_norm_given", mutates_args=())
def layer_norm_given(x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    return _affine((x - mean) * rstd, weight, bias).contiguous()


@torch.library.custom_op("fusewright::group_norm_given", mutates_args=())
def group_norm_given(x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    mean, rstd = (each.repeat_interleave(x.shape[1] // each.shape[1], 1) for each in (mean, rstd))
    result = torch.empty_like(x)
    result.movedim((0, 1), (-2, -1)).copy_(_affine((x.movedim((0, 1), (-2, -1)) - mean) * rstd, weight, bias))
    return result


softmax_statistics.register_fake(_softmax_statistics)
softmax_given.register_fake(lambda x, *_: x.new_empty(x.shape))
layer_norm_given.register_fake(lambda x, *_: x.new_empty(x.shape))
group_norm_given.register_fake(lambda x, *_: torch.empty_like(x))


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    return x * (1 if weight is None else weight) + (0 if bias is None else bias)


def rewrite_statistics(graph: fx.Graph) -> None:
    """Splits what the earlier rewrites, which match a whole softmax, have left."""
    devices = {value.device.type for value in map(value_of, graph.nodes) if isinstance(value, Tensor)}
    for node in list(graph.nodes):
        is_softmax = node.target in (aten._softmax.default, aten._log_softmax.default)
        is_norm = node.target in (aten.native_layer_norm.default, aten.native_group_norm.default)
        if not (is_softmax or is_norm) or "recompute" in node.meta or not is_fused(node):
            continue
        x = value_of(node.all_input_nodes[0])
        if not x.dim() or (x.is_cpu and len(devices) > 1):  # Beside a GPU, the CPU's operators are left to PyTorch.
            continue
        if is_softmax and value_of(node).dtype == x.dtype and _need_not_be_written(node):
            _split_softmax(node)
        elif is_norm and x.dtype == torch.float32:  # A half type's statistics are rounded.
            _split_norm(node)


def _need_not_be_written(result: fx.Node) -> bool:
    """Returns whether the backward graph reads the result, and the forward graph would not write it otherwise."""
    readers = readers_of(result)
    forward = [reader for reader in readers if reader.meta.get("partitioner_tag") != "is_backward"]
    return len(forward) < len(readers) and all(map(is_fused, forward))


def _split_softmax(node: Any) -> None:
    emit, (x, dim, _) = Editor(node), node.args
    both = emit(torch.ops.fusewright.softmax_statistics.default, x, dim)
    top, total = (emit(operator.getitem, both, k) for k in (0, 1))
    is_log = node.target is aten._log_softmax.default
    replace(node, emit(torch.ops.fusewright.softmax_given.default, x, top, total, is_log))


def _split_norm(node: Any) -> None:
    result = next((picked for picked in node.users if picked.args[1] == 0), None)
    if result and _need_not_be_written(result):
        emit, ops = Editor(result), torch.ops.fusewright
        mean, rstd = (emit(operator.getitem, node, k) for k in (1, 2))
        if node.target is aten.native_layer_norm.default:
            replace(result, emit(ops.layer_norm_given.default, node.args[0], mean, rstd, *node.args[2:4]))
        else:
            replace(result, emit(ops.group_norm_given.default, node.args[0], mean, rstd, *node.args[1:3]))
