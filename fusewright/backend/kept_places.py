"""Lets a graph's module call kept kernels directly, since PyTorch's dispatcher takes longer than a small kernel."""

import weakref
from types import ModuleType
from typing import Any

FORWARD, BACKWARD = "fusewright_kept.forward.default", "fusewright_kept.backward.default"
places: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()
"""The `KeptCall` of each place in a graph, by the name that the operators take. Its graph keeps it alive."""


def exportable(source: str) -> str:
    """Returns a graph's module with plain functions for the operators, which `link` or an export provides."""
    return source.replace(f"torch.ops.{FORWARD}(", "_kept_forward(").replace(
        f"torch.ops.{BACKWARD}(", "_kept_backward("
    )


def link(module: ModuleType) -> None:
    vars(module)["_kept_forward"] = lambda place, tensors: places[place].forward(tensors)
    vars(module)["_kept_backward"] = lambda place, tensors: places[place].backward(tensors)
