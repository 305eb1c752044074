"""Makes a call at other sizes out of an example."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from gpu_runner.compiler.frontend.examples.marks import Place, numbers_in
from gpu_runner.compiler.frontend.guards.assumptions import parts_of
from gpu_runner.compiler.frontend.sizes.moving import Instance
from gpu_runner.problem.cases import distinct_elements


class CannotResizeError(Exception):
    """No call at these sizes can be made out of the example."""


def resized_call(
    example: Instance, numbers: Mapping[Place, int], wraps_indices: bool = False, may_repeat: bool = True
) -> list[Any]:
    """Returns the example's inputs with these numbers at their places. With `wraps_indices`, integers that could have
    been indices along an axis are brought within its new size. `may_repeat` lets an index occur twice. A tensor that
    does not change is shared."""
    arguments = example.binding().arguments
    own = numbers_in(arguments)
    shrunk = [(own[place], size) for place, size in numbers.items() if place.axis is not None and size < own[place]]

    def changed(path: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return numbers.get(Place(path), value)
        shape = [numbers.get(Place(path, axis), size) for axis, size in enumerate(value.shape)]
        if shape == list(value.shape) and not (wraps_indices and _holds_integers(value)):
            return value
        tensor = _resized(value, shape, may_repeat)
        if wraps_indices and _holds_integers(value) and tensor.numel():
            bound = min((new for old, new in shrunk if int(value.max()) < old), default=None)
            values = distinct_elements(tensor)
            values.copy_(values if bound is None else torch.where(values < 0, values, values % bound))
        return tensor

    paths = [path for path, value in parts_of(arguments) if not isinstance(value, list | tuple | dict)]
    leaves, structure = tree_flatten(example.inputs, is_leaf=lambda value: not isinstance(value, list | tuple | dict))
    # torch.Size is a tuple that stays one leaf.
    found = iter(paths)
    made = [
        type(leaf)(changed(next(found), n) for n in leaf) if isinstance(leaf, tuple) else changed(next(found), leaf)
        for leaf in leaves
    ]
    return list(tree_unflatten(made, structure))


def _holds_integers(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


def _resized(tensor: Tensor, shape: list[int], may_repeat: bool) -> Tensor:
    """Cuts or repeats the values along each axis. A run of positions, such as 7, 8, 9, goes on counting."""
    values = tensor
    for axis, (old, new) in enumerate(zip(tensor.shape, shape, strict=True)):
        if old == new:
            continue
        if not old or new < 1:
            raise CannotResizeError
        steps = torch.arange(new, device=tensor.device)
        grows_integers, is_last = new > old and _holds_integers(tensor), axis == tensor.dim() - 1
        if grows_integers and is_last and bool((values.diff() == 1).all()):
            values = values[..., :1] + steps.to(tensor.dtype)
        elif grows_integers and is_last and not may_repeat:
            raise CannotResizeError
        else:
            values = values.index_select(axis, steps % old)
    made = tensor.new_empty_strided(shape, _strides(tensor, shape))
    target = distinct_elements(made)
    target.copy_(values[tuple(slice(size) for size in target.shape)])
    return made


def _strides(tensor: Tensor, shape: list[int]) -> list[int]:
    """Keeps the order of the axes in memory. A slice of a larger tensor keeps its strides, as long as it fits."""
    if tensor.is_contiguous():
        return list(torch.empty(shape, device="meta").stride())
    strides, before, after = list(tensor.stride()), 1, 1
    if shape == list(tensor.shape):
        return strides
    for axis in sorted(range(tensor.dim()), key=lambda axis: (strides[axis], tensor.shape[axis])):
        if not (step := strides[axis]):
            continue
        if step == before:
            strides[axis] = after
        elif step < after and shape[axis] > 1:
            raise CannotResizeError
        before, after = step * tensor.shape[axis], strides[axis] * shape[axis]
    return strides
