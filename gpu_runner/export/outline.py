"""A graph with no operators: what a kernel's guard must know of a forward pass that cannot be exported."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from agent_runtime.contracts.graph import Graph, Input, Value
from agent_runtime.errors import NoKernelError
from gpu_runner.child.cases import copied
from gpu_runner.child.loading import tensors_in
from gpu_runner.export.assumptions import argument_paths, attribute_path, scalar_assumptions, signature_of
from gpu_runner.export.capture import bound_arguments
from gpu_runner.export.settings import settings_read
from gpu_runner.wire import dtype_name


def outline(
    model: torch.nn.Module, inputs: list[Any], device: str, init_args: Sequence[Any], module_globals: Mapping[str, Any]
) -> Graph:
    """It runs `model`, and may leave it changed."""
    parameters, settings = signature_of(model, len(inputs)), []
    arguments = dict(zip(argument_paths(inputs, parameters), tensors_in(inputs), strict=True))
    state = {attribute_path(name): t for name, t in (*model.named_parameters(), *model.named_buffers())}
    with contextlib.suppress(NoKernelError):
        settings = settings_read(model, tree_map_only(Tensor, copied, inputs), module_globals)
    given = [
        Input(
            value=Value(name=f"{access} {k}", dtype=dtype_name(tensor.dtype), shape=tuple(tensor.shape)),
            access=access,
            strides=None if tensor.is_contiguous() else tensor.stride(),
            is_argument=access in arguments,
        )
        for k, (access, tensor) in enumerate((arguments | state).items())
    ]
    assumptions = (*scalar_assumptions(inputs, parameters), *settings)
    return Graph(
        device=device,
        symbols=(),
        inputs=tuple(given),
        nodes=(),
        outputs=(),
        returns="",
        parameters=parameters,
        assumptions=assumptions,
        init_args=bound_arguments(model, init_args),
    )
