"""Works with 8-bit floats, which PyTorch can cast and copy, and do little else with."""

import functools
import math

import torch
from torch import Tensor


def is_fp8(dtype: object) -> bool:
    return isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype.itemsize == 1


def computable(tensor: Tensor) -> Tensor:
    """Returns a float32 copy of an FP8 tensor, and any other tensor as it is."""
    return tensor.float() if is_fp8(tensor.dtype) else tensor


def saturated(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Clamps values that are about to become FP8, so that a large one does not turn into NaN."""
    return values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max) if is_fp8(dtype) else values


def unrounded(rounded: Tensor, near: Tensor) -> Tensor:
    """Returns, of all the values that round to each FP8 element, the one closest to `near`.

    An FP8 result is right if that value is within tolerance. So it may fall on either side of a rounding boundary that
    is within the error of the arithmetic before the cast, and nowhere else.
    """
    low, high = (ends.to(near)[rounded.view(torch.uint8).int()] for ends in _intervals(rounded.dtype))
    is_its_cast = near.to(rounded.dtype).view(torch.uint8) == rounded.view(torch.uint8)  # Overflow included.
    return torch.where(is_its_cast, near, torch.where(near.isnan(), low, near).clamp(low, high))


@functools.cache
def _intervals(dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns, for each bit pattern, the least and the greatest value that rounds to it."""
    values = torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).double()
    steps = values[values.isfinite()].unique()
    steps = torch.cat([2 * steps[:1] - steps[1:2], steps, 2 * steps[-1:] - steps[-2:-1]])
    at = torch.searchsorted(steps, values.nan_to_num(0, 0, 0))
    is_finite = values.abs() < math.inf
    return torch.where(is_finite, (steps[at - 1] + values) / 2, values), torch.where(
        is_finite, (steps[at + 1] + values) / 2, values
    )
