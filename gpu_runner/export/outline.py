"""A graph with no operators: what a kernel's guard must know of a forward pass that cannot be exported."""

import contextlib
import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from agent_runtime.contracts.graph import Graph, Input, Value
from agent_runtime.errors import NoKernelError
from gpu_runner.child.adapter import Adapter
from gpu_runner.child.cases import copied
from gpu_runner.child.loading import tensors_in
from gpu_runner.export.assumptions import argument_paths, attribute_path, equals, scalar_assumptions, signature_of
from gpu_runner.export.capture import bound_arguments
from gpu_runner.export.settings import settings_read
from gpu_runner.wire import dtype_name


def outline(
    model: torch.nn.Module, inputs: list[Any], device: str, init_args: Sequence[Any], module_globals: Mapping[str, Any]
) -> Graph:
    """It runs `model`, and may leave it changed."""
    settings = []
    state = {attribute_path(name): t for name, t in (*model.named_parameters(), *model.named_buffers())}
    with contextlib.suppress(NoKernelError):
        settings = settings_read(model, tree_map_only(Tensor, copied, inputs), module_globals)
    graph = _outline(signature_of(model.forward, len(inputs)), inputs, state, settings, device)
    return graph.model_copy(update={"init_args": bound_arguments(model, init_args)})


def adapted_outline(
    model: torch.nn.Module, inputs: list[Any], device: str, init_args: Sequence[Any], module_globals: Mapping[str, Any]
) -> Graph:
    """Of another framework's model. What its code reads cannot be seen, so all its plain attributes are guarded."""
    assert isinstance(model, Adapter)
    state = {held.access: getattr(model, name) for name, held in model.held.items()}
    read = set(re.findall(r"self\.(\w+)", inspect.getsource(type(model.model))))
    plain = (equals(f"self.{name}", getattr(model.model, name, ...)) for name in sorted(read))
    parameters = signature_of(getattr(model.model, model.framework.method), len(inputs))
    graph = _outline(parameters, inputs, state, list(filter(None, plain)), device)
    made_from = bound_arguments(model.model, init_args) if init_args else None
    return graph.model_copy(update={"init_args": made_from, "framework": model.framework.name})


def _outline(
    parameters: tuple[str, ...] | None, inputs: list[Any], state: dict[str, Tensor], settings: list[str], device: str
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
        device=device,
        symbols=(),
        inputs=tuple(given),
        nodes=(),
        outputs=(),
        returns="",
        parameters=parameters,
        assumptions=(*scalar_assumptions(inputs, parameters), *settings),
    )
