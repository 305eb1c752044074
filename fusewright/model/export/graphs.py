"""Recognises a graph from Dynamo, and runs its generated module. Exported folders copy this, so it needs only torch."""

import contextlib
import functools
import hashlib
import threading
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import SymInt, Tensor, fx, nn

from fusewright.backend.kept.kept_call import KeptCall as KeptCall
from fusewright.backend.kept.kept_call import is_close, run_source
from fusewright.backend.training_call import Wiring as Wiring
from fusewright.backend.training_call import call_with_gradients as call_with_gradients

_derived: "weakref.WeakValueDictionary[object, Any]" = weakref.WeakValueDictionary()
"""What the graphs have derived from frozen weights, so that they share one packed copy."""


class DeclinedError(Exception):
    """A call must run in PyTorch. The message says why."""


class Outline:
    """Describes a graph in a way that names, and the order of a call's keywords, do not change."""

    def __init__(self, module: fx.GraphModule) -> None:
        nodes, placeholders = list(module.graph.nodes), list(module.graph.find_nodes(op="placeholder"))
        used = [given for node in nodes for given in node.all_input_nodes if given.op == "placeholder"]
        values = {node: node.meta.get("example_value") for node in (*used, *placeholders)}
        numbers = [node for node, value in values.items() if isinstance(value, SymInt)]
        others = [node for node, value in values.items() if not isinstance(value, SymInt)]
        self._symbols: dict[sympy.Expr, sympy.Symbol] = {}
        described = {node: self._described(values[node]) for node in (*others, *numbers)}
        inputs = [*others, *sorted(numbers, key=described.__getitem__)]
        positions = {node: k for k, node in enumerate(placeholders)}
        self.order = [positions[node] for node in inputs]
        """Where each of the inputs, in their fixed order, is among the graph's arguments."""
        self.symints = [values[node] for node in inputs[len(others) :]]
        switches = [node for node in nodes if node.target is torch._C._set_grad_enabled]
        self.changes_grad_mode = bool(switches) and switches[-1].args[0] != torch.is_grad_enabled()
        results = (node.meta.get("example_value") for node in nodes if node.op != "placeholder")
        self.needs_gradients = any(isinstance(t, Tensor) and t.grad_fn is not None for t in results)
        casts = [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")]
        facts: tuple[object, ...]
        facts = [described[node] for node in inputs], _operations(module, inputs), casts, torch.get_default_dtype()
        if self.needs_gradients:
            facts = (*facts, [getattr(values[node], "requires_grad", False) for node in inputs])
        self.digest = hashlib.sha256(repr(facts).encode()).hexdigest()[:32]

    def guards(self) -> str | None:
        """Returns all that has been assumed of the graph's sizes so far, as a Python expression."""
        if not self.symints:
            return None
        shapes = self.symints[0].node.shape_env
        assumed = shapes.get_pruned_guards(self.symints)
        text: str | None = shapes.produce_guards_expression(self.symints, guards=assumed, ignore_static=False)
        return text

    def satisfies(self, guards: str | None) -> bool:
        """Evaluates guards on the symbols themselves, so that Dynamo checks them on every later call."""
        return not guards or bool(self.symints[0].node.shape_env.evaluate_guards_expression(guards, self.symints))

    def _described(self, value: Any) -> str:
        if not isinstance(value, Tensor):
            return self._size(value)
        sizes = list(map(self._size, value.shape))
        strides = value.stride() if value.layout is torch.strided else ()
        steps = [self._size(stride) for size, stride in zip(sizes, strides, strict=False) if size != "1"]
        kind = type(value).__name__, isinstance(value, nn.Parameter)
        return repr((kind, value.dtype, value.device.type, sizes, steps, value.is_neg()))

    def _size(self, size: Any) -> str:
        if not isinstance(size, SymInt):
            return repr(size)
        for symbol in sorted(size.node.expr.free_symbols, key=str):
            self._symbols.setdefault(symbol, sympy.Symbol(f"n{len(self._symbols)}", integer=True))
        return str(size.node.expr.xreplace(self._symbols))


def _operations(module: fx.GraphModule, inputs: Sequence[fx.Node]) -> list[object]:
    # Dynamo records a switch of the gradient mode only if it changes the mode, and no value depends on it.
    body = [n for n in module.graph.nodes if n.op != "placeholder" and n.target is not torch._C._set_grad_enabled]
    names = {node: f"%{k}" for k, node in enumerate([*inputs, *body])}

    def target(node: fx.Node) -> object:
        if node.op not in ("get_attr", "call_module"):
            return node._pretty_print_target(node.target)
        held = functools.reduce(getattr, str(node.target).split("."), module)
        if isinstance(held, fx.GraphModule):
            return _operations(held, held.graph.find_nodes(op="placeholder"))
        return (held.dtype, held.tolist()) if isinstance(held, Tensor) else repr(held)

    return [(node.op, target(node), fx.map_arg((node.args, node.kwargs), names.get)) for node in body]


def load(source: str, file: str = "") -> types.ModuleType:
    module = run_source(source, file)
    if hasattr(module, "_Frozen"):
        module._Frozen.shared = _derived
    return module


_load_once = functools.lru_cache(64)(load)


@dataclass(eq=False)
class Kernel:
    """A kernel.py that replaces one piece of a graph."""

    name: str
    source: str
    weights: Sequence[str]
    """The names of its parameters, which the graph passes after the arguments."""
    limits: Sequence[Sequence[int]]
    """The sizes that the gates checked. Each entry has an argument, an axis, and its least and greatest size."""
    file: str = ""
    instance: Any = field(default=None, init=False)
    _lock: threading.Lock = field(default_factory=threading.Lock, init=False)

    def __call__(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        split, code = len(tensors) - len(self.weights), _load_once(self.source, self.file)
        args = [tensor.contiguous() for tensor in tensors[:split]]
        is_checked = all(least <= args[k].shape[axis] <= most for k, axis, least, most in self.limits)
        with self._lock, torch.no_grad():
            if self.instance is None:
                vars(code)["_fall_back"] = lambda *_: None  # What it declines, its own reference computes.
                with torch.random.fork_rng([]), torch.inference_mode(False):
                    self.instance = code.ModelNew().to(args[0].device).eval()
            self.instance._parameters.update(zip(self.weights, tensors[split:], strict=True))
            outputs: Sequence[Tensor] = self.instance(*args) if is_checked else code.Model.forward(self.instance, *args)
        return outputs


@dataclass(eq=False)
class Program:
    """A graph's generated module, with the kernels that it calls."""

    source: str
    kernels: Sequence[Kernel] = ()
    load: Callable[[str], types.ModuleType] = load
    is_checked: bool = False
    kept: Mapping[str, KeptCall] = field(default_factory=dict)
    """The kept kernels that it calls, by the names of their places."""
    operator: Callable[[Sequence[Any]], Any] | None = None
    """In a package, this does what the module's `call` does, through the graph's `torch.library` operator."""

    @functools.cached_property
    def module(self) -> types.ModuleType:
        module, kernels, kept = self.load(self.source), self.kernels, self.kept
        vars(module)["_run_kernel"] = lambda number, tensors: kernels[number](tensors)
        vars(module)["_kept_forward"] = lambda place, tensors: kept[place].forward(tensors)
        vars(module)["_kept_backward"] = lambda place, tensors: kept[place].backward(tensors)
        return module

    def forget(self) -> None:
        if frozen := getattr(vars(self).get("module"), "frozen", None):
            frozen.forget()
        for kernel in self.kernels:
            kernel.instance = None
        for call in self.kept.values():
            call.instance = None


@dataclass(eq=False)
class Graph:
    name: str
    digest: str
    guards: str | None
    positions: Sequence[int] = ()
    """Where each of the program's arguments is among the outline's inputs."""
    updated: Sequence[int] = ()
    """Likewise, those that it writes to."""
    program: Program | None = None
    """Without one, the graph is meant to run in PyTorch."""
    backward: Program | None = None
    wiring: Wiring | None = None
    has_dropout: bool = False
    """Its masks are not eager's, so its first call cannot be compared."""
    fault: str = ""
    traits: dict[str, Any] = field(default_factory=dict)
    """What it was compiled for, in the form from which a fallback's warning says what differs."""
    describe: Callable[[], str] | None = None
    """While the graph is being made, this returns what `fusewright pack` needs to know of it."""

    def bound(self, eager: fx.GraphModule, outline: Outline, inputs: Sequence[Any]) -> Callable[..., Any]:
        """Returns a function of one trace's arguments. It raises `DeclinedError` only before it has changed any."""
        positions, updated = ([outline.order[k] for k in each] for each in (self.positions, self.updated))
        others = [k for k, value in enumerate(inputs) if isinstance(value, Tensor) and k not in updated]
        others = [k for k in others if not isinstance(inputs[k], nn.Parameter)]
        gpus = [value.device.index for value in inputs if isinstance(value, Tensor) and value.is_cuda][:1]
        is_cast = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")

        def run(program: Program, given: list[Any]) -> Any:
            with (
                torch.cuda.device(gpus[0]) if gpus else contextlib.nullcontext(),
                torch._C._DisableAutocast() if is_cast else contextlib.nullcontext(),  # The casts are in the graph.
            ):
                # The operator checks every tensor, which Dynamo has done already. Only a profile needs its name.
                if program.operator and torch._C._autograd._profiler_enabled():
                    return program.operator(given)
                return program.module.call(given)

        def ours(program: Program, args: Sequence[Any]) -> Any:
            given = [args[k] for k in positions]
            if not (self.backward and self.wiring):
                return run(program, given)
            halves = functools.partial(run, program), functools.partial(run, self.backward)
            return call_with_gradients(*halves, self.wiring, given)

        def tried(program: Program, args: Sequence[Any]) -> None:
            """Checks a graph with dropout or gradients beside the caller's own call."""
            try:
                with torch.random.fork_rng(gpus):
                    found = _trial(functools.partial(ours, program), args, updated)
            except Exception as error:
                if not isinstance(error, IndexError):
                    self.fault = f"{self.name} failed: {error}"
                raise DeclinedError(self.fault or "has an index out of range") from error
            with torch.random.fork_rng(gpus):
                wanted = [] if self.has_dropout else _trial(lambda given: eager.forward(*given), args, updated)
            # The last is all the gradients, which a kink such as ReLU's makes less exact.
            if wanted and not (all(map(is_close, found[:-1], wanted)) and is_close(found[-1], wanted[-1], 5e-2)):
                self.fault = f"{self.name} disagreed with PyTorch, and is switched off"
                raise DeclinedError(self.fault)
            for half in filter(None, (program, self.backward)):
                half.is_checked = True

        def checked(program: Program, args: Sequence[Any]) -> Any:
            copies = [_copy(arg) if k in updated else arg for k, arg in enumerate(args)]
            try:
                with torch.random.fork_rng(gpus):
                    found = [*ours(program, copies), *(copies[k] for k in updated)]
            except Exception as error:  # Such as that there is no compiler.
                if not isinstance(error, IndexError):
                    self.fault = f"{self.name} failed: {error}"
                raise DeclinedError(self.fault or "has an index out of range") from error
            outputs = eager.forward(*args)
            wanted = [*outputs, *(args[k] for k in updated)]
            if len(found) == len(wanted) and all(map(is_close, found, wanted)):
                program.is_checked = True
            elif all(bool(t.isfinite().all()) for t in wanted if isinstance(t, Tensor)):  # A NaN may spread otherwise.
                self.fault = f"{self.name} disagreed with PyTorch, and is switched off"
            return outputs

        def call(*args: Any) -> Any:
            if self.fault or not (program := self.program):
                raise DeclinedError(self.fault or f"{self.name} has no kernels")
            if updated:  # Dynamo tells tensors apart by identity, so it misses a view of one that is updated.
                written = {args[k].untyped_storage()._cdata for k in updated}
                if len(written) < len(updated) or any(args[k].untyped_storage()._cdata in written for k in others):
                    raise DeclinedError("it updates a tensor that shares its memory with another")
            if not (program.is_checked and (self.backward or program).is_checked):
                if not (self.backward or self.has_dropout):
                    return checked(program, args)
                tried(program, args)
            try:
                return ours(program, args)
            except program.module.OutOfRangeError:
                return eager.forward(*args)  # To raise PyTorch's own error.

        return call


def _trial(forward: Callable[[Sequence[Any]], Any], args: Sequence[Any], updated: Sequence[int]) -> list[Any]:
    """Returns the outputs of a call on detached tensors, and then all its gradients as one tensor."""
    given = [_copy(arg) if k in updated else arg for k, arg in enumerate(args)]
    given = [arg.detach().requires_grad_() if getattr(arg, "requires_grad", False) else arg for arg in given]
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):  # Hides it from a checkpoint.
        outputs = list(forward(given))
    roots, leaves = ([t for t in group if getattr(t, "requires_grad", False)] for group in (outputs, given))
    if not roots:
        return [*outputs, None]
    upstream = [torch.arange(root.numel(), device=root.device).view(root.shape).cos().to(root.dtype) for root in roots]
    gradients = torch.autograd.grad(roots, leaves, upstream, allow_unused=True, materialize_grads=True)
    return [*outputs, torch.cat([gradient.flatten() for gradient in gradients])]


def _copy(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor.detach())
