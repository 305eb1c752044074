"""Keeps a kernel from passing on defaults that the code no longer has. Everything below the imports is copied into a
kernel.py that has defaults, or `wrap`. None of it runs in a call that the kernel serves."""

import inspect
from typing import Any

import torch


def _printed_default(default: Any) -> str:
    """A kernel declares a default of a subclass, such as `torch.Size` or NumPy's float, as the plain type."""
    if isinstance(default, list | tuple):
        return str(list(map(_printed_default, default)))
    return repr(float(default) if isinstance(default, float) else default)


def _changed_defaults(code: Any, made_for: Any) -> list[tuple[str, Any, str]]:
    """Lists each one's name, its old value, and the change in words. A default of `...` is looked up on every call."""
    try:
        now = inspect.signature(code).parameters
    except (TypeError, ValueError):
        return []
    return [
        (name, p.default, f"the default of {name} is now {now[name].default!r:.60}, expected {p.default!r}")
        for name, p in inspect.signature(made_for).parameters.items()
        if p.default is not p.empty and p.default is not ... and name in now and now[name].default is not p.empty
        if _printed_default(now[name].default) != _printed_default(p.default)
    ]


def _follow_edited_defaults(kernel: Any, reference: Any, made_for: Any, fall_back: Any) -> None:
    """Sends every call to the reference as it was made, if a default was edited before this file was imported."""
    if changed := _changed_defaults(reference.forward, made_for):

        def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            fall_back(self, changed[0][2])
            if isinstance(self, reference):
                return reference.forward(self, *args, **kwargs)
            return self._reference(*args, **kwargs)

        kernel.forward = forward


def _forward_behind(model: Any, names: dict[str, Any]) -> Any:
    """Returns the `forward` that a fallback runs. `names` are the globals of the kernel's file."""
    if hasattr(names["ModelNew"], "_reference"):
        return names["Model"].forward
    return super(names.get("_Written", names["ModelNew"]), model).forward


def _refuse_old_defaults(code: Any, made_for: Any, seen: Any) -> None:
    """Python has filled in the kernel's defaults by now, so a call that has an old one may have left it out."""
    if isinstance(seen, str) or torch.compiler.is_dynamo_compiling():
        return
    for name, old, change in _changed_defaults(code, made_for):
        value = seen.get(f"given_{name}", seen.get(name))
        if type(value) is type(old) and _printed_default(value) == _printed_default(old):
            raise RuntimeError(f"{change}, and the kernel cannot tell which this call means; make the kernel again")
