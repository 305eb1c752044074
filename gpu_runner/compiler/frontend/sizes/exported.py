"""Translates the symbols of an exported program, and PyTorch's guards on them, into a graph's own."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from agent_runtime.contracts.graph import Size, Symbol
from gpu_runner.compiler.frontend.sizes.moving import variable
from gpu_runner.compiler.frontend.sizes.regions import FUNCTIONS, names_in
from gpu_runner.compiler.frontend.symbols import Symbols, UnknownSizeError


class ExportedSymbols(Symbols):
    """Export gives every dynamic dimension a symbol. Here each is replaced by what it means, such as `2*heads`, so
    that a guard on their divisibility, say, drops out, and a division often becomes a polynomial."""

    def __init__(
        self,
        symbols: Sequence[Symbol],
        meanings: Sequence[tuple[Any, sympy.Expr]],
        leading: Sequence[tuple[Any, int]],
        parameters: Sequence[str],
    ) -> None:
        """`meanings` pairs traced sizes with expressions in `symbols`. `leading` pairs the other leading sizes with
        their values in the problem: each that export left free becomes a batch."""
        super().__init__([*parameters, *(symbol.name for symbol in symbols)])
        self.conditions: list[str] = []
        """The guards that the symbols' own ranges do not imply."""
        self.batches: list[str | None] = []
        """For each of `leading`, the name of its symbol, if it is free."""
        self._parameters = set(parameters)
        self._meanings: dict[sympy.Symbol, sympy.Expr] = {}
        self._known: dict[sympy.Symbol, sympy.Expr] = {}
        """The symbols whose values follow from the guards."""
        for symbol in symbols:
            self._adopt(symbol)
        for size, meaning in meanings:
            if _expression(size).is_Symbol:
                self._meanings.setdefault(_expression(size), meaning)
        equal = list(meanings)
        for size, example in leading:
            self.batches.append(name := self._batch(size, example))
            equal += [] if name else [(size, sympy.Integer(example))]
        relations = [sympy.Eq(meaning, self._rewritten(_expression(size))) for size, meaning in equal]
        shapes = next(
            (size.node.shape_env for size, _ in (*meanings, *leading) if isinstance(size, torch.SymInt)), None
        )
        self._require([*relations, *(self._guards(shapes) if shapes else ())])

    def require_guards(self, shapes: ShapeEnv) -> None:
        """Takes in the guards that PyTorch has added since."""
        self._require(self._guards(shapes))

    def size(self, size: Any) -> Size:
        if not isinstance(size, torch.SymInt):
            return super().size(size)
        return self._printed(self._rewritten(size.node.expr), size.node.shape_env)

    def constant(self, number: torch.SymFloat) -> float:
        """Returns a float that was computed from sizes which do not vary after all, such as a head's."""
        if not (expr := self._rewritten(number.node.expr)).is_Number:
            raise UnknownSizeError
        return float(expr)

    def formula(self, expr: sympy.Expr) -> str:
        used = names_in(text := super().formula(expr)) - {symbol.name for symbol in self.found}
        if not used <= FUNCTIONS.keys() - self._parameters:
            raise UnknownSizeError
        return text

    def _adopt(self, symbol: Symbol) -> None:
        self.found.append(symbol)
        own = variable(symbol.name)
        self._ours[own], self._examples[own] = own, symbol.example
        self._ranges[own] = ValueRanges(symbol.least, symbol.most or int_oo)

    def _batch(self, size: Any, example: int) -> str | None:
        if (expr := _expression(size)).is_Symbol and expr not in self._meanings:
            count = sum(symbol.is_batch for symbol in self.found)
            self._adopt(symbol := Symbol(name=f"batch{count + 1 if count else ''}", example=example, least=1))
            self._meanings[expr] = variable(symbol.name)
        batches = {variable(symbol.name): symbol for symbol in self.found if symbol.is_batch}
        if not (meaning := self._rewritten(expr)).free_symbols & set(batches):
            return None
        # The gates vary a batch only where it is a whole leading dimension.
        if meaning not in batches or batches[meaning].example != example:
            raise UnknownSizeError
        return batches[meaning].name

    def _rewritten(self, expr: sympy.Expr) -> sympy.Expr:
        if not expr.free_symbols <= set(self._meanings):
            raise UnknownSizeError
        return sympy.sympify(expr.xreplace(self._meanings)).xreplace(self._known)

    def _guards(self, shapes: ShapeEnv) -> list[sympy.Expr]:
        """Returns all that PyTorch assumed of the sizes: their ranges, which leave out 0 and 1, and its guards."""
        found = []
        for own, bounds in list(shapes.var_to_range.items()):
            if (expr := shapes.replace(own)).free_symbols and expr.free_symbols <= set(self._meanings):
                size = self._rewritten(expr)
                found += [sympy.Ge(size, bounds.lower)] if bounds.lower > -(2**62) else []
                found += [sympy.Le(size, bounds.upper)] if bounds.upper < 2**62 else []
        for guard in shapes.guards:
            if shapes._maybe_evaluate_static(expr := shapes.replace(guard.expr), axioms=()) is not sympy.true:
                found.append(self._rewritten(expr))
        return found

    def _require(self, relations: Sequence[sympy.Expr]) -> None:
        parts = dict.fromkeys(part for relation in relations for part in sympy.And.make_args(relation))
        for relation in [part for part in parts if not self._narrows(part)]:
            relation = relation.xreplace(self._known)
            if relation is sympy.false:
                raise UnknownSizeError
            if relation is not sympy.true and bound_sympy(relation, self._ranges).lower is not sympy.true:
                text = self.formula(relation)
                self.conditions.append(text if relation.is_Relational else f"({text})")
                if relation.is_Equality:
                    self._eliminate(*sorted(relation.args, key=lambda side: not side.is_Symbol))

    def _eliminate(self, own: sympy.Expr, value: sympy.Expr) -> None:
        """Writes a weight's `size` as the `rows*columns` that it must equal, so that lowerings see them match."""
        order = [variable(symbol.name) for symbol in self.found if not symbol.is_batch]
        if own in order and value.free_symbols <= set(order[: order.index(own)]):
            self._known = {key: known.xreplace({own: value}) for key, known in self._known.items()} | {own: value}

    def _narrows(self, relation: sympy.Expr) -> bool:
        """Narrows a symbol's range, if that says all that the relation does."""
        if not isinstance(relation, sympy.Ge | sympy.Le | sympy.Eq) or len(relation.free_symbols) != 1:
            return False
        (own,) = relation.free_symbols
        start, term = sympy.expand(relation.lhs - relation.rhs).as_coeff_Add()
        slope, factor = term.as_coeff_Mul()
        if factor != own or not (slope.is_Integer and start.is_Integer):
            return False
        is_lower = isinstance(relation, sympy.Ge) == bool(slope > 0)
        least, most = self._ranges[own].lower, self._ranges[own].upper
        if relation.is_Equality or is_lower:
            least = max(least, sympy.ceiling(-start / slope))
        if relation.is_Equality or not is_lower:
            most = min(most, sympy.floor(-start / slope))
        if least > most:
            raise UnknownSizeError
        self._ranges[own] = ValueRanges(least, most)
        self._known |= {own: least} if least == most else {}
        bounds = {"least": int(least), "most": None if most == int_oo else int(most)}
        self.found = [s.model_copy(update=bounds) if s.name == own.name else s for s in self.found]
        return True

    def _add(self, expr: sympy.Expr, formula: str, shapes: ShapeEnv) -> None:
        super()._add(expr, formula, shapes)
        if expr.free_symbols <= {variable(symbol.name) for symbol in self.found if symbol.pinned}:
            self.found[-1] = self.found[-1].model_copy(update={"pinned": True})

    def _assume(self, relation: sympy.Expr, shapes: ShapeEnv) -> None:
        """Does nothing, since a kernel's guard checks the range of every symbol."""


def _expression(size: Any) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)
