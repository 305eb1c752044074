"""The layouts and awkward sizes that an operator is timed on."""

import math

import torch
from torch import Tensor

LAYOUTS = ("contiguous", "transposed", "sliced", "broadcast")
SIZES = ("odd", "narrow", "wide")
ELEMENTS = 4_000_000
"""A copy of this many floats takes over half a millisecond, so the cost of entering a compiled function is small."""
_SHAPES: dict[int, dict[str, tuple[int, ...]]] = {
    2: {"odd": (-1, 1021), "narrow": (-1, 13), "wide": (3, -1)},
    3: {"odd": (-1, 37, 1021), "narrow": (-1, 259, 13), "wide": (1, 3, -1)},
    4: {"odd": (-1, 37, 45, 51), "narrow": (-1, 259, 13, 11), "wide": (1, 3, -1, 1021)},
    5: {"odd": (-1, 19, 11, 21, 27), "narrow": (-1, 67, 5, 7, 9), "wide": (1, 3, -1, 67, 131)},
}
"""The axis marked -1 takes what is left of the elements."""


class Inputs:
    """Draws tensors of one size. The layout applies to those that `data` returns."""

    def __init__(self, layout: str, size: str, rank: int, elements: int) -> None:
        sizes = _SHAPES[rank][size]
        rest = max(elements // -math.prod(sizes), 3) | 1
        self.layout, self.shape = layout, tuple(rest if n < 0 else n for n in sizes)
        self._generator = torch.Generator().manual_seed(0)

    def data(self, low: float = -3, high: float = 3, dtype: torch.dtype = torch.float32) -> Tensor:
        """A transposed image is channels-last, a slice has gaps between its rows, and a broadcast repeats one axis."""
        shape = self.shape
        if self.layout == "transposed":
            order = (1, 0) if len(shape) == 2 else (0, *range(2, len(shape)), 1)
            stored = self.plain(*(shape[axis] for axis in order), low=low, high=high, dtype=dtype)
            return stored.permute([order.index(axis) for axis in range(len(shape))])
        if self.layout == "sliced":
            return self.plain(*shape[:-1], shape[-1] + 3, low=low, high=high, dtype=dtype)[..., 1:-2]
        if self.layout == "broadcast":
            first = next(axis for axis, n in enumerate(shape) if n > 1)
            return self.plain(*shape[first + 1 :], low=low, high=high, dtype=dtype).expand(shape)
        return self.plain(*shape, low=low, high=high, dtype=dtype)

    def plain(self, *shape: int, low: float = -3, high: float = 3, dtype: torch.dtype = torch.float32) -> Tensor:
        values = torch.empty(shape).uniform_(low, high, generator=self._generator)
        return values > 0 if dtype == torch.bool else values.to(dtype)

    def indices(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=self._generator)

    def distinct(self, limit: int) -> Tensor:
        """Returns about half of the positions below `limit`, shuffled."""
        return torch.randperm(limit, generator=self._generator)[: (limit + 1) // 2]
