"""Runs the caller's own module to see whether it takes a call, and leaves no trace of that."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from gpu_runner.compiler.frontend.capture import generators_restored, quiet, state_restored, without_own_hooks
from gpu_runner.problem.cases import copied_all, distinct_elements
from gpu_runner.problem.keywords import called
from gpu_runner.problem.loading import tensors_in


def tried(model: nn.Module, inputs: list[Any], device: str) -> Any:
    """Returns the call's results, of which only the shapes are right."""
    arguments, journal = copied_all(inputs), _Journal()
    with torch.no_grad(), quiet(), generators_restored(device), without_own_hooks(model), state_restored(model):
        try:
            with journal:
                return called(model, arguments)
        finally:
            for tensor, before in reversed(journal.written):
                tensor.copy_(before)


class _Journal(TorchDispatchMode):
    """Copies what the call is about to overwrite in any memory that it has not allocated itself, such as a cache."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.written: list[tuple[Tensor, Tensor]] = []
        self._allocated: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | (kwargs or {})
        targets = [given.get(each.name) for each in func._schema.arguments if each.is_write]
        for tensor in _dense(targets):
            if tensor.untyped_storage().data_ptr() not in self._allocated:
                self.written.append((own := distinct_elements(tensor), own.clone()))
        result = func(*args, **(kwargs or {}))
        self._allocated |= _addresses(result) - _addresses(given)
        return result


def _dense(tree: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(tree) if tensor.layout is torch.strided]


def _addresses(tree: Any) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in _dense(tree)}
