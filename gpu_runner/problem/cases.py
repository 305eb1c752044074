"""The input sets that kernels are checked on, and random parameters to go with them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from gpu_runner.problem.backward import upstream
from gpu_runner.problem.fp8 import computable, is_fp8, saturated
from gpu_runner.problem.memory import memory_of

PERIOD = 4093


@dataclass(frozen=True)
class InputSet:
    values: Callable[[Tensor], Tensor] | None = None
    """Makes a float input's values from float32 standard normals of its shape. None keeps the problem's own."""
    stress: bool = False
    random_parameters: bool = True
    only_for_choices: bool = False
    """Whether the set is useful only for a reference that ranks, compares or rounds."""
    upstream_gradient: upstream.Draw = upstream.dense
    last_output_only: bool = False
    """Whether the other outputs get no upstream gradient, as when a loss does not use them."""


def _ramp(noise: Tensor) -> Tensor:
    return torch.linspace(-3, 3, noise.numel(), device=noise.device).view(noise.shape).add_(noise, alpha=1e-3)


def _zero_rows(noise: Tensor) -> Tensor:
    rows = noise.view(-1, noise.shape[-1] if noise.dim() > 1 else 1)
    rows[::3] = 0
    return noise


def _spikes(noise: Tensor) -> Tensor:
    places = torch.randint(noise.numel(), (noise.numel() // 500 + 1,), device=noise.device)
    noise.view(-1)[places] *= 1000
    return noise


def _edges(noise: Tensor) -> Tensor:
    """Makes the first and last element along each axis dominate, so that missing one shows in any precision."""
    scale = torch.ones_like(noise)
    for axis in range(noise.dim()):
        scale.select(axis, 0).fill_(20)
        scale.select(axis, -1).fill_(20)
    return noise.mul_(scale)


def _pairs(noise: Tensor) -> Tensor:
    """Gives half of the values one equal neighbour. Such ties are small enough to try every way of breaking them."""
    rows = noise.view(-1, noise.shape[-1] if noise.dim() else 1)
    second = rows[:, 1::2]
    second.copy_(torch.where(torch.rand_like(second) < 0.5, rows[:, :-1:2], second))
    return noise


INPUT_SETS = {
    "own inputs": InputSet(random_parameters=False),
    "random parameters": InputSet(),
    "normal": InputSet(lambda noise: noise),
    "negative": InputSet(lambda noise: noise.abs_().neg_()),
    "x1e-3": InputSet(lambda noise: noise.mul_(1e-3)),
    "x100": InputSet(lambda noise: noise.mul_(100), stress=True),
    "+100": InputSet(lambda noise: noise.add_(100), stress=True),
    "-200": InputSet(lambda noise: noise.sub_(200), stress=True),
    "ramp": InputSet(_ramp, stress=True),
    "zero rows": InputSet(_zero_rows, stress=True),
    "spikes": InputSet(_spikes, stress=True),
    "edges": InputSet(_edges, stress=True),
    "whole numbers": InputSet(lambda noise: noise.mul_(2).round_(), stress=True),
    "pairs": InputSet(_pairs, only_for_choices=True),
    "constant": InputSet(lambda noise: noise.fill_(0.75), stress=True),
}
BACKWARD_SETS = {
    "a transposed upstream gradient": InputSet(upstream_gradient=upstream.transposed),
    "a strided upstream gradient": InputSet(upstream_gradient=upstream.strided),
    "an expanded upstream gradient": InputSet(upstream_gradient=upstream.expanded),
    "a sparse upstream gradient": InputSet(upstream_gradient=upstream.sparse),
    "a zero upstream gradient": InputSet(upstream_gradient=upstream.zero),
    "an upstream gradient for the last output alone": InputSet(last_output_only=True),
}
"""These are added under `backward`. They have the problem's own inputs, and random parameters."""
EVERY_SET = INPUT_SETS | BACKWARD_SETS


def copied(tensor: Tensor) -> Tensor:
    """Returns a copy with the same strides, gaps and overlaps included."""
    return memory_of(tensor).clone().as_strided(tensor.shape, tensor.stride())


