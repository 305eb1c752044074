"""Checks the hints that a kernel gives the compiler. It widens accesses on their word, so a false one gives wrong
values or a misaligned address on the hardware."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import triton.language as tl

from gpu_runner.toolchains.triton.interpreter.builder import Builder
from gpu_runner.toolchains.triton.interpreter.lockstep import Array, Handle, as_tensor, numpy_type, plain

_HOST_ALIGNMENT_BYTES = 16
"""A tensor here need not be aligned as far as a GPU's is, and no access is wider than this."""


class Hints:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    def multiple_of(self, input: Any, values: Any, **_: Any) -> Any:
        """The hint speaks of the first value in each run of consecutive ones."""
        if (tensor := as_tensor(input)).dtype.is_floating():
            return input
        data, factor = _integers(tensor), max(_sizes(values))
        if tensor.dtype.is_ptr():
            factor = min(factor, _HOST_ALIGNMENT_BYTES)
        is_false = data % factor != 0
        for axis in range(1, data.ndim):
            np.moveaxis(is_false, axis, -1)[..., 1:] &= np.diff(np.moveaxis(data, axis, -1)) != _step(tensor)
        if is_false.any():
            found = int(data[is_false][0])
            told = f"an address is {found % factor} bytes past one" if tensor.dtype.is_ptr() else f"a value is {found}"
            raise RuntimeError(f"tl.multiple_of promises multiples of {factor}, but {told}. {_HARM}")
        return input

    def max_contiguous(self, input: Any, values: Any, **_: Any) -> Any:
        for axis, size, groups in _groups(input, values):
            if not (breaks := np.diff(groups) != _step(input)).any():
                continue
            if (is_false := breaks & (groups[..., 1:] != 0)).any():
                pair = f"{groups[..., 1:][is_false][0]} follows {groups[..., :-1][is_false][0]}"
                told = "the addresses have gaps" if input.dtype.is_ptr() else pair
                raise RuntimeError(f"tl.max_contiguous promises runs of {size} values, but {told}. {_HARM}")
            # Triton's own matmuls wrap a tail's offsets round to 0. The lanes after that are undefined, so they are
            # given another offset that is in bounds, to show whether they matter.
            groups[..., 1:] = np.where(np.logical_or.accumulate(breaks, -1), groups[..., :1], groups[..., 1:])
            data = np.moveaxis(groups.reshape(*groups.shape[:-2], -1), -1, axis)
            input.handle = Handle(data.astype(input.handle.data.dtype), input.dtype)
            self._builder.hardware.causes[
                f"In {self._builder.kernel}, tl.max_contiguous is false where the offsets wrap round to 0, so the "
                "lanes from there on are undefined: mask them off, or drop the hint"
            ] = None
        return input

    def max_constancy(self, input: Any, values: Any, **_: Any) -> Any:
        for _axis, size, groups in _groups(input, values):
            if np.diff(groups).any():
                raise RuntimeError(f"tl.max_constancy promises runs of {size} equal values, but they differ. {_HARM}")
        return input


_HARM = "A false hint gives wrong results on a GPU"


def _sizes(values: Any) -> list[int]:
    return [plain(values)] if isinstance(plain(values), int) else [plain(value) for value in plain(values)]


def _integers(tensor: Any) -> Array:
    return np.array(tensor.handle.data, np.int64)


def _step(tensor: Any) -> int:
    return numpy_type(tensor.dtype.element_ty).itemsize if tensor.dtype.is_ptr() else 1


def _groups(tensor: Any, values: Any) -> Iterator[tuple[int, int, Array]]:
    """Yields each axis that a hint speaks of, the size of its groups, and the values with each group in a row."""
    if isinstance(tensor, tl.tensor) and tensor.type.is_block() and not tensor.dtype.is_floating():
        for axis, hinted in enumerate(_sizes(values), 1):
            data = np.moveaxis(_integers(tensor), axis, -1)
            if (size := int(np.gcd(hinted, data.shape[-1]))) > 1:
                yield axis, size, data.reshape(*data.shape[:-1], -1, size)
