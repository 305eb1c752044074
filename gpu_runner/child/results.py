"""What a call leaves behind, named the same way on the reference's side and the kernel's."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from gpu_runner.child.loading import tensors_in


def outputs_of(returned: Any) -> dict[str, Tensor]:
    leaves = [leaf for leaf in tree_leaves(returned) if leaf is not None]
    for leaf in leaves:
        if not isinstance(leaf, Tensor | int | float):
            raise TypeError(f"forward returned a {type(leaf).__name__}, which cannot be compared")
    return {f"output {k}" if len(leaves) > 1 else "output": torch.as_tensor(leaf) for k, leaf in enumerate(leaves)}


def mutable_state(model: torch.nn.Module, inputs: list[Any]) -> dict[str, Tensor]:
    """Everything that a forward pass could change in place."""
    state = {name: value for name, value in model.state_dict().items() if isinstance(value, Tensor)}
    return state | {f"input {k}": tensor for k, tensor in enumerate(tensors_in(inputs))}
