"""Pickles the caller's own module or function, so that the gates' child processes run the same code."""

import contextlib
import functools
import inspect
import io
import operator
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import cloudpickle
import torch

from agent_runtime.errors import InputError
from gpu_runner.compiler.frontend.guards.assumptions import literal
from gpu_runner.compiler.frontend.guards.paths import INSTALLED
from gpu_runner.compiler.runtime.function import _Function

_NOT_THE_USERS = ("torch", "gpu_runner", "agent_runtime", "orchestrator", "fusewright")


class _WithoutExports(cloudpickle.Pickler):  # type: ignore[misc]
    """The reference is the model's own code, and not the graphs that an export's `apply` has put in it."""

    def reducer_override(self, value: Any) -> Any:
        if getattr(type(value), "is_transparent", False):
            return operator.getitem, ([value.__wrapped__], 0)
        return super().reducer_override(value)


def pickled(module: torch.nn.Module, value: Any) -> bytes:
    """Pickles a value. The files that define `module` go by value, since importing one would run its script."""
    defined = [_code_of(layer.function) if isinstance(layer, _Function) else type(layer) for layer in module.modules()]
    homes = {sys.modules.get(getattr(each, "__module__", "")) for each in defined}
    with contextlib.ExitStack() as registered:
        for home in homes:
            if home and _is_the_users(home) and home.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(home)
                registered.callback(cloudpickle.unregister_pickle_by_value, home)
        try:
            _WithoutExports(file := io.BytesIO()).dump(value)
            return file.getvalue()
        except Exception as error:
            raise InputError(f"the gates need a copy of the module, and it cannot be pickled: {error}") from error


def with_settings(module: torch.nn.Module) -> Any:
    """Returns what unpickles as the module, and gives the user's imported files the plain globals that they have now.
    A child imports those files afresh, and would miss a setting that the program has changed since."""
    methods = (m for layer in module.modules() for m in (getattr(layer, "function", None), type(layer).forward))
    settings: dict[str, dict[str, Any]] = {}
    for function in (each for method in methods for each in functions_behind(method)):
        for names in (function.__globals__, *(vars(m) for m in _named_by(function) if isinstance(m, ModuleType))):
            read = {name: names[name] for name in _names_in(function.__code__) if name in names}
            plain = {name: value for name, value in read.items() if literal(value) and not name.startswith("__")}
            if (home := sys.modules.get(names.get("__name__", ""))) and _is_the_users(home):
                settings.setdefault(home.__name__, {}).update(plain)
    return _Call(_configured, module, settings)


def functions_behind(target: Any) -> list[Any]:
    """Lists a callable's own function, and the user's functions that it names, directly or not."""
    found, waiting = list[Any](), [_code_of(target)]
    while waiting:
        function = waiting.pop(0)
        if inspect.isfunction(function) and function not in found:
            home = sys.modules.get(function.__module__)
            if home is None or _is_the_users(home):
                found.append(function)
                waiting += map(_code_of, _named_by(function))
    return found


def _named_by(function: Any) -> Iterator[Any]:
    """Yields the values that a function closes over or names, also as members of the user's modules."""
    names, tables = _names_in(function.__code__), [function.__globals__]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The cell is empty.
            yield cell.cell_contents
    for table in tables:
        for value in (table[name] for name in names if name in table):
            if isinstance(value, ModuleType) and _is_the_users(value) and all(vars(value) is not t for t in tables):
                tables.append(vars(value))
            yield value


def _names_in(code: Any) -> list[str]:
    return [*code.co_names, *(name for inner in code.co_consts if inspect.iscode(inner) for name in _names_in(inner))]


def _code_of(target: Any) -> Any:
    """Returns the function behind a partial or a method."""
    while isinstance(target, functools.partial):
        target = target.func
    return target.__func__ if inspect.ismethod(target) else target


def _is_the_users(home: ModuleType) -> bool:
    is_ours = home.__name__.partition(".")[0] in (*_NOT_THE_USERS, *sys.builtin_module_names)
    return not (is_ours or str(vars(home).get("__file__")).startswith(INSTALLED))


class _Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Any, *args: Any) -> None:
        self._reduced = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def _configured(module: torch.nn.Module, settings: dict[str, dict[str, Any]]) -> torch.nn.Module:
    for name, values in settings.items():
        if name != "__main__" and name in sys.modules:
            vars(sys.modules[name]).update(values)
    return module
