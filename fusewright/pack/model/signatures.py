"""Reduces a graph's description to what its operator needs: the dtype and layout of each argument and result."""

import json
import re
from collections.abc import Sequence
from typing import Any

from agent_runtime.contracts.graph import Graph, Size, Value


def signatures_of(name: str, description: str) -> dict[str, Any]:
    """Returns a graph's entry in operators.json."""
    found = json.loads(description)
    forward = Graph.model_validate(found["forward"])
    entry: dict[str, Any] = {"forward": _signature(forward, len(found["arguments"]))}
    if found["backward"]:
        entry["backward"] = _signature(Graph.model_validate(found["backward"]))
    tensors = "Tensor(a!)[]" if forward.updates else "Tensor[]"
    takes_sizes = all(type(argument) in (dict, int) for argument in found["arguments"])
    return entry | {"schema": f"{name}({tensors} tensors, SymInt[] sizes=[]) -> Tensor[]" if takes_sizes else None}


def _signature(graph: Graph, count: int | None = None) -> dict[str, Any]:
    """`count` is the number of arguments. A backward graph needs none, since its last argument is a tensor."""

    def laid_out(value: Value, strides: Sequence[Size] | None, order: Sequence[int] | None = None) -> dict[str, Any]:
        strides = _dense(value.shape, order or range(len(value.shape))) if strides is None else strides
        return {"dtype": value.dtype, "device": value.device or graph.device, "shape": value.shape, "strides": strides}

    values = {given.value.name: given.value for given in graph.inputs}
    values |= {result.name: result for node in graph.nodes for result in node.results if result}
    positions = {
        i.value.name: int(found[1]) for i in graph.inputs if (found := re.fullmatch(r"args\[(\d+)]", i.access))
    }
    inputs = [
        laid_out(given.value, given.strides) | {"position": positions[name], "is_updated": name in graph.updates}
        for given in graph.inputs
        if (name := given.value.name) in positions
    ]
    outputs = []
    for k, name in enumerate(graph.outputs):
        if alias := graph.aliases.get(k):
            base = positions[alias.base] if isinstance(alias.base, str) else alias.base
            view = alias.model_dump(include={"dtype", "shape", "strides", "offset"})
            view |= {"base": base, "is_of_input": isinstance(alias.base, str)}
            outputs.append(view | {"reinterprets": alias.dtype != values[name].dtype})
        else:
            outputs.append(laid_out(values[name], None, graph.orders.get(k)))
    return {
        "arguments": max(positions.values(), default=-1) + 1 if count is None else count,
        "symbols": [symbol.model_dump(include={"name", "formula", "least", "most"}) for symbol in graph.symbols],
        "inputs": inputs,
        "outputs": outputs,
        "returns": graph.returns,
    }


def _dense(shape: Sequence[Size], order: Sequence[int]) -> list[Size]:
    strides: dict[int, Size] = {}
    step: Size = 1
    for axis in reversed(order):
        strides[axis], size = step, shape[axis]
        step = step * size if isinstance(step, int) and isinstance(size, int) else f"({step})*({size})"
    return [strides[axis] for axis in range(len(shape))]
