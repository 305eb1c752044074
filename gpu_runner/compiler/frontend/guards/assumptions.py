"""Prints guards on the arguments of `forward` that are not tensors, which export takes as constant."""

import ast
import inspect
import keyword
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import torch

from agent_runtime.errors import NoKernelError


def _walk(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    yield path, value
    if isinstance(value, list | tuple | dict):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from _walk(value[key], f"{path}[{key!r}]")


def parts_of(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields each argument and all that it holds, with an expression for it."""
    for name, value in arguments.items():
        yield from _walk(value, name)


def argument_paths(arguments: Mapping[str, Any]) -> list[str]:
    """Returns an expression for each tensor among the arguments."""
    return [path for path, value in parts_of(arguments) if isinstance(value, torch.Tensor)]


def scalar_assumptions(arguments: Mapping[str, Any]) -> Iterator[str]:
    for path, value in parts_of(arguments):
        if isinstance(value, dict):
            yield f"isinstance({path}, dict) and list({path}) == {list(value)!r}"
        elif isinstance(value, list | tuple):
            yield f"isinstance({path}, (list, tuple)) and len({path}) == {len(value)}"
        elif not isinstance(value, torch.Tensor):
            if (condition := equals(path, value)) is None:
                raise NoKernelError(
                    f"forward's argument {path} is a {type(value).__name__}, which a kernel cannot take"
                )
            # 2 == 2.0, but the two promote an integer tensor differently.
            yield (
                f"type({path}) is {type(value).__name__} and {condition}" if type(value) in (int, float) else condition
            )


def bound_arguments(model: Any, init_args: Sequence[Any]) -> str | None:
    given = inspect.signature(model.__init__).bind(*init_args)
    given.apply_defaults()
    # Tensors and objects are left out: what forward reads of them is checked on every call.
    plain = {name: text for name, value in given.arguments.items() if (text := literal(value))}
    return "{" + ", ".join(f"{name!r}: {text}" for name, text in plain.items()) + "}" if plain else None


def shared_arguments(texts: Sequence[str | None]) -> str | None:
    """Returns those of the constructor's arguments that are the same at every size."""
    tables = [cast(ast.Dict, ast.parse(text or "{}", mode="eval").body) for text in texts]
    first, *others = (
        [f"{ast.unparse(k)}: {ast.unparse(v)}" for k, v in zip(t.keys, t.values, strict=True) if k] for t in tables
    )
    shared = [entry for entry in first if all(entry in other for other in others)]
    return "{" + ", ".join(shared) + "}" if shared else None


def literal(value: Any) -> str | None:
    """Prints a plain value as Python, or returns None for any other."""
    if isinstance(value, float):
        return repr(float(value)) if math.isfinite(value) else f'float("{value}")'
    if value is None or type(value) in (bool, int, str, torch.dtype):
        return repr(value)
    if isinstance(value, list | tuple) and None not in (items := [literal(item) for item in value]):
        text = ", ".join(map(str, items))
        return f"[{text}]" if isinstance(value, list) else f"({text}{',' if len(items) == 1 else ''})"
    return None


def equals(path: str, value: Any) -> str | None:
    if (text := literal(value)) is None:
        return None
    if isinstance(value, float) and math.isnan(value):
        return f"{path} != {path}"
    return f"{path} {'is' if value is None or isinstance(value, bool) else '=='} {text}"


def attribute_path(dotted: str, path: str = "self") -> str:
    for part in filter(None, dotted.split(".")):
        plain = part.isidentifier() and not keyword.iskeyword(part)
        path = f"{path}.{part}" if plain else f"getattr({path}, {part!r})"
    return path
