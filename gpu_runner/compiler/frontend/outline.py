"""Builds an outline, which is a graph with guards and no operators, for a forward pass that cannot be exported."""

import inspect
import re
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from agent_runtime.contracts.graph import GRAPH_VERSION, Graph, Input, Value
from agent_runtime.errors import NoKernelError
from gpu_runner.compiler.frontend.capture import bound_arguments, namespace_of, quiet, without_own_hooks
from gpu_runner.compiler.frontend.guards.assumptions import (
    argument_paths,
    attribute_path,
    equals,
    literal,
    scalar_assumptions,
    signature_of,
)
from gpu_runner.compiler.frontend.guards.conditions import is_same_layer, is_same_value
from gpu_runner.compiler.frontend.guards.printer import Guards
from gpu_runner.problem.adapter import Adapter
from gpu_runner.problem.cases import copied
from gpu_runner.problem.loading import tensors_in
from gpu_runner.problem.memory import dtype_name

DEEPEST = 6
_BOOKKEEPING = set(vars(torch.nn.Module())) - {"training"}


def outline(
    model: torch.nn.Module, inputs: list[Any], device: str, init_args: Sequence[Any], module_globals: Mapping[str, Any]
) -> Graph:
    """Outlines a PyTorch model. This runs it, and may leave it changed."""
    state = {attribute_path(name): t for name, t in (*model.named_parameters(), *model.named_buffers())}
    with torch.no_grad(), quiet(), without_own_hooks(model):
        try:
            traced = Guards(model, tree_map_only(Tensor, copied, inputs), {}, module_globals)
            settings = traced.conditions(traced.tensors)
        except NoKernelError:
            settings = _unchanged_by_a_call(model, inputs, module_globals)
    graph = _outline(signature_of(model.forward, len(inputs)), inputs, state, settings, device, module_globals)
    return graph.model_copy(update={"init_args": bound_arguments(model, init_args)})


def _unchanged_by_a_call(model: torch.nn.Module, inputs: list[Any], module_globals: Mapping[str, Any]) -> list[str]:
    """Guards every layer, setting and global that a call does not set, since what it reads is unknown."""

    def conditions() -> list[str]:
        found = [is_same_layer(attribute_path(name), layer) for name, layer in model.named_modules() if name]
        for name, layer in model.named_modules():
            own = {key: value for key, value in vars(layer).items() if key not in _BOOKKEEPING}
            found += [f"list({attribute_path(name)}._modules) == {list(layer._modules)}"]
            found += [
                c for key, value in own.items() for c in _unchanged(attribute_path(f"{name}.{key}"), value, DEEPEST)
            ]
        named = {key: module_globals[key] for key in _named_by(model, module_globals)}
        return found + [c for key, value in named.items() for c in _unchanged(f"globals()[{key!r}]", value, DEEPEST)]

    before = conditions()
    model(*tree_map_only(Tensor, copied, inputs))
    after = set(conditions())
    return [condition for condition in before if condition in after]


def _named_by(model: torch.nn.Module, module_globals: Mapping[str, Any]) -> list[str]:
    """Returns the globals that the layers' methods name, directly or not, leaving out the constructors."""
    methods = (
        m for layer in model.modules() for k in type(layer).__mro__ for n, m in vars(k).items() if n != "__init__"
    )
    waiting = [m.__code__ for m in methods if getattr(m, "__globals__", None) is module_globals]
    named: set[str] = set()
    while waiting:
        code = waiting.pop()
        new = {name for name in code.co_names if name in module_globals and not name.startswith("__")} - named
        named |= new
        waiting += [constant for constant in code.co_consts if inspect.iscode(constant)]
        waiting += [module_globals[name].__code__ for name in new if inspect.isfunction(module_globals[name])]
    return sorted(named)


def _unchanged(path: str, value: Any, depth: int) -> Iterator[str]:
    """Guards a value and its parts. Tensors and opaque objects are skipped: an LLM's kernel reads them afresh."""
    parts: dict[str, Any] = {}
    if isinstance(value, dict | list | tuple) and not literal(value):
        keys = value if isinstance(value, dict) else range(len(value))
        parts = {f"{path}[{literal(key)}]": value[key] for key in keys if literal(key)}
        yield f"len({path}) == {len(value)}"
    elif not isinstance(value, Tensor | numpy.ndarray | torch.nn.Module | types.ModuleType):
        try:
            yield from is_same_value(path, value)
        except NoKernelError:
            parts = {f"{path}.{name}": part for name, part in getattr(value, "__dict__", {}).items() if name[0] != "_"}
    for inner, part in parts.items() if depth else ():
        yield from _unchanged(inner, part, depth - 1)


def adapted_outline(
    model: torch.nn.Module, inputs: list[Any], device: str, init_args: Sequence[Any], module_globals: Mapping[str, Any]
) -> Graph:
    """Outlines another framework's model. Its reads cannot be traced, so all plain attributes are guarded."""
    assert isinstance(model, Adapter)
    state = {held.access: getattr(model, name) for name, held in model.held.items()}
    read = set(re.findall(r"self\.(\w+)", inspect.getsource(type(model.model))))
    plain = (equals(f"self.{name}", getattr(model.model, name, ...)) for name in sorted(read))
    parameters = signature_of(getattr(model.model, model.framework.method), len(inputs))
    graph = _outline(parameters, inputs, state, list(filter(None, plain)), device, module_globals)
    made_from = bound_arguments(model.model, init_args) if init_args else None
    return graph.model_copy(update={"init_args": made_from, "framework": model.framework.name})


def _outline(
    parameters: tuple[str, ...] | None,
    inputs: list[Any],
    state: dict[str, Tensor],
    settings: list[str],
    device: str,
    module_globals: Mapping[str, Any],
) -> Graph:
    arguments = dict(zip(argument_paths(inputs, parameters), tensors_in(inputs), strict=True))
    given = [
        Input(
            value=Value(name=f"{access} {k}", dtype=dtype_name(tensor.dtype), shape=tuple(tensor.shape)),
            access=access,
            strides=None if tensor.is_contiguous() else tensor.stride(),
            is_argument=access in arguments,
        )
        for k, (access, tensor) in enumerate((arguments | state).items())
    ]
    return Graph(
        version=GRAPH_VERSION,
        device=device,
        namespace=namespace_of(module_globals),
        symbols=(),
        inputs=tuple(given),
        nodes=(),
        outputs=(),
        returns="",
        parameters=parameters,
        assumptions=(*scalar_assumptions(inputs, parameters), *settings),
    )
