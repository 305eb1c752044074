"""Turns PyTorch's symbolic sizes into polynomials over a graph's symbols."""

from collections.abc import Iterable
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from agent_runtime.contracts.graph import Size, Symbol
from gpu_runner.compiler.ir.names import Names


class UnknownSizeError(Exception):
    """A size or a number cannot be worked out from the graph's inputs."""


class Symbols:
    """The compiler's symbols are never below 1, and its sizes are polynomials. So a number that may be lower is
    shifted, and a term such as `(length + 1) // 2` becomes a symbol of its own, with a formula."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.found: list[Symbol] = []
        self._ours: dict[sympy.Expr, sympy.Expr] = {}
        self._examples: dict[sympy.Symbol, int] = {}
        self._ranges: dict[sympy.Symbol, ValueRanges[Any]] = {}
        """The ranges of the symbols that PyTorch does not know."""
        self._names = Names(taken)

    def declare(self, size: torch.SymInt, formula: str) -> None:
        """Says how a call finds one of PyTorch's symbols."""
        if (expr := size.node.expr).is_Symbol and expr not in self._ours:
            if size.node.hint is None:
                raise UnknownSizeError
            self._examples[expr] = int(size.node.hint)
            self._add(expr, formula, size.node.shape_env)

    def size(self, size: Any) -> Size:
        if type(size) is int:
            return size
        if not isinstance(size, torch.SymInt):
            raise UnknownSizeError
        return self._printed(size.node.expr, size.node.shape_env)

    def formula(self, expr: sympy.Expr) -> str:
        """Prints any expression in PyTorch's symbols as Python, in ours."""
        if not expr.free_symbols <= set(self._ours):
            raise UnknownSizeError
        ours = {own: self._ours[own] for own in expr.free_symbols}
        names = {own: sympy.Symbol(str(e) if e.is_Symbol else f"({e})", integer=True) for own, e in ours.items()}
        with sympy.evaluate(False):
            return str(PythonPrinter().doprint(expr.xreplace(names)))

    def _printed(self, expr: sympy.Expr, shapes: ShapeEnv) -> Size:
        expr = sympy.expand(self._polynomial(expr, shapes))
        return int(expr) if expr.is_Integer else str(expr)

    def _polynomial(self, expr: sympy.Expr, shapes: ShapeEnv) -> sympy.Expr:
        if expr.is_Integer:
            return expr
        is_power = expr.is_Pow and expr.exp.is_Integer and expr.exp > 0
        if is_power or ((expr.is_Add or expr.is_Mul) and all(part.is_integer for part in expr.args)):
            return expr.func(*(self._polynomial(part, shapes) for part in expr.args))
        if expr not in self._ours:
            self._add(expr, self.formula(expr), shapes)
        return self._ours[expr]

    def _add(self, expr: sympy.Expr, formula: str, shapes: ShapeEnv) -> None:
        example, bounds = int(expr.xreplace(self._examples)), bound_sympy(expr, shapes.var_to_range | self._ranges)
        least = int(bounds.lower) if -(2**31) < bounds.lower < 2**62 else min(example, 0)
        if least > bounds.lower:
            self._assume(sympy.Ge(expr, least), shapes)
        shift, name = max(1 - least, 0), self._names.new(f"size{len(self.found) + 1}")
        most = int(bounds.upper) + shift if bounds.upper < 2**31 else None
        formula = f"({formula}) + {shift}" if shift else formula
        self.found.append(Symbol(name=name, example=example + shift, least=least + shift, most=most, formula=formula))
        self._ours[expr] = sympy.Symbol(name) - shift

    def _assume(self, relation: sympy.Expr, shapes: ShapeEnv) -> None:
        shapes.evaluate_expr(relation)  # This adds a guard.
