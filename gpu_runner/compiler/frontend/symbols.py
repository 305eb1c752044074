"""Turns PyTorch's symbolic sizes into polynomials over a graph's symbols."""

from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.printers import PythonPrinter

from agent_runtime.contracts.graph import Size, Symbol


class UnknownSizeError(Exception):
    """A size or a number cannot be worked out from the graph's inputs."""


class Symbols:
    """The compiler's symbols are never below 1, and its sizes are polynomials. So a number that may be lower is
    shifted, and a term such as `(length + 1) // 2` becomes a symbol of its own, with a formula."""

    def __init__(self) -> None:
        self.found: list[Symbol] = []
        self._ours: dict[sympy.Expr, sympy.Expr] = {}

    def declare(self, size: torch.SymInt, formula: str) -> None:
        """Says how a call finds one of PyTorch's symbols."""
        if (expr := size.node.expr).is_Symbol and expr not in self._ours:
            self._add(expr, formula, size.node.shape_env)

    def size(self, size: Any) -> Size:
        if type(size) is int:
            return size
        if not isinstance(size, torch.SymInt):
            raise UnknownSizeError
        expr = sympy.expand(self._polynomial(size.node.expr, size.node.shape_env))
        return int(expr) if expr.is_Integer else str(expr)

    def formula(self, expr: sympy.Expr) -> str:
        """Prints any expression in PyTorch's symbols as Python, in ours."""
        if not expr.free_symbols <= set(self._ours):
            raise UnknownSizeError
        names = {own: sympy.Symbol(f"({self._ours[own]})", integer=True) for own in expr.free_symbols}
        with sympy.evaluate(False):
            return str(PythonPrinter().doprint(expr.xreplace(names)))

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
        example, bounds = int(expr.xreplace(shapes.backed_var_to_val)), shapes.bound_sympy(expr)
        least = int(bounds.lower) if -(2**31) < bounds.lower < 2**62 else min(example, 0)
        if least > bounds.lower:
            shapes.evaluate_expr(sympy.Ge(expr, least))  # This adds a guard.
        shift, name = max(1 - least, 0), f"size{len(self.found) + 1}"
        most = int(bounds.upper) + shift if bounds.upper < 2**31 else None
        formula = f"({formula}) + {shift}" if shift else formula
        self.found.append(Symbol(name=name, example=example + shift, least=least + shift, most=most, formula=formula))
        self._ours[expr] = sympy.Symbol(name) - shift
