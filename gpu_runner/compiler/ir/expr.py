"""The scalar half of the IR: a graph of pure expressions in which equal expressions are the same object."""

from __future__ import annotations

import itertools
import math
import struct
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from gpu_runner.compiler.ir.index import Atom, Index, Lookup, Var, below, never_negative, of, product

Kind = Literal["bool", "i32", "i64", "f32"]
KINDS: dict[str, Kind] = {
    "float32": "f32", "bfloat16": "f32", "float16": "f32", "int64": "i64", "int32": "i32", "bool": "bool",
    "int16": "i32", "int8": "i32", "uint8": "i32", "float8_e4m3fn": "f32", "float8_e5m2": "f32",
}  # fmt: skip
"""The dtypes that can be loaded and stored, and what each is computed in."""
BYTES = {
    "float32": 4, "bfloat16": 2, "float16": 2, "int64": 8, "int32": 4, "bool": 1,
    "int16": 2, "int8": 1, "uint8": 1, "float8_e4m3fn": 1, "float8_e5m2": 1,
}  # fmt: skip
NARROW_INTEGERS = ("int16", "int8", "uint8")
HALVES = ("bfloat16", "float16")
FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
FLOAT_MAX = 3.4028234663852886e38

COSTLY = frozenset(
    {"exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "tanh", "erf", "ndtr", "sin", "cos", "pow", "fmod"}
    | {"tan", "atan", "sinh", "cosh", "erfc", "asin", "acos", "atan2", "asinh", "acosh", "atanh"}
    | {"hypot", "erfinv", "lgamma"}
)


@dataclass(frozen=True, eq=False)
class Buffer:
    name: str
    dtype: str
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]

    @cached_property
    def span(self) -> Index:
        """The number of elements from its first to its last, gaps included."""
        return sum(((n - 1) * s for n, s in zip(self.shape, self.strides, strict=True)), of(1))

    @property
    def example_bytes(self) -> int:
        return product(self.shape).example * BYTES[self.dtype]


def _operator(op: str, reflected: bool = False) -> Callable[[Expr, Operand], Expr]:
    return lambda self, other: apply(op, other, self) if reflected else apply(op, self, other)


@dataclass(frozen=True, eq=False)
class Expr:
    """One value. Besides the arithmetic operators, `op` is one of:

    const      `attr` is the number.
    position   `indices[0]` as an integer.
    holds      whether `indices[0] >= 0`.
    load       `attr[indices[0]]`. Memory is touched only where all of `indices[1:]` are >= 0.
    bounds_check
               `args[0]` if it is in `range(indices[0])`; else 0, and an error where `indices[1:]` are >= 0.
    quot       a quotient of integers, rounded towards zero.
    div        `attr` is `exact` if the quotient must be correctly rounded, which a GPU's quick division is not.
    exp        `attr` may allow a cheaper form: `small` if the operand is below 40, `large` if underflow cannot matter.
    reduce     `args[0]` over the variables `over`; `attr` is sum, prod, max, min, safe_max (a max that may
               skip NaN and is never -inf) or safe_min. Until fusion is settled, `origin` and `indices` say
               which element of which tensor it is. Four more reductions have several accumulators:
               exp_sum  the sum of `exp(args[0] - args[1])`, in the same loop that finds `args[1]`;
               spread   the sum of `((args[0] - args[1]) * args[2]) ** 2`, likewise;
               arg      the first `args[2]` at which `args[0]` is `args[1]`, its max or min, likewise;
               top      the `args[2]` largest keys in order. `args[0]` and `args[1]` are a key's high and low halves.
    pick       the key at rank `indices[0]` of `args[0]`, which is a `top`.
    high, low  the halves of a key.
    bits, from_bits
               a float32's bits as an int32, and back.
    """

    op: str
    kind: Kind
    args: tuple[Expr, ...]
    indices: tuple[Index, ...]
    attr: Any
    over: tuple[Var, ...]
    origin: Any
    serial: int = field(default_factory=itertools.count().__next__)

    @cached_property
    def children(self) -> tuple[Expr, ...]:
        return (*self.args, *(a.value for i in self.indices for a in i.atoms() if isinstance(a, Lookup)))

    @cached_property
    def vars(self) -> frozenset[Var]:
        """The loop variables that the value depends on."""
        return frozenset().union(*(a.vars for a in self.args), *(i.vars for i in self.indices)) - set(self.over)

    @property
    def conditions(self) -> tuple[Index, ...]:
        """The indices that it compares with zero."""
        if self.op == "load":
            return self.indices[1:]
        return self.indices if self.op == "holds" else ()

    @cached_property
    def fits(self) -> frozenset[str]:
        """The dtypes that are known to hold the value as it is, so that rounding to them can be left out."""
        if self.op == "load":
            return frozenset([self.attr.dtype])
        if self.op.startswith("to_"):
            return frozenset([self.op.removeprefix("to_")])
        if self.op == "const" and self.kind == "f32" and (self.attr in (0, 1, -1) or not math.isfinite(self.attr)):
            return frozenset(HALVES)
        if self.op in ("where", "max", "min", "neg", "abs") and self.kind == "f32":
            return frozenset(HALVES).intersection(*(a.fits for a in self.args if a.kind == "f32"))
        return frozenset()

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __lt__, __gt__ = _operator("lt"), _operator("gt")
    __and__, __or__ = _operator("and"), _operator("or")

    def __neg__(self) -> Expr:
        return apply("neg", self)


