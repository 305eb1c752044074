"""Finds the masks in attention's logits, so that a kernel can skip the blocks of keys that they hide.

A *hard* mask overwrites a logit with -inf, so the hidden score need not be computed. A *soft* mask adds -inf, which a
NaN in the score survives, or puts a large negative number, which still counts in a row that has nothing larger.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from gpu_runner.compiler.ir.expr import HALVES, Expr, apply, cast, const, make, position, rewrite, walk
from gpu_runner.compiler.ir.index import ZERO, Index, Var

MASKING = -1e4
"""The largest number that people mask with."""
ROUNDINGS = tuple(f"to_{dtype}" for dtype in HALVES)
_FOLDS: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "lt", "le", "gt", "ge", "eq", "ne")},
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}
_NEGATED = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}
Strength = Literal["hard", "soft"]


def rebuilt(root: Expr, change: Callable[[Expr, tuple[Expr, ...]], Expr | None]) -> Expr:
    """Rebuilds an expression from its leaves up. `change` gets a node and its new operands, and may replace it."""
    new: dict[Expr, Expr] = {}
    for node in walk([root]):
        args = tuple(new[arg] for arg in node.args)
        new[node] = change(node, args) or make(node.op, node.kind, args, node.indices, node.attr, node.over)
    return new[root]


def dependents(root: Expr, source: Expr) -> set[Expr]:
    """Returns the expressions under `root` that are computed from `source`, which is one of them."""
    found = {source}
    for node in walk([root]):
        if found.intersection(node.args):
            found.add(node)
    return found


def unrounded(value: Expr) -> Expr:
    while value.op in ROUNDINGS:
        value = value.args[0]
    return value


def assuming(root: Expr, facts: Mapping[Expr, bool]) -> Expr:
    """Simplifies a logit, given the truth of some conditions. It may change the sign of a zero."""

    def change(node: Expr, args: tuple[Expr, ...]) -> Expr | None:
        numbers = [arg.attr for arg in args if arg.op == "const"]
        if node in facts:
            return const(facts[node], "bool")
        if node.op in _FOLDS and len(numbers) == 2:
            return const(_FOLDS[node.op](*numbers), node.kind)
        if node.op == "not" and node.kind == "bool" and numbers:
            return const(not numbers[0], "bool")
        if node.op == "or" and node.kind == "bool" and numbers:
            return const(True, "bool") if numbers[0] else next(arg for arg in args if arg.op != "const")
        if node.op == "add" and numbers == [0]:
            return next(arg for arg in args if arg.op != "const")
        if node.op == "where" and args[1] is args[2]:
            return args[1]
        return args[0] if node.op in ROUNDINGS and node.op[3:] in args[0].fits else None

    return rebuilt(root, change)


def never_falls(logit: Expr, score: Expr) -> bool:
    """Returns whether a larger score never gives a smaller logit, so that a bound on one bounds the other."""
    scored = dependents(logit, score)

    def keeps_order(node: Expr) -> bool:
        if node.op in ("mul", "div"):
            by = node.args[1]
            is_of_size = by.op == "rsqrt" and by.args[0].op == "position" and not by.vars
            return is_of_size or (by.op == "const" and 0 < by.attr < math.inf)
        if node.op == "sub":
            return node.args[1] not in scored
        return node.op in ("add", "where", "max", "min", "tanh", *ROUNDINGS)

    return all(keeps_order(node) for node in scored if node is not score)


def _strength(logit: Expr) -> Strength | None:
    """Says whether a logit is masked: surely -inf, or else very likely far below the others."""
    logit = unrounded(logit)
    match logit.op, logit.args:
        case "const", _:
            return "hard" if logit.attr == -math.inf else "soft" if logit.attr <= MASKING else None
        case "where", (_, *branches):
            found = set(map(_strength, branches))
            return None if None in found else "soft" if "soft" in found else "hard"
        case "mul" | "div", (x, by) if by.op == "const" and 0 < by.attr < math.inf:
            return _strength(x)
        case "add" | "max", _:
            return "soft" if (any if logit.op == "add" else all)(map(_strength, logit.args)) else None
        case "sub", (x, _):
            return "soft" if _strength(x) else None
    return None


class Span(NamedTuple):
    """The keys from `earliest` up to `end`. Each is a list of limits that may differ from row to row."""

    earliest: tuple[Expr, ...] = ()
    end: tuple[Expr, ...] = ()

    def __and__(self, other: Span) -> Span:
        return Span(self.earliest + other.earliest, self.end + other.end)

    def __bool__(self) -> bool:
        return bool(self.earliest or self.end)

    def limits(self, length: Index) -> tuple[Expr, Expr]:
        """Returns the first key and the end, as 32-bit numbers from 0 to `length`."""
        zero, whole = const(0, "i64"), position(length)
        earliest, end = zero, whole
        for limit in self.earliest:
            earliest = apply("max", earliest, limit)
        for limit in self.end:
            end = apply("min", end, limit)
        earliest, end = apply("min", earliest, whole) if self.earliest else zero, apply("max", end, zero)
        return cast(earliest, "i32"), cast(end if self.end else whole, "i32")


@dataclass(frozen=True)
class Masks:
    hard: Span
    soft: Span
    """The keys that the masks which compare positions leave in view, such as a causal mask or a window."""
    inside: Expr
    """The logit of a key that is in both spans."""
    fills: tuple[Expr, ...]
    """The constants that keys outside the soft span have for logits. It is empty if those depend on anything."""
    conditions: tuple[tuple[Expr, bool], ...]
    """The other hard masks, each with the value that it has for a key in view."""
    may_hide_more: bool
    """Whether some soft mask has no span, so that only a block's logits can show that it is hidden."""

    @staticmethod
    def of(logit: Expr, score: Expr, place: Var) -> Masks:
        spans, facts, hidden = {"hard": Span(), "soft": Span()}, {}, []
        for condition, in_view, strength in _masks(logit, score, place):
            if span := _span(condition, in_view, place):
                spans[strength] &= span
                facts[condition] = in_view
                hidden += [assuming(logit, {condition: not in_view})] if strength == "soft" else []
        inside = assuming(logit, facts)
        chosen = {node.args[0] for node in walk([logit]) if node.op == "where"}
        others = [m for m in _masks(logit, score, place) if m[0] in chosen and assuming(m[0], facts).op != "const"]
        conditions = tuple((condition, in_view) for condition, in_view, strength in others if strength == "hard")
        may_hide_more = any(strength == "soft" for *_, strength in _masks(inside, score, place))
        may_hide_more |= any(e.op == "load" and place in e.vars for e in _terms(inside))
        fills = () if any(value.vars or score in walk([value]) for value in hidden) else tuple(dict.fromkeys(hidden))
        return Masks(spans["hard"], spans["soft"], inside, fills, conditions, may_hide_more)


