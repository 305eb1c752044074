"""Finds attention's gradients in a backward graph that computes the scores and their softmax again."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from agent_runtime.contracts.graph import Graph, Node
from gpu_runner.compiler.ir.lazy import MustRealizeError
from gpu_runner.compiler.lowering.nodes import op_of, tensors_of
from gpu_runner.compiler.passes.attention.finder import INLINED, Finder
from gpu_runner.compiler.passes.attention.gradients import ScoresMatmul, WrittenOutGradients
from gpu_runner.compiler.passes.attention.patterns import (
    MismatchError,
    Softmax,
    factors_of,
    name_of,
)
from gpu_runner.compiler.passes.rewriting import live_nodes

_SOFTMAX_BACKWARD = "_softmax_backward_data"


def with_backward_nodes(graph: Graph, for_gpu: bool) -> Graph:
    """Replaces each set of attention's gradients, if nothing else needs a tensor of the scores' size."""
    if not any(op_of(node) == "_softmax" for node in graph.nodes):
        return graph
    live = graph.model_copy(update={"nodes": live_nodes(graph, graph.nodes)})
    finder, replaced = _GradientFinder(live, for_gpu), dict[int, list[Node]]()
    # The latest goes first, since a safe softmax has a plain one inside it.
    softmaxes = (finder.softmax(name_of(node)) for node in reversed(live.nodes) if op_of(node) in ("_softmax", "where"))
    seen = set[str]()
    for softmax in filter(None, softmaxes):
        found = None if softmax.logits in seen else next(finder.matches(softmax), None)
        seen.add(softmax.logits)
        if found and all(id(matmul.node) not in replaced for matmul in found.matmuls):
            replaced |= {id(matmul.node): [] for matmul in found.matmuls}
            replaced[id(found.matmuls[0].node)] = _nodes_for(found)
    if not replaced:
        return graph
    nodes = _in_order([new for node in live.nodes for new in replaced.get(id(node), [node])])
    return graph.model_copy(update={"nodes": live_nodes(graph, nodes)}) if nodes else graph


class _GradientFinder(Finder):
    def __init__(self, graph: Graph, for_gpu: bool) -> None:
        super().__init__(graph, for_gpu)
        self._returned = {*graph.outputs, *graph.updates.values()}
        self._readers: dict[str, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for name in tensors_of(node):
                self._readers[name].append(node)

    def matches(self, softmax: Softmax) -> Iterator[WrittenOutGradients]:
        later, matmuls = self._downstream(softmax.result)
        backwards = [node for node in later.values() if op_of(node) == _SOFTMAX_BACKWARD]
        # Inference has only the attention itself, and need not pay for a closer look.
        if len(backwards) > 1 or not matmuls or not (backwards or any(op_of(n) == "permute" for n in later.values())):
            return
        backward = backwards[0] if backwards else None
        if backward and (backward.args["dim"] - softmax.dim) % max(len(self.tensors[softmax.result].shape), 1):
            return
        for first in self.matmuls_behind(softmax.logits):
            for before in self.matmuls_behind(backward.args["grad_output"]["tensor"]) if backward else [None]:
                found = WrittenOutGradients(
                    tensors=self.tensors,
                    first=first,
                    softmax=softmax,
                    for_gpu=self.for_gpu,
                    matmuls=tuple(matmuls),
                    softmax_backward=backward,
                    weights_backward=before,
                )
                try:
                    yield self._completed(found)
                except (MismatchError, MustRealizeError):
                    continue

    def _completed(self, found: WrittenOutGradients) -> WrittenOutGradients:
        """Leaves out the attention itself, and chooses the operands."""
        backward, before = found.softmax_backward, found.weights_backward
        later, matmuls = self._downstream(name_of(found.first))
        if {id(m.node) for m in matmuls} != {id(m.node) for m in found.matmuls}:
            raise MismatchError
        if before and (op_of(before) not in ("mm", "bmm") or not self._downstream(name_of(before))[1]):
            raise MismatchError
        roots = [found.softmax.logits, *tensors_of(found.first), *(t for m in matmuls for t in tensors_of(m.node))]
        roots += [*tensors_of(backward), *tensors_of(before)] if backward and before else []
        whole = replace(found, operands=tuple(self.not_inlined(roots)))
        read = whole.reader(self.placeholders(whole.operands))
        if not (matmuls := [matmul for matmul in matmuls if whole.reading(read, matmul).role]):
            raise MismatchError
        if not before and len(matmuls) > 1:
            raise MismatchError
        factors = factors_of(found.first)
        others = factors_of(before) if before else [factors_of(matmuls[0].node)[1 - matmuls[0].side]]
        plain = {"key": factors[::-1], **({"value": others[::-1]} if before else {})}
        plain |= {"query": factors, "upstream": others} if self.for_gpu else {}
        found = self.with_operands(replace(found, matmuls=tuple(matmuls)), roots, [*factors, *others], plain)
        if not later.keys().isdisjoint(found.operands):
            raise MismatchError
        return found

    def _downstream(self, name: str) -> tuple[Mapping[str, Node], list[ScoresMatmul]]:
        """Follows a tensor of the scores' size through pointwise operators and softmaxes, to the matmuls that read it.
        Returns the nodes on the way, by their results, and those matmuls. There are none if anything else reads it."""
        later, pending, ends = {name: self.producers[name]}, [name], dict[int, Node]()
        while pending:
            if (name := pending.pop()) in self._returned:
                return later, []
            for node in self._readers[name]:
                if op_of(node) in ("mm", "bmm"):
                    ends[id(node)] = node
                elif op_of(node) not in (*INLINED, "_softmax", "any", _SOFTMAX_BACKWARD) or len(node.results) != 1:
                    return later, []
                elif name_of(node) not in later:
                    later[name_of(node)] = node
                    pending.append(name_of(node))
        return later, [ScoresMatmul(node, int(factors_of(node)[0] not in later)) for node in ends.values()]


def _nodes_for(found: WrittenOutGradients) -> list[Node]:
    """The template gives each gradient a row for each query or key, so a matmul that had those as columns is a view."""
    results, views = [], []
    for node, side in found.matmuls:
        (result,) = node.results
        assert result
        if side:
            rank = len(result.shape)
            dims = [*range(rank - 2), rank - 1, rank - 2]
            result = result.model_copy(
                update={"name": f"{result.name}~rows", "shape": tuple(result.shape[d] for d in dims)}
            )
            args = {"self": {"tensor": result.name}, "dims": dims}
            views.append(node.model_copy(update={"op": "aten.permute.default", "args": args}))
        results.append(result)
    given = {"operands": [{"tensor": name} for name in found.operands], "written_out": found}
    update = {
        "op": "fusewright.attention_backward.default",
        "args": given,
        "results": tuple(results),
        "returns_many": True,
    }
    return [found.matmuls[0].node.model_copy(update=update), *views]


def _in_order(nodes: Sequence[Node]) -> list[Node]:
    """Holds each node back until what it reads is there. Returns nothing if they wait for each other."""
    missing = {result.name for node in nodes for result in node.results if result}
    ordered, waiting = list[Node](), defaultdict[str, list[Node]](list)
    for given in nodes:
        ready = [given]
        while ready:
            node = ready.pop(0)
            if awaited := next((name for name in tensors_of(node) if name in missing), None):
                waiting[awaited].append(node)
                continue
            ordered.append(node)
            for result in filter(None, node.results):
                missing.discard(result.name)
                ready += waiting.pop(result.name, [])
    return [] if waiting else ordered
