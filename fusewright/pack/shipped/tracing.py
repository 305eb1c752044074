"""What a packed module does under torch.compile and torch.export: it calls its operator. Dynamo traces this file."""

import enum
import inspect
import logging
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch

from fusewright.pack.shipped.operator import Operator, Way
from gpu_runner.service.packing.forms import flatten, follow, unflatten

_OF_EVERY_MODULE = {*vars(torch.nn.Module()), "_made_from", "_flat_weights", "_flat_weight_refs"}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device, enum.Enum)
_DEEPEST = 8
_tracers: list["Tracer"] = []
Setting = tuple[list[Any], Any, bool]
"""A path for `_read`, the template's value there, and whether an equal value will do."""


def _at_trace_time(function: Callable[..., Any]) -> Callable[..., Any]:
    """Does what `torch.compiler.assume_constant_result` does, without importing Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@_at_trace_time
def _prepare(number: int) -> bool:
    _tracers[number].prepare()
    return True


@_at_trace_time
def _warn(number: int, cause: str) -> bool:
    if (tracer := _tracers[number]).warned.isdisjoint([cause]):
        tracer.warned.add(cause)
        warnings.warn(f"{tracer.name}: {cause}, so its reference is traced instead", RuntimeWarning, stacklevel=2)
    return True


class Tracer:
    def __init__(self, name: str, operator: Operator | None, names: dict[str, Any]) -> None:
        """`names` has the globals of the kernel's file."""
        self.name, self.operator, self.number, self._names = name, operator, len(_tracers), names
        self.warned: set[str] = set()
        self.defaults: dict[str, Any] = {}
        self.classes: dict[str, Any] = {}
        self.settings: list[Setting] = []
        self.layers: list[tuple[list[str], type]] = []
        self.parts: list[tuple[list[str], list[str]]] = []
        """The names of each layer's own layers."""
        self.kind: type | None = None
        _tracers.append(self)

    def prepare(self) -> None:
        """Reads from the operator's template what a module must share with it."""
        assert self.operator
        template, about = self.operator.template(), self.operator.about
        forward = self.operator.reference(template) if about["is_live"] else self._names["Model"].forward
        parameters = inspect.signature(forward).parameters
        self.defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
        known = {**vars(torch.return_types), **self._names}
        self.classes = {name: kind for name, kind in known.items() if name in about["classes"]}
        layers = [([*filter(None, prefix.split("."))], layer) for prefix, layer in template.named_modules()]
        self.layers = [(path, type(layer)) for path, layer in layers if path]
        self.parts = [(path, list(layer._modules)) for path, layer in layers]
        self.kind = None if about["kind"] == "function" else type(template)  # A function is one of the settings.
        self.settings = [
            setting
            for path, layer in layers
            for name, value in {**layer._parameters, **layer._buffers, **vars(layer)}.items()
            if name not in _OF_EVERY_MODULE or (name == "training" and about["reads_mode"])
            if [*path, name] not in about["state"].values()
            for setting in _settings([*path, name], value)
        ]

    def call(self, module: Any, reference: Way, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls the operator, or else `reference` if the operator would not do what the module does."""
        operator = self.operator
        if operator is None:
            _warn(self.number, "it has no operator (pack.json says why)")
            return reference(module)(*args, **kwargs)
        _prepare(self.number)
        about = operator.about
        values: dict[str, Any] = {}
        given = {**self.defaults, **dict(zip(about["positional"], args, strict=False)), **kwargs}
        is_bound = len(given) == len(about["parameters"]) and all(name in given for name in about["parameters"])
        is_bound = is_bound and len(args) <= len(about["positional"])
        is_bound = is_bound and not any(name in kwargs for name in about["positional"][: len(args)])
        forms = [flatten(given[name], name, values) for name in about["parameters"]] if is_bound else None
        calls = [call for call in about["calls"] if call["given"] == forms]
        for name, path in about["state"].items():
            values[name] = follow(module, path)
        cause = "its operator was not made for these kinds of arguments"
        cause = self._difference(operator, module, values) if calls else cause
        if cause:
            _warn(self.number, cause)
            return reference(module)(*args, **kwargs)
        if about["seed"]:
            values[about["seed"]] = torch.randint(2**62, (), device="cpu")
        returned = operator.op(*[values.get(name) for name in operator.names])
        outputs = [returned] if isinstance(returned, torch.Tensor) else list(returned or ())
        for name, new in zip(operator.handed_back, outputs[operator.count :], strict=True):
            if name in values:
                values[name].copy_(new)
        results = dict(zip(calls[0]["returned"], outputs, strict=False))
        for name, own in calls[0]["passed_on"].items():
            results[name] = values[own]
        return unflatten(calls[0]["result"], results, self.classes)

    def _difference(self, operator: Operator, module: Any, values: dict[str, Any]) -> str:
        about = operator.about
        if torch.is_autocast_enabled("cuda" if about["on_gpu"] else "cpu"):
            return "autocast is on"
        needs_gradients = any(isinstance(value, torch.Tensor) and value.requires_grad for value in values.values())
        if needs_gradients and torch.is_grad_enabled() and operator.declared:
            return "this call needs gradients, and the kernel is forward only (try torch.no_grad())"
        for name, path in about["state"].items():
            if not isinstance(values[name], torch.Tensor):
                return ".".join(path) + " is not a tensor"
        for path, kind in self.layers:
            layer = follow(module, path)
            if type(layer) is not kind or any(len(getattr(layer, hooks)) > 0 for hooks in _HOOKS):
                return "the layer " + ".".join(path) + " has another class, or a hook"
        if self.kind is not None and type(module) is not self.kind:
            return "the module has another class than its operator's"
        for path, names in self.parts:
            if list(follow(module, path)._modules.keys()) != names:
                return ".".join(["self", *path]) + " has other layers than its operator has"
        for path, value, is_plain in self.settings:
            found = _read(module, path)
            if not (found == value if is_plain else found is value):
                name = ".".join([step for step in path if isinstance(step, str)])
                return "the setting " + name + " is not the one that its operator has"
        return ""


def _read(thing: Any, path: list[Any]) -> Any:
    """A step is an attribute's name, a list that holds a key, or None for the length."""
    for step in path:
        if isinstance(step, str):
            thing = getattr(thing, step, None)
        elif not isinstance(thing, (list, tuple, dict)):
            return None
        elif step is None:
            thing = len(thing)
        else:
            thing = thing.get(step[0]) if isinstance(thing, dict) else thing[step[0]]
    return thing


def _settings(path: list[Any], value: Any) -> list[Setting]:
    """Lists the parts of an attribute, such as a `config`. What cannot be taken apart must be the very same object."""
    if _is_plain(value):
        return [(path, value, True)]
    if isinstance(value, types.MethodType):
        return [([*path, "__func__"], value.__func__, False)]
    if len(path) > _DEEPEST or callable(value) or isinstance(value, (torch.Tensor, types.ModuleType, logging.Logger)):
        return [(path, value, False)]
    if isinstance(value, (list, tuple, dict)):
        keys = list(value) if isinstance(value, dict) else range(len(value))
        return [([*path, None], len(value), True), *(s for k in keys for s in _settings([*path, [k]], value[k]))]
    if not (names := [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]):
        return [(path, value, False)]
    parts = (s for name in names if name[:2] != "__" for s in _settings([*path, name], getattr(value, name, None)))
    return [([*path, "__class__"], type(value), False), *parts]


def _is_plain(value: Any) -> bool:
    if isinstance(value, (tuple, list, dict, set, frozenset)):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, _PLAIN)
