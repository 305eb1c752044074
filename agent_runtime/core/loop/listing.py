"""Prints code for a prompt: a graph with one operator to a line, and the generator's kernel in outline."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from agent_runtime.contracts.graph import Graph, Input, Node, Training, Value
from agent_runtime.core.loop.repeats import folded

Names = dict[str, str]
"""What is printed for each of a graph's own names."""
Computed = dict[str, list[str | None]]
"""The names of the results of each call, by the call as it is printed."""
LONGEST_STEM = 18
_PLACEMENT = ("device", "layout", "pin_memory")
"""These say nothing of the values, and the graph of an absent GPU was exported on a CPU."""
_UNIT_FACTORS = (("alpha", 1), ("beta", 1))
_UNPACKING = re.compile(r"(?m)^ +const (?:auto|int64_t) \w+ = .*\bgiven\[\d+\];\n")


def listing(graph: Graph) -> str:
    names = {given.value.name: re.sub(r"\._modules\['([^\W\d]\w*)'\]", r".\1", given.access) for given in graph.inputs}
    lines = [_declared(given, names) for given in graph.inputs]
    lines += ["", "# forward"] if graph.training else []
    lines += _calls(graph, names, set(names.values()), {})
    outputs = [names.get(output, output) for output in graph.outputs]
    updates = {old: names.get(new, new) for old, new in graph.updates.items()}
    updates |= {old: outputs[k] for old, k in graph.training.assignments.items()} if graph.training else {}
    lines += [f"{names.get(old, old)} is updated in place to {new}" for old, new in updates.items()]
    if graph.nodes:
        lines.append(f"return {graph.returns.format(*outputs)}")
    if graph.training:
        computed = {_call(node, names): [names[r.name] if r else None for r in node.results] for node in graph.nodes}
        lines += _backward(graph.training, names, outputs, computed)
    return "\n".join(folded(lines))


def _backward(training: Training, forward: Names, outputs: list[str], computed: Computed) -> Iterator[str]:
    """What is saved or recomputed keeps the name that it has in the forward pass."""
    graph = training.backward
    saved = {name: outputs[own] if isinstance(own, int) else forward[own] for name, own in training.saved.items()}
    upstream = {name: f"grad_{outputs[k]}" for name, k in training.upstream.items()}
    names = {given.value.name: given.access for given in graph.inputs} | saved | upstream
    kept = ", ".join(dict.fromkeys(saved.values())) or "nothing"
    yield from ("", f"# backward. The generator saves {kept}, and recomputes any other forward value")
    yield from (_declared(given, names) for given in graph.inputs if given.value.name not in saved)
    yield from (f"{flag} is 2 if the loss used {outputs[k]}, and else 1" for k, flag in training.flags.items())
    yield from _calls(graph, names, {*forward.values(), *names.values()}, computed)
    for name, k in training.gradients.items():
        yield f"the gradient of {forward[name]} is {names.get(graph.outputs[k], graph.outputs[k])}"


def _declared(given: Input, names: Names) -> str:
    strides = f" with strides {given.strides}" if given.strides else ""
    return f"{names[given.value.name]}: {_typed(given.value)}{strides}"


def _typed(value: Value) -> str:
    return f"{value.dtype}[{', '.join(map(str, value.shape))}]"


def _calls(graph: Graph, names: Names, taken: set[str], computed: Computed) -> Iterator[str]:
    """Prints the operators that compute something new, and adds all results to `names`."""
    for node in graph.nodes:
        call = _call(node, names)
        known = [names.get(node.args["self"]["tensor"])] if node.op == "aten.alias.default" else computed.get(call)
        if known and all(name or not result for result, name in zip(node.results, known, strict=True)):
            names |= {result.name: name for result, name in zip(node.results, known, strict=True) if result and name}
            continue
        names |= {result.name: _fresh(result.name, taken) for result in node.results if result}
        results = ", ".join(f"{names[result.name]}: {_typed(result)}" if result else "_" for result in node.results)
        yield f"{results} = {call}" if results else call


def _fresh(name: str, taken: set[str]) -> str:
    """Returns a short name that is not yet taken. The export's own hold overloads, and marks such as `:`."""
    plain = re.sub(r"_(?:default|tensor|self)(?=_\d|$)", "", re.sub(r"\W+", "_", name).rstrip("_"))
    stem = re.sub(r"_\d+$", "", plain)[:LONGEST_STEM].rstrip("_")
    choices = itertools.chain([plain] if len(plain) <= LONGEST_STEM else [], (f"{stem}_{k}" for k in itertools.count()))
    taken.add(found := next(choice for choice in choices if choice not in taken))
    return found


def _call(node: Node, names: Names) -> str:
    def shown(argument: Any) -> str:
        if isinstance(argument, list):
            return f"[{', '.join(map(shown, argument))}]"
        if not isinstance(argument, dict):
            return repr(argument)
        (inner,) = map(str, argument.values())
        return names.get(inner, inner) if "tensor" in argument else inner

    arguments, is_by_position = [], True
    for key, argument in node.args.items():
        # An argument after one that is left out needs its name, or `clamp(x, max=6)` would read as a lower bound.
        is_shown = argument is not None and key not in _PLACEMENT and (key, argument) not in _UNIT_FACTORS
        is_by_position &= is_shown and key not in node.keywords
        if is_shown:
            arguments.append(shown(argument) if is_by_position else f"{key}={shown(argument)}")
    return f"{node.op.split('.')[1]}({', '.join(arguments)})"


def abridged(excerpt: str, most: int) -> str:
    """Fits a kernel's excerpt into about `most` characters, by leaving out the bodies of its longest functions.

    What remains says what each function computes. The launches stay whole, and so do the C++ drivers that they call.
    """
    *blocks, launches = re.split(r"\n\n+(?=\S)", _UNPACKING.sub("", excerpt))
    kernels = [k for k, block in enumerate(blocks) if "(const int64_t* given)" not in block]
    for k in sorted(kernels, key=lambda k: len(blocks[k]), reverse=True):
        if sum(map(len, blocks)) + len(launches) <= most:
            break
        if head := re.match(r"(?sm).*?^(?:extern [^\n]*\{|def .*?:(?:\n +\"{3}.*?\"{3})?)$", blocks[k]):
            blocks[k] = f"{head[0]}\n    ..." + ("\n}" if head[0].endswith("{") else "")
    return "\n\n".join([*blocks, launches])
