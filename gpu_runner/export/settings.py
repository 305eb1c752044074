"""Watches one forward pass for the attributes, layers and globals that it reads, which export takes as constant."""

import contextlib
import dis
import enum
import functools
import inspect
import sys
import threading
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from agent_runtime.errors import NoKernelError
from gpu_runner.export.assumptions import attribute_path, equals, literal

_INTERNAL = frozenset([*vars(nn.Module()), *dir(nn.Module)]) - {"training"}
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_RECORDS = (types.SimpleNamespace, functools.partial)
_ABSENT = object()
DEEPEST = 4
_patching = threading.Lock()


def settings_read(
    model: nn.Module, inputs: list[Any], module_globals: Mapping[str, Any], keywords: Mapping[str, Any] | None = None
) -> list[str]:
    """Conditions under which `model` would take the same path again."""
    layers = [condition for name, layer in model.named_modules() for condition in _layer(attribute_path(name), layer)]
    watcher = _Watcher(model)
    with _patching, watcher.watching():
        model(*inputs, **(keywords or {}))
    if watcher.assigned:
        raise NoKernelError(f"forward assigns {watcher.assigned[0]}, which a kernel cannot do; return it instead")
    reads = watcher.reads | dict(_globals(model, watcher.codes, module_globals))
    names = {name for code in watcher.codes for name in (*code.co_names, *code.co_consts) if isinstance(name, str)}
    return [*layers, *(c for path, value in reads.items() for c in _conditions(path, value, names, DEEPEST))]


def _layer(path: str, layer: nn.Module) -> Iterator[str]:
    """Quantisation, adapters and pruning swap, add and hook layers. The model's own hooks run around the kernel."""
    hooks = [*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()]
    if "forward" in vars(layer) or any(not type(hook).__module__.startswith("torch.nn.utils") for hook in hooks):
        raise NoKernelError(f"{path} has a forward hook or a patched forward, which a kernel would not run; remove it")
    if path != "self":
        yield f"_is_layer({path}, {type(layer).__name__!r}{f', hooks={len(hooks)}' if hooks else ''})"
    if isinstance(layer, _CONTAINERS):
        yield f"len({path}) == {len(layer)}"


class _Watcher:
    def __init__(self, model: nn.Module) -> None:
        self.names = {id(layer): name for name, layer in model.named_modules()}
        self.reads: dict[str, Any] = {}
        self.assigned: list[str] = []
        self.codes: dict[types.CodeType, dict[str, Any]] = {}
        """The user's functions that ran, and their globals."""

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        usual_set, usual_profile = nn.Module.__setattr__, sys.getprofile()

        def get(layer: nn.Module, attribute: str) -> Any:
            if attribute not in _INTERNAL and id(layer) in self.names:
                self._read(layer, attribute)
            return object.__getattribute__(layer, attribute)

        def put(layer: nn.Module, attribute: str, value: Any) -> None:
            by_user = not _is_library(sys._getframe(1).f_globals.get("__name__", ""))
            if by_user and id(layer) in self.names and attribute not in layer._buffers:
                self.assigned.append(attribute_path(f"{self.names[id(layer)]}.{attribute}"))
            usual_set(layer, attribute, value)

        def called(frame: types.FrameType, event: str, _: Any) -> None:
            if event == "call" and not _is_library(frame.f_globals.get("__name__", "")):
                self.codes[frame.f_code] = frame.f_globals

        nn.Module.__getattribute__, nn.Module.__setattr__ = get, put  # type: ignore[method-assign, assignment]
        sys.setprofile(called)
        try:
            yield
        finally:
            sys.setprofile(usual_profile)
            nn.Module.__setattr__ = usual_set  # type: ignore[method-assign]
            del nn.Module.__getattribute__

    def _read(self, layer: nn.Module, attribute: str) -> None:
        own = vars(layer)
        homes = (own, own["_parameters"], own["_buffers"], own["_modules"], *map(vars, type(layer).__mro__))
        home = next((home for home in homes if attribute in home), {attribute: _ABSENT})
        value = home[attribute]
        # What a method or a property depends on is seen when it runs.
        computed = isinstance(home, types.MappingProxyType) and hasattr(type(value), "__get__")
        if not (computed or attribute.startswith("__")):
            self.reads.setdefault(attribute_path(f"{self.names[id(layer)]}.{attribute}"), value)


