"""The two operators that stand for a kept kernel in a graph: its forward pass and its backward pass.

Tracing and diagnosis call them. A compiled graph calls the kernel directly (`kept_places`).
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.backend.kept_places import places


def _empty_results(place: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    binding = places[place].binding
    token = [tensors[0].new_empty(1, dtype=torch.int64)] if binding.TRAINED else []
    return [*binding.empty_results(tensors), *token]


def _empty_gradients(place: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensors[k].new_empty(tensors[k].shape) for k in places[place].binding.TRAINED]


def _save(ctx: Any, inputs: Any, output: Sequence[Tensor]) -> None:
    """The kernel may have saved any input or result. Saving them all keeps the compiled graph from reusing one."""
    ctx.place, tensors = inputs
    ctx.save_for_backward(*tensors, *output)


def _differentiate(ctx: Any, upstream: Sequence[Tensor | None]) -> Any:
    binding, saved = places[ctx.place].binding, ctx.saved_tensors
    pairs = zip(saved[binding.INPUTS :], upstream, strict=True)
    seeds = [torch.zeros_like(result) if seed is None else seed for result, seed in pairs if result.is_floating_point()]
    gradients = torch.ops.fusewright_kept.backward(ctx.place, [*saved, *seeds])
    found = dict(zip(binding.TRAINED, gradients, strict=True))
    return None, [found.get(k) for k in range(binding.INPUTS)]


_library = torch.library.Library("fusewright_kept", "DEF")
for _name, _fake in (("forward", _empty_results), ("backward", _empty_gradients)):
    torch.library.define(f"fusewright_kept::{_name}", "(str place, Tensor[] tensors) -> Tensor[]", lib=_library)
    torch.library.register_fake(f"fusewright_kept::{_name}", _fake, lib=_library)
_library.impl("forward", lambda place, tensors: places[place].forward(tensors), "CompositeExplicitAutograd")
_library.impl("backward", lambda place, tensors: places[place].backward(tensors), "CompositeExplicitAutograd")
torch.library.register_autograd("fusewright_kept::forward", _differentiate, setup_context=_save, lib=_library)
