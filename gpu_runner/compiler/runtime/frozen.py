"""Keeps what a graph derives from frozen weights. Everything below the imports is copied into the graph's module."""

import contextlib
import mmap
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch


class _Derived(list[torch.Tensor]):
    """A list that can be weakly referred to."""


class _HugePages:
    """Gathers tensors in huge pages. Streaming from small ones loses up to a fifth of the time to TLB misses."""

    PAGE_BYTES, REGION_BYTES, LEAST_BYTES = 2 << 20, 32 << 20, 64 << 10

    def __init__(self) -> None:
        self.free = torch.empty(0, dtype=torch.uint8, device="cpu")

    def moved(self, tensor: torch.Tensor) -> torch.Tensor:
        """Copies a dense tensor. A region takes memory only as it fills, and is freed with the last tensor in it."""
        size = tensor.nbytes
        if size < self.LEAST_BYTES or not hasattr(mmap, "MADV_HUGEPAGE"):
            return tensor
        if size > len(self.free):
            region = mmap.mmap(-1, max(size, self.REGION_BYTES) + 2 * self.PAGE_BYTES, flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):  # Linux may have been built without them.
                region.madvise(mmap.MADV_HUGEPAGE)
            whole = torch.frombuffer(region, dtype=torch.uint8)
            self.free = whole[-whole.data_ptr() % self.PAGE_BYTES :]
        own, self.free = self.free[:size], self.free[size + -size % 64 :]
        return own.view(tensor.dtype).as_strided(tensor.shape, tensor.stride()).copy_(tensor)


class _Frozen:
    shared: ClassVar["weakref.WeakValueDictionary[object, _Derived]"] = weakref.WeakValueDictionary()
    """What any graph holds. Whoever loads several graphs gives them one table, so that each weight is packed once."""

    def __init__(self, recipes: Sequence[tuple[Callable[..., Any], Sequence[int]]]) -> None:
        """Each recipe is a function, whose name says what it does, and the positions of its weights."""
        self.recipes, self.positions = recipes, sorted({k for _, positions in recipes for k in positions})
        self.known: dict[object, tuple[list[int], list[torch.Tensor], object]] = {}
        """There is an entry for each set of weights, since one graph can serve several layers or models."""

    def __call__(self, args: Sequence[Any]) -> list[torch.Tensor]:
        weights = list(map(args.__getitem__, self.positions))
        places, versions = tuple(map(torch.Tensor.data_ptr, weights)), self.versions(weights)
        entry = self.known.get(places)
        if not entry or entry[0] != versions:
            entry = self.known[places] = [], [], None  # What was stale is freed first.
            pages = _HugePages()
            made = [self.derive(function, [args[k] for k in positions], pages) for function, positions in self.recipes]
            # An address stands for a weight only while its memory lives.
            alive = [weakref.ref(w.untyped_storage(), lambda _: self.known.pop(places, None)) for w in weights]
            entry = self.known[places] = versions, [tensor for each in made for tensor in each], (made, alive)
        return entry[1]

    def derive(self, function: Callable[..., Any], weights: list[torch.Tensor], pages: _HugePages) -> _Derived:
        key = function.__name__, *(weight.data_ptr() for weight in weights), *self.versions(weights)
        return self.shared.get(key) or self.shared.setdefault(key, _Derived(map(pages.moved, function(*weights))))

    @staticmethod
    def versions(weights: list[torch.Tensor]) -> list[int]:
        try:
            return list(map(operator.attrgetter("_version"), weights))
        except RuntimeError:  # A tensor that was made under inference_mode does not count its updates.
            return [0 if weight.is_inference() else weight._version for weight in weights]

    def forget(self) -> None:
        self.known.clear()
        self.shared.clear()
