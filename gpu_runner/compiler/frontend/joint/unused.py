"""Keeps an output that the loss does not use out of the gradients.

Eager skips that output's part of the backward pass. A kernel runs it on zeros, which gives `0 * inf` at, say, the
square root of 0. So wherever that part joins another, a flag of the call selects it or zero.
"""

from functools import partial
from typing import Any

from agent_runtime.contracts.graph import Node, Symbol, Training, Value
from gpu_runner.compiler.lowering.nodes import is_tensor, map_leaves, tensors_of

_JOINS = ("aten.add.Tensor", "aten.cat.default")
"""Autograd sums the gradients of a tensor's uses, and concatenates those of its parts."""


def with_unused_outputs_masked(training: Training) -> Training:
    if len(training.results) == 1:
        return training
    graph, flags = training.backward, {k: f"has_grad{k}" for k in training.upstream.values()}
    values = {given.value.name: given.value for given in graph.inputs}
    reached = {name: frozenset[int]() for name in values} | {
        name: frozenset({k}) for name, k in training.upstream.items()
    }
    nodes: list[Node] = []

    def emit(op: str, like: Value, node: Node, **args: Any) -> dict[str, str]:
        result = like.model_copy(update={"name": f"used_{len(nodes)}:"})
        keywords = ("dtype", "device") if "device" in args else ()
        nodes.append(Node(op=op, args=args, keywords=keywords, results=(result,), line=node.line, file=node.file))
        return {"tensor": result.name}

    def masked(node: Node, joined: frozenset[int], leaf: Any) -> Any:
        if not (is_tensor(leaf) and (own := reached[leaf["tensor"]]) and own < joined):
            return leaf
        value = values[leaf["tensor"]]

        def scalar(number: Any, dtype: str) -> dict[str, str]:
            like, device = (
                value.model_copy(update={"shape": (), "dtype": dtype}),
                {"device": value.device or graph.device},
            )
            return emit("aten.scalar_tensor.default", like, node, s=number, dtype={"torch": dtype}, device=device)

        total = scalar({"size": " + ".join(flags[k] for k in sorted(own))}, "int64")
        flag = value.model_copy(update={"shape": (), "dtype": "bool"})
        is_used = emit("aten.gt.Scalar", flag, node, self=total, other=len(own))
        return emit("aten.where.self", value, node, condition=is_used, self=leaf, other=scalar(0, value.dtype))

    for node in graph.nodes:
        joined = frozenset[int]().union(*(reached[name] for name in tensors_of(node)))
        if node.op in _JOINS:
            args = {name: map_leaves(arg, partial(masked, node, joined)) for name, arg in node.args.items()}
            node = node.model_copy(update={"args": args})
        nodes.append(node)
        for result in filter(None, node.results):
            values[result.name], reached[result.name] = result, joined
    sources = {name: reached[graph.outputs[k]] for name, k in training.gradients.items()}
    symbols = tuple(Symbol(name=name, example=2, least=1, most=2) for name in flags.values())
    changes = {
        "flags": flags,
        "sources": {name: tuple(sorted(own)) for name, own in sources.items() if own and len(own) < len(flags)},
        "backward": graph.model_copy(update={"nodes": tuple(nodes), "symbols": symbols}),
    }
    return training.model_copy(update=changes)
