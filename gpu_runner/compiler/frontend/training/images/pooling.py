"""Has a pool's gradient save as little as it can.

A max pool saves a byte for each window, the number of the tap that won, where eager saves an int64 index. No gradient
keeps an input alive for its shape alone. `lowering/ops/windows/pools.py` lowers the two operators here.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from gpu_runner.compiler.frontend.training.editing import Editor, replace
from gpu_runner.compiler.lowering.ops.call import per_axis
from gpu_runner.compiler.lowering.ops.windows.sliding import MAX_TAPS

aten = torch.ops.aten
Sizes = Sequence[int]
_FORWARD = {2: aten.max_pool2d_with_indices.default, 3: aten.max_pool3d_with_indices.default}
_BACKWARD = {2: aten.max_pool2d_with_indices_backward.default, 3: aten.max_pool3d_with_indices_backward.default}
_OTHERS = (f"{kind}_pool{rank}d_backward" for kind in ("avg", "_adaptive_avg", "adaptive_max") for rank in (2, 3))
_READ_A_SHAPE = (*_BACKWARD.values(), *(getattr(aten, name).default for name in _OTHERS))


@torch.library.custom_op("fusewright::max_pool_with_taps", mutates_args=())
def max_pool_with_taps(
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> tuple[Tensor, Tensor]:
    """Returns the maxima, and where each is in its window, counted in row-major order."""
    maxima, indices = _FORWARD[len(kernel_size)](x, kernel_size, stride, padding, dilation, ceil_mode)
    taps, places = torch.zeros_like(indices), torch.unravel_index(indices, x.shape[-len(kernel_size) :])
    for place, start, size, gap in zip(places, _starts(maxima, stride, padding), kernel_size, dilation, strict=True):
        taps = taps * size + (place - start) // gap
    return maxima, taps.to(torch.uint8)


@max_pool_with_taps.register_fake
def _(x: Tensor, kernel_size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool) -> Any:
    maxima, _ = _FORWARD[len(kernel_size)](x, kernel_size, stride, padding, dilation, ceil_mode)
    return maxima, torch.empty_like(maxima, dtype=torch.uint8)


@torch.library.custom_op("fusewright::max_pool_gradient", mutates_args=())
def max_pool_gradient(
    grad_output: Tensor,
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
    taps: Tensor,
) -> Tensor:
    """It reads only the shape of `x`. A window whose tap is `MAX_TAPS` passes no gradient on."""
    rank, indices = len(kernel_size), torch.zeros_like(taps, dtype=torch.int64)
    within = torch.unravel_index(taps.long() % MAX_TAPS, tuple(kernel_size))
    for tap, start, size, gap in zip(within, _starts(taps, stride, padding), x.shape[-rank:], dilation, strict=True):
        indices = indices * size + start + tap * gap
    upstream, indices = (each.where(taps < MAX_TAPS, 0) for each in (grad_output, indices))
    gradient: Tensor = _BACKWARD[rank](upstream, x, kernel_size, stride, padding, dilation, ceil_mode, indices)
    return gradient


@max_pool_gradient.register_fake
def _(grad_output: Tensor, x: Tensor, *_: Any) -> Tensor:
    return grad_output.new_empty(x.shape)


def _starts(result: Tensor, stride: Sizes, padding: Sizes) -> Sequence[Tensor]:
    """Returns where each window starts, along each axis."""
    axes = zip(result.shape[-len(stride) :], stride, padding, strict=True)
    return torch.meshgrid([torch.arange(n, device=result.device) * step - pad for n, step, pad in axes], indexing="ij")


def rewrite_pools(graph: fx.Graph) -> None:
    devices = {value.device for node in graph.nodes if isinstance(value := node.meta.get("val"), Tensor)}
    for target in _READ_A_SHAPE:
        for call in graph.find_nodes(op="call_function", target=target):
            rank = next((n for n, backward in _BACKWARD.items() if backward is target), None)
            # An operator on another device than the graph's is left to PyTorch, where ours must never be.
            is_lowered = len(devices) == 1 or call.meta["val"].device.type != "cpu"
            if rank and is_lowered and (settings := _settings(call, rank)):
                call = _by_taps(call, settings)
            _forget_input(call)
    for call in graph.find_nodes(op="call_function", target=aten.convolution_backward.default):
        if not call.args[-1][1]:
            _forget_input(call)


def _forget_input(call: Any) -> None:
    emit, value = Editor(call), call.args[1].meta["val"]
    zero = emit(aten.full.default, [], 0, dtype=value.dtype, device=value.device)
    call.update_arg(1, emit(aten.expand.default, zero, emit.shape_of(call.args[1])))


def _settings(call: Any, rank: int) -> list[Any] | None:
    """Returns the pool's arguments in full, if our operators can take its place."""
    _, x, size, stride, padding, dilation, ceil_mode, indices = call.args
    lists, value = [per_axis(each, rank) for each in (size, stride or size, padding, dilation)], x.meta["val"]
    if indices.target is not operator.getitem or indices.args[0].target is not _FORWARD[rank] or len(indices.users) > 1:
        return None
    if not all(isinstance(number, int) for each in lists for number in each):
        return None
    reach = torch.Size((taps - 1) * gap + 1 for taps, gap in zip(lists[0], lists[3], strict=True))
    is_float = value.dtype in (torch.float32, torch.bfloat16, torch.float16)
    is_empty = statically_known_true(value.numel() == 0)
    return [*lists, ceil_mode] if is_float and not is_empty and reach.numel() <= MAX_TAPS else None


def _by_taps(call: Any, settings: list[Any]) -> fx.Node:
    upstream, x, indices = call.args[0], call.args[1], call.args[-1]
    pool = indices.args[0]
    emit = Editor(pool)
    both = emit(torch.ops.fusewright.max_pool_with_taps.default, pool.args[0], *settings)
    maxima, taps = emit(operator.getitem, both, 0), emit(operator.getitem, both, 1)
    for old in [user for user in pool.users if user is not indices]:
        maxima.meta["val"] = old.meta["val"]  # Its views must still share its memory.
        replace(old, maxima)
    result = call
    if mask := _relu_mask(call, x):
        # Only a window's maximum gets any gradient, so the mask can be taken from the maxima, and kept in the taps.
        (result,) = call.users
        none = emit(aten.full.default, [], MAX_TAPS, dtype=torch.uint8, device=x.meta["val"].device)
        taps = emit(aten.where.self, emit(aten.le.Scalar, maxima, mask.args[1]), none, taps)
    new = Editor(call)(torch.ops.fusewright.max_pool_gradient.default, upstream, x, *settings, taps)
    new.meta["val"] = result.meta["val"]
    replace(result, new)
    for old in (*([call] if mask else []), indices, pool):
        call.graph.erase_node(old)
    return new


def _relu_mask(call: Any, x: fx.Node) -> Any:
    """Returns the `x <= limit` under which the gradient's only reader makes it zero, if there is one."""
    user, *others = call.users
    if others or user.target is not aten.where.self or user.args[2] is not call:
        return None
    mask, zero, _ = user.args
    is_zero = zero.target is aten.scalar_tensor.default and zero.args[0] == 0
    is_mask = mask.target is aten.le.Scalar and not isinstance(mask.args[1], fx.Node)
    return mask if is_zero and is_mask and _origin(mask.args[0]) is _origin(x) else None


def _origin(node: Any) -> Any:
    while node.target in (aten.alias.default, aten.detach.default):
        node = node.args[0]
    return node