Operand = Expr | float
_interned: weakref.WeakValueDictionary[object, Expr] = weakref.WeakValueDictionary()


def make(
    op: str,
    kind: Kind,
    args: tuple[Expr, ...] = (),
    indices: tuple[Index, ...] = (),
    attr: Any = None,
    over: tuple[Var, ...] = (),
    origin: Any = None,
) -> Expr:
    """Builds an expression. It simplifies, and returns the existing object if an equal one is alive."""
    if op == "holds" and (never_negative(indices[0]) or never_negative(-indices[0] - 1)):
        return const(never_negative(indices[0]), "bool")
    if op == "position" and indices[0].constant is not None:
        return const(indices[0].constant, kind)
    if op in ("load", "bounds_check"):
        always_safe = op == "load" and below(indices[0], attr.span)
        guards = () if always_safe else dict.fromkeys(g for g in indices[1:] if not never_negative(g))
        indices = (indices[0], *guards)
    if simpler := _simplify(op, kind, args):
        return simpler
    # repr tells -0.0 from 0.0 and makes NaN equal to itself.
    key = (op, kind, args, indices, repr(attr) if op == "const" else attr, over, origin)
    node = _interned.get(key)
    if node is None:
        node = _interned[key] = Expr(op, kind, args, indices, attr, over, origin)
        _ = node.vars, node.fits  # Cached bottom-up, so that no later query recurses.
    return node


def _simplify(op: str, kind: Kind, args: tuple[Expr, ...]) -> Expr | None:
    values = [a.attr if a.op == "const" else None for a in args]
    match op, values:
        case "where", [bool(condition), _, _]:
            return args[1] if condition else args[2]
        case "cast", [value] if value is not None and math.isfinite(value):
            return const(value, kind)
        case "neg", [value] if value is not None:
            return const(-value, kind)
        case "mul" | "div", [_, 1]:
            return args[0]
        case "mul", [1, _]:
            return args[1]
        # Adding +0.0 turns -0.0 into +0.0, so the float that changes nothing is -0.0.
        case "add", [_, 0] if kind != "f32" or math.copysign(1, args[1].attr) < 0:
            return args[0]
        case "add", [0, _] if kind != "f32" or math.copysign(1, args[0].attr) < 0:
            return args[1]
        case "sub", [_, 0] if math.copysign(1, args[1].attr) > 0:
            return args[0]
        case "div", [_, float(value)] if abs(math.frexp(value)[0]) == 0.5 and 1e-30 < abs(value) < 1e30:
            return args[0] * (1 / value)
        # This is cheaper, and GCC 12 gets the extreme of two booleans wrong when it vectorises a scalar loop.
        case "max" | "min", _ if all(a.op == "cast" and a.args[0].kind == "bool" for a in args):
            return cast(apply("or" if op == "max" else "and", *(a.args[0] for a in args)), kind)
        case "and", [bool(flag), _]:
            return args[1] if flag else args[0]
        case "and", [_, bool(flag)]:
            return args[0] if flag else args[1]
    return None


def const(value: float, kind: Kind) -> Expr:
    if kind == "f32":
        single = value * math.inf if abs(value) > FLOAT_MAX * (1 + 2**-25) else float(value)
        return make("const", kind, attr=struct.unpack("f", struct.pack("f", single))[0])
    half = 2 ** (31 if kind == "i32" else 63)
    return make("const", kind, attr=bool(value) if kind == "bool" else (int(value) + half) % (2 * half) - half)


def apply(op: str, *operands: Operand) -> Expr:
    """Applies an operator to values of one kind. Python numbers take the kind of the other operands."""
    kind = next(x.kind for x in operands if isinstance(x, Expr))
    args = tuple(x if isinstance(x, Expr) else const(x, kind) for x in operands)
    assert all(a.kind == kind for a in args), f"{op} on mixed kinds"
    return make(op, "bool" if op in ("lt", "le", "gt", "ge", "eq", "ne") else kind, args)


def exp(value: Expr, form: Literal["small", "large"] | None = None) -> Expr:
    return make("exp", "f32", (value,), attr=form)


def exact_quotient(a: Expr, b: Expr) -> Expr:
    return make("div", "f32", (a, b), attr="exact")


