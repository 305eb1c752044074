"""Writes bindings.py: which calls of which layers each kernel takes, and how its results are handed back."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from fusewright.model.layers.problem_text import ProblemText, permuted, undone
from fusewright.model.layers.tracing import Trace
from gpu_runner.compiler.backends.guards import checks_for, with_layers_named
from gpu_runner.compiler.frontend.guards.assumptions import attribute_path
from gpu_runner.problem.results import tuple_text

_HEAD = '''"""Which calls each kernel takes. `takes` gives the kernel's tensors, or None for any other call.

`is_unchanged` says whether the layer still has the code and the settings that the kernel was made from.
"""

{imports}

import torch


def _fits(tensor, dtype, device, rank):
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.dtype is dtype
        and tensor.device.type == device
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and tensor.dim() == rank
    )'''
_CONSTANT = """# torch.compile calls these while it traces a binding, where it would otherwise trace into them.
_is._dynamo_marked_constant = _module._dynamo_marked_constant = True"""


def bindings_file(bindings: Iterable[tuple[str, str]]) -> str:
    """Returns the text of bindings.py, given each kernel's name and its `binding`."""
    texts = {_class_name(name): text for name, text in bindings}
    checks = checks_for("\n".join([_CONSTANT, *texts.values()]))
    head = _HEAD.format(imports="\n".join(sorted([*checks.imports, "import math"])))
    parts = [head, checks.definitions, _CONSTANT, *texts.values(), f"BINDINGS = [{', '.join(texts)}]"]
    return "\n\n\n".join(parts) + "\n"


def binding(name: str, sites: Sequence[str], problem: ProblemText) -> str:
    trace = problem.trace
    outputs = [permuted(f"outputs[{k}]", undone(order)) for k, (_, order) in enumerate(trace.outputs)]
    layers, settings = with_layers_named(trace.settings)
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
        "def is_unchanged(self):",
        *("    " + line for line in (*layers, *_unless(settings, "False"), "return True")),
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
    """Yields the body of `takes`. The checks that tell calls apart come first, so that declining one is cheap."""
    trace = problem.trace
    # Keywords may come in any order.
    forms = [re.sub(r"^(isinstance\(kwargs, dict\) and )list\(kwargs\) == (.*)", _keys, c) for c in trace.conditions]
    forms = [re.sub(r"^isinstance\(args, \(list, tuple\)\) and ", "", c) for c in forms]
    kinds = [f"_fits({a.path}, {a.seen.dtype}, {a.seen.device.type!r}, {len(a.sizes)})" for a in trace.arguments]
    yield from _unless([*forms, *kinds])
    for name in trace.sizes.ranges:
        yield f"{name} = " + next(f"{a.path}.shape[{a.sizes.index(name)}]" for a in trace.arguments if name in a.sizes)
    weights = {f"w{k}": entry for k, entry in enumerate(trace.weights.values())}
    yield from _unless(_sizes(trace))
    yield from (f"{own} = {attribute_path(name)}" for own, (name, _) in weights.items())
    yield from _unless(
        f"_fits({own}, {w.dtype}, {w.device.type!r}, {w.dim()}) and {own}.shape == {tuple(w.shape)}"
        for own, (_, w) in weights.items()
    )
    yield f"return [{', '.join([*(permuted(a.path, a.order or ()) for a in problem.given), *weights])}]"


def _keys(found: re.Match[str]) -> str:
    keys = re.findall(r"'[^']*'", found[2])
    return " and ".join([f"len(kwargs) == {len(keys)}", *(f"{key} in kwargs" for key in keys)])


def _sizes(trace: Trace) -> Iterator[str]:
    for name, (least, most) in trace.sizes.ranges.items():
        yield f"{least} <= {name}" + (f" <= {most}" if most else "")
    for given in trace.arguments:
        if None in given.sizes:
            yield from (f"{given.path}.shape[{k}] == {n}" for k, n in enumerate(given.sizes) if n is not None)
        else:
            yield f"{given.path}.shape == {tuple_text(given.sizes)}"
        if given.node.users and given.order and len(given.order) > 1:  # It decides how the result is laid out.
            yield f"{permuted(given.path, given.order)}.is_contiguous()"
    yield from (f"({condition})" for condition in trace.sizes.conditions)


def _unless(conditions: Iterable[str], answer: str = "None") -> Iterator[str]:
    if distinct := dict.fromkeys(conditions):
        yield "if not ("
        yield from (f"    and {text}" if k else f"    {text}" for k, text in enumerate(distinct))
        yield "):"
        yield f"    return {answer}"
