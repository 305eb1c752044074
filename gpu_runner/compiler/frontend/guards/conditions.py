"""Prints the conditions that hold while a value stays as it is now. They call the helpers in runtime/checks.py."""

import enum
import inspect
import types
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from agent_runtime.errors import NoKernelError
from gpu_runner.compiler.frontend.guards.assumptions import equals, literal
from gpu_runner.compiler.runtime.checks import _name_of

MOST_COMPARED = 4096
"""The most elements of a tensor or an array that a kernel compares on every call."""
_KNOWN_BY_REPR = (enum.Enum, bytes, complex, range, slice, types.EllipsisType, torch.layout, torch.memory_format)
_OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)


def is_same_value(path: str, value: Any) -> Iterator[str]:
    """Yields conditions on a value. Raises `NoKernelError` if another process could not recognise it."""
    if isinstance(value, Tensor | numpy.ndarray | numpy.generic):
        size = value.numel() if isinstance(value, Tensor) else value.size
        if size > MOST_COMPARED or not (text := literal(value.tolist())):
            raise NoKernelError(f"the values of {path} would be built into the kernel; register it as a buffer")
        yield f"str({path}.dtype) == {str(value.dtype)!r} and _equals({path}.tolist(), {text})"
    elif isinstance(value, _KNOWN_BY_REPR + _OPERATORS):
        yield f"repr({path}) == {repr(value)!r}"
    elif value is None or isinstance(value, bool | torch.dtype):
        yield f"{path} is {value}"
    elif text := literal(value):
        yield f"_equals({path}, {text})"
    elif isinstance(value, int | str):  # Of a subclass.
        yield f"{is_same_type(path, value)} and {equals(path, int(value) if isinstance(value, int) else str(value))}"
    elif isinstance(value, torch.device):
        yield f"{path}.type == torch.device(device={value.type!r}).type"
    elif isinstance(value, set | frozenset) and all(map(literal, value)):
        yield f"{path} == {{{', '.join(sorted(map(repr, value)))}}}" if value else f"not {path}"
    elif isinstance(value, list | tuple):
        yield f"len({path}) == {len(value)}"
        yield from (c for k, item in enumerate(value) for c in is_same_value(f"{path}[{k}]", item))
    elif isinstance(value, type | numpy.ufunc) or inspect.isroutine(value):
        yield f"_is({path}, {_name_of(value)!r})"
    else:
        raise NoKernelError(f"forward reads {path}, a {type(value).__name__} whose changes a kernel could not see")


def is_same_type(path: str, value: Any) -> str:
    if type(value) in (dict, list, tuple, set):
        return f"type({path}) is {type(value).__name__}"
    return f"_is(type({path}), {_name_of(type(value))!r})"


def is_same_layer(path: str, layer: nn.Module) -> str:
    hooks = tuple(type(hook).__name__ for hook in hooks_of(layer))
    given = [path, repr(_name_of(type(layer))), repr(_name_of(type(layer).forward))]
    if hooks:
        given.append(f"hooks={hooks!r}")
    if type(layer).__call__ is not nn.Module.__call__:
        given.append("own_call=True")
    return f"_is_layer({', '.join(given)})"


def hooks_of(layer: nn.Module) -> list[Any]:
    return [*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()]
