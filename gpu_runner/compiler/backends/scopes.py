"""The base of the backends' printers. It names values, and hoists each to the outermost loop that can compute it."""

import struct
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from gpu_runner.compiler.ir.expr import FLOAT_MAX, Expr, Kind, identity, walk
from gpu_runner.compiler.ir.index import Var
from gpu_runner.compiler.ir.nest import InnerLoop, Nest

INDENT = "    "
LONGEST_INLINE = 56
ATOM = 100
"""The precedence of a name or a call."""


@dataclass(frozen=True)
class Code:
    text: str
    precedence: int = ATOM

    def within(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"


def infix(left: Code, operator: str, right: Code, precedence: int) -> Code:
    # The right operand keeps its brackets at equal precedence: float arithmetic is not associative.
    return Code(f"{left.within(precedence)} {operator} {right.within(precedence + 1)}", precedence)


def indented(lines: Iterable[str]) -> list[str]:
    return [INDENT + line for line in lines]


def shortest(value: float) -> str:
    """Prints a float with the fewest digits that give the same float32."""
    for digits in range(1, 10):
        candidate = float(f"{value:.{digits}g}")
        if abs(candidate) <= FLOAT_MAX and struct.pack("f", candidate) == struct.pack("f", value):
            return repr(candidate)
    return repr(value)


@dataclass
class Scope:
    vars: frozenset[Var]
    lines: list[str] = field(default_factory=list)
    known: dict[Expr, Code] = field(default_factory=dict)


class Emitter(ABC):
    def __init__(self, nest: Nest) -> None:
        self.nest, self.uses = nest, nest.uses()
        self.scopes = [Scope(frozenset())]
        self._counts: Counter[str] = Counter()

    @abstractmethod
    def print_expr(self, node: Expr) -> Code:
        """Prints one node, calling `value` for its operands."""

    @abstractmethod
    def assignment(self, name: str, node: Expr, text: str) -> str: ...

    def value(self, node: Expr) -> Code:
        # Operands first and without recursion: a fused chain can be hundreds of operators deep.
        for needed in walk([node], lambda e: not self._known(e)):
            if needed.op != "const" and not self._known(needed):
                self._define(needed)
        return self._known(node) or self.print_expr(node)

    def _define(self, node: Expr) -> None:
        home, code = self._home(node), self.print_expr(node)
        hoisted = home is not self.scopes[-1] and self._feeds_loop(node)
        is_shared = self.uses[node] > 1 and not code.text.isidentifier()
        if hoisted or is_shared or node.op in ("load", "bounds_check") or len(code.text) > LONGEST_INLINE:
            name = self.fresh(f"{node.attr.name}_v" if node.op == "load" else "t")
            home.lines.append(self.assignment(name, node, code.text))
            code = Code(name)
        home.known[node] = code

    def _feeds_loop(self, node: Expr) -> bool:
        readers = self.nest.readers.get(node, ())
        return not readers or any(e.vars != node.vars or e.op == "reduce" for e in readers)

    def _known(self, node: Expr) -> Code | None:
        return next((scope.known[node] for scope in reversed(self.scopes) if node in scope.known), None)

    def _home(self, node: Expr) -> Scope:
        return next(scope for scope in self.scopes if node.vars <= scope.vars)

    def fresh(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{stem}{self._counts[stem] - 1}"

    def accumulators(self, current: InnerLoop) -> dict[Expr, str]:
        """Names each reduction of the loop, from stems that no tensor's name can have."""
        return {r: self.fresh(r.attr.removeprefix("safe_")) for r in current.reductions}

    def neutral(self, reduction: str, kind: Kind) -> str:
        return self.value(identity(reduction, kind)).text

    def line(self, text: str) -> None:
        self.scopes[-1].lines.append(text)

    @contextmanager
    def block(self, opening: str, closing: str = "", variables: Iterable[Var] = ()) -> Iterator[Scope]:
        """Opens an indented block. It joins its parent on exit, after whatever was hoisted out of it."""
        scope = Scope(self.scopes[-1].vars | set(variables))
        self.scopes.append(scope)
        yield scope
        self.scopes.pop()
        self.scopes[-1].lines += [opening, *indented(scope.lines), *([closing] if closing else [])]