def where(condition: Expr, yes: Operand, no: Operand) -> Expr:
    kind: Kind = next((x.kind for x in (yes, no) if isinstance(x, Expr)), "f32")
    return make("where", kind, (condition, *(x if isinstance(x, Expr) else const(x, kind) for x in (yes, no))))


def cast(value: Expr, kind: Kind) -> Expr:
    if value.kind == kind:
        return value
    if value.op == "position" and kind != "bool" and value.kind == "i64":
        return position(value.indices[0], kind)
    return apply("ne", value, 0) if kind == "bool" else make("cast", kind, (value,))


def rounded(value: Expr, dtype: str) -> Expr:
    """Rounds a value as storing it in `dtype` would, without changing the kind that it is computed in."""
    if dtype in (*HALVES, *FLOAT8, *NARROW_INTEGERS) and dtype not in value.fits:
        return apply(f"to_{dtype}", value)
    return value


def position(index: Index, kind: Kind = "i64") -> Expr:
    return make("position", kind, indices=(index,))


def as_index(value: Expr) -> Index:
    """Undoes `position`."""
    return of(value.attr) if value.op == "const" else value.indices[0]


def load(buffer: Buffer, offset: Index) -> Expr:
    return make("load", KINDS[buffer.dtype], indices=(offset,), attr=buffer)


def all_hold(conditions: Iterable[Index]) -> Expr:
    result = const(True, "bool")
    for condition in conditions:
        result &= make("holds", "bool", indices=(condition,))
    return result


def walk(roots: Iterable[Expr], enter: Callable[[Expr], bool] = lambda _: True) -> list[Expr]:
    """Lists every expression under `roots`, operands first. Those that `enter` refuses are listed but not opened."""
    order: list[Expr] = []
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, finished = stack.pop()
        if finished:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack.extend((child, False) for child in reversed(node.children) if enter(node))
    return order


def rewrite(
    roots: Iterable[Expr],
    values: Mapping[Var, Index] | None = None,
    edit: Callable[[Expr, tuple[Index, ...]], dict[str, Any]] = lambda *_: {},
    enter: Callable[[Expr], bool] = lambda _: True,
    swap: Callable[[Expr], Expr] = lambda node: node,
) -> list[Expr]:
    """Rebuilds expressions with variables replaced by `values`. `edit` gets a node and its new indices, and returns the
    fields to change. `swap` gets each rebuilt node, and returns what takes its place."""
    roots, values = list(roots), values or {}
    new: dict[Expr, Expr] = {}

    def change(atom: Atom) -> Index | None:
        if isinstance(atom, Lookup):
            return of(Lookup(new[atom.value], atom.extent))
        return values.get(atom) if isinstance(atom, Var) else None

    for node in walk(roots, enter):
        if not enter(node):
            new[node] = node
            continue
        indices = tuple(i.replace(change) for i in node.indices)
        fields = {"indices": indices, "origin": node.origin} | edit(node, indices)
        over = tuple(a for v in node.over for a in values.get(v, of(v)).atoms() if isinstance(a, Var))
        args = tuple(new[a] for a in node.args)
        new[node] = swap(make(node.op, node.kind, args, fields["indices"], node.attr, over, fields["origin"]))
    return [new[root] for root in roots]


def replace_loads(roots: list[Expr], buffer: Buffer, value: Expr) -> list[Expr]:
    """Rebuilds expressions with `value` for each load from the buffer."""
    return rewrite(roots, swap=lambda node: value if node.op == "load" and node.attr is buffer else node)


def only_where(conditions: Iterable[Index], value: Expr) -> Expr:
    """Masks the loads in `value`, which is then arbitrary wherever a condition is below 0.

    Reductions are left alone: fusion inlines one only where its position is in range regardless.
    """
    guards = tuple(c for c in conditions if not never_negative(c))
    if not guards:
        return value
    return rewrite(
        [value],
        edit=lambda e, indices: {"indices": indices + guards} if e.op in ("load", "bounds_check") else {},
        enter=lambda e: e.op != "reduce",
    )[0]


def guarded(conditions: list[Index], value: Callable[[], Expr], otherwise: Expr) -> Expr:
    """Returns `value()` where every condition is >= 0, and `otherwise` elsewhere."""
    inside = all_hold(conditions)
    return otherwise if inside.attr is False else where(inside, only_where(conditions, value()), otherwise)


def identity(reduction: str, kind: Kind) -> Expr:
    largest = {"f32": math.inf, "i32": 2**31 - 1, "i64": 2**63 - 1}[kind]
    values = {
        "sum": 0, "prod": 1, "min": largest, "max": -largest - 1,
        "safe_max": -FLOAT_MAX, "safe_min": FLOAT_MAX, "logaddexp": -math.inf,
    }  # fmt: skip
    return const(values[reduction], kind)
