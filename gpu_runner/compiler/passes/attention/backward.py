"""Finds attention's gradients in a backward graph that computes the scores and their softmax again.

With `P = softmax(logit(Q K'))` and `O = weight(P) V`, autograd gives these four matmuls:

    dV = weight(P)' dO      dW = dO V'      dQ = dS K      dK = dS' Q

where `dS` is a pointwise function of the softmax's gradient. Frozen inputs leave some of them out.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from agent_runtime.contracts.graph import Graph, Node
from gpu_runner.compiler.ir.attention import AttentionGradients, Gradient, Role
from gpu_runner.compiler.ir.expr import Expr, const, walk
from gpu_runner.compiler.ir.index import Var, of, product
from gpu_runner.compiler.ir.lazy import MustRealizeError, Point
from gpu_runner.compiler.ir.masks import rebuilt, unrounded
from gpu_runner.compiler.ir.templates import View, result_of
from gpu_runner.compiler.lowering.nodes import op_of, tensors_of
from gpu_runner.compiler.passes.attention.expressions import (
    cheaper,
    exactly,
    is_linear,
    narrowed,
    simplified,
    unscaled,
)
from gpu_runner.compiler.passes.attention.finder import INLINED, Finder
from gpu_runner.compiler.passes.attention.patterns import (
    Inliner,
    MismatchError,
    Pattern,
    Softmax,
    coordinates,
    factors_of,
    fits,
    name_of,
    operand_dtype,
    sole_result,
)
from gpu_runner.compiler.passes.rewriting import live_nodes

_SOFTMAX_BACKWARD = "_softmax_backward_data"


class _Matmul(NamedTuple):
    """A matmul with one factor that has an element for each score. `side` is that factor's position."""

    node: Node
    side: int


class _Reading(NamedTuple):
    """What such a matmul turns out to compute."""

    role: Role | None
    """The input whose gradient it is, or None if it is the attention itself."""
    axes: tuple[Var, Var, Var]
    """The matrix, the row and the key."""
    at: Point
    """The point of the softmax that those stand for."""
    term: Expr
    """The element of the factor that has one for each score."""


