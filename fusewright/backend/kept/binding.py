"""Writes the small module that connects a kept kernel to the tensors of a graph, for `KeptCall`."""

import ast
import re
import textwrap
from collections.abc import Iterator, Sequence

from agent_runtime.contracts.graph import Graph, Input, Size
from agent_runtime.errors import NoKernelError
from fusewright.backend.kept.matching import Match, Pattern, is_literal
from fusewright.backend.kept.printing import statement
from fusewright.backend.kept.replacing import results_of
from fusewright.backend.kept.sizes import expression, verified_ranges
from gpu_runner.compiler.backends.guards import variant_method
from gpu_runner.problem.results import tuple_text
from orchestrator.storage.kernel_store import Kept

_MODULE = '''"""Connects kernel.py to the list of tensors, `_given`, that a compiled graph passes to it."""

import math
import types

import torch

aten = torch.ops.aten
LABEL, SIZES = {label!r}, {sizes!r}
INPUTS, OUTPUTS, RESULTS = {inputs}, {outputs}, {results}  # Two counts, and which of the kernel's results are used.
WEIGHTS, FROZEN = {weights}, {frozen}  # The inputs that are its weights, and those of which it may hold copies.
VERIFIED, TRAINED = {verified}, {trained}  # The inputs whose gradients the kernel gives, and those that are wanted.


def _strided(tensor, strides):
    return tensor if tensor.stride() == strides else tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
'''


def binding_for(kept: Kept, pattern: Pattern, match: Match, trained: Sequence[int] = ()) -> str:
    """`trained` lists the inputs that need gradients. Raises `NoKernelError`."""
    graph, inputs = pattern.flow.graph, [given for given, _ in match.inputs]
    weights = [k for k, given in enumerate(inputs) if not given.is_argument]
    head = _MODULE.format(
        label=kept.label,
        sizes=sizes_in_words(graph),
        frozen=[k for k in weights if kept.receipt.freeze and not inputs[k].requires_grad],
        inputs=len(inputs),
        outputs=len(match.outputs),
        weights=weights,
        results=[k for k, _ in match.outputs],
        verified=[k for k, given in enumerate(inputs) if given.requires_grad],
        trained=list(trained),
    )
    symbols, results = (
        list(_symbols(graph, inputs)),
        [pattern.flow.values[pattern.outputs[k]] for k, _ in match.outputs],
    )
    sized = ["_shapes = [tensor.shape for tensor in _given]", *symbols] if symbols else []
    conditions = [f"_shapes[{k}] == {tuple_text(given.value.shape)}" for k, given in enumerate(inputs)]
    for name, (least, most) in verified_ranges(graph).items():
        conditions.append(f"{least} <= {name}" + (f" <= {most}" if most else ""))
    layouts = [
        f"_strided(_given[{k}], {tuple_text(given.strides)})" if given.strides else f"_given[{k}].contiguous()"
        for k, given in enumerate(inputs)
    ]
    empties = [f"_given[0].new_empty({tuple_text(value.shape)}, dtype=torch.{value.dtype})" for value in results]
    # The code may have a method of its own for each further set of shapes.
    method = f"getattr(_model, {variant_method(graph, pattern.variant)!r}, _model.forward)"
    functions = {
        "build(code)": _construction(kept),
        "weights(self)": [f"return [{', '.join(given.access for given in inputs if not given.is_argument)}]"],
        "serves(_shapes)": [
            *symbols,
            f"return {' and '.join([*conditions, *map('({})'.format, graph.size_conditions)])}",
        ],
        "laid_out(_given)": [*sized, f"return [{', '.join(layouts)}]"],
        "call(_model, _given)": [*sized, f"return {method}({', '.join(_arguments(graph, inputs))})"],
        "empty_results(_given)": [*sized, f"return [{', '.join(empties)}]"],
        "reference(_given)": [*sized, *_reference(pattern, inputs, [value.name for value in results])],
    }
    bodies = (f"def {name}:\n" + textwrap.indent("\n".join(lines), "    ") + "\n" for name, lines in functions.items())
    return "\n\n".join([head, *bodies])


