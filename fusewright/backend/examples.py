"""Keeps enough of a call's arguments to time a graph later, and keeps none of them alive."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpu_runner.problem.cases import copied

LARGEST_COPY_BYTES = 1 << 20


class _Sketch(NamedTuple):
    original: "weakref.ref[Tensor]"
    like: Tensor
    """An empty tensor of the same dtype, on the same device."""
    shape: Sequence[int]
    strides: Sequence[int]


class Example:
    """Indices and masks steer a kernel, so they are copied. Other tensors are referred to weakly."""

    def __init__(self, args: Sequence[Any]) -> None:
        self._kept = [_kept(arg) if isinstance(arg, Tensor) else arg for arg in args]

    def arguments(self, updated: Sequence[int]) -> list[Any]:
        """Returns the arguments, with copies of those that are `updated`, and random values for any that are gone."""
        args = [_restored(kept) if isinstance(kept, _Sketch) else kept for kept in self._kept]
        return [copied(arg) if k in updated else arg for k, arg in enumerate(args)]


def _kept(tensor: Tensor) -> Tensor | _Sketch:
    if (
        not (tensor.is_floating_point() or isinstance(tensor, torch.nn.Parameter))
        and tensor.nbytes <= LARGEST_COPY_BYTES
    ):
        return copied(tensor)
    return _Sketch(weakref.ref(tensor), tensor.detach().new_empty(0), tensor.shape, tensor.stride())


def _restored(sketch: _Sketch) -> Tensor:
    if (original := sketch.original()) is not None and original.shape == sketch.shape:
        return original
    span = 1 + sum((n - 1) * step for n, step in zip(sketch.shape, sketch.strides, strict=True))
    device = sketch.like.device
    values = torch.rand(max(span, 0), generator=torch.Generator(device), device=device)
    return values.to(sketch.like.dtype).as_strided(sketch.shape, sketch.strides)
