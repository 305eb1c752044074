"""Prints a live module without its weights and its own classes, so that its kernel can run in another process."""

import contextlib
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from gpu_runner.compiler.frontend.guards.assumptions import literal

_OF_EVERY_MODULE = vars(nn.Module()).keys() - {"training"}
DEEPEST = 2
"""How far the settings are followed into objects, such as a `config`."""


def skeleton_of(module: nn.Module) -> str:
    """Returns statements that build `model`, given `torch` and `types`. It has the module's layers, their plain
    settings, and empty tensors. A layer of torch.nn keeps its class, and any other is a bare `nn.Module`."""
    lines, names = list[str](), dict[int, str]()

    def printed(value: Any, depth: int = 0) -> str | None:
        if isinstance(value, nn.Module | Tensor):
            return names.get(id(value)) or (layer(value) if isinstance(value, nn.Module) else tensor(value))
        if (text := literal(value)) is not None or depth == DEEPEST:
            return text
        if callable(value) or isinstance(value, ModuleType):
            return None
        with contextlib.suppress(TypeError):  # It has no attributes.
            public = {name: each for name, each in vars(value).items() if not str(name).startswith("_")}
            return f"types.SimpleNamespace(**{table(public, depth + 1)})"
        return None

    def table(entries: Any, depth: int = 0) -> str:
        texts = ((name, printed(value, depth)) for name, value in entries.items() if isinstance(name, str))
        return "{" + ", ".join(f"{name!r}: {text}" for name, text in texts if text) + "}"

    def tensor(value: Tensor) -> str:
        name = names[id(value)] = f"tensor{len(names)}"
        lines.append(f"{name} = torch.empty((), dtype={value.dtype}).expand({list(value.shape)})")
        return name

    def layer(value: nn.Module) -> str:
        name = names[id(value)] = f"layer{len(names)}" if names else "model"
        kinds = (kind for kind in type(value).__mro__ if getattr(nn, kind.__name__, None) is kind)
        lines.append(f"torch.nn.Module.__init__({name} := object.__new__(torch.nn.{next(kinds).__name__}))")
        for held in ("_parameters", "_buffers", "_modules"):
            if entries := vars(value)[held]:
                lines.append(f"{name}.{held}.update({table(entries)})")
        settings = {key: each for key, each in vars(value).items() if key not in _OF_EVERY_MODULE}
        lines.append(f"vars({name}).update({table(settings)})")
        return name

    layer(module)
    return "\n".join(lines)
