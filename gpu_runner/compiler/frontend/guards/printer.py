"""Prints Dynamo's guards on a forward pass as Python conditions, which hold in any process and need no Dynamo.

Export takes as constant whatever `forward` reads besides tensors. A kernel checks these conditions on every call. A
guard that cannot be printed is a reason to make no kernel.
"""

import contextlib
import enum
import inspect
import re
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from agent_runtime.errors import NoKernelError
from gpu_runner.compiler.frontend.guards.assumptions import attribute_path, literal
from gpu_runner.compiler.frontend.guards.conditions import is_same_layer, is_same_type, is_same_value
from gpu_runner.compiler.frontend.guards.dynamo import Read, is_library, trace
from gpu_runner.compiler.frontend.guards.effects import refuse_changes, refuse_environment, refuse_hooks
from gpu_runner.compiler.frontend.guards.paths import INSTALLED, Paths, ancestor_path, module_path
from gpu_runner.compiler.runtime import checks
from gpu_runner.problem.keywords import called

_REGISTERED = re.compile(r"self(\._modules\['[^']*'\])*\._(parameters|buffers)\['[^']*'\]")
_BOOKKEEPING = re.compile(r".*\.(_modules|_parameters|_buffers|__dict__|_non_persistent_buffers_set)")
"""Tables that every layer has. Their entries are guarded, and their own type says nothing."""
_HOOKS = re.compile(r"\._((forward|backward)(_pre)?_hooks(_with_kwargs)?|compiled_call_impl)$")
_IDENTITIES = ("CONSTANT", "CONSTANT_SUBCLASS", "EQUALS", "BOOL", "NONE", "ID", "CLASS", "MODULE", "CLOSURE", "BUILTIN")
MOST_KEYS = 64


