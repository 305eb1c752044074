"""The checks that a kernel's guard calls. Each kernel.py gets a copy of those that it uses, and so needs only torch."""

import dis
import importlib
import re
import sys
import zlib
from typing import Any

import torch

_LIBRARIES = {"torch", "numpy", *sys.stdlib_module_names}
_names: dict[tuple[int, str], tuple[Any, str]] = {}


def _digest(code: Any) -> int:
    """Sums up what a function does, wherever it stands in its file and whichever device it names."""
    steps = []
    for step in dis.get_instructions(code):
        operand = sorted(map(repr, step.argval)) if isinstance(step.argval, frozenset) else step.argval
        steps.append((step.opname, _digest(operand) if hasattr(operand, "co_code") else operand))
    return zlib.crc32(re.sub("[cn]pu|cuda", "", repr(steps)).encode())


def _package_of(thing: Any) -> str:
    """A function's globals say where it is from, since `functools.wraps` copies its `__module__` from another."""
    names = getattr(thing, "__globals__", None)
    home = names.get("__name__", "?") if isinstance(names, dict) else getattr(thing, "__module__", None)
    return (home or "builtins").partition(".")[0]


def _name_of(thing: Any) -> str:
    """Names a class or a function alike in every process. A function of the user's is also known by its bytecode."""
    if (package := _package_of(thing)) in _LIBRARIES:
        return f"{thing.__module__ if isinstance(thing, type) else package}.{thing.__name__}"
    if code := getattr(thing, "__code__", None):
        return f"{code.co_name} py{sys.version_info.major}{sys.version_info.minor} x{_digest(code):x}"
    return str(thing.__qualname__)


def _is(thing: Any, name: str) -> bool:
    code = getattr(thing, "__code__", thing)
    if (key := (id(code), thing.__name__)) not in _names:
        _names[key] = code, _name_of(thing)  # Holding the code keeps its id from being used again.
    if (found := _names[key][1]) == name:
        return True
    # Another release of Python has other bytecode, and there the name has to do.
    ours, theirs = name.split(), found.split()
    return len(ours) == len(theirs) == 3 and ours[0] == theirs[0] and ours[1] != theirs[1]


def _is_layer(layer: Any, kind: str, forward: str, hooks: tuple[str, ...] = (), own_call: bool = False) -> bool:
    """Whether calling the layer runs that `forward` of that class, and those hooks alone."""
    everywhere, own, of = torch.nn.modules.module, layer.__dict__, type(layer)
    before, after = own["_forward_pre_hooks"], own["_forward_hooks"]
    found = tuple(type(hook).__name__ for hook in (*before.values(), *after.values())) if before or after else ()
    return (
        _is(of, kind)
        and _is(of.forward, forward)
        and (of.__call__ is not everywhere.Module.__call__) == own_call
        and ("forward" not in own or getattr(own["forward"], "is_transparent", False))
        and found == hooks
        and not (everywhere._global_forward_pre_hooks or everywhere._global_forward_hooks)
    )


def _equals(found: Any, value: Any) -> bool:
    """Stricter than `==`, since 2 and 2.0 promote a tensor differently, and 0.0 and -0.0 divide it differently."""
    if isinstance(value, float):
        return isinstance(found, float) and (found == value if value and value == value else str(found) == str(value))
    if isinstance(value, (list, tuple)):
        return isinstance(found, type(value)) and len(found) == len(value) and all(map(_equals, found, value))
    return type(found) is type(value) and bool(found == value)


def _module(name: str) -> Any:
    return sys.modules.get(name) or importlib.import_module(name)


def _are_apart(updated: list[Any], others: list[Any]) -> bool:
    """Whether each of the `updated` tensors has its memory to itself."""
    own = {tensor.untyped_storage().data_ptr() for tensor in updated}
    return len(own) == len(updated) and own.isdisjoint([other.untyped_storage().data_ptr() for other in others])


def _has_no_backward_hooks(*layers: Any) -> bool:
    everywhere = torch.nn.modules.module
    for layer in layers:
        if layer._backward_hooks or layer._backward_pre_hooks:
            return False
    return not (everywhere._global_backward_hooks or everywhere._global_backward_pre_hooks)
