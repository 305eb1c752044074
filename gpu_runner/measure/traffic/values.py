"""An integer, mask or pointer of a kernel, in all its programs at once.

A large launch has billions of addresses, but its tiles repeat. So a value is kept as an offset for each program plus
one of a few patterns, and an operation is worked out once for each distinct case. The result is exact, except that
integers have 64 bits and never wrap.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agent_runtime.errors import UndecidedError

Integers = NDArray[np.int64]
MOST_ELEMENTS = 1 << 25
"""This limits every table of patterns or addresses, to keep a count within a few gigabytes."""
_FIRST = np.zeros(1, np.int64)


@dataclass(frozen=True)
class Value:
    """Program `p` holds `offset[p] + patterns[choice[p]]`. An axis along which nothing varies may have length 1."""

    offset: Integers
    choice: Integers
    patterns: Integers
    """Each starts with 0."""
    unknown: tuple[int, ...] | None = None
    """Set if the value depends on data: the shape along which that data may vary, after a 2 if it may also vary
    between programs or trips, or else a 1. The data is taken to be 1, so such a mask is as true as it can be."""

    @property
    def is_flat(self) -> bool:
        """Whether all the lanes of a tile are equal."""
        return self.patterns.size == 1

    @property
    def variation(self) -> tuple[int, ...]:
        """The shape along which it varies at all, in the form of `unknown`."""
        own = (1 if len(self.offset) == len(self.choice) == 1 else 2, *self.patterns.shape[1:])
        return union([own, self.unknown]) or own

    def extremes(self) -> tuple[Integers, Integers]:
        """Returns the least and the greatest element of each program's pattern."""
        lanes = self.patterns.reshape(len(self.patterns), -1)
        return lanes.min(1)[self.choice], lanes.max(1)[self.choice]


def scalar(offset: Any, rank: int = 0) -> Value:
    """Makes a flat tile from one number, or from one for each program."""
    offsets = np.atleast_1d(np.asarray(offset, np.int64))
    return Value(_squeezed(offsets), _FIRST, np.zeros((1,) * (rank + 1), np.int64))


def tile(elements: Integers) -> Value:
    return _normalised(_FIRST, _FIRST, elements[None])


def data(variation: tuple[int, ...]) -> Value:
    return replace(scalar(1, len(variation) - 1), unknown=variation)


def union(shapes: Sequence[tuple[int, ...] | None]) -> tuple[int, ...] | None:
    if not (given := [shape for shape in shapes if shape]):
        return None
    return tuple(max(shape[k] for shape in given if k < len(shape)) for k in range(max(map(len, given))))


def check_size(elements: int) -> None:
    if elements > MOST_ELEMENTS:
        raise UndecidedError("its addresses are too many, or too irregular, to count")


def cases(*columns: Integers) -> tuple[list[Integers], Integers]:
    """Returns the distinct rows of these columns, as columns, and which of them each program has."""
    squeezed, first, choice = list(map(_squeezed, columns)), _FIRST, _FIRST
    for column in squeezed:
        if len(column) > 1:
            distinct, ranks = np.unique(column, return_inverse=True)
            _, first, choice = np.unique(choice * len(distinct) + ranks, return_index=True, return_inverse=True)
    return [column[first] if len(column) > 1 else column.repeat(len(first)) for column in squeezed], choice


def _squeezed(column: Integers) -> Integers:
    return column[:1] if len(column) > 1 and column[0] == column[-1] and (column == column[0]).all() else column


def _normalised(offset: Integers, choice: Integers, patterns: NDArray[Any]) -> Value:
    lanes = patterns.reshape(len(patterns), -1).astype(np.int64)
    offset, lanes = offset + lanes[:, 0][choice], lanes - lanes[:, :1]
    if not lanes.any():
        return scalar(offset, patterns.ndim - 1)
    if len(lanes) > 1:
        seen: dict[bytes, int] = {}
        firsts = [seen.setdefault(pattern.tobytes(), k) for k, pattern in enumerate(lanes)]
        kept, renumbered = np.unique(firsts, return_inverse=True)
        lanes, choice = lanes[kept], _squeezed(renumbered[choice])
    return Value(_squeezed(offset), choice, lanes.reshape(-1, *patterns.shape[1:]))


def _by_case(
    function: Callable[..., NDArray[Any]], offset: Integers, values: Sequence[Value], numbers: Sequence[Integers] = ()
) -> Value:
    """Returns `offset` plus a function of the values' patterns and of some numbers that each program has."""
    columns, choice = cases(*(value.choice for value in values), *numbers)
    shape = union([value.patterns.shape for value in values]) or ()
    check_size(len(columns[0]) * math.prod(shape[1:]))
    arrays = [value.patterns[column] for value, column in zip(values, columns, strict=False)] + columns[len(values) :]
    padded = [array.reshape(array.shape + (1,) * (len(shape) - array.ndim)) for array in arrays]
    return _normalised(offset, choice, function(*padded))


