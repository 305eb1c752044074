"""Puts one call in the place of a piece of a graph."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from agent_runtime.contracts.graph import Graph, Node, Value
from agent_runtime.errors import NoKernelError
from gpu_runner.compiler.lowering.nodes import tensors_of


@dataclass(frozen=True)
class Piece:
    nodes: list[Node]
    arguments: list[Value]
    weights: list[Value]
    outputs: list[Value]


def with_call(graph: Graph, piece: Piece, op: str, leading: dict[str, Any]) -> Graph:
    """The operator takes the `leading` arguments, and then a list of the piece's inputs. Raises `NoKernelError`."""
    args = leading | {"tensors": [{"tensor": value.name} for value in (*piece.arguments, *piece.weights)]}
    call = Node(op=op, args=args, results=tuple(piece.outputs), returns_many=True)
    if last := next((node for node in reversed(piece.nodes) if node.file and node.line), None):
        call = call.model_copy(update={"file": last.file, "line": last.line})
    inside, nodes = {result.name for result in results_of(piece.nodes)}, list[Node]()
    needed = {*graph.outputs, *graph.updates.values(), *tensors_of(call)}
    for node in reversed(graph.nodes):
        if piece.outputs[0] in node.results:
            nodes.append(call)
        # Another kernel may compute some of the piece's operators again, so they stay while they have a reader.
        if any(result.name in inside for result in results_of([node])):
            others = tuple(None if result in piece.outputs else result for result in node.results)
            if not any(result and result.name in needed for result in others):
                continue
            renamed = (
                r.model_copy(update={"name": f"{r.name}'"}) if r in piece.outputs and r else r for r in node.results
            )
            node = node.model_copy(update={"results": tuple(renamed)})
        nodes.append(node)
        needed.update(tensors_of(node))
    return graph.model_copy(update={"nodes": tuple(_in_order(nodes[::-1], {i.value.name for i in graph.inputs}))})


def _in_order(nodes: Sequence[Node], known: set[str]) -> Iterator[Node]:
    """Holds each node back until what it reads has been computed."""
    waiting: list[Node] = []
    for node in nodes:
        waiting.append(node)
        while ready := next((each for each in waiting if known.issuperset(tensors_of(each))), None):
            waiting.remove(ready)
            known.update(result.name for result in results_of([ready]))
            yield ready
    if waiting:
        raise NoKernelError("one of its inputs depends on one of its results")


def results_of(nodes: Iterable[Node]) -> list[Value]:
    return [result for node in nodes for result in node.results if result]
