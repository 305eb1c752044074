"""Makes a drop-in from the Python API's kernel.py. Everything below the imports is copied into it."""

import functools
import inspect
from typing import Any, cast

import torch


@functools.cache
def _drop_in_class(base: type) -> type:
    names, members = globals(), dict[str, Any](_fusewright_base=base)
    if cause := _other_signature(cast(Any, object.__new__(base)).forward, names["_made_for"]):

        def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            names["_fall_back"](self, cause)
            return inspect.getattr_static(base, "forward").__get__(self)(*args, **kwargs)

        members["forward"] = forward
    return type(base.__name__, (names["ModelNew"], base), members)


def _other_signature(forward: Any, made_for: Any) -> str:
    """Says how the parameters have changed. The kernel's own fallback would pass on the defaults that it knows."""
    expected = inspect.signature(made_for)
    if str(expected) == "(*args, **kwargs)":
        return ""
    found = [p.replace(annotation=p.empty) for p in inspect.signature(forward).parameters.values()]
    # A default that could not be printed is `...`, and is looked up on every call.
    wanted, printed = list(expected.parameters.values()), globals()["_printed_default"]
    is_same = len(found) == len(wanted) and all(
        (a.name, a.kind) == (b.name, b.kind) and (b.default is ... or printed(a.default) == printed(b.default))
        for a, b in zip(found, wanted, strict=True)
    )
    return "" if is_same else f"the code takes {inspect.Signature(found)}, expected {expected}"


def _wrap_module(module: Any) -> Any:
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"wrap() takes the torch.nn.Module that this kernel was made for, not {module!r:.60}")
    drop_in: Any = object.__new__(_drop_in_class(vars(type(module)).get("_fusewright_base", type(module))))
    object.__setattr__(drop_in, "__dict__", vars(module))
    return drop_in
