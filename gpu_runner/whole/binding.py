"""Writes bindings.py: which calls of which layers each kernel takes, and how its results are handed back."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from gpu_runner.export.assumptions import attribute_path
from gpu_runner.whole.problem_text import ProblemText, permuted, undone
from gpu_runner.whole.tracing import Trace

_HEAD = '''"""Which calls each kernel takes. `takes` gives the kernel's tensors, or None for any other call."""

import math

import torch


def _is(tensor, dtype, device, rank):
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.dtype is dtype
        and tensor.device.type == device
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and tensor.dim() == rank
    )


def _is_layer(layer, kind, hooks=0):
    everywhere = torch.nn.modules.module._global_forward_pre_hooks or torch.nn.modules.module._global_forward_hooks
    if type(layer).__name__ != kind or everywhere or len(layer._forward_pre_hooks) + len(layer._forward_hooks) != hooks:
        return False
    return "forward" not in layer.__dict__ or getattr(layer.forward, "is_transparent", False)


def _lacks(read):
    try:
        read()
    except AttributeError:
        return True
    return False'''


def bindings_file(bindings: Iterable[tuple[str, str]]) -> str:
    """From each kernel's name and its `binding`."""
    texts = {_class_name(name): text for name, text in bindings}
    return "\n\n\n".join([_HEAD, *texts.values(), f"BINDINGS = [{', '.join(texts)}]"]) + "\n"


def binding(name: str, sites: Sequence[str], problem: ProblemText) -> str:
    trace = problem.trace
    outputs = [permuted(f"outputs[{k}]", undone(order)) for k, (_, order) in enumerate(trace.outputs)]
    lines = [
        f"name, kind, device = {name!r}, {type(trace.use.layer).__name__!r}, {problem.given[0].seen.device.type!r}",
        *_listed("sites", sites),
        *_listed("weights", problem.weights),
        "",
        "@staticmethod",
        "def takes(self, args, kwargs):",
        *("    " + line for line in _takes(problem)),
        "",
        "@staticmethod",
        "def gives(outputs):",
        f"    return {trace.returns.format(*outputs)}",
    ]
    return f"class {_class_name(name)}:\n" + textwrap.indent("\n".join(lines), "    ")


def _listed(name: str, items: Sequence[str]) -> list[str]:
    line = f"{name} = {tuple(items)!r}"
    return [line] if len(line) <= 116 else [f"{name} = (", *(f"    {item!r}," for item in items), ")"]


def _class_name(name: str) -> str:
    return f"For_{name}"


def _takes(problem: ProblemText) -> Iterator[str]:
    """What tells one call of a layer from another comes first, so that declining costs little."""
    trace = problem.trace
    # Keywords may come in any order.
    forms = [re.sub(r"^(isinstance\(kwargs, dict\) and )list\(kwargs\) == (.*)", _keys, c) for c in trace.conditions]
    forms = [re.sub(r"^isinstance\(args, \(list, tuple\)\) and ", "", c) for c in forms]
    kinds = [f"_is({a.path}, {a.seen.dtype}, {a.seen.device.type!r}, {len(a.sizes)})" for a in trace.arguments]
    yield from _unless([*forms, *kinds])
    for name in trace.ranges:
        yield f"{name} = " + next(f"{a.path}.shape[{a.sizes.index(name)}]" for a in trace.arguments if name in a.sizes)
    weights = {f"w{k}": entry for k, entry in enumerate(trace.weights.values())}
    yield from _unless([*_sizes(trace), *(setting.replace("super().", "type(self).") for setting in trace.settings)])
    yield from (f"{own} = {attribute_path(name)}" for own, (name, _) in weights.items())
    yield from _unless(
        [
            f"_is({own}, {w.dtype}, {w.device.type!r}, {w.dim()}) and {own}.shape == {tuple(w.shape)}"
            for own, (_, w) in weights.items()
        ]
    )
    yield f"return [{', '.join([*(permuted(a.path, a.order or ()) for a in problem.given), *weights])}]"


def _keys(found: re.Match[str]) -> str:
    keys = re.findall(r"'[^']*'", found[2])
    return " and ".join([f"len(kwargs) == {len(keys)}", *(f"{key} in kwargs" for key in keys)])


def _sizes(trace: Trace) -> Iterator[str]:
    for name, (least, most) in trace.ranges.items():
        yield f"{least} <= {name}" + (f" <= {most}" if most else "")
    for given in trace.arguments:
        if None in given.sizes:
            yield from (f"{given.path}.shape[{k}] == {n}" for k, n in enumerate(given.sizes) if n is not None)
        else:
            yield f"{given.path}.shape == ({', '.join(map(str, given.sizes))}{',' * (len(given.sizes) == 1)})"
        if given.node.users and given.order and len(given.order) > 1:  # It decides how the result is laid out.
            yield f"{permuted(given.path, given.order)}.is_contiguous()"
    yield from (f"({condition})" for condition in trace.size_conditions)


def _unless(conditions: Sequence[str]) -> Iterator[str]:
    if conditions:
        yield "if not ("
        yield from (f"    {'and ' * bool(k)}{condition}" for k, condition in enumerate(dict.fromkeys(conditions)))
        yield "):"
        yield "    return None"
