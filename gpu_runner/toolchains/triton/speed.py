"""Patches the slowest parts of Triton's interpreter."""

import ast
import dataclasses
import functools
import inspect
import math
import textwrap
from typing import Any

import numpy as np
import triton.language as tl


def apply(interpreter: Any) -> None:
    builder = interpreter.interpreter_builder
    # It would redo all integer arithmetic in 64 bits, for an assertion that only a debug build makes.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    interpreter.InterpreterBuilder.create_erf = lambda _, x: interpreter.TensorHandle(erf(x.data), x.dtype.scalar)
    _patch_once(interpreter)
    _remember_types(interpreter)
    _reduce_in_halves(interpreter.ReduceOps)


def erf(values: Any) -> Any:
    results = np.fromiter(map(math.erf, values.ravel().tolist()), values.dtype, values.size)
    return results.reshape(values.shape)


def _patch_once(interpreter: Any) -> None:
    """Patches the language once for each launch. The interpreter does so at every call of a helper."""
    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    done: dict[int, Any] = {}

    def patched(function: Any) -> Any:
        if id(function.__globals__) not in done:
            done[id(function.__globals__)] = patch(function)
        return done[id(function.__globals__)]

    def launched(own: Any, *args: Any, **kwargs: Any) -> Any:
        done.clear()
        with np.errstate(all="ignore"):
            return launch(own, *args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patched, launched


def _remember_types(interpreter: Any) -> None:
    """Caches block types. The interpreter spends most of its time building the same few for every value."""
    new_type, new_tensor, numpy_type = tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype
    types: dict[object, dict[str, Any]] = {}
    tensors: dict[str, dict[str, Any]] = {}
    numpy_types: dict[str, Any] = {}

    def block_type(own: Any, element_ty: Any, shape: Any) -> None:
        if (key := (element_ty.name, *(getattr(size, "value", size) for size in shape))) not in types:
            new_type(own, element_ty, shape)
            types[key] = dict(vars(own))
        vars(own).update(types[key])

    def tensor(own: Any, handle: Any, kind: Any) -> None:
        if type(kind) is not tl.block_type:
            new_tensor(own, handle, kind)
            return
        if (key := kind.name) not in tensors:
            new_tensor(own, handle, kind)
            tensors[key] = dict(vars(own))
        vars(own).update(tensors[key], handle=handle)

    def get_np_dtype(kind: Any) -> Any:
        if kind.name not in numpy_types:
            numpy_types[kind.name] = numpy_type(kind)
        return numpy_types[kind.name]

    tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype = block_type, tensor, get_np_dtype


def _reduce_in_halves(reductions: Any) -> None:
    """Calls a reduction's function on whole blocks. The interpreter calls it once for each element."""
    slowly = reductions.generic_reduce

    def reduced(own: Any, tensors: Any) -> Any:
        if not _takes_blocks(own.combine_fn.fn):
            return slowly(own, tensors)
        parts = [
            t.handle.data.ravel() if own.axis is None else np.moveaxis(t.handle.data, own.axis, 0) for t in tensors
        ]
        if len(parts[0]) & (len(parts[0]) - 1):
            return slowly(own, tensors)
        while len(parts[0]) > 1:
            halves = (own.to_tensor(p[k::2], t.dtype) for k in (0, 1) for p, t in zip(parts, tensors, strict=True))
            combined = own.combine_fn.fn(*halves)
            results = combined if isinstance(combined, tuple) else [combined]
            parts = [np.broadcast_to(r.handle.data, p[::2].shape) for r, p in zip(results, parts, strict=True)]
        axes = tuple(range(len(tensors[0].shape))) if own.axis is None else own.axis
        shaped = (np.expand_dims(p[0], axes) if own.keep_dims else p[0] for p in parts)
        results = [own.to_tensor(p, t.dtype) for p, t in zip(shaped, tensors, strict=True)]
        return results[0] if len(results) == 1 else tuple(results)

    reductions.generic_reduce = reduced


@functools.cache
def _takes_blocks(function: Any) -> bool:
    """Returns whether a function is free of Python's own branches, which need single values."""
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))):
        if isinstance(node, ast.If | ast.IfExp | ast.While | ast.BoolOp):
            return False
        if isinstance(node, ast.Call) and not _is_language(function, ast.unparse(node.func).partition(".")[0]):
            return False
    return True


def _is_language(function: Any, name: str) -> bool:
    return inspect.ismodule(owner := function.__globals__.get(name)) and owner.__name__.startswith("triton.language")
