"""The decompositions for a graph that is differentiated. They apply after autograd, so every derivative is eager's own.

Every floating-point scatter that adds becomes `index_put`. That one is deterministic on a GPU, in a kernel as in eager.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._decomp.decompositions import upsample_compute_output_size
from torch.fx.experimental.symbolic_shapes import statically_known_true

from gpu_runner.compiler.frontend import margins
from gpu_runner.compiler.frontend.training.attention import written_out_backward
from gpu_runner.compiler.lowering.ops.bags import MAX, SUM

aten = torch.ops.aten
Table = dict[Any, Callable[..., Any]]
Kernels = dict[DispatchKey, Callable[..., Any] | None]
"""An operator's Python kernels. None stands for having none."""

_LOWERED_WHOLE = {getattr(aten, f"{name}_backward").default for name in ("elu", "gelu", "hardswish", "hardtanh")}
"""Gradients for which our own lowering beats PyTorch's decomposition."""
_LOWERED_WHOLE |= {aten.nll_loss_forward.default, aten.nll_loss_backward.default}
_LOWERED_WHOLE |= {aten.native_layer_norm_backward.default, aten.native_group_norm_backward.default}
_LOWERED_WHOLE |= {aten._log_softmax_backward_data.default}
_LOWERED_WHOLE |= {aten.native_batch_norm_backward.default}
_RESAMPLINGS = (
    *(f"{mode}{rank}d" for mode in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)),
    *(f"upsample_{mode}" for mode in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")),
)


def for_training(table: Table) -> Table:
    """Adapts the table for inference."""
    own: Table = {
        aten.index_add.default: partial(_index_add, table[aten.index_add.default]),
        aten.scatter_add.default: _scatter_add,
        aten.scatter_reduce.two: _scatter_reduce,
        aten.put.default: _put,
        aten._scaled_dot_product_flash_attention_for_cpu_backward.default: written_out_backward,
        aten.embedding_dense_backward.default: _embedding_backward,
        aten._embedding_bag_backward.default: _embedding_bag_backward,
        aten._embedding_bag_per_sample_weights_backward.default: _bag_weights_backward,
        aten.multi_margin_loss_backward.default: margins.multi_margin_loss_backward,
        aten.multilabel_margin_loss_backward.default: margins.multilabel_margin_loss_backward,
        aten.soft_margin_loss_backward.default: margins.soft_margin_loss_backward,
        aten._weight_norm_interface_backward.default: _weight_norm_backward,
    }
    for name in ("view", "permute", "narrow"):
        own[getattr(aten, f"{name}_copy").default] = partial(_copied, getattr(aten, name).default)
    own[aten.unbind_copy.int] = lambda x, dim=0: [part.clone() for part in x.unbind(dim)]
    for rank in (1, 2, 3):
        own[getattr(aten, f"reflection_pad{rank}d_backward").default] = partial(_pad_backward, True)
        own[getattr(aten, f"replication_pad{rank}d_backward").default] = partial(_pad_backward, False)
    return {op: how for op, how in table.items() if op not in _LOWERED_WHOLE} | own


def resampling_kernels() -> dict[Any, Kernels]:
    """PyTorch decomposes resampling before autograd sees it. With these it stays whole, and has its own derivative."""
    early = DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd
    kernels: dict[Any, Kernels] = {}
    for name in _RESAMPLINGS:
        op, gradient = getattr(aten, name), getattr(aten, f"{name}_backward")
        kernels[op.default] = dict.fromkeys(early)
        kernels[op.vec] = dict.fromkeys(early, partial(_resampled, op.default))
        if DispatchKey.Meta not in gradient.default.py_kernels:  # The one in C++ takes no symbolic sizes.
            kernels[gradient.default] = {DispatchKey.Meta: _resampling_gradient}
    return kernels


def _resampling_gradient(gradient: Tensor, _size: Any, input_size: Sequence[int], *_: Any) -> Tensor:
    return gradient.new_empty(input_size)


def _resampled(op: Any, x: Tensor, size: Any, *rest: Any) -> Any:
    *corners, factors = rest
    size = upsample_compute_output_size(x.shape, size, factors)
    return op(x, size, *corners, *factors or ())


def _copied(view: Any, *args: Any) -> Any:
    return view(args[0].contiguous(), *args[1:]).clone(memory_format=torch.contiguous_format)


