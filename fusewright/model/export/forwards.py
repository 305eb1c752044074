"""Puts torch.compile around a model's `forward`, with a back end that serves the graphs that were compiled before.

Exported folders copy this, so it needs only torch.
"""

import copy
import functools
import hashlib
import itertools
import json
import operator
import os
import pkgutil
import types
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch._dynamo
from torch import Tensor, fx, nn
from torch.fx.experimental import _config as shape_config

from .differences import difference, traits_of
from .graphs import DeclinedError, Graph, KeptCall, Kernel, Outline, Program, Wiring, load

MANIFEST, VERSION = "graphs.json", 1
_NEEDS_GRADIENTS = "it needs gradients (try torch.no_grad())"
_SETTINGS = (
    # A call must give the same graph whatever came before it, and whichever of its sizes happen to be equal.
    torch._dynamo.config._make_closure_patcher(automatic_dynamic_shapes=False, specialize_float=True),
    shape_config._make_closure_patcher(use_duck_shape=False),  # type: ignore[attr-defined]
    torch._dynamo.config._make_closure_patcher(skip_nnmodule_hook_guards=False, recompile_limit=64),
)
_CODE = "training_call.py", "kept_call.py", "graphs.py", "differences.py", "forwards.py"  # Each imports earlier ones.
_UNPICKLE = """
import sys, types
if package not in sys.modules:
    for name in code:
        module = sys.modules[f"{package}.{name[:-3]}"] = types.ModuleType(f"{package}.{name[:-3]}")
        module.__package__ = package
        exec(compile(files[name], f"{package}/{name}", "exec", dont_inherit=True), vars(module))
    sys.modules[package] = types.ModuleType(package)
kit = sys.modules[f"{package}.forwards"].unpickled(tuple(files.items()), folder)
"""


class Counts(NamedTuple):
    hits: int
    """Calls that the compiled graphs served."""
    fallbacks: int
    """Calls of which some or all ran in PyTorch instead."""


@dataclass
class _Call:
    site: str
    served: int = 0
    declined: str = ""


_current: ContextVar[_Call] = ContextVar("call")


