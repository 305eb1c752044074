"""Makes a function into a module, which is what a kernel replaces, and that module into a function again."""

import functools
import inspect
import pkgutil
import sys
from typing import Any

import torch


class _Function(torch.nn.Module):
    """Calls a function. The modules that the function holds are its layers, so their weights are its parameters."""

    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function = function
        for k, layer in enumerate(_modules_held_by(function)):
            self.add_module(f"held{k}", layer)


def _modules_held_by(function: Any) -> list[torch.nn.Module]:
    """Finds the modules that a method, a partial or a closure is bound to, and those that a function names."""
    if isinstance(function, torch.nn.Module):
        return [function]
    held: list[Any] = []
    if isinstance(function, functools.partial):
        held = [*_modules_held_by(function.func), *function.args, *function.keywords.values()]
    elif inspect.ismethod(function):
        held = [function.__self__]
    elif inspect.isfunction(function):
        seen = inspect.getclosurevars(function)
        held = [value for _, value in sorted({**seen.globals, **seen.nonlocals}.items())]
    return list({id(each): each for each in held if isinstance(each, torch.nn.Module)}.values())


def _as_module(function: Any) -> torch.nn.Module:
    """Returns a module whose `forward` has the function's parameters."""

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    try:
        own = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    except ValueError:  # A builtin may have no signature.
        pass
    else:
        first = inspect.Parameter("_self", inspect.Parameter.POSITIONAL_ONLY)
        vars(forward)["__signature__"] = inspect.Signature([first, *own])
    name = getattr(_named(function), "__name__", type(function).__name__)
    module: torch.nn.Module = type(name, (_Function,), {"forward": forward})(function)
    return module


def _named(function: Any) -> Any:
    """Returns what gives a callable its name and docstring."""
    while isinstance(function, functools.partial) and not hasattr(function, "__name__"):
        function = function.func
    return function


class _FastFunction(functools.partial[Any]):
    """A function that runs a kernel. It is a partial, since a call of one adds no Python frame."""

    module: torch.nn.Module
    __name__: str
    __wrapped__: Any
    rewrap: Any
    """What gives a function this kernel. It can be pickled, and `module` cannot."""

    def __repr__(self) -> str:
        return f"<kernel for {self.__wrapped__!r}>"

    def __reduce__(self) -> Any:
        original = self.__wrapped__
        home, name = getattr(original, "__module__", ""), getattr(original, "__qualname__", "")
        if getattr(sys.modules.get(home), name, None) is self:  # As after `f = wrap(f)`, which pickle would refuse.
            original = _ByName(f"{home}:{name}")
        return self.rewrap, (original,)


class _ByName:
    def __init__(self, name: str) -> None:
        self.name = name

    def __reduce__(self) -> Any:
        return pkgutil.resolve_name, (self.name,)


def _without_a_kernel(function: Any) -> Any:
    """Each kernel.py has its own copy of the class, so it is known by its name."""
    return function.__wrapped__ if type(function).__name__ == "_FastFunction" else function


def _as_function(module: torch.nn.Module, function: Any, rewrap: Any) -> _FastFunction:
    """Returns `module.forward` with the function's name, docstring and signature."""
    fast = _FastFunction(module.forward)
    functools.update_wrapper(fast, _named(function), updated=())
    fast.__name__, fast.__wrapped__, fast.module = type(module).__name__, function, module
    fast.rewrap = rewrap
    return fast
