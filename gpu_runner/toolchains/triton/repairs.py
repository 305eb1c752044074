"""Patches what Triton's interpreter gets wrong or lacks: bfloat16, TF32, libdevice and autotuning."""

import ast
import contextlib
import dataclasses
import importlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.autotuner import Autotuner

_RENAMED = {"pow": "power", "nearbyint": "rint", "div_rn": "divide", "sqrt_rn": "sqrt", "fast_dividef": "divide"}
_RENAMED |= {"fast_expf": "exp", "fast_logf": "log", "fast_tanhf": "tanh", "fast_powf": "power"}
_RENAMED |= {f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")}
"""NumPy's names for libdevice's functions."""
_ALIKE = "abs exp exp2 expm1 log log2 log10 log1p sqrt cbrt sin cos tan sinh cosh tanh floor ceil trunc rint fmod hypot"
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in (*_ALIKE.split(), "copysign", "isnan", "isinf", "signbit")},
    **{name: getattr(np, theirs) for name, theirs in _RENAMED.items()},
    **{name: np.vectorize(getattr(math, name), otypes=[float]) for name in ("erf", "erfc", "lgamma")},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp10": lambda x: 10**x,
    "fma": lambda x, y, z: x * y + z,
    "round": lambda x: np.trunc(x + np.copysign(0.5, x)),
}
_LIBRARIES = ("libdevice", "cuda.libdevice", "hip.libdevice", "ascend.libdevice")


def apply(interpreter: Any, has_tf32: bool, default_tf32: bool) -> None:
    if has_tf32:
        _tf32(interpreter)
    _bfloat16(interpreter)
    _casts_of_numbers(interpreter)
    _loop_bounds(interpreter)
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(
        builder.options,
        default_dot_input_precision="tf32" if default_tf32 else "ieee",
        allowed_dot_input_precisions=("tf32", "tf32x3", "ieee", "bf16x3", "bf16x6", "hf32"),
    )
    for library in _LIBRARIES:
        with contextlib.suppress(ImportError):
            members = vars(importlib.import_module(f"triton.language.extra.{library}"))
            members.update({name: _elementwise(interpreter, f) for name, f in _FUNCTIONS.items() if name in members})
    _every_config()


def _tf32(interpreter: Any) -> None:
    """Makes `tl.dot` read ten bits of the mantissa, as tensor cores do by default. The interpreter reads them all."""
    dot = interpreter.InterpreterBuilder.create_dot

    def cut(value: Any) -> Any:
        return interpreter.TensorHandle((value.data.view(np.int32) & -(1 << 13)).view(np.float32), value.dtype)

    def truncated_dot(own: Any, a: Any, b: Any, total: Any, precision: Any, *rest: Any) -> Any:
        is_cut = precision.name == "TF32" and a.dtype == tl.float32
        return dot(own, *((cut(a), cut(b)) if is_cut else (a, b)), total, precision, *rest)

    interpreter.InterpreterBuilder.create_dot = truncated_dot


