"""Describes which elements of a tensor a sum or a pool adds up, in a form that can be carried through any reshape."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpu_runner.compiler.ir.index import ONE, Index, product
from gpu_runner.compiler.passes.rewriting import NotApplicableError


class Part(NamedTuple):
    """One factor of an axis. Its `size` elements become `results` sums of `window` elements, `step` apart."""

    size: Index
    results: Index
    window: Index
    step: int = 1

    @staticmethod
    def kept(size: Index) -> "Part":
        return Part(size, size, ONE)

    @staticmethod
    def summed(size: Index) -> "Part":
        return Part(size, ONE, size)

    @property
    def is_kept(self) -> bool:
        return self == Part.kept(self.size)

    @property
    def is_summed(self) -> bool:
        return self == Part.summed(self.size)

    def resized(self, size: Index) -> "Part":
        return Part.kept(size) if self.is_kept else Part.summed(size)


Axis = tuple[Part, ...]
"""The factors of an axis, outermost first. A matmul's rows may be kept by batch and summed by token."""
Sums = tuple[Axis, ...]


def is_kept(axis: Axis) -> bool:
    return all(part.is_kept for part in axis)


def is_summed(axis: Axis) -> bool:
    return all(part.is_summed for part in axis)


def size_of(axis: Axis) -> Index:
    return product(part.size for part in axis)


def counts_of(sums: Sums) -> tuple[Index, ...]:
    """Returns the shape of the result."""
    return tuple(product(part.results for part in axis) for axis in sums)


def terms_of(sums: Iterable[Axis]) -> Index:
    """Counts the terms in each sum."""
    return product(part.window for axis in sums for part in axis)


def only(shape: Sequence[Index], axes: dict[int, Axis]) -> Sums:
    """Returns the sums that keep every axis but the given ones."""
    return tuple(axes.get(dim, (Part.kept(size),)) for dim, size in enumerate(shape))


def reshaped(sums: Sums, shape: Sequence[Index]) -> Sums:
    """Returns the same sums in another shape. Raises `NotApplicableError` if that cuts across them."""
    parts, axes = _merged(part for axis in sums for part in axis), list[Axis]()
    for size in reversed(shape):
        axis: list[Part] = []
        while size != ONE:
            if not parts:
                raise NotApplicableError
            part = parts.pop()
            if not _divides(part.size, size):
                if not (_divides(size, part.size) and (part.is_kept or part.is_summed)):
                    raise NotApplicableError
                parts.append(part.resized(part.size // size))
                part = part.resized(size)
            axis.insert(0, part)
            size //= part.size
        axes.insert(0, tuple(axis))
    return tuple(axes)


def _divides(factor: Index, size: Index) -> bool:
    return size // factor * factor == size


def _merged(parts: Iterable[Part]) -> list[Part]:
    merged: list[Part] = []
    for part in (part for part in parts if part.size != ONE):
        if merged and (is_kept(pair := (merged[-1], part)) or is_summed(pair)):
            merged[-1] = part.resized(size_of(pair))
        else:
            merged.append(part)
    return merged