def distinct_elements(tensor: Tensor) -> Tensor:
    """Returns a writable view of a tensor, without the repeats that `expand` makes."""
    shape = [n if step else 1 for n, step in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.as_strided(shape, tensor.stride())


def copied_all(tree: Any) -> Any:
    """Returns a nest of lists, tuples and dictionaries like `tree`, with each tensor `copied`."""
    return tree_map_only(Tensor, copied, tree)


def random_index(values: Tensor) -> tuple[int, ...]:
    return tuple(int(torch.randint(n, ())) for n in values.shape)


def scale_in_turn(values: Tensor, factors: Tensor, into: Tensor) -> None:
    """Multiplies by `PERIOD` repeating factors, since drawing one for each value costs more than most operators."""
    if is_fp8(values.dtype):
        wide = values.float()
        scale_in_turn(wide, factors.float(), wide)
        into.copy_(wide)
        return
    whole = len(values) // PERIOD * PERIOD
    torch.mul(values[:whole].view(-1, PERIOD), factors, out=into[:whole].view(-1, PERIOD))
    torch.mul(values[whole:], factors[: len(values) - whole], out=into[whole:])


def spiked(tensor: Tensor) -> Tensor:
    """Returns a copy with three outliers: too few for a sample to notice, and too large for a mean to hide."""
    if not (isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.numel()):
        return swapped(tensor)
    values = distinct_elements(fresh := copied(tensor))
    size = min(
        100 * float(computable(values).nan_to_num(0, 0, 0).abs_().mean()) or 1, 1000, torch.finfo(values.dtype).max
    )
    for sign in (1, -1, 1):
        values[random_index(values)] = sign * size
    return fresh


def swapped(tensor: Tensor) -> Tensor:
    """Returns a copy whose largest element has changed places with another, which no checksum of the values notices."""
    if not isinstance(tensor, Tensor) or tensor.numel() < 2 or tensor.is_complex() or tensor.dtype == torch.bool:
        return tensor
    values = distinct_elements(fresh := copied(tensor))
    here = tuple(int(i) for i in torch.unravel_index(computable(values).argmax(), values.shape))
    there = random_index(values)
    values[here], values[there] = values[there].item(), values[here].item()
    return fresh


def refilled(tensor: Tensor, values: Callable[[Tensor], Tensor], positive: bool) -> Tensor:
    """Returns a tensor like this with new `values`. Integers and masks keep the problem's own, since only it knows
    their range. A uniform mask has a quarter flipped, but no row's first element, so that no row is masked whole."""
    if tensor.dtype == torch.bool and tensor.dim() and tensor.numel() and (tensor.all() or not tensor.any()):
        flipped = distinct_elements(fresh := copied(tensor))[..., 1:]
        flipped ^= torch.rand(flipped.shape, device=tensor.device) < 0.25
        return fresh
    if not tensor.is_floating_point() or not tensor.numel():
        return tensor
    drawn = values(torch.randn(distinct_elements(tensor).shape, dtype=torch.float32, device=tensor.device))
    drawn = saturated(drawn.abs_() if positive else drawn, tensor.dtype)
    if (drawn.dtype, drawn.stride(), drawn.shape) == (tensor.dtype, tensor.stride(), tensor.shape):
        return drawn
    distinct_elements(fresh := copied(tensor)).copy_(drawn)
    return fresh


def resized(tensor: Tensor, leading: int) -> Tensor:
    rows = tensor[torch.arange(leading, device=tensor.device) % len(tensor)]
    if tensor.is_contiguous():
        return rows.contiguous()
    return torch.empty_strided(rows.shape, tensor.stride(), dtype=rows.dtype, device=rows.device).copy_(rows)


def with_ties(model: torch.nn.Module, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns the state with one value for all the names of a tied weight."""
    own, first = model.state_dict(keep_vars=True), dict[int, Tensor]()
    return {
        name: first.setdefault(id(own[name]), value) if isinstance(own.get(name), Tensor) else value
        for name, value in state.items()
    }


def random_state(model: torch.nn.Module, initial: dict[str, Tensor]) -> dict[str, Tensor]:
    """Perturbs parameters by their own spread. Buffers keep signs and zeros, so variances and masks stay valid."""
    parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    state = {}
    for name, value in initial.items():
        if isinstance(value, Tensor) and value.is_floating_point() and value.numel():
            wide = value.float()
            if name in parameters or not wide.any():
                spread = float(wide.std()) if wide.numel() > 1 else 0
                wide = torch.randn_like(wide).mul_(spread or 0.5).add_(wide)
            else:
                wide = torch.rand_like(wide).add_(0.5).mul_(wide)
            value = saturated(wide, value.dtype).to(value.dtype)
        state[name] = value
    return state
