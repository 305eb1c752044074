"""The base of the passes that replace one node of a graph by others."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from agent_runtime.contracts.graph import Graph, Node, Size, Value
from gpu_runner.compiler.ir.expr import KINDS
from gpu_runner.compiler.lowering.nodes import tensors_of, uses_of


class NotApplicableError(Exception):
    """The rewrite does not apply."""


def live_nodes(graph: Graph, nodes: Sequence[Node]) -> tuple[Node, ...]:
    return tuple(reversed(_live(nodes, {*graph.outputs, *graph.updates.values()})))


def _live(nodes: Sequence[Node], wanted: set[str]) -> list[Node]:
    """Returns the nodes that are needed, the last first, and adds what they read to `wanted`."""
    live = []
    for node in reversed(nodes):
        if _is_wanted(node, wanted):
            wanted.update(tensors_of(node))
            live.append(node)
    return live


def _is_wanted(node: Node, wanted: set[str]) -> bool:
    return not node.results or any(result and result.name in wanted for result in node.results)


def as_argument(size: Size) -> Any:
    return size if isinstance(size, int) else {"size": size}


class Rewriter(ABC):
    def __init__(self, graph: Graph) -> None:
        self.graph, self.made = graph, list[Node]()
        self.producers = {result.name: node for node in graph.nodes for result in node.results if result}
        self.values = {given.value.name: given.value for given in graph.inputs}
        self.values |= {result.name: result for node in graph.nodes for result in node.results if result}
        self.uses = uses_of(graph)

    @classmethod
    def everywhere(cls, graph: Graph) -> tuple[Graph, tuple[str, ...]]:
        """Rewrites every node that it can. Returns the graph, and a description of each rewrite."""
        nodes, names = cls(graph)._all()
        graph = graph.model_copy(update={"nodes": nodes}) if names else graph
        variants = [cls.everywhere(variant) for variant in graph.variants]
        names += [name for _, found in variants for name in found]
        return graph.model_copy(update={"variants": tuple(v for v, _ in variants)}), tuple(dict.fromkeys(names))

    @abstractmethod
    def rewritten(self, node: Node) -> tuple[Value, str]:
        """Makes the node's first result another way, and describes how. Raises `NotApplicableError`."""

    def _all(self) -> tuple[tuple[Node, ...], list[str]]:
        """Goes over the graph once, from its end, so that a node which a rewrite has made needless is only dropped."""
        wanted, live, names = {*self.graph.outputs, *self.graph.updates.values()}, list[Node](), list[str]()
        for old in reversed(self.graph.nodes):
            if _is_wanted(old, wanted):
                nodes, description = self._replaced(old)
                live += _live(nodes, wanted)
                names += [description] if description else []
        return tuple(reversed(live)), names

    def _replaced(self, node: Node) -> tuple[list[Node], str]:
        if not node.results or not (result := node.results[0]) or result.dtype != "float32":
            return [node], ""
        self.line, self.stem, self.made = node.line, result.name, []
        self.place = f" (line {node.line})" if node.line else ""
        try:
            new, description = self.rewritten(node)
        except NotApplicableError:
            return [node], ""
        return [
            *self.made,
            self._node("view", result, self=new, size=list(map(as_argument, result.shape))),
        ], description

    def _producer(self, x: Value) -> Node:
        """Returns the node that makes `x`. If anything else reads `x`, a rewrite would save nothing."""
        if x.name not in self.producers or self.uses[x.name] > 1 or x.dtype != "float32":
            raise NotApplicableError
        return self.producers[x.name]

    def _value(self, given: dict[str, str]) -> Value:
        """Looks an argument up. It must be one that lowerings accept, since new nodes will read it as float32."""
        if (value := self.values[given["tensor"]]).dtype not in KINDS or 0 in value.shape:
            raise NotApplicableError
        return value

    def _sum(self, x: Value, dims: list[int]) -> Value:
        return self._emit("sum", without(x.shape, dims), self=x, dim=dims, keepdim=True) if dims else x

    def _view(self, x: Value, shape: Sequence[Size]) -> Value:
        return x if x.shape == tuple(shape) else self._emit("view", shape, self=x, size=list(map(as_argument, shape)))

    def _scaled(self, name: str, x: Value, number: Any) -> Value:
        return self._emit(name, x.shape, self=x, other=number)

    def _plus(self, x: Value, other: Value) -> Value:
        return self._emit("add", x.shape, self=x, other=other, alpha=1)

    def _emit(self, name: str, shape: Sequence[Size], /, **args: Any) -> Value:
        result = Value(name=self._new_name(), dtype="float32", shape=tuple(shape))
        self.values[result.name] = result
        self.made.append(self._node(name, result, **args))
        return result

    def _new_name(self) -> str:
        return next(name for k in itertools.count() if (name := f"{self.stem}~{k}") not in self.values)

    def _node(self, name: str, result: Value, /, **args: Any) -> Node:
        given = {key: {"tensor": arg.name} if isinstance(arg, Value) else arg for key, arg in args.items()}
        return Node(op=f"aten.{name}.default", args=given, results=(result,), line=self.line)


def without(shape: Sequence[Size], dims: Sequence[int]) -> tuple[Size, ...]:
    return tuple(1 if d in dims else n for d, n in enumerate(shape))
