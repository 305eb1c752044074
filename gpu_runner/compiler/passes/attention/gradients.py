"""Reads attention's gradients off the matmuls of a backward graph, and builds their template.

With `P = softmax(logit(Q K'))` and `O = weight(P) V`, autograd gives these four matmuls:

    dV = weight(P)' dO      dW = dO V'      dQ = dS K      dK = dS' Q

where `dS` is a pointwise function of the softmax's gradient. Frozen inputs leave some of them out.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from agent_runtime.contracts.graph import Node
from gpu_runner.compiler.ir.attention import AttentionGradients, Gradient, Role
from gpu_runner.compiler.ir.expr import Expr, const, rewrite, walk
from gpu_runner.compiler.ir.index import ZERO, Index, Var, of, product
from gpu_runner.compiler.ir.lazy import Point
from gpu_runner.compiler.ir.masks import rebuilt, unrounded
from gpu_runner.compiler.ir.templates import View, result_of
from gpu_runner.compiler.passes.attention.expressions import (
    cheaper,
    exactly,
    is_linear,
    narrowed,
    simplified,
    unscaled,
)
from gpu_runner.compiler.passes.attention.patterns import (
    Inliner,
    MismatchError,
    Pattern,
    coordinates,
    fits,
    operand_dtype,
    sole_result,
)


class ScoresMatmul(NamedTuple):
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
    other: Expr
    """The element of the other factor: a query, a key or an upstream gradient."""
    dtype: str

    def at_row(self, row: Index) -> "_Reading":
        moved = {self.axes[1]: row}
        term, other = rewrite([self.term, self.other], moved)
        return self._replace(at=tuple(index.substitute(moved) for index in self.at), term=term, other=other)


@dataclass(frozen=True, eq=False, kw_only=True)
class WrittenOutGradients(Pattern):
    matmuls: tuple[ScoresMatmul, ...]
    softmax_backward: Node | None
    weights_backward: Node | None
    """The matmul that gives `dW`. It and `softmax_backward` are missing if only the values need a gradient."""

    def reader(self, views: Sequence[View]) -> Inliner:
        read = super().reader(views)
        if self.softmax_backward and self.weights_backward:
            read.sources[self.result(self.softmax_backward)] = lambda at: result_of("d_logit", *at)
            read.sources[self.result(self.weights_backward)] = lambda at: result_of("d_weight", *at)
        return read

    def reading(self, read: Inliner, matmul: ScoresMatmul) -> _Reading:
        """Tries the keys along either axis of the factor. The softmax runs along the right one."""
        factor, other = self.factors(matmul.node)[:: -1 if matmul.side else 1]
        matrix = Var("matrix", product(factor.shape[:-2]))
        for keys_last in (True, False):
            rows, keys = factor.shape[-2:] if keys_last else factor.shape[-2:][::-1]
            row, place = Var("row", rows), Var("key_at", keys)
            term = read(factor, coordinates(matrix, *((row, place) if keys_last else (place, row))))
            found = {node.attr: node for node in walk([term]) if node.op == "result"}
            source = found.get("d_logit") or found.get("probability")
            if source and self.is_along_keys(source.indices, place) and is_linear(term, source):
                roles: tuple[Role | None, ...] = ("key", "query") if "d_logit" in found else ("value", None)
                sums_keys = keys_last == (matmul.side == 0)
                across = Var("depth_at" if "d_logit" in found else "col", other.shape[-1 - matmul.side])
                axes = (place if sums_keys else row, across)[:: -1 if matmul.side else 1]
                element = read(other, coordinates(matrix, *axes))
                return _Reading(roles[sums_keys], (matrix, row, place), source.indices, term, element, other.dtype)
        raise MismatchError

    def template(self, views: Sequence[View]) -> AttentionGradients:
        read, left = self.reader(views), self.factors(self.first)[0]
        readings = {(found := self.reading(read, matmul)).role: found for matmul in self.matmuls}
        base = readings.get("value") or next(iter(readings.values()))
        (matrix, row, place), at = base.axes, base.at
        channel, column = Var("depth_at", left.shape[-1]), self._column()
        if not fits(place, channel, (matrix.extent, row.extent, column.extent), self.for_gpu):
            raise MismatchError
        logit = read(self.tensors[self.softmax.logits], at)
        scores = self.dot(read, self.first, sole_result(logit, "score"), of(row), place, channel)

        # An einsum may give the scores' matmul its rows in another order than the values'.
        query_row = of(row)
        if any(reading.at != at for reading in readings.values()):
            query_row = next((i for i in scores.element.indices[-2:] if i != of(place)), ZERO)
            readings = {role: found if found is base else found.at_row(query_row) for role, found in readings.items()}
        if len(readings) != len(self.matmuls) or {(r.axes, r.at) for r in readings.values()} != {(base.axes, at)}:
            raise MismatchError

        (query, a), (key, b) = unscaled(scores.of_row, left.dtype), unscaled(scores.of_key, left.dtype)
        query, key, first_dtype = _narrowest(query, key, left.dtype)
        score, probability = result_of("score", of(row), of(place)), result_of("probability", *at)

        def finished(value: Expr, source: Expr) -> Expr:
            """Has a value read what the kernel holds for `source` and for the score, and no other result."""
            held = result_of(source.attr, of(row), of(place))
            if not {node for node in walk([value]) if node.op == "result"} <= {source, scores.element}:
                raise MismatchError
            value = value if source is scores.element else exactly(value, source, held)
            return rebuilt(value, lambda e, _: score * (a * b) if e is scores.element else None)

        logit, factor = simplified(finished(logit, scores.element), score)
        d_probability = d_score = None
        if self.softmax_backward and self.weights_backward:
            given = (self.softmax_backward.args[name]["tensor"] for name in ("grad_output", "output"))
            incoming, output = (read(self.tensors[name], at) for name in given)
            d_weight = sole_result(incoming, "d_weight")
            terms = {reading.term for reading in readings.values() if reading.role != "value"}
            if unrounded(output) is not probability or len(terms) != 1 or not is_linear(incoming, d_weight):
                raise MismatchError
            dot = self.dot(read, self.weights_backward, d_weight, of(row), place, column)
            upstream, value, dtype = _narrowest(dot.of_row, dot.of_key, self.factors(self.weights_backward)[0].dtype)
            d_probability = finished(incoming, d_weight)
            d_score = cheaper(finished(terms.pop(), result_of("d_logit", *at)), score)
        else:
            upstream, value, dtype = narrowed(base.other, base.dtype), const(0, "f32"), base.dtype

        loaded = {"query": (key, first_dtype), "key": (query, first_dtype), "value": (upstream, dtype)}
        return AttentionGradients(
            *(query, key, value, logit, score, factor, place, channel, column.extent),
            dtypes=(first_dtype, dtype),
            is_safe=self.softmax.is_safe,
            axes=(matrix, row, column),
            query_row=query_row,
            upstream=upstream,
            weight=finished(base.term if base.role == "value" else probability, probability),
            d_probability=d_probability,
            d_score=d_score,
            gradients=tuple(_gradient(role, found, *loaded[role]) for role, found in readings.items() if role),
        )

    def _column(self) -> Var:
        """Returns the variable that runs along a value."""
        if self.weights_backward:
            return Var("col", self.factors(self.weights_backward)[0].shape[-1])
        ((node, side),) = self.matmuls
        return Var("col", self.result(node).shape[-1 - side])


def _narrowest(a: Expr, b: Expr, dtype: str) -> tuple[Expr, Expr, str]:
    """Returns a matmul's operands without the casts that the kernel makes anyway, and the dtype that it casts to."""
    dtype = operand_dtype(a := narrowed(a, dtype), b := narrowed(b, dtype), dtype)
    return narrowed(a, dtype), narrowed(b, dtype), dtype


def _gradient(role: Role, reading: _Reading, loaded: Expr, dtype: str) -> Gradient:
    """A gradient must multiply by the very operand that the kernel has loaded, but for a constant factor."""
    other, scale = narrowed(reading.other, reading.dtype), 1.0
    if narrowed(other, dtype) is not loaded:
        other, scale = unscaled(other, reading.dtype)
    if narrowed(other, dtype) is not loaded:
        raise MismatchError
    return Gradient(role, reading.dtype, scale)
