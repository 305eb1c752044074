"""Points `triton.language` at the builder, for the rest of this process's life."""

import functools
import types
from collections.abc import Callable
from typing import Any

import triton.language as tl
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime import interpreter

from gpu_runner.toolchains.triton.interpreter import combining, syntax
from gpu_runner.toolchains.triton.interpreter.builder import Builder
from gpu_runner.toolchains.triton.interpreter.hints import Hints
from gpu_runner.toolchains.triton.interpreter.lockstep import Handle, plain, uniform
from gpu_runner.toolchains.triton.interpreter.replay import Builtins


def install(builder: Builder) -> None:
    builtins, hints = Builtins(builder), Hints(builder)
    Handle.__post_init__ = lambda _: None
    interpreter._patch_attr = lambda owner, name, member, *_: setattr(owner, name, builtins.wrap(member))
    interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))

    def truth(tensor: Any) -> bool:
        data = tensor.handle.data
        # Triton's own code tests whether it was given a tensor, and not what the tensor holds.
        return bool(builtins.recorder or data.size > len(data) or uniform(data.ravel() != 0))

    def index(tensor: Any) -> int:
        if builtins.recorder:
            builtins.recorder.is_replayable = False
        return int(uniform(tensor.handle.data.ravel()))

    tl.tensor.__bool__, tl.tensor.__index__ = truth, index
    # The compiler makes a tensor of `constexpr * tensor`, where Python would wrap that in another constexpr.
    tl.constexpr.__new__ = lambda kind, value=None: value if type(value) is tl.tensor else object.__new__(kind)
    tl.tensor.T = property(lambda tensor: tl.permute(tensor, (1, 0)))

    def after_barrier(function: Callable[..., Any]) -> Callable[..., Any]:
        def called(*args: Any, **kwargs: Any) -> Any:
            builder.create_barrier()  # Reductions and scans pass through shared memory.
            return function(*args, **kwargs)

        return called

    methods = {"reduce": after_barrier(combining.reduce), "associative_scan": after_barrier(combining.associative_scan)}
    for name, method in methods.items():
        setattr(tl.tensor, name, method)
    replacements = {
        **methods,
        **{name: getattr(hints, name) for name in ("multiple_of", "max_contiguous", "max_constancy")},
        "map_elementwise": combining.map_elementwise,
        "range": syntax.steps,
        "condition": lambda condition, **_: condition,
        "static_assert": _static_assert,
    }
    if make := getattr(tl, "make_tensor_descriptor", None):
        replacements["make_tensor_descriptor"] = functools.partial(_make_tensor_descriptor, make)
    vars(tl).update(replacements)
    vars(tl.core).update(replacements)


def _static_assert(cond: Any, msg: Any = "", **_: Any) -> None:
    if not cond:
        raise CompileTimeAssertionFailure(None, None, f"tl.static_assert failed: {plain(msg)}")


def _make_tensor_descriptor(
    make: Callable[..., Any], base: Any, shape: Any, strides: Any, *args: Any, **kwargs: Any
) -> Any:
    """The last stride must be the constant 1, which is what the compiler makes of an argument of 1."""
    *outer, last = strides
    return make(base, shape, [*outer, last.__index__()], *args, **kwargs)