class Guards:
    """The guards of one forward pass of `model`. A problem's `module_globals` are those of its kernel.py too."""

    def __init__(self, model: nn.Module, args: Sequence[Any], module_globals: Mapping[str, Any]) -> None:
        refuse_hooks(model)
        self._model, self._trace = model, trace(model, args)
        self._with_gradients = torch.is_grad_enabled()
        self._module_globals, self._codes = module_globals, set(self._trace.codes)
        self._paths = Paths(model, self._trace, module_globals)
        self._tensors: dict[str, tuple[Tensor, str]] = {}
        """The tensors that are neither arguments, parameters nor buffers, each with Dynamo's name for it."""
        self._objects: dict[type, dict[str, Any]] = {}
        self.classes: dict[type, str] = {}
        """An expression for each class that `forward` names."""
        self._homes = {id(self._trace.home): self._trace.home}
        refuse_changes(self._trace, lambda: called(model, args))
        refuse_environment(self._trace)
        self._mentioned = {name for code in self._codes for name in code.co_names}
        reads = sorted(self._trace.reads, key=lambda read: ("G[" in read.source.name, "G['__" in read.source.name))
        self._conditions = [
            c for read in reads if (path := self._paths.of(read.source)) for c in self._guard(read, path)
        ]
        for name, value in self._trace.home.items():
            if name in self._mentioned:
                self._conditions += self._told_apart(f"{self._paths.globals_of(self._trace.home)}[{name!r}]", value)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The tensors that `forward` reads, apart from arguments, parameters and buffers, by their paths."""
        return {path: tensor for path, (tensor, _) in self._tensors.items()}

    @property
    def homes(self) -> list[dict[str, Any]]:
        """The globals of the user's own functions that ran."""
        return [names for names in self._homes.values() if not str(names.get("__file__")).startswith(INSTALLED)]

    def reads_attribute(self, name: str) -> bool:
        """Returns whether any code that ran, apart from PyTorch's own, names this attribute."""
        return any(name in code.co_names and "/torch/" not in code.co_filename for code in self._codes)

    def access(self, tensor: Tensor) -> str | None:
        """Returns the expression through which `forward` reached a tensor that export lifted."""
        same = [path for path, (own, _) in self._tensors.items() if own is tensor]
        views = [
            path for path, (own, _) in self._tensors.items() if own.is_set_to(tensor) and own.dtype == tensor.dtype
        ]
        return same[0] if same else views[0] if len(views) == 1 else None

    def conditions(self, lifted: Iterable[Tensor]) -> list[str]:
        """Prints the guards. The kernel reads the `lifted` tensors on each call, and has any other built in."""
        read = {self.access(tensor) for tensor in lifted}
        found = [*self._conditions, *(c for path in self._tensors for c in self._baked(path, path in read))]
        scope = {**vars(checks), "self": self._model, "globals": lambda: self._module_globals}
        for condition in (unique := list(dict.fromkeys(found))):
            try:
                with torch.set_grad_enabled(self._with_gradients):
                    holds = eval(condition, scope)
            except (AttributeError, LookupError, NameError, SyntaxError, TypeError):
                holds = False
            if not holds:
                raise NoKernelError(f"forward depends on `{condition[:200]}`, which a kernel could not check")
        return unique

    def _baked(self, path: str, is_lifted: bool) -> Iterator[str]:
        tensor, name = self._tensors[path]
        registered = (*self._model.named_parameters(), *self._model.named_buffers())
        if not is_lifted and (registered_as := next((own for own, t in registered if t is tensor), None)):
            yield f"{path} is {attribute_path(registered_as)}"
        elif name in self._trace.unwrapped or (name in self._trace.operands and not is_lifted):
            yield from is_same_value(path, tensor)
        elif not is_lifted:
            yield f"{path}.shape == {tuple(tensor.shape)} and {path}.dtype is {tensor.dtype}"

    def _guard(self, read: Read, path: str) -> Iterator[str]:
        value, kind = self._trace.value(read.source), read.kind.removesuffix("_MATCH")
        if inspect.iscode(value) and path.endswith(".__code__"):
            value, path = self._trace.value(read.source.base), path.removesuffix(".__code__")
        if inspect.isfunction(value):
            self._paths.scopes.setdefault(id(value.__globals__), f"{path}.__globals__")
            self._homes[id(value.__globals__)] = value.__globals__
        if _HOOKS.search(path) or id(value) in self._paths.scopes:
            return  # `_is_layer` looks at the hooks.
        if "._flat_weight_refs" in path:
            return  # A recurrent layer's own forward renews these after a weight is replaced, and a kernel does not.
        if _BOOKKEEPING.fullmatch(path) and (kind != "DICT_KEYS" or "__dict__" in path) and "CONTAINS" not in kind:
            return
        match kind:
            case "TENSOR" if path.startswith("___from_numpy("):
                array = path.removeprefix("___from_numpy(")[:-1]
                yield from is_same_value(array, self._trace.value(read.source.base))
            case "TENSOR":
                if not _REGISTERED.fullmatch(path):
                    self._tensors[path] = value, read.source.name
            case "TYPE" | "NN_MODULE":
                yield from self._type(path, value)
            case "DUPLICATE_INPUT":
                is_named = isinstance(value, type | types.ModuleType) or inspect.isbuiltin(value)
                other = None if is_named else self._paths.of(read.details["source_b"])
                yield from [f"{path} is {other}"] if other else self._identity(path, value)
            case "NOT_PRESENT_IN_GENERIC_DICT":
                attribute = read.details["attr"]
                if not (attribute.startswith("__") or (isinstance(value, nn.Module) and hasattr(nn.Module, attribute))):
                    yield f"{attribute!r} not in vars({path})"
            case "HASATTR":
                attribute = read.details["attr"]
                yield f"{'' if hasattr(value, attribute) else 'not '}hasattr({path}, {attribute!r})"
            case "DICT_CONTAINS" | "DICT_NOT_CONTAINS" | "SET_CONTAINS" | "SET_NOT_CONTAINS":
                key = read.details["key"]
                if ".__mro__[" not in path or not path.endswith(".__dict__"):
                    yield f"{literal(key) or '...'} {'in' if key in value else 'not in'} {path}"
            case "SEQUENCE_LENGTH":
                yield f"{is_same_type(path, value)} and len({path}) == {len(value)}"
            case "DICT_KEYS" | "MAPPING_KEYS_CHECK":
                yield _same_keys(path, value)
            case "NOT_NONE" | "WEAKREF_ALIVE":
                yield f"{path} is not None"
            case _ if kind in _IDENTITIES:
                yield from self._identity(path, value)
            case _:
                raise NoKernelError(f"forward reads {path} in a way that a kernel could not check ({read.kind})")

    def _type(self, path: str, value: Any) -> Iterator[str]:
        if value is not self._model:
            yield is_same_layer(path, value) if isinstance(value, nn.Module) else is_same_type(path, value)
        if inspect.ismethod(value):
            yield from is_same_value(f"{path}.__func__", value.__func__)
        yield from self._told_apart(path, value)
        if _is_plain_object(value) or isinstance(value, nn.Module):
            for name, part in getattr(value, "__dict__", {}).items():
                yield from self._told_apart(f"{path}.{name}", part) if name in self._mentioned else ()
        if type(value) is dict and len(value) <= MOST_KEYS:  # Dynamo has no guard for a KeyError that was caught.
            yield _same_keys(path, value)
        yield from self._methods(f"type({path})", type(value), is_layer=isinstance(value, nn.Module))

    def _told_apart(self, path: str, value: Any) -> Iterator[str]:
        """Guards an object's identity, which Dynamo does not if it was only compared with `is` or used as a key."""
        others = self._objects.setdefault(type(value), {})
        if _is_plain_object(value) and path not in others:
            for own, other in list(others.items())[:MOST_KEYS]:
                yield f"{path} {'is' if other is value else 'is not'} {own}"
            others[path] = value

    def _identity(self, path: str, value: Any) -> Iterator[str]:
        if isinstance(value, types.ModuleType):
            if value.__name__ != "__main__":
                yield f"{path} is {module_path(value)}"
        elif value is type(self._model) and path.startswith(("self.__class__", "type(self)")):
            return  # There the class is the kernel's own.
        elif _is_plain_object(value):
            yield from self._type(path, value)  # Whatever was read from it has a guard of its own.
        else:
            yield from is_same_value(path, value)
        if isinstance(value, type):
            self.classes.setdefault(value, path)
            yield from self._methods(path, value, is_layer=False)
        if re.fullmatch(r"torch\.(is|get|are)_\w+", path):  # A question about the process, such as its grad mode.
            with contextlib.suppress(TypeError):
                yield from is_same_value(f"{path}()", value())

    def _methods(self, path: str, kind: type, is_layer: bool) -> Iterator[str]:
        """Guards the methods that ran. Dynamo guards only an object's class, and assumes that it keeps its methods."""
        for owner in kind.__mro__:
            for name, member in vars(owner).items():
                function = getattr(member, "__func__", member)
                if not inspect.isfunction(function) or function.__code__ not in self._codes:
                    continue
                if is_library(function) and (name.startswith("__") or owner is nn.Module or not is_layer):
                    continue
                is_first = inspect.getattr_static(kind, name) is member
                is_root = path == "type(self)" and name == "forward"
                found = f"{path if is_first and not is_root else ancestor_path(path, kind, owner)}.{name}"
                self._paths.scopes.setdefault(id(function.__globals__), f"{found}.__globals__")
                if not (is_layer and is_first and name == "forward"):  # That one has its guard already.
                    yield from is_same_value(found, function)
                if function.__defaults__ and not is_library(function) and literal(function.__defaults__):
                    yield from is_same_value(f"{found}.__defaults__", function.__defaults__)


def _is_plain_object(value: Any) -> bool:
    """Returns whether it is an instance of the user's own class, or a bare `object()`."""
    is_special = isinstance(value, type | enum.Enum | int | str | nn.Module | Tensor)
    return type(value) is object or not (is_special or is_library(type(value)))


def _same_keys(path: str, table: Mapping[Any, Any]) -> str:
    keys = literal(list(table))
    return f"list({path}) == {keys}" if keys else f"len({path}) == {len(table)}"
