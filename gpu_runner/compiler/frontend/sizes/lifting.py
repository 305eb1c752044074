"""Makes the weights and integer settings that vary into arguments, since only an argument's sizes can be dynamic."""

import ast
import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gpu_runner.compiler.frontend.sizes.moving import Instance, Moving, dimension
from gpu_runner.problem.cases import copied
from gpu_runner.problem.keywords import called, split
from gpu_runner.problem.loading import adopt

KEYWORD = "_lifted"


class Held(NamedTuple):
    """A tensor that is no argument: a parameter, a buffer, or any other that `forward` reads."""

    name: str
    tensor: Tensor
    paths: list[str]
    """Everywhere that it is kept. Tied weights have several places."""


def held_by(model: nn.Module, others: Mapping[str, Tensor]) -> list[Held]:
    """Lists the model's parameters and buffers, and the `others`, which are given by their paths."""
    found: dict[int, Held] = {}
    for prefix, layer in model.named_modules(remove_duplicate=False):
        owner = "self" + "".join(f"._modules[{name!r}]" for name in prefix.split(".") if name)
        for mark, table in (("@", "_parameters"), ("@@", "_buffers")):
            for name, tensor in getattr(layer, table).items():
                if tensor is not None:
                    held = found.setdefault(id(tensor), Held(mark + f"{prefix}.{name}".lstrip("."), tensor, []))
                    held.paths.append(f"{owner}.{table}[{name!r}]")
    for path, tensor in others.items():
        found.setdefault(id(tensor), Held(f"@@@{path.removeprefix('self.')}", tensor, [])).paths.append(path)
    return list(found.values())


class Lifting:
    """Wraps a model, so that `forward` also takes a list of tensors: those that vary, and one for each setting that
    does. The length of such a tensor stands for the setting's value."""

    def __init__(self, own: Instance, moving: Moving, held: Sequence[Held]) -> None:
        self.own, self.moving = own, moving
        self.held = [each for each in held if moving.moves(each.paths[0])]

    def extras(self) -> list[Tensor]:
        # Copies, since export would tie a tensor's size to that of the static weight whose memory it shared.
        tensors = [copied(each.tensor.detach()) for each in self.held]
        return [*tensors, *(torch.empty(n + self.moving.shift, 0) for n in self.moving.settings.values())]

    def axes(self) -> list[list[int]]:
        """Returns the axes that vary in each of the extras."""
        moves = self.moving.meanings
        held = [[k for k in range(h.tensor.dim()) if dimension(h.paths[0], k) in moves] for h in self.held]
        return [*held, *([0] for _ in self.moving.settings)]

    def module(self) -> nn.Module:
        def forward(_: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return self._call(list(args), kwargs[KEYWORD])

        # Export names the graph's inputs after the parameters.
        kind, own = inspect.Parameter, inspect.signature(self.own.model.forward).parameters.values()
        named = [p for p in own if p.kind not in (kind.KEYWORD_ONLY, kind.VAR_KEYWORD)]
        if split(self.own.inputs)[1]:
            named = [kind("inputs", kind.VAR_POSITIONAL)]
        signature = inspect.Signature([kind("self", kind.POSITIONAL_ONLY), *named, kind(KEYWORD, kind.KEYWORD_ONLY)])
        forward.__signature__ = signature  # type: ignore[attr-defined]
        return adopt(type("Lifted", (), {"forward": forward}), self.own.model)

    def _call(self, inputs: list[Any], extras: list[Tensor]) -> Any:
        tensors = [(path, given) for each, given in zip(self.held, extras, strict=False) for path in each.paths]
        lengths = (given.shape[0] - self.moving.shift for given in extras[len(self.held) :])
        numbers = zip(self.moving.settings, lengths, strict=True)
        return called_with(self.own._replace(inputs=inputs), tensors, list(numbers))


def taking_inputs(model: nn.Module, inputs: Sequence[Any]) -> nn.Module:
    """Returns the model, or if the inputs hold keyword arguments, a shallow copy whose `forward` takes them so."""

    def forward(_: nn.Module, *inputs: Any) -> Any:
        return called(model.forward, inputs)

    return adopt(type("Positional", (), {"forward": forward}), model) if split(inputs)[1] else model


def called_with(
    own: Instance,
    tensors: Sequence[tuple[str, Tensor]],
    numbers: Sequence[tuple[str, Any]],
) -> Any:
    """Calls `forward` with these tensors and numbers in place of those at their paths."""
    scope = own.scope()
    with contextlib.ExitStack() as stack:
        for path, value in (*tensors, *numbers):
            stack.enter_context(_assigned(ast.parse(path, mode="eval").body, value, scope))
        for names in (own.module_globals, *own.homes):
            stack.enter_context(_keeping_symbols(names))
        stack.enter_context(_SymbolicPooling())
        result = own.binding().call(own.model.forward, scope)
        for path, given in tensors:  # Export, too, takes an assignment to a buffer for an update in place.
            if (now := eval(path, scope)) is not given:
                given.copy_(now)
    return result


@contextlib.contextmanager
def _assigned(target: ast.expr, value: Any, scope: dict[str, Any]) -> Iterator[None]:
    """Gives a variable, an attribute or an item another value for a while."""
    owner: Any
    match target:
        case ast.Name(key):
            owner, put = scope, dict.__setitem__
        case ast.Attribute(base, key):
            owner = eval(ast.unparse(base), scope)
            put = setattr if isinstance(owner, type) else object.__setattr__  # type: ignore[assignment]
            if isinstance(owner, tuple):
                with _assigned(base, owner._replace(**{key: value}), scope):  # type: ignore[attr-defined]
                    yield
                return
        case ast.Subscript(base, index):
            owner, key = eval(ast.unparse(base), scope), ast.literal_eval(index)
            if isinstance(owner, tuple):
                items = [value if k == key else item for k, item in enumerate(owner)]
                with _assigned(base, getattr(owner, "_make", type(owner))(items), scope):
                    yield
                return
            put = type(owner).__setitem__
        case _:
            raise TypeError(f"{ast.unparse(target)} cannot be given a symbolic value")
    before = eval(ast.unparse(target), scope)
    put(owner, key, value)
    try:
        yield
    finally:
        put(owner, key, before)


def _length(sized: Any) -> Any:
    return sized.shape[0] if isinstance(sized, Tensor) and sized.dim() else len(sized)


class _IntegerType(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, int | torch.SymInt)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        is_symbolic = len(args) == 1 and isinstance(args[0], torch.SymInt | torch.SymFloat)
        return torch.sym_int(args[0]) if is_symbolic else int(*args, **kwargs)


class _SymbolicPooling(TorchFunctionMode):
    """`max_pool1d` checks its arguments in a way that fixes the length. Its form with indices does not."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for module in (torch, nn.functional):
            if func is module.max_pool1d:
                return module.max_pool1d_with_indices(*args, **kwargs or {})[0]
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def _keeping_symbols(module_globals: Any) -> Iterator[None]:
    """Hides two builtins from the problem's code. Python's `len` and `int` would fix a size at its value, and
    `isinstance(size, int)` would not answer as it does in eager."""
    ours = {"len": _length, "int": _IntegerType("int", (int,), {})}
    added = {name: value for name, value in ours.items() if name not in module_globals}
    module_globals.update(added)
    try:
        yield
    finally:
        for name in added:
            del module_globals[name]
