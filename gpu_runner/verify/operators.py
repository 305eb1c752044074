"""Decides which operators a kernel may call, and which to name when it calls one that it may not."""

import fnmatch
import re
from collections.abc import Iterable, Sequence
from typing import Literal

import torch

from gpu_runner.problem.operators import NAMESPACES, kind_of

_COMPILERS = {"Torch-Compiled Region": "torch.compile", "TorchScript": "TorchScript"}
_BACK_TO_PYTHON = ("PythonSubclass", "PythonDispatchMode")
_ENGINE = "autograd::engine::evaluate_function"
_ENGINES_OWN = ("aten::add", "aten::add_", "aten::sum")
"""The engine adds the gradients of a tensor that is used twice, and sums one that has a broadcast shape."""
_BUILT_IN_NODE = re.compile(r"\w+Backward\d+|torch::autograd::(AccumulateGrad|CopyBackwards|CopySlices)")
"""The node of a `torch.autograd.Function` has no number after `Backward`."""

Standing = Literal["free", "library", "allowed", "forbidden"]


def standing(chain: Sequence[str], allowed: Iterable[str]) -> tuple[Standing, str]:
    """Judges one nesting of operators, outermost first, and gives the name that the kernel's author knows."""
    marks = [k for k, entry in enumerate(chain) if entry in _BACK_TO_PYTHON]
    patterns, called = [_pattern(text) for text in allowed], ""
    start = marks[-1] if marks else 0
    for k, entry in enumerate(chain[start:], start):
        compiler = next((name for label, name in _COMPILERS.items() if entry.startswith(label)), None)
        name, kind = (compiler, "compute") if compiler else (entry.partition(".")[0], kind_of(entry))
        if kind == "custom":
            continue  # The kernel's own operator, or a label. What it calls is still looked at.
        called = called or name
        if kind == "library":
            return "library", name
        if kind == "move":
            return "free", name
        if kind == "compute" and _is_autograds(chain[start:k], name):
            return "free", name
        if any(fnmatch.fnmatchcase(form, p) for p in patterns for form in (name, name.removeprefix("aten::"))):
            return "allowed", called
        if kind == "compute":
            return "forbidden", called
    return "free", called


def _is_autograds(callers: Sequence[str], name: str) -> bool:
    """Whether autograd called the operator: by itself, or to differentiate one that is judged in the forward pass."""
    if callers and callers[-1].startswith(_ENGINE):
        return name in _ENGINES_OWN
    return any(map(_BUILT_IN_NODE.fullmatch, callers))


def unknown(allowed: Iterable[str]) -> list[str]:
    """Returns the allowed names that are surely misspelt."""
    names = {text: _pattern(text).removeprefix("aten::") for text in allowed if text not in _COMPILERS.values()}
    return [text for text, name in names.items() if name.isidentifier() and not hasattr(torch.ops.aten, name)]


def _pattern(text: str) -> str:
    """Normalises a name such as `softmax`, `torch.softmax`, `aten::softmax` or `aten._softmax.default`."""
    text = text.strip()
    if text in _COMPILERS.values():
        return text
    for prefix in ("torch.ops.", "torch.nn.functional.", "torch.", "F."):
        text = text.removeprefix(prefix)
    first, *rest = text.replace("::", ".").split(".")
    return f"{first}::{rest[0]}" if rest and first in NAMESPACES.split() else first
