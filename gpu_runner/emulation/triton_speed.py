"""What makes Triton's interpreter slow, done another way."""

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
    _reduce_in_halves(interpreter.ReduceOps)


def erf(values: Any) -> Any:
    results = np.fromiter(map(math.erf, values.ravel().tolist()), values.dtype, values.size)
    return results.reshape(values.shape)


def _patch_once(interpreter: Any) -> None:
    """It patches the whole language again at every call of a helper, `tl.sum` included. Once a launch is enough."""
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


def _reduce_in_halves(reductions: Any) -> None:
    """It calls a reduction's own function once for each element. This calls it on whole blocks of neighbours."""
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
        return [own.to_tensor(p, t.dtype) for p, t in zip(shaped, tensors, strict=True)]

    reductions.generic_reduce = reduced


@functools.cache
def _takes_blocks(function: Any) -> bool:
    """Whether it is free of Python's own decisions, which need single values."""
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))):
        if isinstance(node, ast.If | ast.IfExp | ast.While | ast.BoolOp):
            return False
        if isinstance(node, ast.Call) and function.__globals__.get(ast.unparse(node.func).partition(".")[0]) is not tl:
            return False
    return True
