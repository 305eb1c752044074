"""Reads a graph's nodes: their operators, their arguments, and the uses of their results."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from agent_runtime.contracts.graph import Graph, Node


def op_of(node: Node) -> str:
    """Returns `add` for `aten.add.Tensor`."""
    return node.op.split(".")[1]


def leaves(arguments: Iterable[Any]) -> Iterator[Any]:
    for argument in arguments:
        yield from leaves(argument) if isinstance(argument, list) else [argument]


def map_leaves(argument: Any, change: Callable[[Any], Any]) -> Any:
    return [map_leaves(item, change) for item in argument] if isinstance(argument, list) else change(argument)


def is_tensor(argument: Any) -> bool:
    return isinstance(argument, dict) and "tensor" in argument


def tensors_of(node: Node) -> list[str]:
    """Returns the names of the node's tensor arguments."""
    return [leaf["tensor"] for leaf in leaves(node.args.values()) if is_tensor(leaf)]


def uses_of(graph: Graph) -> Counter[str]:
    """Counts how often each tensor is read or returned."""
    return Counter([*graph.outputs, *graph.updates.values(), *(t for node in graph.nodes for t in tensors_of(node))])
