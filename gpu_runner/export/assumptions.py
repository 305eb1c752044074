"""Everything that an export takes as constant, as conditions that the kernel checks on every call."""

import inspect
import keyword
import math
import threading
from collections.abc import Iterator
from typing import Any

import torch

from agent_runtime.errors import NoKernelError
from gpu_runner.codegen.names import Names

_MODULE_INTERNALS = frozenset(vars(torch.nn.Module())) - {"training"}
_patching = threading.Lock()


def signature_of(model: torch.nn.Module, count: int) -> tuple[str, ...] | None:
    """The names of forward's parameters, if the inputs fill exactly those and the kernel can reuse the names."""
    parameters = list(inspect.signature(model.forward).parameters.values())
    plain = all(
        p.kind == p.POSITIONAL_OR_KEYWORD and p.default is p.empty and Names.is_safe_in_python(p.name)
        for p in parameters
    )
    return tuple(p.name for p in parameters) if plain and len(parameters) == count else None


def _walk(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    yield path, value
    if isinstance(value, list | tuple | dict):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from _walk(value[key], f"{path}[{key!r}]")


def _arguments(inputs: list[Any], parameters: tuple[str, ...] | None) -> Iterator[tuple[str, Any]]:
    for k, value in enumerate(inputs):
        yield from _walk(value, parameters[k] if parameters else f"args[{k}]")


def argument_paths(inputs: list[Any], parameters: tuple[str, ...] | None) -> list[str]:
    """An expression for each tensor among the inputs."""
    return [path for path, value in _arguments(inputs, parameters) if isinstance(value, torch.Tensor)]


def scalar_assumptions(inputs: list[Any], parameters: tuple[str, ...] | None) -> Iterator[str]:
    if parameters is None:
        yield f"len(args) == {len(inputs)} and not kwargs"
    for path, value in _arguments(inputs, parameters):
        if isinstance(value, list | tuple | dict):
            kinds = "dict" if isinstance(value, dict) else "(list, tuple)"
            yield f"isinstance({path}, {kinds}) and " + (
                f"list({path}) == {list(value)!r}" if isinstance(value, dict) else f"len({path}) == {len(value)}"
            )
        elif not isinstance(value, torch.Tensor):
            if (condition := _equals(path, value)) is None:
                raise NoKernelError(
                    f"forward's argument {path} is a {type(value).__name__}, which a kernel cannot take"
                )
            # 2 == 2.0, but the two promote an integer tensor differently.
            yield (
                f"type({path}) is {type(value).__name__} and {condition}" if type(value) in (int, float) else condition
            )


def literal(value: Any) -> str | None:
    """Source text for a plain value."""
    if isinstance(value, float):
        return repr(float(value)) if math.isfinite(value) else f'float("{value}")'
    if value is None or type(value) in (bool, int, str, torch.dtype):
        return repr(value)
    if isinstance(value, list | tuple) and None not in (items := [literal(item) for item in value]):
        text = ", ".join(map(str, items))
        return f"[{text}]" if isinstance(value, list) else f"({text}{',' if len(items) == 1 else ''})"
    return None


def _equals(path: str, value: Any) -> str | None:
    if (text := literal(value)) is None:
        return None
    if isinstance(value, float) and math.isnan(value):
        return f"{path} != {path}"
    return f"{path} {'is' if value is None or isinstance(value, bool) else '=='} {text}"


def attribute_path(dotted: str) -> str:
    path = "self"
    for part in filter(None, dotted.split(".")):
        plain = part.isidentifier() and not keyword.iskeyword(part)
        path = f"{path}.{part}" if plain else f"getattr({path}, {part!r})"
    return path


def settings_read(model: torch.nn.Module, inputs: list[Any]) -> list[str]:
    """Run forward once and note which plain attributes it reads, such as `training` or `eps`."""
    names = {id(module): name for name, module in model.named_modules()}
    found: dict[str, str] = {}

    def watch(module: torch.nn.Module, attribute: str) -> Any:
        value = object.__getattribute__(module, attribute)
        own = attribute in object.__getattribute__(module, "__dict__") and attribute not in _MODULE_INTERNALS
        if own and id(module) in names:
            path = attribute_path(f"{names[id(module)]}.{attribute}")
            if (condition := _equals(path, value)) and found.setdefault(path, condition) != condition:
                raise NoKernelError(f"forward changes {path}, which a kernel cannot do")
        return value

    with _patching:
        torch.nn.Module.__getattribute__ = watch  # type: ignore[method-assign, assignment]
        try:
            model(*inputs)
        finally:
            del torch.nn.Module.__getattribute__
    # A layer swapped for another kind, as quantisation and adapters do, is no longer what was exported.
    kinds = [
        f"type({attribute_path(name)}).__name__ == {type(m).__name__!r}" for name, m in model.named_modules() if name
    ]
    return [*kinds, *found.values()]
