"""Builds an outline, which is a graph with guards and no operators, for a forward pass that cannot be exported."""

import inspect
import re
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from agent_runtime.contracts.graph import GRAPH_VERSION, Graph, Input, Size, Value
from agent_runtime.errors import NoKernelError
from gpu_runner.compiler.frontend.capture import namespace_of, quiet, without_own_hooks
from gpu_runner.compiler.frontend.guards.assumptions import (
    argument_paths,
    attribute_path,
    equals,
    literal,
    scalar_assumptions,
)
from gpu_runner.compiler.frontend.guards.conditions import is_same_layer, is_same_value
from gpu_runner.compiler.frontend.guards.printer import Guards
from gpu_runner.compiler.frontend.joint.inputs import has_no_backward_hooks, needing_gradients
from gpu_runner.compiler.frontend.sizes.moving import Instance, Moving, Varying, dimension, stride
from gpu_runner.problem.adapter import Adapter
from gpu_runner.problem.cases import copied
from gpu_runner.problem.loading import tensors_in
from gpu_runner.problem.memory import dtype_name

DEEPEST = 6
_BOOKKEEPING = set(vars(torch.nn.Module())) - {"training"}


def outline(
    model: torch.nn.Module,
    inputs: list[Any],
    device: str,
    init_args: Sequence[Any],
    module_globals: Mapping[str, Any],
    varying: Varying | None = None,
    backward: bool = False,
) -> Graph:
    """Outlines a PyTorch model. This runs it, and may leave it changed."""
    state = {attribute_path(name): t for name, t in (*model.named_parameters(), *model.named_buffers())}
    with torch.no_grad(), quiet(), without_own_hooks(model):
        try:
            with torch.set_grad_enabled(backward):
                given = needing_gradients(inputs) if backward else tree_map_only(Tensor, copied, inputs)
                traced = Guards(model, given, module_globals)
            settings = traced.conditions(traced.tensors.values())
        except NoKernelError:
            settings = _unchanged_by_a_call(model, inputs, module_globals)
    own = Instance(model, inputs, init_args, module_globals)
    graph = _outline(own, state, settings, device, varying)
    if not backward:
        return graph
    wanted = [*(t.is_floating_point() for t in tensors_in(inputs)), *(t.requires_grad for t in state.values())]
    marked = (each.model_copy(update={"requires_grad": w}) for each, w in zip(graph.inputs, wanted, strict=True))
    assumptions = (*graph.assumptions, *has_no_backward_hooks(model))
    return graph.model_copy(update={"inputs": tuple(marked), "assumptions": assumptions})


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
    model: torch.nn.Module,
    inputs: list[Any],
    device: str,
    init_args: Sequence[Any],
    module_globals: Mapping[str, Any],
    varying: Varying | None = None,
) -> Graph:
    """Outlines another framework's model. Its reads cannot be traced, so all plain attributes are guarded."""
    assert isinstance(model, Adapter)
    state = {held.access: getattr(model, name) for name, held in model.held.items()}
    read = set(re.findall(r"self\.(\w+)", inspect.getsource(type(model.model))))
    plain = (equals(f"self.{name}", getattr(model.model, name, ...)) for name in sorted(read))
    own = Instance(model, inputs, init_args, module_globals)
    graph = _outline(own, state, list(filter(None, plain)), device, varying)
    return graph.model_copy(update={"framework": model.framework.name})


def _outline(
    own: Instance,
    state: dict[str, Tensor],
    settings: list[str],
    device: str,
    varying: Varying | None,
) -> Graph:
    binding = own.binding()
    arguments = dict(zip(argument_paths(binding.arguments), tensors_in(own.inputs), strict=True))
    conditions = [*scalar_assumptions(binding.arguments), *settings]
    moving = Moving(varying, own, [*arguments, *state], conditions) if varying else None
    if moving:  # An LLM's kernel reads afresh whatever else changes with the size.
        stable = (c for c in conditions if not any(text in c for text in moving.unstable))
        conditions = list(map(moving.rewritten, stable))

    def sizes(path_of: Callable[[str, int], str], access: str, values: Sequence[int]) -> tuple[Size, ...]:
        return tuple(moving.size(path_of(access, axis), n) if moving else n for axis, n in enumerate(values))

    given = [
        Input(
            value=Value(name=f"{access} {k}", dtype=dtype_name(t.dtype), shape=sizes(dimension, access, t.shape)),
            access=access,
            strides=None if t.is_contiguous() else sizes(stride, access, t.stride()),
            is_argument=access in arguments,
        )
        for k, (access, t) in enumerate((arguments | state).items())
    ]
    return Graph(
        version=GRAPH_VERSION,
        device=device,
        namespace=namespace_of(own.module_globals),
        symbols=tuple(moving.symbols) if moving else (),
        inputs=tuple(given),
        nodes=(),
        outputs=(),
        returns="",
        parameters=binding.names,
        signature=binding.printed(),
        assumptions=(*binding.on_omitted(), *conditions),
        init_args=moving.init_args if moving else own.made_from(),
    )