def _weight_norm_backward(
    gradient: Tensor, direction: Tensor, length: Tensor, norms: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(gradient.dtype, torch.float32)
    shape = [size if axis == dim else 1 for axis, size in enumerate(direction.shape)]
    gradient, v, g, norms = gradient.to(wide), direction.to(wide), length.to(wide).view(shape), norms.view(shape)
    along = (gradient * v).sum_to_size(shape) / norms
    across = g / norms * (gradient - v * (along / norms))
    return across.to(direction.dtype), along.view(length.shape).to(length.dtype)


def _added(x: Tensor, indices: Sequence[Tensor | None], values: Tensor) -> Tensor:
    result: Tensor = aten.index_put.default(x, list(indices), values, True)
    return result


def _can_be_put(x: Tensor, index: Tensor, source: Tensor) -> bool:
    is_empty = any(statically_known_true(tensor.numel() == 0) for tensor in (x, index))
    return x.is_floating_point() and x.dim() == source.dim() > 0 and not is_empty


def _never_wrapped(index: Tensor, size: int) -> Tensor:
    """`index_put` would count a negative index from the end. This moves it out of range, where eager has it."""
    return index.where(~(index < 0), index - size)


def _index_add(usual: Callable[..., Any], x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> Any:
    if not _can_be_put(x, index, source):
        return usual(x, dim, index, source)
    indices = [*[None] * (dim % x.dim()), _never_wrapped(index.reshape(-1), x.shape[dim])]
    return _added(x, indices, source if alpha == 1 else source * alpha)


def _scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    if not _can_be_put(x, index, source) or index.dim() != x.dim():
        return NotImplemented
    indices = []
    for axis, size in enumerate(index.shape):
        if not statically_known_true(source.shape[axis] == size):
            source = source.narrow(axis, 0, size)
        if axis != dim % x.dim() and statically_known_true(index.stride(axis) == 0):
            index = index.narrow(axis, 0, 1)  # So that the lowering sees whole rows move.
        indices.append(torch.arange(size, device=x.device).view(size, *[1] * (x.dim() - 1 - axis)))
    indices[dim] = _never_wrapped(index, x.shape[dim])
    return _added(x, indices, source)


def _scatter_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True) -> Any:
    return _scatter_add(x, dim, index, source) if reduce == "sum" and include_self else NotImplemented


def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Any:
    return aten.index_put.default(x.reshape(-1), [index.reshape(-1)], source.reshape(-1), accumulate).view(x.shape)


def _counts(size: int, indices: Tensor, is_counted: Tensor | None = None) -> Tensor:
    ones = torch.ones_like(indices, dtype=torch.int32) if is_counted is None else is_counted.int()
    return _added(ones.new_zeros(size), [indices], ones)


def _embedding_backward(gradient: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool) -> Tensor:
    if by_frequency:
        gradient = gradient / _counts(rows, indices)[indices.reshape(-1)].view(*indices.shape, 1)
    if padding >= 0:
        gradient = gradient.where((indices != padding).unsqueeze(-1), 0)
    return _added(gradient.new_zeros(rows, gradient.shape[-1]), [indices], gradient)


def _bags_of(indices: Tensor, offsets: Tensor, bags: int) -> Tensor:
    """Finds each entry's bag again, which spares the forward graph the extra results that hold them."""
    entries = indices.shape[0]
    return _counts(entries + 1, offsets[:bags])[:entries].cumsum(0) - 1


def _embedding_bag_backward(
    gradient: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _bags: Tensor,
    _sizes: Tensor,
    maxima: Tensor,
    rows: int,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    padding: int = -1,
) -> Any:
    if sparse or by_frequency or statically_known_true(indices.numel() * gradient.numel() == 0):
        return NotImplemented
    bags = _bags_of(indices, offsets, gradient.shape[0])
    if mode != SUM:
        sizes = _counts(gradient.shape[0], bags, indices != padding)[:, None]
        if mode == MAX:
            zeros = gradient.new_zeros(rows, gradient.shape[1])
            return zeros.scatter_add(0, maxima.long().where(sizes > 0, 0), gradient.where(sizes > 0, 0))
        gradient = gradient / sizes.clamp(min=1)
    terms = gradient[bags] if weights is None else gradient[bags] * weights[:, None]
    return _embedding_backward(terms, indices, rows, padding, False)


def _bag_weights_backward(
    gradient: Tensor, table: Tensor, indices: Tensor, offsets: Tensor, _bags: Tensor, _mode: int, padding: int = -1
) -> Any:
    if statically_known_true(indices.numel() * gradient.numel() == 0):
        return NotImplemented
    bags = _bags_of(indices, offsets, gradient.shape[0])
    return (gradient[bags] * table[indices]).sum(1).where(indices != padding, 0)


def _pad_backward(reflects: bool, gradient: Tensor, x: Tensor, padding: Sequence[int]) -> Tensor:
    """Folds the margins back onto the elements that they repeat, one axis at a time."""

    def padded(part: Tensor, axis: int, before: int, after: int) -> Tensor:
        return torch.constant_pad_nd(part, [*[0, 0] * (-1 - axis), before, after])

    for k in range(len(padding) // 2):
        axis, (before, after) = -1 - k, padding[2 * k : 2 * k + 2]
        if before < 0 or after < 0:
            gradient = padded(gradient, axis, max(-before, 0), max(-after, 0))
        size, before, after = x.shape[axis], max(before, 0), max(after, 0)
        first, gradient, last = gradient.split([before, size, after], axis)
        if before and reflects:
            gradient = gradient + padded(first.flip(axis), axis, 1, size - 1 - before)
        elif before:
            gradient = gradient + padded(first.sum(axis, keepdim=True), axis, 0, size - 1)
        if after and reflects:
            gradient = gradient + padded(last.flip(axis), axis, size - 1 - after, 1)
        elif after:
            gradient = gradient + padded(last.sum(axis, keepdim=True), axis, size - 1, 0)
    return gradient.clone()