def sizes_in_words(graph: Graph) -> str:
    shapes = [f"{i.value.dtype}[{', '.join(map(str, i.value.shape))}]" for i in graph.inputs if i.is_argument]
    ranges = [
        f"{name} {least}" if least == most else f"{name} from {least} {f'to {most}' if most else 'up'}"
        for name, (least, most) in verified_ranges(graph).items()
    ]
    return ", ".join([*shapes, *ranges, *graph.size_conditions])


def _construction(kept: Kept) -> list[str]:
    """The guard of kernel.py is left out. It asks for the problem's own classes, and the match replaces it."""
    written = 'written = getattr(code, "_Written", code.ModelNew)'
    if kept.subject.skeleton:
        mixed = 'model.__class__ = type("Kept", (written, type(model)), {})'
        return [written, *kept.subject.skeleton.split("\n"), mixed, "return model"]
    made = 'model = written(*(getattr(code, "get_init_inputs", list)() or ()))'
    return [written, made, "return model.eval()" if kept.receipt.eval else "return model"]


def _symbols(graph: Graph, inputs: Sequence[Input]) -> Iterator[str]:
    """Prints how each symbol follows from the shapes. `serves` checks all the shapes against the result."""
    axes = [(k, axis, size) for k, given in enumerate(inputs) for axis, size in enumerate(given.value.shape)]
    for name, (least, most) in verified_ranges(graph).items():
        symbol, example = expression(name), next(s.example for s in graph.symbols if s.name == name)
        sizes = [(k, axis, expression(size)) for k, axis, size in axes if symbol in expression(size).free_symbols]
        if least == most or not sizes:
            yield f"{name} = {example}"
            continue
        for k, axis, size in sizes:
            step, rest = size.coeff(symbol), size - size.coeff(symbol) * symbol
            if step.is_Integer and step != 0 and rest.is_Integer:
                yield (
                    f"{name} = _shapes[{k}][{axis}]"
                    if size == symbol
                    else f"{name} = (_shapes[{k}][{axis}] - {rest}) // {step}"
                )
                break
        else:
            raise NoKernelError(f"none of its inputs' shapes gives its size {name}")


def _arguments(graph: Graph, inputs: Sequence[Input]) -> list[str]:
    """Prints the arguments of `forward`. Those that are not tensors are read from the conditions of its guard."""
    known = {given.access: _zeros(given.value.shape, given.value.dtype) for given in graph.inputs if given.is_argument}
    known |= {given.access: f"_given[{k}]" for k, given in enumerate(inputs) if given.is_argument}

    def assumed(start: str) -> str | None:
        found = (re.search(rf"(?:^| and ){start} (?:==|is) (.*?)(?: and not kwargs)?$", c) for c in graph.assumptions)
        return next((each[1] for each in found if each), None)

    def printed(path: str) -> str:
        if path in known:
            return known[path]
        if keys := assumed(re.escape(f"list({path})")):
            return "{" + ", ".join(f"{key!r}: {printed(f'{path}[{key!r}]')}" for key in ast.literal_eval(keys)) + "}"
        if length := assumed(re.escape(f"len({path})")):
            return f"[{', '.join(printed(f'{path}[{k}]') for k in range(int(length)))}]"
        if value := assumed(re.escape(path)):
            return value
        raise NoKernelError(f"the value of its argument {path} is not recorded")

    if graph.signature:
        return [prefix + printed(name) for prefix, name in graph.signature.given]
    return [f"*{printed('args')}"] if graph.parameters is None else [*map(printed, graph.parameters)]


def _zeros(shape: Sequence[Size], dtype: str) -> str:
    """Prints a stand-in for an argument on which no result depends."""
    return f"_given[0].new_zeros({tuple_text(shape)}, dtype=torch.{dtype})"


def _reference(pattern: Pattern, inputs: Sequence[Input], outputs: Sequence[str]) -> list[str]:
    nodes = pattern.flow.between((), outputs)
    names = {given.value.name: given.access for given in pattern.flow.inputs.values() if is_literal(given)}
    names |= {given.value.name: f"_given[{k}]" for k, given in enumerate(inputs)}
    names |= {result.name: f"_{k}" for k, result in enumerate(results_of(nodes))}
    lines = [statement(node, names, "_given[0].device") for node in nodes]
    return [*lines, f"return [{', '.join(names[name] for name in outputs)}]"]
