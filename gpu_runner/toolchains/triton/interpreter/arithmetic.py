"""The builder's operations on values. Triton's interpreter supplies those that work element by element."""

import dataclasses
import math
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from gpu_runner.targets import Target
from gpu_runner.toolchains.triton.interpreter.floats import AS_BITS, decoded, encoded, truncated
from gpu_runner.toolchains.triton.interpreter.libdevice import FUNCTIONS, instruction
from gpu_runner.toolchains.triton.interpreter.lockstep import (
    Array,
    Handle,
    aligned,
    compact,
    numpy_type,
    plain,
    require_room,
    spread,
)

_ON_ONE_BIT = {np.add: np.not_equal, np.subtract: np.not_equal}
"""Triton's int1 wraps round, where NumPy's bool saturates."""


class Arithmetic(interpreter.InterpreterBuilder):  # type: ignore[misc]
    options: Any

    def __init__(self, target: Target) -> None:
        super().__init__()
        self._has_tf32 = target.device == "cuda"
        self.options = dataclasses.replace(
            self.options,
            sanitize_overflow=False,  # It would redo all integer arithmetic, for an assertion of debug builds.
            default_dot_input_precision="tf32" if target.capability else "ieee",
            allowed_dot_input_precisions=("tf32", "tf32x3", "ieee", "bf16x3", "bf16x6", "hf32"),
        )

    def get_bf16(self, value: float) -> Any:
        return Handle(encoded(np.array([value]), tl.bfloat16), tl.bfloat16)

    def get_all_ones_value(self, dtype: Any) -> Any:
        return Handle(~np.zeros(1, numpy_type(dtype)), dtype.scalar)

    def cast_impl(self, value: Any, to: Any, convert: Callable[[Array, Any], Array] = encoded) -> Any:
        data = convert(decoded(compact(value.data), value.dtype), to.scalar)
        return Handle(spread(data, value.data.shape), to.scalar)

    def create_fp_to_fp(self, value: Any, to: Any, rounding: Any) -> Any:
        return self.cast_impl(value, to, truncated if rounding is not None and rounding.name == "RTZ" else encoded)

    def unary_op(self, value: Any, operation: Any) -> Any:
        return Handle(encoded(operation(decoded(value.data, value.dtype)), value.dtype), value.dtype)

    def binary_op(self, left: Any, right: Any, operation: Any) -> Any:
        dtype = left.dtype
        if dtype.name in AS_BITS:
            result = operation(decoded(left.data, dtype), decoded(right.data, dtype))
        else:
            is_bit = dtype.name == "int1"
            result = (_ON_ONE_BIT.get(operation, operation) if is_bit else operation)(left.data, right.data)
        return Handle(result, tl.int1) if result.dtype.kind == "b" else Handle(encoded(result, dtype), dtype)

    def create_select(self, condition: Any, left: Any, right: Any) -> Any:
        return Handle(np.where(condition.data, left.data, right.data), right.dtype)

    def create_maxnumf(self, left: Any, right: Any) -> Any:
        return self.binary_op(left, right, np.fmax)

    def create_minnumf(self, left: Any, right: Any) -> Any:
        return self.binary_op(left, right, np.fmin)

    def create_clampf(self, value: Any, low: Any, high: Any, propagates_nan: Any) -> Any:
        above, below = (np.fmax, np.fmin) if propagates_nan.name == "NONE" else (np.maximum, np.minimum)
        return self.binary_op(self.binary_op(value, low, above), high, below)

    def create_fma(self, x: Any, y: Any, z: Any) -> Any:
        wide = np.longdouble if z.dtype.name == "fp64" else np.float64
        product = np.multiply(decoded(x.data, x.dtype), decoded(y.data, y.dtype), dtype=wide)
        return Handle(encoded(product + decoded(z.data, z.dtype), z.dtype), z.dtype)

    def create_erf(self, value: Any) -> Any:
        return self.unary_op(value, FUNCTIONS["erf"])

    def create_inline_asm(self, text: str, _: str, operands: list[Any], results: list[Any], *__: Any) -> Any:
        function, dtype = instruction(text), results[0].scalar
        result = Handle(encoded(function(*(decoded(each.data, each.dtype) for each in operands)), dtype), dtype)
        return types.SimpleNamespace(get_result=lambda _: result)

    def create_dot(self, a: Any, b: Any, total: Any, precision: Any, *_: Any) -> Any:
        require_room(max(len(a.data), len(b.data)), total.data[0].size)
        kind = np.float32 if total.dtype.name in ("fp32", "fp16", "bf16") else np.float64  # Integers are exact there.
        left, right = (decoded(factor.data, factor.dtype).astype(kind, copy=False) for factor in (a, b))
        if self._has_tf32 and precision.name == "TF32" and a.dtype.name == "fp32":  # Ten bits of mantissa are read.
            left, right = ((factor.view(np.int32) & -(1 << 13)).view(np.float32) for factor in (left, right))
        product = np.ascontiguousarray(left) @ np.ascontiguousarray(right)
        return Handle(encoded(product + decoded(total.data, total.dtype), total.dtype), total.dtype)

    def create_addptr(self, pointers: Any, offsets: Any) -> Any:
        size = numpy_type(pointers.dtype.element_ty).itemsize
        steps = np.multiply(compact(offsets.data), size, dtype=np.int64, casting="unsafe")
        return Handle(pointers.data + steps.view(np.uint64), pointers.dtype)

    def create_make_range(self, *given: Any) -> Any:
        return Handle(np.arange(*given[-2:], dtype=np.int32)[None], tl.int32)

    def create_splat(self, first: Any, second: Any) -> Any:
        """Triton 3.6 gives a type and a value, and Triton-Ascend a value and a shape."""
        value, shape = (first, second) if isinstance(first, Handle) else (second, first.shape)
        return self.create_broadcast(Handle(value.data.reshape(-1, *(1,) * len(shape)), value.dtype), shape)

    def create_broadcast(self, value: Any, shape: Sequence[Any]) -> Any:
        sizes = tuple(map(plain, shape))
        require_room(len(value.data), math.prod(sizes))
        return Handle(spread(value.data, (len(value.data), *sizes)), value.dtype)

    def create_reshape(self, value: Any, shape: Sequence[Any], *_: Any) -> Any:
        return Handle(value.data.reshape(-1, *map(plain, shape)), value.dtype)

    def create_unsplat(self, value: Any) -> Any:
        return self.create_reshape(value, ())

    def create_expand_dims(self, value: Any, axis: int) -> Any:
        return Handle(value.data[(slice(None),) * (axis + 1) + (None,)], value.dtype)

    def create_trans(self, value: Any, order: Sequence[Any]) -> Any:
        return Handle(value.data.transpose(0, *(plain(axis) + 1 for axis in order)), value.dtype)

    def create_cat(self, left: Any, right: Any) -> Any:
        return Handle(np.concatenate(aligned(left.data, right.data), 1), left.dtype)

    def create_join(self, left: Any, right: Any) -> Any:
        return Handle(np.stack(aligned(left.data, right.data), -1), left.dtype)

    def create_gather(self, source: Any, indices: Any, axis: int) -> Any:
        if indices.data.min() < 0 or indices.data.max() >= source.data.shape[axis + 1]:
            raise IndexError(f"an index of tl.gather is outside its source of {source.data.shape[axis + 1]} elements")
        return Handle(np.take_along_axis(source.data, indices.data, axis + 1), source.dtype)

    def create_histogram(self, values: Any, bins: int, mask: Any = None) -> Any:
        counted = (values.data >= 0) & (values.data < bins) & (True if mask is None else mask.data)
        require_room(len(counted), bins)
        places = (values.data.astype(np.int64) + bins * np.arange(len(counted))[:, None])[counted]
        counts = np.bincount(places, minlength=len(counted) * bins)
        return Handle(counts.astype(np.int32).reshape(-1, bins), tl.int32)
