"""The factors of an index's terms. `index.py` builds polynomials of them, and exports them too."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpu_runner.compiler.ir.index import Index


@dataclass(frozen=True)
class Sym:
    """A size known only at call time, and at least 1. Its example value steers choices, never results."""

    name: str
    example: int
    most: int | None = field(default=None, compare=False)
    pinned: bool = field(default=False, compare=False)
    """Whether it is `example` on the real hardware, and smaller only in an emulator."""

    def __hash__(self) -> int:
        return hash(self.name)


@dataclass(frozen=True)
class Var:
    """A loop variable in `range(extent)`."""

    name: str
    extent: Index

    def __hash__(self) -> int:
        return hash(self.name)


@dataclass(frozen=True)
class Div:
    num: Index
    den: Index


@dataclass(frozen=True)
class Mod:
    num: Index
    den: Index


@dataclass(frozen=True)
class Lookup:
    """A position that is read from data, after its bounds check against `extent`."""

    value: Any
    """An `Expr`. Expressions are built on indices, so this module cannot name their class."""
    extent: Index


@dataclass(frozen=True)
class Max:
    """The largest of some sizes. Only a memory plan has these."""

    sizes: tuple[Index, ...]


Atom = Sym | Var | Div | Mod | Lookup | Max
Monomial = tuple[Atom, ...]


def order_of(atom: Atom) -> tuple[int, str]:
    if isinstance(atom, Var):
        return (0, atom.name)
    if isinstance(atom, Sym):
        return (3, atom.name)
    if isinstance(atom, Lookup):
        return (2, f"{atom.value.serial:012}")
    if isinstance(atom, Max):
        return (1, "Max" + "".join(size.key for size in atom.sizes))
    return (1, type(atom).__name__ + atom.num.key + atom.den.key)


def example_of(atom: Atom) -> int:
    if isinstance(atom, Div | Mod):
        whole, rest = divmod(atom.num.example, atom.den.example)
        return whole if isinstance(atom, Div) else rest
    if isinstance(atom, Max):
        return max(size.example for size in atom.sizes)
    assert isinstance(atom, Sym), "only sizes have an example"
    return atom.example