@dataclass(frozen=True, eq=False, kw_only=True)
class WrittenOutGradients(Pattern):
    matmuls: tuple[_Matmul, ...]
    softmax_backward: Node | None
    weights_backward: Node | None
    """The matmul that gives `dW`. It and `softmax_backward` are missing if only the values need a gradient."""

    def reader(self, views: Sequence[View]) -> Inliner:
        read = super().reader(views)
        if self.softmax_backward and self.weights_backward:
            read.sources[self.result(self.softmax_backward)] = lambda at: result_of("d_logit", *at)
            read.sources[self.result(self.weights_backward)] = lambda at: result_of("d_weight", *at)
        return read

    def reading(self, read: Inliner, matmul: _Matmul) -> _Reading:
        """Tries the keys along either axis of the factor. The softmax runs along the right one."""
        factor = self.factors(matmul.node)[matmul.side]
        matrix = Var("matrix", product(factor.shape[:-2]))
        for keys_last in (True, False):
            rows, keys = factor.shape[-2:] if keys_last else factor.shape[-2:][::-1]
            row, place = Var("row", rows), Var("key_at", keys)
            term = read(factor, coordinates(matrix, *((row, place) if keys_last else (place, row))))
            found = {node.attr: node for node in walk([term]) if node.op == "result"}
            source = found.get("d_logit") or found.get("probability")
            if source and self.is_along_keys(source.indices, place) and is_linear(term, source):
                sums_keys = keys_last == (matmul.side == 0)
                roles: tuple[Role | None, ...] = ("key", "query") if "d_logit" in found else ("value", None)
                return _Reading(roles[sums_keys], (matrix, row, place), source.indices, term)
        raise MismatchError

    def template(self, views: Sequence[View]) -> AttentionGradients:
        read = self.reader(views)
        readings = [self.reading(read, matmul) for matmul in self.matmuls]
        terms = {reading.role: reading.term for reading in readings}
        if len(terms) != len(readings) or len({(reading.axes, reading.at) for reading in readings}) != 1:
            raise MismatchError
        (matrix, row, place), at, left = readings[0].axes, readings[0].at, self.factors(self.first)[0]
        channel, column = Var("depth_at", left.shape[-1]), self._column()
        if not fits(place, channel, (matrix.extent, row.extent, column.extent), self.for_gpu):
            raise MismatchError

        logit = read(self.tensors[self.softmax.logits], at)
        scores = self.dot(read, self.first, sole_result(logit, "score"), of(row), place, channel)
        (query, a), (key, b) = unscaled(scores.of_row, left.dtype), unscaled(scores.of_key, left.dtype)
        score, probability = result_of("score", of(row), of(place)), result_of("probability", *at)

        def finished(value: Expr, source: Expr) -> Expr:
            """Has a value read what the kernel holds for `source` and for the score, and no other result."""
            held = result_of(source.attr, of(row), of(place))
            if not {node for node in walk([value]) if node.op == "result"} <= {source, scores.element}:
                raise MismatchError
            value = value if source is scores.element else exactly(value, source, held)
            return rebuilt(value, lambda e, _: score * (a * b) if e is scores.element else None)

        logit, factor = simplified(finished(logit, scores.element), score)
        others = {
            r.role: self._other_factor(read, m, r, channel, column) for m, r in zip(self.matmuls, readings, strict=True)
        }
        value, d_probability, d_score = const(0, "f32"), None, None
        if self.softmax_backward and self.weights_backward:
            args, dtype = self.softmax_backward.args, self.factors(self.weights_backward)[0].dtype
            d_probability = read(self.tensors[args["grad_output"]["tensor"]], at)
            d_weight = sole_result(d_probability, "d_weight")
            is_ours = unrounded(read(self.tensors[args["output"]["tensor"]], at)) is probability
            d_scores = {terms[role] for role in terms if role in ("query", "key")}
            if not is_ours or len(d_scores) != 1 or not is_linear(d_probability, d_weight):
                raise MismatchError
            dot = self.dot(read, self.weights_backward, d_weight, of(row), place, column)
            upstream, value = narrowed(dot.of_row, dtype), narrowed(dot.of_key, dtype)
            dtype = operand_dtype(upstream, value, dtype)
            d_probability = finished(d_probability, d_weight)
            d_score = cheaper(finished(d_scores.pop(), result_of("d_logit", *at)), score)
        else:
            upstream, dtype = narrowed(*others["value"]), others["value"][1]

        # Each gradient must multiply by the very operand that the kernel has loaded.
        gradients = []
        for role, (other, own_dtype) in others.items():
            found, scale = (narrowed(other, own_dtype), 1.0) if role == "value" else unscaled(other, own_dtype)
            if not role or found is not {"query": key, "key": query, "value": upstream}[role]:
                raise MismatchError
            gradients.append(Gradient(role, own_dtype, scale))
        return AttentionGradients(
            *(query, key, value, logit, score, factor, place, channel, column.extent),
            dtypes=(operand_dtype(query, key, left.dtype), dtype),
            is_safe=self.softmax.is_safe,
            axes=(matrix, row, column),
            upstream=upstream,
            weight=finished(terms.get("value", probability), probability),
            d_probability=d_probability,
            d_score=d_score,
            gradients=tuple(gradients),
        )

    def _column(self) -> Var:
        """Returns the variable that runs along a value."""
        if self.weights_backward:
            return Var("col", self.factors(self.weights_backward)[0].shape[-1])
        ((node, side),) = self.matmuls
        return Var("col", self.result(node).shape[-1 - side])

    def _other_factor(
        self, read: Inliner, matmul: _Matmul, reading: _Reading, channel: Var, column: Var
    ) -> tuple[Expr, str]:
        """Returns an element of the factor that is a query, a key or an upstream gradient, and its dtype."""
        (matrix, row, place), factor = reading.axes, self.factors(matmul.node)[1 - matmul.side]
        axes = place if reading.role == "query" else row, column if reading.role == "value" else channel
        axes = axes[::-1] if matmul.side else axes
        if factor.shape[-2:] != tuple(v.extent for v in axes):
            raise MismatchError
        return read(factor, coordinates(matrix, *axes)), factor.dtype


def with_backward_nodes(graph: Graph, for_gpu: bool) -> Graph:
    """Replaces each set of attention's gradients, if nothing else needs a tensor of the scores' size."""
    if not any(op_of(node) == "_softmax" for node in graph.nodes):
        return graph
    live = graph.model_copy(update={"nodes": live_nodes(graph, graph.nodes)})
    finder, replaced = _GradientFinder(live, for_gpu), dict[int, list[Node]]()
    # The latest goes first, since a safe softmax has a plain one inside it.
    for node in reversed(live.nodes):
        if op_of(node) in ("_softmax", "where") and (softmax := finder.softmax(name_of(node))):
            found = next(finder.matches(softmax), None)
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

    def _downstream(self, name: str) -> tuple[Mapping[str, Node], list[_Matmul]]:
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
        return later, [_Matmul(node, int(factors_of(node)[0] not in later)) for node in ends.values()]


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