def _enter(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return forward(*args, **kwargs)


class Kit:
    """The graphs of one model."""

    is_being_made = False
    """Until the graphs are chosen, a fallback is neither a warning nor an error."""
    folder = home = ""
    """Where it was read from, and for a kit in a wheel its own name, as `package:attribute`."""

    def __init__(
        self, layers: Mapping[str, str], sites: dict[str, str | None], graphs: list[Graph], trains: bool = False
    ) -> None:
        """`layers` has the class of each layer that runs. `sites` has those to compile, each with the `sizes_of` the
        one call that has graphs of its own. Every other call goes to graphs with dynamic sizes."""
        self.layers, self.sites, self.graphs, self.trains = layers, sites, graphs, trains
        self._files: dict[str, str] = {}
        # Dynamo keeps its traces on the code object, so each kit has its own.
        enter = types.FunctionType(_enter.__code__.replace(), globals())
        self.static, self.dynamic = (torch.compile(enter, backend=self.backend, dynamic=d) for d in (False, True))

    @staticmethod
    def read(folder: Path, files: Mapping[str, str] | None = None) -> "Kit":
        """`files` has the texts of the folder's files, if they are not to be read from it."""
        texts = dict(files or {name: (folder / name).read_text(encoding="utf-8") for name in _CODE})

        def text(name: str) -> str:
            if name not in texts:
                texts[name] = (folder / name).read_text(encoding="utf-8")
            return texts[name]

        def program(name: str, kernels: list[dict[str, Any]]) -> Program:
            files = [f"{kernel['name']}/kernel.py" for kernel in kernels]
            own = [Kernel(source=text(f), file=str(folder / f), **k) for f, k in zip(files, kernels, strict=True)]
            return Program(text(f"{name}.py"), own, functools.partial(load, file=str(folder / f"{name}.py")), kept=kept)

        def kept_call(place: str, files: list[str], fault: str) -> KeptCall:
            call = KeptCall(place.partition(":")[0], text(files[0]), text(files[1]), str(folder / files[0]))
            call.fault = fault
            return call

        manifest, graphs = json.loads(text(MANIFEST)), []
        for entry in manifest["graphs"]:
            kept = {place: kept_call(place, **each) for place, each in entry.pop("kept", {}).items()}
            if (kernels := entry.pop("kernels")) is not None:
                entry["program"] = program(entry["name"], kernels)
            if backward := entry.pop("backward", None):
                entry["backward"] = program(f"{entry['name']}_backward", backward["kernels"])
                entry["wiring"] = Wiring(**backward["wiring"])
            graphs.append(Graph(**entry))
        kit = Kit(manifest["layers"], manifest["sites"], graphs, any(graph.backward for graph in graphs))
        kit._files, kit.folder = texts, str(folder)
        return kit

    def files(self) -> dict[str, str]:
        return self._files

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle carries the folder's texts, code included, so that it loads wherever torch does. A kit in a wheel
        is pickled by its name instead, since the wheel has its libraries."""
        if self.home:
            return pkgutil.resolve_name, (self.home,)
        files = self.files()
        digest = hashlib.sha256("".join(files[name] for name in _CODE).encode()).hexdigest()[:12]
        scope = {"package": f"fusewright_export_{digest}", "code": _CODE, "files": files, "folder": self.folder}
        return eval, ("exec(text, scope) or scope['kit']", {"text": _UNPICKLE, "scope": scope})

    def forward_for(self, site: str, layer: nn.Module, replaced: Callable[..., Any] | None) -> "CompiledForward":
        return CompiledForward(self, site, layer, replaced)

    def apply(self, model: nn.Module) -> nn.Module:
        """Have the model run the compiled graphs, in place. If they were made for another, nothing is changed."""
        root = unwrapped(model)
        found = dict(root.named_modules(remove_duplicate=False))
        for name, kind in self.layers.items():
            place, start = repr(name) if name else "the top", "these kernels are for another model"
            if name not in found:
                raise ValueError(f"{start}: {type(root).__name__} has no layer {place}")
            if type(found[name]).__name__ != kind:
                raise ValueError(f"{start}: it has a {kind} at {place}, not a {type(found[name]).__name__}")
        for site in self.sites:
            restore(layer := found[site])
            vars(layer)["forward"] = self.forward_for(site, layer, vars(layer).get("forward"))
        return model

    def revert(self, model: nn.Module) -> nn.Module:
        """Undo `apply`, in place."""
        for layer in unwrapped(model).modules():
            if getattr(getattr(vars(layer).get("forward"), "kit", None), "identity", None) == self.identity:
                restore(layer)
        return model

    @property
    def identity(self) -> list[str]:
        """This is the same each time that a folder is imported."""
        return [graph.digest for graph in self.graphs]

    def backend(self, eager: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        outline = Outline(eager)
        if outline.needs_gradients and not self.trains:
            return _declining(eager, _NEEDS_GRADIENTS)
        if outline.changes_grad_mode:
            return _declining(eager, "it switches gradients on or off")
        for graph in self.graphs:
            if graph.digest == outline.digest and outline.satisfies(graph.guards):
                return serving(graph, eager, graph.bound(eager, outline, inputs))
        if (call := _current.get()).served and not self.is_being_made:
            self.sites[call.site] = None  # After a graph break, sizes may depend on the data.
        return self.unknown(eager, outline, inputs)

    def unknown(self, eager: fx.GraphModule, outline: Outline, inputs: Sequence[Any]) -> Callable[..., Any]:
        compiled = [(graph.traits, graph.guards if graph.digest == outline.digest else None) for graph in self.graphs]
        return _declining(eager, f"no graph was compiled for it: {difference(traits_of(eager), compiled)}")


@functools.lru_cache(16)
def unpickled(files: tuple[tuple[str, str], ...], folder: str) -> Kit:
    """Pickles name this function. Those of one kit share its graphs, as the models that it was applied to do."""
    return Kit.read(Path(folder), dict(files))


def serving(graph: Graph | None, eager: fx.GraphModule, ours: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that runs `ours`, or else `eager`, and counts which it was."""

    def run(*args: Any) -> Any:
        if graph and not graph.program:
            return eager.forward(*args)
        try:
            outputs = ours(*args)
        except DeclinedError as error:
            return _declining(eager, str(error))(*args)
        call = _current.get()
        call.served, call.declined = call.served + 1, call.declined or (graph.fault if graph else "")
        return outputs

    return run


def _declining(eager: fx.GraphModule, reason: str) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        _current.get().declined = reason
        return eager.forward(*args)

    return run


class CompiledForward:
    """Replaces a layer's `forward` attribute. The layer's class, parameters and hooks are untouched."""

    is_transparent = True
    """This tells the guards of a kernel.py for an enclosing layer that the replacement changes no result."""

    def __init__(self, kit: Kit, site: str, layer: nn.Module, replaced: Callable[..., Any] | None) -> None:
        self.kit, self.site, self.layer, self.replaced = kit, site, layer, replaced
        self.__wrapped__ = replaced or types.MethodType(type(layer).forward, layer)
        self.__name__, self.__code__ = "forward", type(layer).forward.__code__  # torch.export reads the code.
        self.hits = self.fallbacks = 0
        self._warned: set[str] = set()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or torch._C._is_tracing():  # Whoever traces the model sees its own code.
            return self.__wrapped__(*args, **kwargs)
        if obstacle := self._obstacle(args, kwargs):
            self._fall_back(obstacle)
            return self.__wrapped__(*args, **kwargs)
        inputs = _Inputs()
        args, kwargs = tuple(map(inputs.plain, args)), {name: inputs.plain(value) for name, value in kwargs.items()}
        own_sizes = self.kit.sites[self.site]
        compiled = self.kit.static if own_sizes and own_sizes == sizes_of(args, kwargs) else self.kit.dynamic
        token, undoings = _current.set(call := _Call(self.site)), [change() for change in _SETTINGS]
        try:
            result = compiled(self.__wrapped__, args, kwargs)
        finally:
            _current.reset(token)
            for undo in undoings:
                undo()
            inputs.write_back()
        if call.declined or not call.served:
            self._fall_back(call.declined or "it reached no compiled graph")
        else:
            self.hits += 1
        return result

    def _obstacle(self, args: Any, kwargs: Any) -> str:
        if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
            return "it runs under vmap or another transform, which cannot see into a kernel"
        if self.kit.trains or not torch.is_grad_enabled():
            return ""
        tensors = itertools.chain(self.layer.parameters(), _leaves([args, kwargs]))
        return _NEEDS_GRADIENTS if any(isinstance(t, Tensor) and t.requires_grad for t in tensors) else ""

    def _fall_back(self, reason: str) -> None:
        said = f"this call of {type(self.layer).__name__} runs in PyTorch, because {reason}"
        if not self.kit.is_being_made:
            if os.environ.get("FUSEWRIGHT_STRICT") == "1":
                raise RuntimeError(f"{said}; and falling back is off (FUSEWRIGHT_STRICT)")
            if reason not in self._warned:
                self._warned.add(reason)
                warnings.warn(said, RuntimeWarning, stacklevel=1)
        self.fallbacks += 1

    def counts(self) -> tuple[dict[str, int], int]:
        """Every release's exports answer in this form, with hits by name."""
        return {self.site: self.hits}, self.fallbacks

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompiledForward":
        return CompiledForward(self.kit, self.site, copy.deepcopy(self.layer, memo), copy.deepcopy(self.replaced, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.methodcaller("forward_for", self.site, self.layer, self.replaced), (self.kit,)


class _Inputs:
    """Gives tensors the usual layout, since a slice or a transpose would have a graph of its own."""

    def __init__(self) -> None:
        self._made: dict[int, Tensor] = {}
        self._copies: list[tuple[Tensor, Tensor, int]] = []

    def plain(self, value: Any) -> Any:
        if type(value) is not Tensor or value.layout is not torch.strided or value.is_nested:
            return value
        if id(value) not in self._made:
            self._made[id(value)] = self._plain(value)
        return self._made[id(value)]

    def _plain(self, tensor: Tensor) -> Tensor:
        is_channels_last = not tensor.is_contiguous() and tensor.is_contiguous(memory_format=torch.channels_last)
        own = tensor if tensor.requires_grad and torch.is_grad_enabled() else tensor.detach()
        if not tensor.storage_offset() and (is_channels_last or _has_usual_strides(tensor)):
            return own if tensor._is_view() else tensor
        layout = torch.channels_last if is_channels_last else torch.contiguous_format
        with torch.inference_mode(False):  # Otherwise it would not count its updates.
            made = own.clone(memory_format=layout)
        self._copies.append((tensor, made, made._version))
        return made

    def write_back(self) -> None:
        for tensor, made, version in self._copies:
            if made._version != version:
                tensor.copy_(made)


def _has_usual_strides(tensor: Tensor) -> bool:
    """This is stricter than `is_contiguous`, which ignores the stride of an axis of size 1."""
    step = 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if stride != step:
            return False
        step *= max(size, 1)
    return True


def sizes_of(args: Any, kwargs: Any) -> str:
    """Sums up the shapes and integers of a call, those inside a cache included."""
    leaves = _leaves([args, kwargs])
    return repr(sorted(str(list(v.shape) if isinstance(v, Tensor) else v) for v in leaves))


def _leaves(value: Any, depth: int = 6) -> Iterator[Tensor | int]:
    if isinstance(value, Tensor) or type(value) is int:
        yield value
    elif depth and not callable(value):
        held = value if isinstance(value, Mapping | list | tuple) else getattr(value, "__dict__", ())
        for item in held.values() if isinstance(held, Mapping) else held:
            yield from _leaves(item, depth - 1)


def _ours(layer: nn.Module) -> Any:
    """Returns the `forward` that any export gave the layer, or None. Each folder has its own class for it."""
    forward = vars(layer).get("forward")
    return forward if getattr(type(forward), "is_transparent", False) else None


def restore(layer: nn.Module) -> None:
    """Gives a layer back the `forward` that it had before any export was applied."""
    if forward := _ours(layer):
        del vars(layer)["forward"]
        if replaced := getattr(forward, "replaced", None):
            vars(layer)["forward"] = replaced


def counts(model: nn.Module) -> dict[str, Counts]:
    """Return the hits and fallbacks of each layer whose `forward` was replaced, by its name, since `apply`."""
    found = {name: forward.counts() for name, layer in unwrapped(model).named_modules() if (forward := _ours(layer))}
    return {name: Counts(sum(hits.values()), fallbacks) for name, (hits, fallbacks) in found.items()}


def refresh(model: nn.Module) -> None:
    """Forget what the graphs derived from frozen weights. Only an edit through `.data` needs this."""
    for kit in {getattr(_ours(layer), "kit", None) for layer in unwrapped(model).modules()}:
        for graph in kit.graphs if kit else ():
            for program in filter(None, (graph.program, graph.backward)):
                program.forget()


def unwrapped(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}")
    compiled = model._modules.get("_orig_mod")
    return model if compiled is None else compiled
