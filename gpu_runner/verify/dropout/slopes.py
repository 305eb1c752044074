"""Compares a model's gradients with finite differences of its own outputs, which needs no knowledge of its masks."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from gpu_runner.problem.backward.step import GRADIENT, tiled
from gpu_runner.problem.cases import copied, distinct_elements
from gpu_runner.problem.results import named_inputs

Call = Callable[[list[Any], dict[str, Tensor]], dict[str, Tensor]]
"""Makes a step on these arguments and this state, and returns its results."""
DIRECTIONS = 6


def disagreement(call: Call, arguments: list[Any], state: dict[str, Tensor]) -> float:
    """Returns how far the gradients are from predicting the outputs' change along random directions, as a share of
    the size of such a change. Rounding, curvature and kinks keep it above 0, so it is judged beside the reference's."""
    request, given = arguments[-1], named_inputs(arguments) | state
    gradients = {name: found for name, found in call(arguments, state).items() if name.startswith(GRADIENT)}
    generator, errors, sizes = torch.Generator().manual_seed(0), 0.0, 0.0
    for _ in range(DIRECTIONS):
        ends = {name: _either_side(given[name], generator) for name in request["wanted"]}
        after, before = (
            call(*_moved(arguments, state, {k: pair[side] for k, pair in ends.items()})) for side in (0, 1)
        )
        change = sum(
            float((tiled(upstream.cpu(), after[name].shape) * (after[name].double() - before[name]).cpu()).sum())
            for name, upstream in request["upstream_gradients"].items()
        )
        terms = [gradients[GRADIENT + name].cpu() * (up.double() - down).cpu() for name, (up, down) in ends.items()]
        errors += (change - sum(float(each.sum()) for each in terms)) ** 2
        sizes += sum(float(each.square().sum()) for each in terms)
    return math.sqrt(errors / sizes) if sizes else math.inf if errors else 0.0


def _either_side(tensor: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """The step balances rounding against curvature, as the cube root of the dtype's precision does."""
    values = distinct_elements(tensor).double()
    length = torch.finfo(tensor.dtype).eps ** (1 / 3) * (float(values.square().mean().sqrt()) or 1)
    step = length * torch.randn(values.shape, generator=generator, device="cpu").to(values)
    up, down = copied(tensor), copied(tensor)
    distinct_elements(up).copy_(values + step)
    distinct_elements(down).copy_(values - step)
    return up, down


def _moved(
    arguments: list[Any], state: dict[str, Tensor], moved: dict[str, Tensor]
) -> tuple[list[Any], dict[str, Tensor]]:
    """Replaces tensors by name. A tied weight moves under all its names."""
    given = named_inputs(arguments) | state
    inputs = {id(given[name]): tensor for name, tensor in moved.items()}
    tied = {
        other: tensor
        for name, tensor in moved.items()
        for other, value in state.items()
        if name in state and value.shape == tensor.shape and torch.equal(value, state[name])
    }
    return tree_map_only(Tensor, lambda t: inputs.get(id(t), t), arguments), state | tied
