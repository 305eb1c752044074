"""Tensor descriptors and block pointers, which both address a block of a strided tensor by its offsets."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpu_runner.toolchains.triton.interpreter.lockstep import Array, numpy_type, plain, require_room

TMA_ALIGNMENT_BYTES = 16


class Window:
    def __init__(self, base: Any, shape: list[Any], strides: list[Any], block: Sequence[Any]) -> None:
        self.base, self.block, self.dtype = base.data, tuple(map(plain, block)), base.dtype.element_ty
        self.element_bytes = numpy_type(self.dtype).itemsize
        self.shape = [size.data for size in shape]
        self.strides_bytes = [stride.data.astype(np.int64) * self.element_bytes for stride in strides]

    def indices(self, offsets: Sequence[Array]) -> list[Array]:
        """Returns the block's indices along each axis."""
        return [offset[:, None] + np.arange(size) for offset, size in zip(offsets, self.block, strict=True)]

    def lanes(self, indices: list[Array], checked: Sequence[int]) -> tuple[Array, Array | None]:
        """Returns each lane's address, and whether it is inside the tensor along the `checked` axes."""
        rank, programs = len(indices), max(map(len, (self.base, *indices, *self.shape, *self.strides_bytes)))
        require_room(programs, int(np.prod([along.shape[1] for along in indices])))
        addresses, mask = self.base.view(np.int64).reshape(-1, *(1,) * rank), None
        for axis, along in enumerate(indices):
            shape = (-1, *(along.shape[1] if other == axis else 1 for other in range(rank)))
            addresses = addresses + (along * self.strides_bytes[axis][:, None]).reshape(shape)
            if axis in checked and not (inside := (along >= 0) & (along < self.shape[axis][:, None])).all():
                mask = inside.reshape(shape) if mask is None else mask & inside.reshape(shape)
        return addresses.view(np.uint64), mask


class BlockPointer:
    def __init__(self, window: Window, offsets: list[Array]) -> None:
        self.window, self.offsets = window, offsets

    def lanes(self, checked: Sequence[int]) -> tuple[Array, Array | None]:
        return self.window.lanes(self.window.indices(self.offsets), checked)


class Descriptor(Window):
    """A tensor descriptor, which must keep the rules of the tensor memory accelerator (TMA)."""

    def __init__(self, base: Any, shape: list[Any], strides: list[Any], block: Sequence[Any], padding: Any) -> None:
        super().__init__(base, shape, strides, block)
        self.padding, self.rounds_to_tf32 = padding, False
        _require_aligned(self.base, "a tensor descriptor's base address")
        for stride in self.strides_bytes[:-1]:
            _require_aligned(stride, "each stride of a tensor descriptor but the last")

    def access(self, offsets: list[Any], writes: bool) -> tuple[Array, Array | None]:
        """The first offset is a block of rows in a gather or a scatter."""
        _require_aligned(offsets[-1].data * self.element_bytes, "a descriptor's offset along the last axis")
        if writes and any((offset.data < 0).any() for offset in offsets):
            raise RuntimeError("a store through a tensor descriptor has a negative offset, which TMA does not allow")
        if offsets[0].data.ndim > 1:
            return self.lanes([offsets[0].data, offsets[1].data[:, None] + np.arange(self.block[1])], (0, 1))
        return self.lanes(self.indices([offset.data for offset in offsets]), range(len(offsets)))


def _require_aligned(counts_bytes: Array, what: str) -> None:
    if over := int((counts_bytes % TMA_ALIGNMENT_BYTES).max()):
        raise RuntimeError(f"{what} must be a multiple of {TMA_ALIGNMENT_BYTES} bytes for TMA, and is {over} over")
