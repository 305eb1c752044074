"""Copies of a model that share its tensors, so that the caller's own is never changed."""

import contextlib
import copy
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from agent_runtime.errors import InputError
from fusewright.model.export.forwards import restore
from gpu_runner.problem.loading import describe, tensors_in
from gpu_runner.problem.results import equal_or_nan


def shallow_copy(model: nn.Module) -> nn.Module:
    """Returns a copy of the model that shares its tensors, and has none of its kernels."""
    owned = [value for layer in model.modules() for value in vars(layer).values()]
    try:
        shallow = copy.deepcopy(model, {id(tensor): tensor for tensor in tensors_in(owned)})
    except Exception:  # noqa: BLE001  A lock, an open file or a client can refuse in any way. The two then share it.
        shared = [*tensors_in(owned), *(value for value in owned if not _may_lead_to_layers(value))]
        try:
            shallow = copy.deepcopy(model, {id(value): value for value in shared})
        except Exception as error:
            raise InputError(
                f"the model cannot be copied with copy.deepcopy: {describe(error, alone=False)}"
            ) from error
    for layer in shallow.modules():
        restore(layer)
        vars(layer).pop("_compiled_call_impl", None)
    return shallow


def _may_lead_to_layers(value: Any) -> bool:
    return isinstance(value, nn.Module | dict | list | tuple | set | types.MethodType) or callable(value)


def nudged_copy(model: nn.Module, cast: torch.dtype | None) -> nn.Module:
    """Returns a copy of the model with each parameter moved by one ulp, up or down at random."""
    shallow, moved = shallow_copy(model), dict[int, nn.Parameter]()
    for layer in shallow.modules():
        for name, weight in layer._parameters.items():
            if weight is not None and type(weight) is nn.Parameter and weight.is_floating_point():
                if id(weight) not in moved:
                    moved[id(weight)] = nn.Parameter(nudged(weight.detach(), cast), requires_grad=False)
                layer._parameters[name] = moved[id(weight)]
    return shallow


@contextlib.contextmanager
def nudged_in_place(model: nn.Module, cast: torch.dtype | None) -> Iterator[nn.Module]:
    """Does the same to the model itself for a while, since an optimizer knows only the model's own parameters."""
    saved = [(weight, weight.data) for weight in model.parameters() if type(weight) is nn.Parameter]
    try:
        for weight, values in saved:
            weight.data = nudged(values, cast).clone()
        yield model
    finally:
        for weight, values in saved:
            weight.data = values


def nudged(values: Tensor, cast: torch.dtype | None) -> Tensor:
    """Under autocast, an ulp is that of the type `cast`, since a smaller move would be rounded away."""
    if not values.is_floating_point() or values.element_size() == 1:
        return values
    random = torch.Generator(values.device).manual_seed(values.numel())
    is_up = torch.empty_like(values, dtype=torch.bool).bernoulli_(generator=random)
    dtype = cast if cast and values.dtype == torch.float32 else values.dtype
    moved = values.to(dtype).nextafter(torch.where(is_up, torch.inf, -torch.inf).to(dtype)).to(values.dtype)
    # A zero's neighbour is subnormal, which is slow to compute with, and an infinity's is finite.
    return torch.where((values == 0) | ~(values.isfinite() & moved.isfinite()), values, moved)


@contextlib.contextmanager
def buffers_guarded(model: nn.Module) -> Iterator[None]:
    """Raises `InputError` if the body changes the model's buffers, after restoring them."""
    saved = [(name, buffer, buffer.clone()) for name, buffer in model.named_buffers()]
    try:
        yield
    finally:
        changed = [entry for entry in saved if not _is_same(entry[1], entry[2])]
        with torch.inference_mode():
            for _, buffer, value in changed:
                buffer.resize_as_(value).copy_(value)
    if changed:
        advice = "call model.eval() first" if any(layer.training for layer in model.modules()) else "pass state in"
        raise InputError(f"running the model changes its buffer {changed[0][0]}, so no two runs compare; {advice}")


def _is_same(now: Tensor, before: Tensor) -> bool:
    if now.layout != torch.strided or now.is_quantized:
        return True
    return now.shape == before.shape and bool(equal_or_nan(now, before).all())
