"""Finds attention that is written out with two matmuls and a softmax."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from agent_runtime.contracts.graph import Graph, Node
from gpu_runner.compiler.ir.attention import FlashAttention
from gpu_runner.compiler.ir.expr import const
from gpu_runner.compiler.ir.index import Var, of
from gpu_runner.compiler.ir.lazy import MustRealizeError
from gpu_runner.compiler.ir.masks import rebuilt
from gpu_runner.compiler.ir.templates import View, matmul_axes, result_of
from gpu_runner.compiler.lowering.nodes import op_of, tensors_of, uses_of
from gpu_runner.compiler.passes.attention.expressions import exactly, is_linear, narrowed, simplified, unscaled
from gpu_runner.compiler.passes.attention.finder import INLINED, Finder
from gpu_runner.compiler.passes.attention.patterns import (
    MismatchError,
    Pattern,
    Softmax,
    coordinates,
    factors_of,
    fits,
    operand_dtype,
    sole_result,
)
from gpu_runner.compiler.passes.rewriting import live_nodes


@dataclass(frozen=True, eq=False, kw_only=True)
class WrittenOut(Pattern):
    second: Node

    def template(self, views: Sequence[View]) -> FlashAttention:
        (weights, values), (left, _) = self.factors(self.second), self.factors(self.first)
        read, shape = self.reader(views), self.result(self.second).shape
        matrix, row, column = coordinates(*matmul_axes(shape))
        place, channel = Var("key_at", values.shape[-2]), Var("depth_at", left.shape[-1])
        if not fits(place, channel, shape, self.for_gpu):
            raise MismatchError

        # Whatever lies between the matmuls, the softmax must be along the keys, and each logit must have one score.
        weight = read(weights, (matrix, row, of(place)))
        probability = sole_result(weight, "probability")
        if not (is_linear(weight, probability) and self.is_along_keys(probability.indices, place)):
            raise MismatchError
        logit = read(self.tensors[self.softmax.logits], probability.indices)
        dot = self.dot(read, self.first, sole_result(logit, "score"), row, place, channel)
        value = narrowed(read(values, (matrix, of(place), column)), values.dtype)
        (query, a), (key, b) = unscaled(dot.of_row, left.dtype), unscaled(dot.of_key, left.dtype)
        score = result_of("score", row, of(place))
        logit, factor = simplified(rebuilt(logit, lambda e, _: score * (a * b) if e is dot.element else None), score)
        dtypes = operand_dtype(query, key, left.dtype), values.dtype
        dropout = exactly(weight, probability, one := const(1, "f32"))
        return FlashAttention(
            *(query, key, value, logit, score, factor, place, channel, values.shape[-1], dtypes, self.softmax.is_safe),
            dropout=None if dropout is one else dropout,
        )


def with_forward_nodes(graph: Graph, for_gpu: bool) -> Graph:
    """Replaces each written-out attention whose scores and weights nothing else reads."""
    live = graph.model_copy(update={"nodes": live_nodes(graph, graph.nodes)})
    finder, uses, fused = Finder(live, for_gpu), uses_of(live), dict[int, Node]()
    for node in live.nodes:
        for found in _matches(finder, node):
            change = _change_in_uses(found, finder.producers, uses)
            if id(found.first) not in fused and _is_unused(found.first, uses, change):
                args = {"operands": [{"tensor": name} for name in found.operands], "written_out": found}
                fused[id(node)] = node.model_copy(update={"op": "fusewright.attention.default", "args": args})
                uses.update(change)
                break
    if not fused:
        return graph
    return graph.model_copy(update={"nodes": live_nodes(graph, [fused.get(id(node), node) for node in live.nodes])})


def _change_in_uses(found: WrittenOut, producers: Mapping[str, Node], uses: Counter[str]) -> Counter[str]:
    """Counts the reads that come and go if one node replaces the second matmul and all that only it needs."""
    change, unused = Counter(found.operands), [found.second]
    while unused:
        for name in tensors_of(unused.pop()):
            change[name] -= 1
            if name in producers and _is_unused(producers[name], uses, change):
                unused.append(producers[name])
    return change


def _is_unused(node: Node, uses: Counter[str], change: Counter[str]) -> bool:
    return all(uses[result.name] + change[result.name] == 0 for result in node.results if result)


def _matches(finder: Finder, second: Node) -> Iterator[WrittenOut]:
    if op_of(second) not in ("mm", "bmm"):
        return
    weights, values = factors_of(second)
    if not (softmax := _softmax_behind(finder, weights)):
        return
    for first in finder.matmuls_behind(softmax.logits):
        found = WrittenOut(tensors=finder.tensors, first=first, softmax=softmax, second=second, for_gpu=finder.for_gpu)
        factors = factors_of(first)
        # A computed key or value must be stored anyway. A CPU stores a computed query too, in the same kernel.
        stored = [values, factors[1]] if finder.for_gpu else [values, *factors]
        roots = [softmax.logits, weights, values, *tensors_of(first)]
        try:
            yield finder.with_operands(found, roots, stored, {"key": factors[::-1], "value": [values]})
        except (MismatchError, MustRealizeError):
            continue


def _softmax_behind(finder: Finder, weights: str) -> Softmax | None:
    """Looks back through views and casts, and through products such as dropout's."""
    pending, seen = [weights], set[str]()
    while pending:
        if (name := pending.pop()) in seen or not (node := finder.producers.get(name)):
            continue
        seen.add(name)
        if found := finder.softmax(name):
            return found
        if op_of(node) in INLINED and (len(tensors_of(node)) == 1 or op_of(node) in ("mul", "where")):
            pending += reversed(tensors_of(node))
    return None
