"""Values in a batch of programs that run in lockstep, so that Python's cost for an operation is paid once for all.

Every array has a leading axis for the programs, of length 1 if they all hold the same value. A scalar's array has no
other axis. When the programs disagree on a branch, the batch is undone and each group that agrees runs by itself.
"""

from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

Array = np.ndarray[Any, Any]
Handle: Any = interpreter.TensorHandle
MOST_LANES = 1 << 16
"""A batch's blocks have at most this many elements together, so that they stay in the CPU's cache."""
_FIELDS: dict[tuple[str, tuple[int, ...]], dict[str, Any]] = {}
_NUMPY_TYPES: dict[str, np.dtype[Any]] = {}


class DivergedError(Exception):
    """The programs take different paths. Those with equal `choices` take the same."""

    def __init__(self, choices: Array) -> None:
        self.groups = [np.flatnonzero(choices == choices[k]) for k in sorted(np.unique(choices, return_index=True)[1])]


class TooWideError(Exception):
    """The kernel's blocks are too large for a batch of this many programs."""

    def __init__(self, block_lanes: int) -> None:
        self.programs = max(MOST_LANES // block_lanes, 1)


def uniform(choices: Array) -> Any:
    """Returns the one value that all programs hold, for Python to branch on."""
    if len(choices) > 1 and (choices != choices[0]).any():
        raise DivergedError(choices)
    return choices.item(0)


def require_room(programs: int, block_lanes: int) -> None:
    if programs > 1 and programs * block_lanes > MOST_LANES:
        raise TooWideError(block_lanes)


def numpy_type(dtype: Any) -> np.dtype[Any]:
    """Returns the type that holds a Triton type's values. Those that NumPy lacks are held as their bits."""
    if dtype.name not in _NUMPY_TYPES:
        _NUMPY_TYPES[dtype.name] = interpreter._get_np_dtype(dtype)
    return _NUMPY_TYPES[dtype.name]


def tensor_of(data: Array, dtype: Any) -> Any:
    if (key := (dtype.name, data.shape[1:])) not in _FIELDS:
        _FIELDS[key] = vars(tl.tensor(None, tl.block_type(dtype, list(key[1])) if key[1] else dtype))
    return tensor_with(_FIELDS[key], Handle(data, dtype))


def tensor_with(fields: dict[str, Any], handle: Any) -> Any:
    """Returns a tensor with another's type. Triton's constructor takes longer than most arithmetic."""
    tensor = object.__new__(tl.tensor)
    tensor.__dict__.update(fields, handle=handle)
    return tensor


def plain(value: Any) -> Any:
    return value.value if isinstance(value, tl.constexpr) else value


def as_tensor(value: Any) -> Any:
    """Turns a number into a tensor, as the compiler does on assignment, and leaves anything else alone."""
    if type(value) is tl.tensor or not isinstance(plain(value), int | float):
        return value
    return tl.core.to_tensor(plain(value))


def compact(data: Array) -> Array:
    """Returns a view without the repeats that broadcasting made."""
    if 0 not in data.strides:
        return data
    return data[tuple(slice(None) if stride else slice(1) for stride in data.strides)]


def spread(data: Array, shape: tuple[int, ...]) -> Array:
    return data if data.shape == shape else np.broadcast_to(data, shape)


def aligned(*arrays: Array) -> list[Array]:
    """Broadcasts the values of each program against each other, whatever their ranks."""
    rank = max(array.ndim for array in arrays)
    return list(np.broadcast_arrays(*(a.reshape(len(a), *(1,) * (rank - a.ndim), *a.shape[1:]) for a in arrays)))