def _masks(logit: Expr, score: Expr, place: Var) -> Iterator[tuple[Expr, bool, Strength]]:
    """Yields each condition on the key that hides it, with the value that leaves the key in view."""
    scored = dependents(logit, score)
    for node in walk([logit]):
        if node.kind == "bool" and place in node.vars and node not in scored:
            for in_view in (True, False):
                if strength := _strength(assuming(logit, {node: not in_view})):
                    yield node, in_view, strength
                    break


def _terms(logit: Expr) -> Iterator[Expr]:
    """Yields what is added up to make a logit. A tensor among them may be a mask."""
    logit = unrounded(logit)
    if logit.op in ("add", "sub", "mul", "max", "where"):
        for arg in logit.args:
            yield from _terms(arg) if arg.kind == "f32" else ()
    else:
        yield logit


def _span(condition: Expr, holds: bool, place: Var) -> Span:
    """Solves a comparison of integers for the key's place. The span is empty if that cannot be done."""
    if condition.op == "holds":
        condition = apply("ge", position(condition.indices[0]), 0)
    if condition.op not in _NEGATED or condition.args[0].kind not in ("i32", "i64"):
        return Span()
    op = condition.op if holds else _NEGATED[condition.op]
    small, large = condition.args if op in ("lt", "le") else condition.args[::-1]
    is_strict = op in ("lt", "gt")
    if small.op != "abs":
        return _half_line(small, large, is_strict, place)
    above, below = (_half_line(side, large, is_strict, place) for side in (small.args[0], -small.args[0]))
    return above & below if above and below else Span()


def _half_line(small: Expr, large: Expr, is_strict: bool, place: Var) -> Span:
    down, up = _slope(small, place), _slope(large, place)
    if down is None or up is None or abs(up - down) != 1:
        return Span()
    small, large = (cast(side, "i64") for side in rewrite([small, large], {place: ZERO}))
    margin = assuming(large - small, {})
    if any(node.op == "load" for node in walk([margin])):  # A length may be the largest int64, which cannot grow.
        margin = apply("max", apply("min", margin, 2**30), -(2**30))
    return Span(earliest=(int(is_strict) - margin,)) if up > down else Span(end=(margin + int(not is_strict),))


def _slope(value: Expr, place: Var) -> int | None:
    """Returns how much an integer grows from one key to the next, or None if that varies."""
    if place not in value.vars:
        return 0
    if value.op == "position":
        step = value.indices[0].stride(place)
        return step.constant if step else None
    if value.kind not in ("i32", "i64"):
        return None
    match value.op, [_slope(arg, place) for arg in value.args]:
        case "add", [int(a), int(b)]:
            return a + b
        case "sub", [int(a), int(b)]:
            return a - b
        case "neg", [int(a)]:
            return -a
        case "cast", [int(a)] if value.kind == "i64" or not any(node.op == "load" for node in walk([value])):
            return a
    return None
