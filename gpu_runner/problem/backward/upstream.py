"""Draws the upstream gradients that a backward pass starts from, and finds which gradients the reference gives."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from agent_runtime.contracts.problem import NOTHING_TO_DIFFERENTIATE
from agent_runtime.errors import InputError
from gpu_runner.problem.backward.step import Request, TrainingStep, gradients_of, named_outputs

SPARSE_COUNT = 64
Draw = Callable[[Tensor], Tensor]
"""Given a tensor of an output's shape, dtype and device, returns an upstream gradient for that output."""


def dense(like: Tensor) -> Tensor:
    return torch.randn(like.shape, dtype=torch.promote_types(like.dtype, torch.float32), device=like.device).to(like)


def transposed(like: Tensor) -> Tensor:
    """Has its axes in memory in reverse order."""
    order = list(reversed(range(like.dim())))
    return dense(like.permute(order)).permute(order)


def strided(like: Tensor) -> Tensor:
    """Is every second element of longer rows, so that no stride is 1 and no row follows the one before."""
    if not like.dim():
        return dense(like)
    return dense(like.new_empty(*like.shape[:-1], 2 * like.shape[-1] + 3))[..., : 2 * like.shape[-1] : 2]


def expanded(like: Tensor) -> Tensor:
    """Is one value with strides of 0, as `.sum().backward()` gives."""
    return torch.empty((), dtype=like.dtype, device=like.device).fill_(1).expand(like.shape)


def sparse(like: Tensor) -> Tensor:
    """Is zero but for the two ends and a few other elements, so that each term of a long sum is large enough to see."""
    values = dense(like)
    if (count := values.numel()) <= SPARSE_COUNT:
        return values
    kept = torch.zeros(count, dtype=torch.bool, device=like.device)
    kept[torch.randint(count, (SPARSE_COUNT,), device=like.device)] = True
    kept[0] = kept[-1] = True
    return values.masked_fill_(~kept.view(like.shape), 0)


def zero(like: Tensor) -> Tensor:
    return torch.zeros(like.shape, dtype=like.dtype, device=like.device)


def redrawn(request: Request, draw: Draw) -> Request:
    return request | {"upstream_gradients": {name: draw(like) for name, like in request["upstream_gradients"].items()}}


def request_for(step: TrainingStep, inputs: list[Any], filename: str, last_only: bool = False) -> Request:
    """Runs the reference once, which may update its state and its inputs. With `last_only`, the last output alone
    gets an upstream gradient."""
    updates_inputs = False
    try:
        forward = step.forward_pass(inputs)
    except RuntimeError as error:
        if "leaf Variable" not in str(error):
            raise
        forward = step.forward_pass(inputs, updates_inputs := True)
    outputs = named_outputs(forward.returned).items()
    tracked = [(name, output) for name, output in outputs if isinstance(output, Tensor) and output.requires_grad]
    upstream = {name: dense(output.detach()) for name, output in (tracked[-1:] if last_only else tracked)}
    if not (upstream and forward.sources and (wanted := list(gradients_of(forward, upstream)))):
        raise InputError(
            f"{filename} {NOTHING_TO_DIFFERENTIATE}: no gradient flows from an output to a float input or to a "
            "parameter that requires grad. Leave out --backward"
        )
    unused = [name for name in forward.sources if name not in wanted]
    return Request(upstream_gradients=upstream, wanted=wanted, unused=unused, updates_inputs=updates_inputs)
