"""Takes a call apart into an operator's arguments, and puts it together again. A package carries this file.

A *form* is what is left of a value without its tensors and numbers, in lists and strings that JSON can hold. Dynamo
traces these functions, so they stay plain.
"""

from typing import Any

import torch

Form = list[Any]


def flatten(value: Any, name: str, leaves: dict[str, Any]) -> Form:
    """Returns the value's form, and adds its leaves to `leaves` under names that start with `name`."""
    if value is None:
        return ["None"]
    if isinstance(value, (tuple, list, dict)):
        keys = list(value) if isinstance(value, dict) else list(range(len(value)))
        parts = [[key, flatten(value[key], f"{name}_{key}", leaves)] for key in keys]
        return [type(value).__name__, parts]
    leaves[name] = value
    if isinstance(value, torch.Tensor):
        return ["Tensor", name]
    if isinstance(value, (bool, str)):  # These choose the code's path, so their values are part of the form.
        return ["bool" if isinstance(value, bool) else "str", name, value]
    if isinstance(value, (int, torch.SymInt)):
        return ["SymInt", name]
    if isinstance(value, (float, torch.SymFloat)):
        return ["float", name]
    return ["ScalarType" if isinstance(value, torch.dtype) else "unsupported", name]


def unflatten(form: Form, leaves: dict[str, Any], classes: dict[str, Any]) -> Any:
    """Undoes `flatten`. `classes` has the named tuples that the form names."""
    if form[0] == "None":
        return None
    if isinstance(form[1], str):
        return leaves[form[1]]
    parts = [unflatten(part, leaves, classes) for _, part in form[1]]
    if form[0] == "dict":
        return {pair[0]: part for pair, part in zip(form[1], parts, strict=True)}
    if form[0] in ("tuple", "list"):
        return tuple(parts) if form[0] == "tuple" else parts
    kind = classes[form[0]]
    return kind(*parts) if hasattr(kind, "_fields") else kind(parts)


def leaves_of(form: Form) -> list[Form]:
    if form[0] == "None":
        return []
    return [form] if isinstance(form[1], str) else [leaf for _, part in form[1] for leaf in leaves_of(part)]


def state_paths(module: torch.nn.Module) -> list[list[str]]:
    """Returns the attribute path of every tensor that the module holds: parameters, buffers and plain attributes."""
    paths = []
    for prefix, layer in module.named_modules():
        held = {**layer._parameters, **layer._buffers, **vars(layer)}
        paths += [[*filter(None, prefix.split(".")), k] for k, v in held.items() if isinstance(v, torch.Tensor)]
    return paths


def follow(thing: Any, path: list[str]) -> Any:
    for name in path:
        thing = getattr(thing, name, None)
    return thing
