"""Works out a kernel's operator by calling its reference: the arguments, what it updates, and what it returns."""

import inspect
import math
import re
from typing import Any

import torch

from gpu_runner.service.packing.forms import Form, flatten, follow, leaves_of, state_paths

SEED = "rng_seed"
Call = tuple[list[Any], dict[str, Any]]


class NoOperatorError(Exception):
    """The kernel's calls do not fit an operator's schema."""


def describe(model: Any, calls: list[Call]) -> dict[str, Any]:
    """Returns what the package's `Operator` is made from."""
    signature = inspect.signature(model.forward)
    if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in signature.parameters.values()):
        raise NoOperatorError("its forward takes *args or **kwargs")
    state: dict[str, list[str]] = {}
    for path in state_paths(model):
        name = re.sub(r"\W|^(?=\d)", "_", "_".join(path), flags=re.ASCII)
        state[f"self_{name}" if name in signature.parameters or name in state else name] = path
    seen = [_watch(model, signature, state, *call) for call in calls]
    # An operator has one number of results.
    seen = [call for call in seen if len(call["returned"]) == len(seen[0]["returned"])]
    updated = list(dict.fromkeys(name for call in seen for name in call.pop("updated")))
    is_random = any([call.pop("is_random") for call in seen])  # noqa: C419  Each must be popped.
    kinds: dict[str, str] = {}
    for kind, name, *_ in (leaf for call in seen for form in call["given"] for leaf in leaves_of(form)):
        if kinds.setdefault(name, kind) != kind or kind == "unsupported" or name in (*state, SEED):
            raise NoOperatorError(f"its argument {name} is not a tensor, a number, a string or a dtype in every call")
        if not (name.isascii() and name.isidentifier()):
            raise NoOperatorError(f"{name!r} cannot name an operator's argument")
    always = set.intersection(*({leaf[1] for form in call["given"] for leaf in leaves_of(form)} for call in seen))
    defaults: dict[str, Any] = {name: None for name in kinds if name not in always}
    for name, parameter in signature.parameters.items():
        default = parameter.default
        if name in always and isinstance(default, int | float) and math.isfinite(default):
            defaults |= {name: default} if flatten(default, name, {})[0] == kinds[name] else {}
    kinds |= dict.fromkeys([*state, *([SEED] if is_random else [])], "Tensor")
    order = [name for name in kinds if name not in defaults]
    order += [name for name in kinds if name in defaults]
    return {
        "arguments": {name: kinds[name] + ("?" if defaults.get(name, 0) is None else "") for name in order},
        "defaults": defaults,
        "parameters": list(signature.parameters),
        "positional": [name for name, p in signature.parameters.items() if p.kind is not p.KEYWORD_ONLY],
        "classes": sorted({name for call in seen for name in _classes(call["result"])}),
        "state": state,
        "updated": updated,
        "seed": SEED if is_random else None,
        "calls": [call for k, call in enumerate(seen) if call not in seen[:k]],
    }


def _watch(
    model: Any, signature: inspect.Signature, state: dict[str, list[str]], args: list[Any], kwargs: dict[str, Any]
) -> dict[str, Any]:
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    leaves: dict[str, Any] = {}
    given = [flatten(value, name, leaves) for name, value in bound.arguments.items()]
    tensors = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, torch.Tensor)}
    tensors |= {name: follow(model, path) for name, path in state.items()}
    versions = {name: tensor._version for name, tensor in tensors.items()}
    # BatchNorm updates its statistics without counting that, so buffers are compared.
    buffers = {name: tensors[name].clone() for name in state if not isinstance(tensors[name], torch.nn.Parameter)}
    generators = _generators()
    results: dict[str, Any] = {}
    form: Form = flatten(model.forward(*args, **kwargs), "result", results)
    if any(follow(model, path) is not tensors[name] for name, path in state.items()):
        raise NoOperatorError("its forward replaces one of the module's tensors")
    if not all(isinstance(result, torch.Tensor) for result in results.values()):
        raise NoOperatorError("it returns something other than tensors")
    updated = [name for name, tensor in tensors.items() if tensor._version != versions[name]]
    updated += [name for name, old in buffers.items() if not torch.equal(_bytes(old), _bytes(tensors[name]))]
    passed_on = {name: own for name, result in results.items() for own in tensors if tensors[own] is result}
    return {
        "given": given,
        "result": form,
        "returned": [name for name in results if name not in passed_on],
        "passed_on": passed_on,
        "updated": updated,
        "is_random": not all(map(torch.equal, generators, _generators())),
    }


def _classes(form: Form) -> list[str]:
    """Names the named tuples in a form."""
    if form[0] == "None" or isinstance(form[1], str):
        return []
    own = [] if form[0] in ("tuple", "list", "dict") else [form[0]]
    return [*own, *(name for _, part in form[1] for name in _classes(part))]


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten().contiguous().view(torch.uint8)


def _generators() -> list[torch.Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
