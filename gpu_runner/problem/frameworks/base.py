"""The interface that a framework implements. Its tensors reach the gates as NumPy arrays over the same memory."""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Collection, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

from gpu_runner.problem.source import IMPORTS_FOLDER


class Held(NamedTuple):
    """An array that a model holds."""

    access: str
    """The Python expression that yields it, from `self`."""
    array: Any
    is_learnt: bool
    replace: Callable[[Any], None]
    """Makes the model use this array's memory from now on."""


Replace = Callable[[Any], None]


def _is_the_users(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    return kind.__module__.startswith("user_module") or IMPORTS_FOLDER in file


def leaves_of(value: Any, access: str, replace: Replace, seen: set[int]) -> Iterator[tuple[str, Any, Replace]]:
    """Yields each leaf of tuples, lists, dictionaries and the user's objects, with its path and a setter."""
    members: list[tuple[str, Any, Replace]]
    if isinstance(value, tuple):
        items = list(value)

        def rebuild(k: int, new: Any) -> None:
            items[k] = new
            replace(getattr(value, "_make", type(value))(items))

        members = [(f"{access}[{k}]", item, functools.partial(rebuild, k)) for k, item in enumerate(items)]
    elif isinstance(value, list | dict):
        keys = value if isinstance(value, dict) else range(len(value))
        members = [(f"{access}[{k!r}]", value[k], functools.partial(operator.setitem, value, k)) for k in keys]
    elif isinstance(value, SimpleNamespace) or _is_the_users(type(value)):
        slots = (name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ()))
        names = [name for name in (*getattr(value, "__dict__", ()), *slots) if hasattr(value, name)]
        members = [(f"{access}.{n}", getattr(value, n), functools.partial(object.__setattr__, value, n)) for n in names]
    else:
        yield access, value, replace
        return
    if id(value) not in seen:
        seen.add(id(value))
        yield from (leaf for path, member, put in members for leaf in leaves_of(member, path, put, seen))


class Watch(Protocol):
    watching: bool

    def saw(self, operator: str) -> None: ...

    def watched(self, array: Any) -> Any:
        """Returns a view that reports NumPy's arithmetic on it."""


class Framework(Protocol):
    name: str
    method: str
    """The name of the model's method that computes."""
    compiler: str | None
    """The name of its compiled baseline, if it has one."""
    is_thread_safe: bool
    """Whether the framework keeps two threads' calls apart. If it does not, no kernel could."""
    imports: tuple[str, ...]
    fits: str
    """The source of a kernel's `_fits(array, dtype, shape, strides)`. Strides count elements."""

    def recognises(self, source: str, methods: Collection[str]) -> bool: ...

    def toolchain(self) -> dict[str, str]: ...

    def seed(self, number: int) -> None: ...

    def adopt(self, model: Any, in_eval: bool) -> None:
        """Readies a new model for use. Raises `TypeError` if it is not one of the framework's models."""

    def held_by(self, model: Any) -> Iterator[Held]: ...

    def wrap(self, array: Any) -> Any: ...

    def unwrap(self, value: Any) -> Any:
        """Waits for a tensor and returns it as an array, or returns None if it is not one of the framework's."""

    def compiled(self, model: Any) -> Callable[..., Any]: ...

    def in_float64(self) -> contextlib.AbstractContextManager[None]:
        """Keeps a model that casts by hand from leaving float64."""

    def observe(self, watch: Watch) -> None:
        """Reports the framework's operators to `watch` from now on."""
