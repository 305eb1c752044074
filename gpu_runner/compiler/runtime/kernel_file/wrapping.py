"""Makes a drop-in from the Python API's kernel.py. Everything below the imports is copied into it."""

import functools
from typing import Any

import torch


@functools.cache
def _drop_in_class(base: type) -> type:
    return type(base.__name__, (globals()["ModelNew"], base), {"_fusewright_base": base})


def _wrap_module(module: Any) -> Any:
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"wrap() takes the torch.nn.Module that this kernel was made for, not {module!r:.60}")
    drop_in: Any = object.__new__(_drop_in_class(vars(type(module)).get("_fusewright_base", type(module))))
    object.__setattr__(drop_in, "__dict__", vars(module))
    return drop_in
