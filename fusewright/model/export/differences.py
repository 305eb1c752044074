"""Says how a call differs from the nearest compiled one. Exported folders copy this, so it needs only torch."""

import os
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import SymInt, Tensor, fx

Traits = dict[str, Any]
"""A graph's `settings`, `tensors`, `steps` and number of `results`, as JSON."""
MOST_SHOWN, LONGEST_STEP = 3, 120
_ONLY_IN_DETAIL = (
    "it has the expected tensors and operators, so what differs is an integer argument, a stride, or which tensor "
    "goes to which operator"
)
_PATH_NOISE = ("L", "G", "forward", "self", "__self__", "_modules", "_parameters", "_buffers", "kwargs")


def traits_of(module: fx.GraphModule) -> Traits:
    casts = [str(torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
    settings = {"autocast": " and ".join(casts) or "off", "the default dtype": str(torch.get_default_dtype())}
    nodes = list(module.graph.nodes)
    used = dict.fromkeys(given for node in nodes for given in node.all_input_nodes if given.op == "placeholder")
    tensors = [_tensor(node, value) for node in used if isinstance(value := _value(node), Tensor)]
    # Arithmetic on sizes is left out, since only a graph with dynamic sizes has any.
    computed = (node for node in nodes if node.op.startswith("call_") and not isinstance(_value(node), SymInt | int))
    steps = [_step(node) for node in computed if node.target is not torch._C._set_grad_enabled]
    results = sum(isinstance(_value(node), Tensor) for node in nodes[-1].all_input_nodes)
    return {"settings": settings, "tensors": tensors, "steps": steps, "results": results}


def difference(call: Traits, compiled: Sequence[tuple[Traits, str | None]]) -> str:
    """`compiled` has each graph's traits, and its conditions on sizes if the call differs in nothing else."""
    if not compiled:
        return "the model has no compiled graph"
    if conditions := next((text for _, text in compiled if text), None):
        shapes = ", ".join(f"{each['name']} is {each['shape']}" for each in call["tensors"] if any(each["varies"]))
        conditions = re.sub(r"L\['t(\d+)'\]", r"size\1", conditions)
        return f"its sizes ({shapes[:200]}) break the graph's conditions on those that vary: {conditions[:300]}"
    found = [_differences(call, traits) for traits, _ in compiled]
    nearest = min(zip(found, compiled, strict=True), key=lambda pair: _distance(call, pair[1][0], pair[0]))[0]
    more = f"; and {len(nearest) - MOST_SHOWN} more" if len(nearest) > MOST_SHOWN else ""
    return "; ".join(nearest[:MOST_SHOWN]) + more if nearest else _ONLY_IN_DETAIL


def _distance(call: Traits, traits: Traits, found: Sequence[str]) -> tuple[bool, int, int]:
    """A graph of the same operators is nearest, and then one that has most of its start in common."""
    ours, theirs = ([step[0].partition("(")[0] for step in each["steps"]] for each in (call, traits))
    shared = next(
        (k for k, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), min(len(ours), len(theirs))
    )
    return ours != theirs, -shared, len(found)


def _differences(call: Traits, traits: Traits) -> list[str]:
    found = [
        f"{name} is {value}, and {traits['settings'][name]} was expected"
        for name, value in call["settings"].items()
        if value != traits["settings"][name]
    ]
    ours, theirs = ({each["name"]: each for each in side["tensors"]} for side in (call, traits))
    if len(call["tensors"]) == len(traits["tensors"]):  # An argument has another name if it is passed by keyword.
        pairs = list(zip(call["tensors"], traits["tensors"], strict=True))
    else:
        pairs = [(each, theirs[name]) for name, each in ours.items() if name in theirs]
        extra, missing = [name for name in ours if name not in theirs], [name for name in theirs if name not in ours]
        if extra and len(ours) > len(theirs):
            found.append(f"it reads {_listed(extra)}, which the graph does not")
        elif missing:
            found.append(f"it does not read {_listed(missing)}, which the graph expects")
    found += filter(None, (_tensor_difference(*pair) for pair in pairs))
    found = found or _step_difference(call["steps"], traits["steps"])
    if not found and call["results"] != traits["results"]:
        found.append(f"it returns or stores {call['results']} tensors, and {traits['results']} were expected")
    return found


def _tensor_difference(ours: Traits, theirs: Traits) -> str:
    # Dynamo traces a size of 0 or 1 apart from all others.
    sizes = zip(ours["shape"], theirs["shape"], theirs["varies"], strict=False)
    fits = len(ours["shape"]) == len(theirs["shape"]) and all(a > 1 if varies else a == b for a, b, varies in sizes)
    if not fits or (ours["dtype"], ours["device"]) != (theirs["dtype"], theirs["device"]):
        wanted = ["2 or more" if varies else n for n, varies in zip(theirs["shape"], theirs["varies"], strict=True)]
        where = ours["device"] != theirs["device"]
        given, expected = _shown(ours, ours["shape"], where), _shown(theirs, wanted, where)
        return f"{ours['name']} is {given}, and {expected} was expected"
    if ours["order"] != theirs["order"]:
        return f"{ours['name']} has its axes in memory in the order {ours['order']}, and {theirs['order']} was expected"
    if ours["trained"] != theirs["trained"]:
        return f"{ours['name']} has requires_grad={ours['trained']}, and {theirs['trained']} was expected"
    return ""


def _step_difference(ours: Sequence[Sequence[str]], theirs: Sequence[Sequence[str]]) -> list[str]:
    ending = [["nothing more", "the end"]]
    for (step, place), (expected, _) in zip([*ours, *ending], [*theirs, *ending], strict=False):
        if not any(
            re.fullmatch(re.escape(a).replace("size", r"\w+"), b) for a, b in ((step, expected), (expected, step))
        ):
            return [
                f"at {place} it computes {step}, and {expected} was expected; an attribute, an argument, a hook or "
                "the code has changed"
            ]
    return []


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:MOST_SHOWN]) + (f" and {len(names) - MOST_SHOWN} more" if names[MOST_SHOWN:] else "")


