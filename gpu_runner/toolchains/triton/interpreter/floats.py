"""Converts to and from the floating-point types that NumPy lacks, as the hardware does."""

import functools
from typing import Any

import numpy as np

from gpu_runner.toolchains.triton.interpreter.lockstep import Array, numpy_type

_FP8 = {"fp8e4nv": (3, 7), "fp8e5": (2, 15), "fp8e4b8": (3, 8), "fp8e5b16": (2, 16), "fp8e4b15": (3, 15)}
"""Each type's mantissa bits and exponent bias."""
_UNSIGNED_ZERO = ("fp8e4b8", "fp8e5b16")
"""AMD's types, whose only NaN has the bits of -0."""
AS_BITS = frozenset(("bf16", *_FP8))


def decoded(data: Array, dtype: Any) -> Array:
    """Returns values that NumPy can compute with."""
    if dtype.name not in AS_BITS:
        return data
    if dtype.name == "bf16":
        return np.left_shift(data, 16, dtype=np.uint32).view(np.float32)
    return _values(dtype.name).take(data)


def encoded(values: Array, dtype: Any) -> Array:
    """Rounds to the nearest value, and ties to even. FP8 saturates, as `cvt.rn.satfinite` does, even at infinity."""
    if dtype.name not in AS_BITS:
        return values.astype(numpy_type(dtype), copy=False)
    values = values.astype(np.float32, copy=False)
    if dtype.name == "bf16":
        bits = values.view(np.uint32)
        codes = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
        codes[np.isnan(values)] = 0x7FFF
        return codes
    midpoints, sizes = _midpoints(dtype.name), np.abs(values)
    codes = midpoints.searchsorted(sizes).astype(np.uint8)
    codes += (codes & 1) & (sizes == midpoints.take(codes, mode="clip"))
    has_one_zero = dtype.name in _UNSIGNED_ZERO
    codes[np.signbit(values) & (codes > 0) if has_one_zero else np.signbit(values)] |= 0x80
    codes[np.isnan(values)] = 0x80 if has_one_zero else 0x7F
    return np.asarray(codes)


def truncated(values: Array, dtype: Any) -> Array:
    """Rounds toward zero."""
    nearest = encoded(values, dtype)
    codes = nearest.view(f"u{nearest.itemsize}") - (np.abs(decoded(nearest, dtype)) > np.abs(values))
    return np.asarray(codes).view(nearest.dtype)


def nan_of(dtype: Any) -> Array:
    return encoded(np.full(1, np.nan, np.float32), dtype)


@functools.cache
def _values(name: str) -> Array:
    """Returns the value of each of an FP8 type's 256 codes."""
    (bits, bias), codes = _FP8[name], np.arange(128)
    exponents, fractions = codes >> bits, codes % (1 << bits) / (1 << bits)
    sizes = np.where(exponents, (1 + fractions) * 2.0 ** (exponents - bias), fractions * 2.0 ** (1 - bias))
    if name == "fp8e5":
        sizes[0x7C], sizes[0x7D:] = np.inf, np.nan
    elif name == "fp8e4nv":
        sizes[0x7F] = np.nan
    values = np.concatenate([sizes, -sizes]).astype(np.float32)
    if name in _UNSIGNED_ZERO:
        values[0x80] = np.nan
    return values


@functools.cache
def _midpoints(name: str) -> Array:
    sizes = _values(name)[:128]
    sizes = sizes[np.isfinite(sizes)]
    return np.asarray((sizes[1:] + sizes[:-1]) / 2)