def _bfloat16(interpreter: Any) -> None:
    """Computes bfloat16 in float32 and rounds to nearest even. The interpreter computes on its bits as integers."""
    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle

    def is_narrow(value: Any) -> bool:
        return isinstance(value, handle) and value.dtype.scalar == tl.bfloat16

    def wide(value: Any) -> Any:
        return handle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32) if is_narrow(value) else value

    def narrow(values: Any) -> Any:
        bits = np.asarray(values, np.float32).view(np.uint32)
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return handle(np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16), tl.bfloat16)

    def through_float32(method: Any, narrows: bool = True) -> Any:
        def computed(own: Any, *args: Any) -> Any:
            result = method(own, *map(wide, args))
            if not any(map(is_narrow, args)) or not narrows:
                return result
            return handle(result.data, tl.int1) if result.data.dtype == bool else narrow(result.data)

        return computed

    for name in ("binary_op", "unary_op", "create_fma", "create_clampf"):
        setattr(builder, name, through_float32(getattr(builder, name)))
    builder.create_dot = through_float32(builder.create_dot, narrows=False)
    cast = builder.cast_impl
    builder.cast_impl = lambda own, value, to: (
        narrow(wide(value).data) if to.scalar == tl.bfloat16 else cast(own, wide(value), to)
    )
    builder.get_bf16 = lambda _, value: narrow(np.array([value]))

    def widened(own: Any, tensor: Any) -> Any:
        return own.to_tensor(wide(tensor.handle).data, tl.float32) if is_narrow(tensor.handle) else tensor

    def narrowed(tensor: Any) -> Any:
        kind = tl.block_type(tl.bfloat16, list(tensor.handle.data.shape)) if tensor.type.is_block() else tl.bfloat16
        return tl.tensor(narrow(tensor.handle.data), kind)

    def widening(apply: Any) -> Any:
        def applied(own: Any, given: Any) -> Any:
            tensors = given if isinstance(given, tuple) else (given,)
            if not any(is_narrow(tensor.handle) for tensor in tensors):
                return apply(own, given)
            results = apply(own, tuple(widened(own, tensor) for tensor in tensors))
            pairs = zip(results if isinstance(results, tuple) else (results,), tensors, strict=True)
            back = [narrowed(result) if is_narrow(tensor.handle) else result for result, tensor in pairs]
            return tuple(back) if isinstance(results, tuple) and isinstance(given, tuple) else back[0]

        return applied

    for operations in (interpreter.ReduceOps, interpreter.ScanOps):
        operations.apply = widening(operations.apply)


def _casts_of_numbers(interpreter: Any) -> None:
    """Lets `.to` work on a loop variable or a float argument, which the interpreter keeps as numbers."""

    def as_tensor(value: Any) -> Any:
        if isinstance(value, float):
            return tl.tensor(interpreter.TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)
        return interpreter._implicit_cvt(value) if isinstance(value, int) else value

    def visit(own: Any, node: ast.Attribute) -> ast.Attribute:
        own.generic_visit(node)
        if node.attr == "to":
            node.value = ast.copy_location(ast.Call(ast.Name("_as_tensor", ast.Load()), [node.value], []), node.value)
        return node

    # The interpreter copies its own globals into each kernel's.
    interpreter._as_tensor, interpreter.ASTTransformer.visit_Attribute = as_tensor, visit


def _loop_bounds(interpreter: Any) -> None:
    """Triton 3.6 takes `int()` of an array of one element, which NumPy refuses from 2.4."""
    patch = interpreter._patch_lang_tensor

    def patched(tensor: Any, *scope: Any) -> None:
        patch(tensor, *scope)
        tensor.__index__ = lambda own: int(own.handle.data.item())

    interpreter._patch_lang_tensor = patched


def _elementwise(interpreter: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    def computed(*args: Any, **_: Any) -> Any:
        tensors = [arg for arg in args if isinstance(arg, tl.tensor)]
        operands = (arg.handle.data if isinstance(arg, tl.tensor) else getattr(arg, "value", arg) for arg in args)
        values = np.atleast_1d(function(*(np.asarray(operand, np.float64) for operand in operands)))
        dtype = next((tensor.dtype for tensor in tensors if tensor.dtype.is_floating()), tl.float32)
        if dtype not in (tl.float32, tl.float64):
            raise TypeError(f"libdevice takes float32 or float64, not {dtype}")
        dtype = tl.int1 if values.dtype == bool else dtype
        result = interpreter.TensorHandle(values.astype(interpreter._get_np_dtype(dtype)), dtype)
        is_block = any(tensor.type.is_block() for tensor in tensors)
        return tl.tensor(result, tl.block_type(dtype, list(values.shape)) if is_block else dtype)

    return computed


def _every_config() -> None:
    """Makes each call use the next config, since any may win on a GPU. Only the first tuning runs them all, because
    what one leaves in an output would hide what another does not write."""
    run = Autotuner.run

    def rotating(own: Any, *args: Any, **kwargs: Any) -> Any:
        result = run(own, *args, **kwargs)
        own.emulated_bench = lambda *_, **__: [1.0, 1.0, 1.0]
        tried = list(getattr(own, "configs_timings", ()))
        for key, config in own.cache.items():
            if config in tried:
                own.cache[key] = tried[(tried.index(config) + 1) % len(tried)]
        return result

    Autotuner.run = rotating
