"""The input sets that kernels are checked on, and random parameters to go with them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from gpu_runner.wire import memory_of


@dataclass(frozen=True)
class InputSet:
    values: Callable[[Tensor], Tensor] | None = None
    """New values for a float input, given float32 standard normals of its shape. None keeps the problem's own."""
    stress: bool = False
    random_parameters: bool = True


def _ramp(noise: Tensor) -> Tensor:
    return torch.linspace(-3, 3, noise.numel(), device=noise.device).view(noise.shape) + noise * 1e-3


def _zero_rows(noise: Tensor) -> Tensor:
    rows = noise.view(-1, noise.shape[-1] if noise.dim() > 1 else 1)
    rows[::3] = 0
    return noise


def _spikes(noise: Tensor) -> Tensor:
    return torch.where(torch.rand_like(noise) < 0.002, noise * 1000, noise)


INPUT_SETS = {
    "own inputs": InputSet(random_parameters=False),
    "random parameters": InputSet(),
    "normal": InputSet(lambda noise: noise),
    "negative": InputSet(lambda noise: -noise.abs()),
    "ramp": InputSet(_ramp),
    "x1e-3": InputSet(lambda noise: noise * 1e-3),
    "x100": InputSet(lambda noise: noise * 100, stress=True),
    "+100": InputSet(lambda noise: noise + 100, stress=True),
    "zero rows": InputSet(_zero_rows, stress=True),
    "spikes": InputSet(_spikes, stress=True),
    "constant": InputSet(lambda noise: torch.full_like(noise, 0.75), stress=True),
}


def copied(tensor: Tensor) -> Tensor:
    """A copy with the same strides, gaps and overlaps included."""
    return memory_of(tensor).clone().as_strided(tensor.shape, tensor.stride())


def refilled(tensor: Tensor, values: Callable[[Tensor], Tensor], positive: bool) -> Tensor:
    """Integers and masks keep the problem's own values, since only it knows their valid range."""
    if not tensor.is_floating_point() or not tensor.numel():
        return tensor
    fresh = copied(tensor)
    distinct = fresh.as_strided(
        [n if s else 1 for n, s in zip(fresh.shape, fresh.stride(), strict=True)], fresh.stride()
    )
    drawn = values(torch.randn(distinct.shape, dtype=torch.float32, device=tensor.device))
    distinct.copy_(drawn.abs() if positive else drawn)
    return fresh


def resized(tensor: Tensor, leading: int) -> Tensor:
    rows = tensor[torch.arange(leading, device=tensor.device) % len(tensor)]
    if tensor.is_contiguous():
        return rows.contiguous()
    return torch.empty_strided(rows.shape, tensor.stride(), dtype=rows.dtype, device=rows.device).copy_(rows)


def random_state(model: torch.nn.Module, initial: dict[str, Tensor]) -> dict[str, Tensor]:
    """Parameters move by their own spread. Buffers keep their signs and zeros, so variances and masks stay valid."""
    parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    state = {}
    for name, value in initial.items():
        if isinstance(value, Tensor) and value.is_floating_point() and value.numel():
            wide = value.float()
            if name in parameters or not wide.any():
                spread = float(wide.std()) if wide.numel() > 1 else 0
                value = (wide + torch.randn_like(wide) * (spread or 0.5)).to(value.dtype)
            else:
                value = (wide * (torch.rand_like(wide) + 0.5)).to(value.dtype)
        state[name] = value
    return state
