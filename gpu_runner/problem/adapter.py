"""Wraps another framework's model as a torch module, so that every gate can judge it. No tensor is copied."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from agent_runtime.contracts.problem import FRAMEWORK_LABELS
from gpu_runner.problem.frameworks.base import Framework


class Adapter(torch.nn.Module):
    def __init__(self, framework: Framework, model: Any) -> None:
        super().__init__()
        self.framework, self.model, self.compute = framework, model, model
        self.held = {re.sub(r"\W+", "_", h.access[5:]).strip("_") + " array": h for h in framework.held_by(model)}
        self._bound: dict[str, tuple[int, torch.dtype]] = {}
        for name, held in self.held.items():
            tensor = as_tensor(held.array).clone()
            if held.is_learnt:
                self.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
            else:
                self.register_buffer(name, tensor)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Loads the reference's arrays. Any others that a kernel holds stop being part of its state."""
        for name in [name for name in self.held if strict and name not in state_dict]:
            if name in self._bound:
                self.held[name].replace(getattr(self, name).numpy())
            del self.held[name]
            delattr(self, name)
        return super().load_state_dict(state_dict, strict, assign)

    def forward(self, *inputs: Any) -> Any:
        return self.as_tensors(self.ready(list(inputs))())

    def ready(self, inputs: list[Any]) -> Callable[[], Any]:
        """Converts the inputs and returns the bare call, for timing. That call waits until its results are computed."""
        for name, held in self.held.items():
            tensor = getattr(self, name)
            if self._bound.get(name) != (place := (tensor.data_ptr(), tensor.dtype)):
                held.replace(tensor.numpy())
                self._bound[name] = place
        arguments = tree_map_only(Tensor, lambda t: self.framework.wrap(t.numpy()), inputs)

        def call() -> Any:
            returned = self.compute(*arguments)
            if self.framework.unwrap(returned) is None:
                for leaf in tree_leaves(returned):
                    self.framework.unwrap(leaf)
            return returned

        return call

    def as_tensors(self, returned: Any) -> Any:
        def convert(leaf: Any) -> Any:
            if (array := self.framework.unwrap(leaf)) is not None:
                return as_tensor(array)
            if hasattr(leaf, "shape"):
                label, kind = FRAMEWORK_LABELS[self.framework.name], type(leaf)
                raise TypeError(f"it returned a {kind.__module__}.{kind.__name__}, which is not one of {label}'s")
            return leaf

        return tree_map(convert, returned)


def as_tensor(array: Any) -> Tensor:
    """Views an array as a tensor. One with negative strides is copied, since torch has none."""
    return torch.from_numpy(array.copy() if any(step < 0 for step in array.strides) else array)