def _is_library(module_name: str) -> bool:
    top = module_name.partition(".")[0]
    return top in ("torch", "numpy", "gpu_runner") or top in sys.stdlib_module_names


def _globals(
    model: nn.Module, codes: Mapping[types.CodeType, dict[str, Any]], module_globals: Mapping[str, Any]
) -> Iterator[tuple[str, Any]]:
    """A problem's globals are the kernel file's own. A live module's are reached through a `forward`."""
    homes = {id(module_globals): "globals()"}
    for name, layer in model.named_modules():
        path, forward = f"{attribute_path(name) if name else 'super()'}.forward", type(layer).forward
        while hasattr(forward, "__wrapped__"):
            path, forward = f"{path}.__wrapped__", forward.__wrapped__
        homes.setdefault(id(getattr(forward, "__globals__", None)), f"{path}.__globals__")
    for code, scope in codes.items():
        for step in dis.get_instructions(code) if id(scope) in homes else ():
            value = scope.get(step.argval, _ABSENT) if step.opname == "LOAD_GLOBAL" else _ABSENT
            is_code = inspect.isroutine(value) and getattr(value, "__name__", None) == step.argval
            if value is not _ABSENT and not is_code and not step.argval.startswith("__"):
                yield f"{homes[id(scope)]}[{step.argval!r}]", value


def _conditions(path: str, value: Any, names: set[str], depth: int) -> Iterator[str]:
    """Of an object's fields, only those that the code mentions by name count."""
    parts: dict[str, Any] = {}
    if value is _ABSENT:
        yield f"_lacks(lambda: {path})"
    elif condition := equals(path, value):
        yield condition
    elif isinstance(value, enum.Enum | torch.device):
        yield f"str({path}) == {str(value)!r}"
    elif isinstance(value, set | frozenset) and all(map(literal, value)):
        yield f"{path} == {{{', '.join(sorted(map(repr, value)))}}}" if value else f"not {path}"
    elif type(value).__module__ == "numpy" and (text := literal(getattr(value, "tolist", object)())):
        yield f"{path}.tolist() == {text}"
    elif isinstance(value, list | tuple | dict):
        yield f"len({path}) == {len(value)}"
        keys = value if isinstance(value, dict) else range(len(value))
        parts = {f"{path}[{literal(key)}]": value[key] for key in keys if literal(key)}
    elif inspect.isroutine(value):
        kind = "__qualname__" if value.__name__ == "<lambda>" else "__name__"
        yield f"{path}.{kind} == {getattr(value, kind)!r}"
        cells = () if _is_library(value.__module__ or "torch") else getattr(value, "__closure__", None) or ()
        parts = {f"{path}.__closure__[{k}].cell_contents": cell.cell_contents for k, cell in enumerate(cells)}
    elif _is_record(value):
        fields = ("func", "args", "keywords") if isinstance(value, functools.partial) else sorted(names)
        found = {name: getattr(value, name, _ABSENT) for name in fields if name.isidentifier() and name[:2] != "__"}
        parts = {f"{path}.{n}": v for n, v in found.items() if v is not _ABSENT and not inspect.ismethod(v)}
    for inner, part in parts.items() if depth else ():
        yield from _conditions(inner, part, names, depth - 1)


def _is_record(value: Any) -> bool:
    kind = value if isinstance(value, type) else type(value)
    if issubclass(kind, torch.Tensor | nn.Module | torch.autograd.Function):
        return False
    return issubclass(kind, _RECORDS) or kind.__name__ == "Namespace" or not _is_library(kind.__module__)
