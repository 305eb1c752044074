"""Removes what a run on fake tensors left in the caches of the user's modules.

A problem file is simply run again. A module is not, since it may have registered an operator or a class, and a second
registration fails.
"""

import functools
import types
from collections.abc import Iterator, Sequence
from typing import Any

from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves

_CACHED = type(functools.cache(int))


def forget_fakes(modules: Sequence[types.ModuleType]) -> None:
    """Empties each `functools` cache. A fake tensor leaves a dictionary, and becomes None in any other place."""
    names, seen = {module.__name__ for module in modules}, set[int]()
    waiting: list[Any] = list(modules)
    while waiting:
        if id(owner := waiting.pop()) in seen:
            continue
        seen.add(id(owner))
        if type(owner) is _CACHED and owner.__module__ in names:
            owner.cache_clear()
        for key, value in list(_members(owner, names)):
            if not _is_fake(value):
                waiting.append(value.__func__ if type(value) in (staticmethod, classmethod) else value)
            elif isinstance(owner, dict):
                del owner[key]
            elif isinstance(owner, type):
                setattr(owner, key, None)
            else:
                vars(owner)[key] = None


def _members(owner: Any, names: set[str]) -> Iterator[tuple[Any, Any]]:
    """Yields what a dictionary holds, or one of the user's modules, classes or objects."""
    kind = type(owner)
    if issubclass(kind, dict):
        yield from dict.items(owner)
        return
    home = owner.__name__ if kind is types.ModuleType else (owner if issubclass(kind, type) else kind).__module__
    if home in names:
        yield from ((key, value) for key, value in getattr(owner, "__dict__", {}).items() if key != "__builtins__")


def _is_fake(value: Any) -> bool:
    return any(type(leaf) is FakeTensor for leaf in (tree_leaves(value) if type(value) is tuple else [value]))
