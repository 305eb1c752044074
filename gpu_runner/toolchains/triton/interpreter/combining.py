"""Reductions and scans. A combine function runs on all pairs of elements at once, as if each pair were a program."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import triton.language as tl

from gpu_runner.toolchains.triton.interpreter.floats import decoded, encoded
from gpu_runner.toolchains.triton.interpreter.lockstep import (
    Array,
    DivergedError,
    aligned,
    as_tensor,
    plain,
    spread,
    tensor_of,
)

_STANDARD: dict[str, np.ufunc] = {
    "_sum_combine": np.add,
    "_prod_combine": np.multiply,
    "_elementwise_max": np.fmax,
    "_elementwise_min": np.fmin,
    "_xor_combine": np.bitwise_xor,
}


def reduce(input: Any, axis: Any, combine_fn: Any, keep_dims: Any = False, **_: Any) -> Any:
    if isinstance(input, tl.tensor):
        return reduce((input,), axis, combine_fn, keep_dims)[0]
    dtypes, blocks = [tensor.dtype for tensor in input], aligned(*(tensor.handle.data for tensor in input))
    rank, is_whole = blocks[0].ndim - 1, plain(axis) is None
    if is_whole:
        blocks = [block.reshape(len(block), -1) for block in blocks]
    along = 1 if is_whole else plain(axis) % rank + 1
    if operation := _standard(combine_fn):
        values = _widened(blocks[0], dtypes[0])
        if values.shape[along] == 2:  # As in every step of a sort, where NumPy's reduction is slow.
            results = [encoded(operation(*np.moveaxis(values, along, 0)), dtypes[0])]
        else:
            results = [encoded(operation.reduce(values, along, values.dtype), dtypes[0])]
    else:
        results = _in_halves(combine_fn, [np.moveaxis(block, along, 0) for block in blocks], dtypes)
    if plain(keep_dims):
        results = [np.expand_dims(result, tuple(range(1, rank + 1)) if is_whole else along) for result in results]
    return tuple(map(tensor_of, results, dtypes))


def associative_scan(input: Any, axis: Any, combine_fn: Any, reverse: Any = False, **_: Any) -> Any:
    if isinstance(input, tl.tensor):
        return associative_scan((input,), axis, combine_fn, reverse)[0]
    dtypes, blocks = [tensor.dtype for tensor in input], aligned(*(tensor.handle.data for tensor in input))
    along, direction = plain(axis) % (blocks[0].ndim - 1) + 1, -1 if plain(reverse) else 1
    blocks = [np.moveaxis(block, along, 0)[::direction] for block in blocks]
    if operation := _standard(combine_fn):
        values = _widened(blocks[0], dtypes[0])
        blocks = [encoded(operation.accumulate(values, 0, values.dtype), dtypes[0])]
    else:
        for reach in (1 << k for k in range((len(blocks[0]) - 1).bit_length())):
            ends = _combined(combine_fn, [b[:-reach] for b in blocks], [b[reach:] for b in blocks], dtypes)
            blocks = [np.concatenate([block[:reach], end]) for block, end in zip(blocks, ends, strict=True)]
    return tuple(map(tensor_of, (np.moveaxis(block[::direction], 0, along) for block in blocks), dtypes))


def map_elementwise(scalar_fn: Any, *args: Any, pack: Any = 1, **_: Any) -> Any:
    if plain(pack) != 1:
        raise NotImplementedError("tl.map_elementwise is emulated only with pack=1")
    blocks = aligned(*(tensor.handle.data for tensor in args))
    results = _on_lanes(scalar_fn, [block.ravel() for block in blocks], [tensor.dtype for tensor in args])
    tensors = tuple(tensor_of(data.reshape(blocks[0].shape), dtype) for data, dtype in results)
    return tensors if len(tensors) > 1 else tensors[0]


def _standard(function: Any) -> np.ufunc | None:
    name = function.fn.__name__
    return _STANDARD.get(name) if function is getattr(tl.standard, name, None) else None


def _widened(block: Array, dtype: Any) -> Array:
    return block.astype(np.float32) if dtype.name == "fp16" else decoded(block, dtype)


def _in_halves(function: Any, blocks: list[Array], dtypes: list[Any]) -> list[Array]:
    """Reduces the first axis by combining neighbours, which keeps the elements in order."""
    while (count := len(blocks[0])) > 1:
        pairs = _combined(function, [b[: count - 1 : 2] for b in blocks], [b[1::2] for b in blocks], dtypes)
        blocks = [np.concatenate([p, b[-1:]]) for p, b in zip(pairs, blocks, strict=True)] if count % 2 else pairs
    return [block[0] for block in blocks]


def _combined(function: Any, lefts: list[Array], rights: list[Array], dtypes: list[Any]) -> list[Array]:
    results = _on_lanes(function, [block.ravel() for block in (*lefts, *rights)], 2 * dtypes)
    return [data.reshape(lefts[0].shape) for data, _ in results]


def _on_lanes(function: Any, lanes: list[Array], dtypes: Sequence[Any]) -> list[tuple[Array, Any]]:
    """Returns each result of a function of scalars, with its type."""
    try:
        returned = function(*map(tensor_of, lanes, dtypes))
    except DivergedError as diverged:
        groups = diverged.groups
    else:
        results = map(as_tensor, returned if isinstance(returned, tuple | list) else [returned])
        return [(spread(result.handle.data, lanes[0].shape), result.dtype) for result in results]
    parts = [_on_lanes(function, [values[group] for values in lanes], dtypes) for group in groups]
    back = np.concatenate(groups).argsort()
    return [(np.concatenate([data for data, _ in same])[back], same[0][1]) for same in zip(*parts, strict=True)]
