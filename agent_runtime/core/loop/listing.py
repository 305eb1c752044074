"""Prints code for a prompt: a graph with one operator to a line, and the generator's kernel in outline."""

import re
from collections.abc import Iterator
from typing import Any

from agent_runtime.contracts.graph import Graph, Input, Node, Training, Value

Names = dict[str, str]
"""What is printed for each of a graph's own names."""
_PLACEMENT = ("device", "layout", "pin_memory")
"""These say nothing of the values, and the graph of an absent GPU was exported on a CPU."""
_UNIT_FACTORS = (("alpha", 1), ("beta", 1))
_UNPACKING = re.compile(r"(?m)^ +const (?:auto|int64_t) \w+ = .*\bgiven\[\d+\];\n")


def listing(graph: Graph) -> str:
    names = {given.value.name: re.sub(r"\._modules\['([^\W\d]\w*)'\]", r".\1", given.access) for given in graph.inputs}
    lines = [_declared(given, names) for given in graph.inputs]
    lines += ["", "# forward"] if graph.training else []
    lines += _calls(graph, names, set(names.values()))
    lines += [
        f"{names.get(old, old)} is updated in place to {names.get(new, new)}" for old, new in graph.updates.items()
    ]
    outputs = [names.get(output, output) for output in graph.outputs]
    if graph.training:
        lines += [f"{names[old]} is updated in place to {outputs[k]}" for old, k in graph.training.assignments.items()]
    if graph.nodes:
        lines.append(f"return {graph.returns.format(*outputs)}")
    if graph.training:
        lines += _backward(graph.training, names, outputs)
    return "\n".join(lines)


def _backward(training: Training, forward: Names, outputs: list[str]) -> Iterator[str]:
    """Saved tensors keep the names that they have in the forward pass."""
    graph = training.backward
    saved = {name: outputs[own] if isinstance(own, int) else forward[own] for name, own in training.saved.items()}
    upstream = {name: f"grad_{outputs[k]}" for name, k in training.upstream.items()}
    names = {given.value.name: given.access for given in graph.inputs} | saved | upstream
    kept = ", ".join(dict.fromkeys(saved.values())) or "nothing"
    yield from ("", f"# backward, as the generator splits it: it keeps {kept} from the forward pass")
    yield from (_declared(given, names) for given in graph.inputs if given.value.name not in saved)
    yield from _calls(graph, names, {*forward.values(), *names.values()})
    for name, k in training.gradients.items():
        yield f"the gradient of {forward[name]} is {names.get(graph.outputs[k], graph.outputs[k])}"


def _declared(given: Input, names: Names) -> str:
    strides = f" with strides {given.strides}" if given.strides else ""
    return f"{names[given.value.name]}: {_typed(given.value)}{strides}"


def _typed(value: Value) -> str:
    return f"{value.dtype}[{', '.join(map(str, value.shape))}]"


def _calls(graph: Graph, names: Names, taken: set[str]) -> list[str]:
    """Prints the operators, and adds their results to `names`. The export's names hold marks such as `:`."""
    for result in (result for node in graph.nodes for result in node.results if result):
        name = re.sub(r"\W+", "_", result.name).rstrip("_")
        while name in taken:
            name += "_b"
        names[result.name] = name
        taken.add(name)
    return [_call(node, names) for node in graph.nodes]


def _call(node: Node, names: Names) -> str:
    def shown(argument: Any) -> str:
        if isinstance(argument, list):
            return f"[{', '.join(map(shown, argument))}]"
        if not isinstance(argument, dict):
            return repr(argument)
        return names.get(argument["tensor"], argument["tensor"]) if "tensor" in argument else str(*argument.values())

    arguments, is_by_position = [], True
    for key, argument in node.args.items():
        # An argument after one that is left out needs its name, or `clamp(x, max=6)` would read as a lower bound.
        is_shown = argument is not None and key not in _PLACEMENT and (key, argument) not in _UNIT_FACTORS
        is_by_position &= is_shown and key not in node.keywords
        if is_shown:
            arguments.append(shown(argument) if is_by_position else f"{key}={shown(argument)}")
    results = ", ".join(f"{names[result.name]}: {_typed(result)}" if result else "_" for result in node.results)
    return f"{results}{' = ' if results else ''}{node.op.split('.')[1]}({', '.join(arguments)})"


def abridged(excerpt: str, most: int) -> str:
    """Fits a kernel's excerpt into about `most` characters, by leaving out the bodies of its longest functions.

    What remains says what each function computes. The launches come last, and stay whole.
    """
    *blocks, launches = re.split(r"\n\n+(?=\S)", _UNPACKING.sub("", excerpt))
    for k in sorted(range(len(blocks)), key=lambda k: len(blocks[k]), reverse=True):
        if sum(map(len, blocks)) + len(launches) <= most:
            break
        if head := re.match(r"(?sm).*?^(?:extern [^\n]*\{|def .*?:(?:\n +\"{3}.*?\"{3})?)$", blocks[k]):
            blocks[k] = f"{head[0]}\n    ..." + ("\n}" if head[0].endswith("{") else "")
    return "\n\n".join([*blocks, launches])