def _rank(*values: Value) -> int:
    return max(value.patterns.ndim for value in values) - 1


def elementwise(function: Callable[..., NDArray[Any]], *values: Value) -> Value:
    """Applies any function. Every distinct offset is a case of its own, so this is for masks and as a last resort."""
    if all(value.is_flat for value in values):
        return scalar(function(*(value.offset for value in values)), _rank(*values))

    def whole(*arrays: Integers) -> NDArray[Any]:
        return function(*(arrays[k] + arrays[len(values) + k] for k in range(len(values))))

    return _by_case(whole, _FIRST, values, [value.offset for value in values])


def add(a: Value, b: Value) -> Value:
    for flat, other in ((a, b), (b, a)):
        if flat.is_flat and _rank(flat) <= _rank(other):
            return Value(_squeezed(a.offset + b.offset), other.choice, other.patterns)
    return _by_case(np.add, a.offset + b.offset, [a, b])


def negate(a: Value) -> Value:
    return Value(-a.offset, a.choice, -a.patterns)


def subtract(a: Value, b: Value) -> Value:
    return add(a, negate(b))


def multiply(a: Value, b: Value) -> Value:
    if a.is_flat and b.is_flat:
        return scalar(a.offset * b.offset, _rank(a, b))
    # One factor's offset shapes the pattern only in the programs where the other's lanes differ.
    offsets = [own.offset * np.not_equal(*other.extremes()) for own, other in ((a, b), (b, a))]
    return _by_case(lambda p, q, x, y: x * q + y * p + p * q, a.offset * b.offset, [a, b], offsets)


def select(condition: Value, a: Value, b: Value) -> Value:
    return add(b, multiply(condition, subtract(a, b)))


def compare(predicate: np.ufunc, a: Value, b: Value) -> Value:
    gap = subtract(a, b)
    if gap.is_flat:
        return scalar(predicate(gap.offset, 0), _rank(gap))
    low, high = gap.extremes()
    # The tiles that lie wholly on one side of the bound are all one case.
    return _by_case(lambda p, x: predicate(p + x, 0), _FIRST, [gap], [np.clip(gap.offset, -high - 1, 1 - low)])


def floor_divide(a: Value, b: Value) -> Value:
    if a.is_flat or not b.is_flat or (b.offset <= 0).any():
        return elementwise(lambda x, y: x // np.where(y, y, 1), a, b)
    low, high = a.extremes()
    whole, rest = np.divmod(a.offset, b.offset)
    # So are the tiles that lie between two multiples of the divisor.
    rest = np.where((rest + low >= 0) & (rest + high < b.offset), -low, rest)
    return _by_case(lambda p, x, y: (p + x) // y, whole, [a], [rest, b.offset])


def divide(a: Value, b: Value) -> Value:
    """Rounds towards zero, as Triton does."""
    if all((value.offset + value.extremes()[0] >= 0).all() for value in (a, b)):
        return floor_divide(a, b)
    first, second = (select(compare(np.less, value, scalar(0)), scalar(-1), scalar(1)) for value in (a, b))
    return multiply(multiply(first, second), floor_divide(multiply(first, a), multiply(second, b)))


def remainder(a: Value, b: Value) -> Value:
    return subtract(a, multiply(divide(a, b), b))


def bitwise_and(a: Value, b: Value) -> Value:
    """Masking the low or the high bits is a remainder or a rounding, which have few cases."""
    for value, bits in ((a, b), (b, a)):
        if bits.is_flat and len(bits.offset) == 1:
            mask = int(bits.offset[0])
            if 0 < (step := mask + 1 if mask >= 0 else -mask) < 1 << 62 and step.bit_count() == 1:
                rounded = multiply(floor_divide(value, scalar(step)), scalar(step))
                return subtract(value, rounded) if mask >= 0 else rounded
    return elementwise(np.bitwise_and, a, b)


def rearrange(a: Value, move: Callable[[Integers], Integers]) -> Value:
    """Moves lanes about. `move` is given the patterns, with their leading axis."""
    moved = _normalised(a.offset, a.choice, move(a.patterns))
    return replace(moved, unknown=a.unknown and move(np.zeros(a.unknown, np.int64)).shape)


def reduce(combine: np.ufunc, a: Value, axis: int, length: int) -> Value:
    def combined(patterns: Integers) -> Integers:
        whole = (*patterns.shape[: axis + 1], length, *patterns.shape[axis + 2 :])
        return np.asarray(combine.reduce(np.broadcast_to(patterns, whole), axis + 1))

    if combine in (np.add, np.maximum, np.minimum):
        return _normalised(a.offset * (length if combine is np.add else 1), a.choice, combined(a.patterns))
    return _by_case(lambda p, x: combined(p + x), _FIRST, [a], [a.offset])
