"""Turns a Dynamo source, which says where a value was found, into an expression that finds it inside a kernel."""

import inspect
import re
import sysconfig
import types
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from gpu_runner.compiler.frontend.guards.dynamo import Trace, is_library
from gpu_runner.compiler.runtime import checks

INSTALLED = tuple(sysconfig.get_paths()[key] for key in ("stdlib", "purelib", "platlib"))


class Paths:
    def __init__(self, model: nn.Module, trace: Trace, module_globals: Mapping[str, Any]) -> None:
        self._model, self._trace, self._module_globals = model, trace, module_globals
        self.scopes = {id(module_globals): "globals()"}
        """An expression for each dictionary of globals that has been reached."""

    def of(self, source: Any) -> str | None:
        """Returns an expression for the source inside a kernel's `forward`, or None if it needs no guard."""
        name = source.name
        if not (base := getattr(source, "base", None)):
            return "self" if name == "L['self']" else self._global(name) if name.startswith("G[") else None
        if name.startswith("___") and not name.startswith(("___from_numpy", "___odict_getitem")):
            return None if "_fields(" in name else name
        if name == "L['self'].__class__.forward":
            return f"{ancestor_path('type(self)', type(self._model), type(self._model))}.forward"
        if name in (base.name, f"dict({base.name})"):
            return self.of(base)
        owner = self._trace.value(base)
        if isinstance(owner, types.ModuleType):
            return self._member(source, owner)
        if not (path := self.of(base)):
            return None
        if (found := re.search(r"\.__dict__\)?\['(\w+)'\]$", name)) and (
            member := self._class_member(source, found[1])
        ):
            return member
        if name.endswith("]") and base.name.endswith(".__mro__"):
            return f"{path}[{owner.index(self._trace.value(source)) - len(owner)}]"
        if inspect.isroutine(owner) and is_library(owner) and re.search(r"__(code|defaults|kwdefaults)__", name):
            return None
        text = name.replace(base.name, path).replace("___odict_getitem", "dict.__getitem__")
        if inner := getattr(getattr(source, "index", None), "name", None):  # A key that has a source of its own.
            text = text.replace(inner, self.of(source.index) or inner)
        return str(re.sub(r"\.__dict__\['(_modules|_parameters|_buffers)'\]$", r".\1", text))

    def _global(self, name: str) -> str | None:
        """Finds a global. Those that Dynamo adds stand for builtins, and for modules whose functions it entered."""
        key = name[3:-2]
        if key.startswith("__builtins_dict"):
            return None
        if key.startswith("___unnamed_scope"):
            return self.scopes.get(id(self._trace.scope["G"][key]))
        return None if key.startswith("__import_") else f"{self.globals_of(self._trace.home)}[{key!r}]"

    def globals_of(self, names: Mapping[str, Any]) -> str:
        """Finds a dictionary of globals. The gates copy a live module's own code, whose globals can then be reached
        only through its functions."""
        is_installed = str(names.get("__file__")).startswith(INSTALLED) and names is not self._module_globals
        known = None if is_installed else self.scopes.get(id(names))
        return known or f"_module({names.get('__name__')!r}).__dict__"

    def _member(self, source: Any, module: types.ModuleType) -> str | None:
        """Finds a module's member. In a library, only public functions and settings are likely to be changed."""
        member, value = source.name.removeprefix(f"{source.base.name}."), self._trace.value(source)
        package = module.__name__.partition(".")[0]
        if package not in checks._LIBRARIES:
            path = None if id(vars(module)) in self.scopes else self.of(source.base)
            return f"{path}.{member}" if path else f"{self.globals_of(vars(module))}[{member!r}]"
        is_constant = isinstance(value, type | types.ModuleType | torch.dtype | torch.memory_format | torch.layout)
        if is_constant or "._" in f".{module.__name__}.{member}" or (package != "torch" and callable(value)):
            return None
        return f"{module_path(module)}.{member}"

    def _class_member(self, source: Any, name: str) -> str | None:
        """Finds a member by plain lookup, if that gives the same thing, so that an override is noticed too."""
        kind = source.base.base
        if re.search(r"\.__mro__\[\d+\]$", kind.name):
            kind = kind.base.base
        owner, path = self._trace.value(kind), self.of(kind)
        is_plain = isinstance(owner, type) and getattr(owner, name, None) is self._trace.value(source)
        return f"{path}.{name}" if path and is_plain else None


def ancestor_path(path: str, kind: type, owner: type) -> str:
    """Finds a base class from the end of the MRO, since a kernel's class goes in front of the model's."""
    return f"{path}.__mro__[{kind.__mro__.index(owner) - len(kind.__mro__)}]"


def module_path(module: types.ModuleType) -> str:
    return module.__name__ if module.__name__.partition(".")[0] == "torch" else f"_module({module.__name__!r})"
