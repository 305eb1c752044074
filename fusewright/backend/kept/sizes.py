"""Relates the sizes of a kept kernel's graph to those of the graph that contains it."""

import ast
import functools
import operator
from typing import Any

import sympy

from agent_runtime.contracts.graph import Graph, Size

_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Pow: operator.pow,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_OWN = "kept:"
"""The prefix of the kept graph's symbols, since both graphs may have one of the same name."""
Pair = tuple[Size, Size]
"""A size of the kept graph, and the one that is in its place in the other."""


@functools.lru_cache(4096)
def expression(size: Size, prefix: str = "") -> Any:
    """Parses a size without evaluating it, since a stored file is not run unless the user allows that."""

    def parsed(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int(number)):
                return sympy.Integer(number)
            case ast.UnaryOp(ast.USub(), operand):
                return -parsed(operand)
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](parsed(left), parsed(right))
        return sympy.Symbol(prefix + ast.unparse(node), integer=True)

    return parsed(ast.parse(str(size), mode="eval").body)


def verified_ranges(graph: Graph) -> dict[str, tuple[int, int | None]]:
    """Returns the least and greatest value of each symbol. A kernel is built with the problem's own constructor
    arguments, so a size that a weight or a setting follows keeps the problem's own value."""
    weights = (size for given in graph.inputs if not given.is_argument for size in given.value.shape)
    fixed = {symbol.name for size in weights for symbol in expression(size).free_symbols}
    settings = ast.parse(f"[{', '.join([graph.init_args or 'None', *graph.assumptions])}]")
    fixed |= {node.id for node in ast.walk(settings) if isinstance(node, ast.Name)}
    shapes = {str(size) for given in graph.inputs if given.is_argument for size in given.value.shape}
    free = {symbol.name for size in shapes for symbol in expression(size).free_symbols} - fixed
    return {
        s.name: (s.least, s.most) if s.name in free and not s.pinned else (s.example, s.example) for s in graph.symbols
    }


def can_agree(graph: Graph, of_inputs: list[Pair], others: list[Pair]) -> bool:
    """Whether some verified sizes fit the inputs' shapes, and then make all the `others` equal too. So a call has only
    to check its inputs' shapes."""
    ranges = {expression(name, _OWN): span for name, span in verified_ranges(graph).items()}
    known = {symbol: sympy.Integer(least) for symbol, (least, most) in ranges.items() if least == most}

    def difference(pair: Pair) -> Any:
        if isinstance(pair[0], int) and isinstance(pair[1], int):
            return sympy.Integer(pair[0] - pair[1])
        return sympy.expand((expression(pair[0], _OWN) - expression(pair[1])).xreplace(known))

    for pair in sorted(of_inputs, key=lambda pair: len(expression(pair[0]).free_symbols)):
        rest = difference(pair)
        if rest == 0:
            continue
        unknowns = sorted(rest.free_symbols, key=lambda symbol: (symbol not in ranges, symbol.name))
        if not unknowns or not (step := rest.coeff(unknowns[0])).is_Integer or step == 0:
            return False
        value = sympy.expand(unknowns[0] - rest / step)
        if unknowns[0] in value.free_symbols or (value.is_number and not (value.is_Integer and value >= 0)):
            return False
        known = {symbol: old.xreplace({unknowns[0]: value}) for symbol, old in known.items()} | {unknowns[0]: value}
    for symbol, (least, most) in ranges.items():
        value = known.get(symbol, symbol)
        if value.is_number and not least <= value <= (most or value):
            return False
    return all(difference(pair) == 0 for pair in {*others})
