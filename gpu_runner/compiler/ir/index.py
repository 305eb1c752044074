"""Integer polynomials over loop variables and symbolic sizes: every extent, offset and bound in the IR.

Every atom is non-negative wherever its value is used, so flooring and truncating division agree and each DSL
may print its native `/` and `%`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from operator import itemgetter

from gpu_runner.compiler.ir.atoms import Atom as Atom
from gpu_runner.compiler.ir.atoms import Div as Div
from gpu_runner.compiler.ir.atoms import Lookup as Lookup
from gpu_runner.compiler.ir.atoms import Max, Monomial, example_of, order_of
from gpu_runner.compiler.ir.atoms import Mod as Mod
from gpu_runner.compiler.ir.atoms import Sym as Sym
from gpu_runner.compiler.ir.atoms import Var as Var


@dataclass(frozen=True, eq=False)
class Index:
    """Sorting terms is much of a compilation's time, so the operators skip it where they can."""

    terms: tuple[tuple[Monomial, int], ...]
    key: str = field(repr=False)
    constant: int | None = field(repr=False)
    """Its value, if it has no atoms."""

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Index) and self.key == other.key and self.terms == other.terms)

    def __hash__(self) -> int:
        return hash(self.key)

    def __add__(self, other: Index | int) -> Index:
        other = of(other)
        if self.constant is not None and other.constant is not None:
            return _constant(self.constant + other.constant)
        if not (self.terms and other.terms):
            return self if self.terms else other
        return from_terms((*self.terms, *other.terms))

    def __mul__(self, other: Index | int) -> Index:
        other = of(other)
        if self.constant is not None and other.constant is not None:
            return _constant(self.constant * other.constant)
        if self.constant == 1 or other.constant == 0:
            return other
        if other.constant == 1 or self.constant == 0:
            return self
        return from_terms((a + b, c * d) for a, c in self.terms for b, d in other.terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index | int) -> Index:
        other = of(other)
        if self.constant is not None and other.constant is not None:
            return _constant(self.constant - other.constant)
        return from_terms([*self.terms, *((monomial, -c) for monomial, c in other.terms)]) if other.terms else self

    def __rsub__(self, other: int) -> Index:
        return of(other) - self

    def __floordiv__(self, other: Index | int) -> Index:
        den = of(other)
        if self.constant is not None and den.constant:
            return _constant(self.constant // den.constant)
        whole, rest = _divide(self, den)
        if below(rest, den):
            return whole
        if common := _common_factor(rest, den):
            _, high, _, smaller = common
            return whole + high // smaller
        if isinstance(inner := rest.atom, Div):
            return whole + inner.num // (inner.den * den)
        return whole + of(Div(rest, den))

    def __mod__(self, other: Index | int) -> Index:
        den = of(other)
        if self.constant is not None and den.constant:
            return _constant(self.constant % den.constant)
        _, rest = _divide(self, den)
        if below(rest, den):
            return rest
        if common := _common_factor(rest, den):
            factor, high, low, smaller = common
            return high % smaller * factor + low
        if isinstance(inner := rest.atom, Mod) and _divide(inner.den, den)[1] == ZERO:
            return inner.num % den
        return of(Mod(rest, den))

    @property
    def atom(self) -> Atom | None:
        """The atom that this index is, if it is nothing more."""
        match self.terms:
            case (((atom,), 1),):
                return atom
        return None

    def atoms(self) -> Iterator[Atom]:
        """Yields every atom, including those inside divisions."""
        for monomial, _ in self.terms:
            for atom in monomial:
                yield atom
                if isinstance(atom, Div | Mod):
                    yield from atom.num.atoms()
                    yield from atom.den.atoms()
                elif isinstance(atom, Max):
                    yield from (inner for size in atom.sizes for inner in size.atoms())

    @cached_property
    def vars(self) -> frozenset[Var]:
        atoms = list(self.atoms())
        direct = frozenset(a for a in atoms if isinstance(a, Var))
        return direct.union(*(a.value.vars for a in atoms if isinstance(a, Lookup)))

    @cached_property
    def example(self) -> int:
        """The value of a size at the problem's own shapes."""
        return sum(c * math.prod(map(example_of, monomial)) for monomial, c in self.terms)

    @property
    def largest(self) -> int:
        """The value of a size at the top of the range that the problem asked for."""
        return self.replace(lambda a: of(a.most) if isinstance(a, Sym) and a.most else None).example

    @property
    def fixed(self) -> int | None:
        """The value on the real hardware, if it is known now. In an emulator, a size may be smaller than this."""
        return self.replace(lambda a: of(a.example) if isinstance(a, Sym) and a.pinned else None).constant

    def stride(self, var: Var) -> Index | None:
        """Returns the step per unit of `var`, or None if the index is not linear in it."""
        if var not in self.vars:
            return ZERO
        steps = []
        for monomial, coefficient in self.terms:
            others = tuple(a for a in monomial if a != var)
            if len(monomial) - len(others) > 1 or any(_hides(a, var) for a in others):
                return None
            if len(others) < len(monomial):
                steps.append((others, coefficient))
        return from_terms(steps)

    def replace(self, change: Callable[[Atom], Index | None]) -> Index:
        """Rebuilds the index with atoms replaced wherever `change` gives one, simplifying on the way."""

        def visit(atom: Atom) -> Index | None:
            if isinstance(atom, Div):
                return atom.num.replace(change) // atom.den.replace(change)
            if isinstance(atom, Mod):
                return atom.num.replace(change) % atom.den.replace(change)
            if isinstance(atom, Max):
                return maximum(size.replace(change) for size in atom.sizes)
            return change(atom)

        if self.constant is not None:
            return self
        terms: list[tuple[Monomial, int]] = []
        is_changed = False
        for monomial, coefficient in self.terms:
            expanded: list[tuple[Monomial, int]] = [((), coefficient)]
            for atom in monomial:
                new = visit(atom)
                is_changed |= new is not None
                expanded = [(a + b, c * d) for a, c in expanded for b, d in (new.terms if new else [((atom,), 1)])]
            terms += expanded
        return _folded(from_terms(terms)) if is_changed else self

    def substitute(self, values: Mapping[Var, Index]) -> Index:
        return self.replace(lambda a: values.get(a) if isinstance(a, Var) else None)


def _hides(atom: Atom, var: Var) -> bool:
    return not isinstance(atom, Var | Sym) and var in of(atom).vars


def from_terms(terms: Iterable[tuple[Monomial, int]]) -> Index:
    merged: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        monomial = tuple(sorted(monomial, key=order_of)) if len(monomial) > 1 else monomial
        merged[monomial] = merged.get(monomial, 0) + coefficient
    if not any(m and c for m, c in merged.items()):
        return _constant(merged.get((), 0))
    keyed = [((not m, -abs(c), [order_of(a) for a in m], c), m, c) for m, c in merged.items() if c]
    keyed.sort(key=itemgetter(0))
    key = "+".join([_term_key(k[2], c) for k, _, c in keyed])
    return Index(tuple([(m, c) for _, m, c in keyed]), f"({key})", None)


def _term_key(atoms: list[tuple[int, str]], coefficient: int) -> str:
    return "*".join([str(coefficient), *[name for _, name in atoms]])


def of(value: Index | Atom | int) -> Index:
    if isinstance(value, Index):
        return value
    if isinstance(value, int):
        return _constant(value)
    return Index((((value,), 1),), f"(1*{order_of(value)[1]})", None)


@lru_cache(maxsize=4096, typed=True)
def _constant(value: int) -> Index:
    number = int(value)
    return Index((((), number),), f"({number})", number) if number else Index((), "()", 0)


ZERO, ONE = of(0), of(1)


def product(factors: Iterable[Index]) -> Index:
    return math.prod(factors, start=ONE)


def total(terms: Iterable[Index]) -> Index:
    """Adds indices, and folds `a // d * d + a % d` back into `a`, which is how a reshape cancels its inverse."""
    return _folded(from_terms(term for part in terms for term in part.terms))


def _folded(index: Index) -> Index:
    for monomial, coefficient in index.terms:
        for at, atom in enumerate(monomial):
            if isinstance(atom, Mod):
                scale = from_terms([(monomial[:at] + monomial[at + 1 :], coefficient)])
                partner = atom.num // atom.den * atom.den * scale
                if set(partner.terms) <= set(index.terms):
                    return total([index, -partner, -scale * of(atom), scale * atom.num])
    return index


def ceil_div(size: Index, step: int) -> Index:
    return (size + (step - 1)) // step


def greatest(sizes: Iterable[Index]) -> list[Index]:
    """Returns the sizes that no other one is provably as large as."""
    kept: list[tuple[Index, set[Atom]]] = []
    for size in sorted(set(sizes), key=lambda size: (-size.example, size.key)):
        own = set(size.atoms())
        if not any(own <= atoms and never_negative(other - size) for other, atoms in kept):
            kept.append((size, own))
    return [size for size, _ in kept]


def maximum(sizes: Iterable[Index]) -> Index:
    first, *others = greatest(sizes) or [ZERO]
    return of(Max((first, *others))) if others else first


def _bound(index: Index, upper: bool) -> Index:
    """Returns a lower or upper bound in terms of sizes alone."""

    def extreme(atom: Atom, high: bool) -> Index:
        if isinstance(atom, Var | Lookup):
            return atom.extent - 1 if high else ZERO
        if isinstance(atom, Sym | Max) or not any(isinstance(a, Var | Lookup) for a in of(atom).atoms()):
            return of(atom)
        if not high:
            return ZERO
        return atom.den - 1 if isinstance(atom, Mod) else _bound(atom.num, True) // atom.den

    parts = [(product([extreme(a, upper == (c > 0)) for a in m]), c) for m, c in index.terms]
    return from_terms([(m, c * d) for part, c in parts for m, d in part.terms])


def never_negative(index: Index) -> bool:
    """Returns whether `index >= 0` is provable for every value of the variables and sizes."""
    if index.constant is not None:
        return index.constant >= 0
    if all(coefficient > 0 for _, coefficient in index.terms):
        return True
    least = 0
    for monomial, coefficient in _bound(index, upper=False).terms:
        if monomial and coefficient < 0:
            return False
        least += coefficient if all(isinstance(a, Sym) for a in monomial) else 0
    return least >= 0


def below(index: Index, limit: Index) -> bool:
    """Returns whether `0 <= index < limit` is provable."""
    return never_negative(index) and never_negative(limit - 1 - index)


def _divide(num: Index, den: Index) -> tuple[Index, Index]:
    """Returns `whole, rest` with `num == whole * den + rest`, where `rest` is non-negative wherever `num` is."""
    if len(den.terms) != 1:
        return (ONE, ZERO) if num == den else (ZERO, num)
    ((factors, step),) = den.terms
    whole: list[tuple[Monomial, int]] = []
    rest: list[tuple[Monomial, int]] = []
    for monomial, coefficient in num.terms:
        left = list(monomial)
        if not monomial and not factors:
            whole.append(((), coefficient // step))
            rest.append(((), coefficient % step))
        elif coefficient % step == 0 and all(left.count(a) >= factors.count(a) for a in factors):
            for atom in factors:
                left.remove(atom)
            whole.append((tuple(left), coefficient // step))
        else:
            rest.append((monomial, coefficient))
    return (from_terms(whole), from_terms(rest)) if all(c >= 0 for _, c in rest) else (ZERO, num)


def _common_factor(num: Index, den: Index) -> tuple[Index, Index, Index, Index] | None:
    """Finds `g, high, low, den / g` such that `num == g * high + low` with `0 <= low < g`. g is not 1."""
    if len(den.terms) != 1:
        return None
    ((sizes, step),) = den.terms
    numbers = sorted({math.gcd(c, step) for m, c in num.terms if m} - {1}, reverse=True)
    symbols = [of(a) * n for a in dict.fromkeys(sizes) if isinstance(a, Sym) for n in (1, *numbers)]
    for factor in (*map(of, numbers), *symbols):
        high, low = _divide(num, factor)
        if high != ZERO and below(low, factor):
            return factor, high, low, _divide(den, factor)[0]
    return None


# `std::max` would need a header that is slow to compile.
_CPP_MAX = "[&] { int64_t _all[] = {%s}, _m = 0; for (auto _n : _all) if (_n > _m) _m = _n; return _m; }()"


def print_index(index: Index, name: Callable[[Sym | Var | Lookup], str] | None = None, divide: str = "//") -> str:
    """Prints an index as C++ or Python, which agree on precedence."""

    def operand(part: Index, alone: bool) -> str:
        text = print_index(part, name, divide)
        bare = len(part.terms) <= 1 and (not alone or " " not in text)
        return text if bare else f"({text})"

    def factor(atom: Atom, first: bool) -> str:
        if isinstance(atom, Div | Mod):
            text = f"{operand(atom.num, False)} {divide if isinstance(atom, Div) else '%'} {operand(atom.den, True)}"
            return text if first else f"({text})"
        if isinstance(atom, Max):
            sizes = ", ".join(print_index(size, name, divide) for size in atom.sizes)
            return f"max({sizes})" if divide == "//" else _CPP_MAX % sizes
        if name:
            return name(atom)
        assert not isinstance(atom, Lookup)
        return atom.name

    text = ""
    for monomial, c in sorted(index.terms, key=lambda term: term[1] < 0):
        factors = [factor(a, at == 0 and bool(text or c > 0)) for at, a in enumerate(monomial)]
        term = " * ".join(factors + ([str(abs(c))] if abs(c) != 1 or not factors else []))
        text += (f" + {term}" if c > 0 else f" - {term}") if text else (term if c > 0 else f"-{term}")
    return text or "0"