def _shown(tensor: Traits, shape: Sequence[object], with_device: bool) -> str:
    return f"{tensor['dtype']}[{', '.join(map(str, shape))}]" + (f" on {tensor['device']}" if with_device else "")


def _value(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _number(size: Any) -> int:
    """Reads a symbolic size's value in this call, without making Dynamo guard on it."""
    return int(size.node.hint or 0) if isinstance(size, SymInt) else int(size)


def _tensor(node: fx.Node, value: Tensor) -> Traits:
    shape = list(map(_number, value.shape))
    strides = list(map(_number, value.stride())) if value.layout is torch.strided else [0] * len(shape)
    return {
        "name": _name(node),
        "dtype": str(value.dtype).removeprefix("torch."),
        "device": value.device.type,
        "shape": shape,
        "varies": [isinstance(size, SymInt) and not size.node.expr.is_number for size in value.shape],
        "order": sorted((axis for axis, n in enumerate(shape) if n > 1), key=lambda axis: -strides[axis]),
        "trained": value.requires_grad and torch.is_grad_enabled(),
    }


def _name(node: fx.Node) -> str:
    """Names a tensor as the user knows it, such as `gate.norm.weight` or `argument 0`."""
    path = getattr(getattr(node, "_dynamo_source", None), "name", None) or node.name
    words = [word for word in re.findall(r"\w+", path() if callable(path) else path) if word not in _PATH_NOISE]
    return re.sub(r"^args\.", "argument ", ".".join(words))


def _step(node: fx.Node) -> list[str]:
    """Returns the operator with its constants, and the line of the model's code that called it."""

    def shown(given: Any) -> str:
        if isinstance(given, fx.Node):
            return "size" if isinstance(_value(given), SymInt | int) else "tensor"
        if isinstance(given, slice):
            return ":".join("" if part is None else shown(part) for part in (given.start, given.stop, given.step))
        return f"[{', '.join(map(shown, given))}]" if isinstance(given, list | tuple) else repr(given)

    words = [*map(shown, node.args), *(f"{name}={shown(given)}" for name, given in node.kwargs.items())]
    frames = re.findall(r'File "(.*?)", line (\d+)', node.meta.get("stack_trace") or "")
    file, line = next((frame for frame in reversed(frames) if "/torch/" not in frame[0]), (frames or [("?", "?")])[-1])
    step = f"{getattr(node.target, '__name__', node.target)}({', '.join(words)})"
    return [step[:LONGEST_STEP], f"{os.path.basename(file)}:{line}"]
