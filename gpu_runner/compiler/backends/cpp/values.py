"""Prints expressions as C++. A value that depends on the vectorised variable is a vector, and any other a scalar."""

import math

from gpu_runner.compiler.backends.cpp.access import stretch_of
from gpu_runner.compiler.backends.scopes import ATOM, Code, Emitter, infix, shortest
from gpu_runner.compiler.ir.expr import Buffer, Expr, all_hold, as_index, load, position
from gpu_runner.compiler.ir.index import ONE, Index, Lookup, Sym, Var, below, of, print_index
from gpu_runner.compiler.ir.nest import Nest

SCALAR = {"f32": "float", "i32": "int32_t", "i64": "int64_t", "bool": "bool"}
VECTOR = {"f32": "vf", "i32": "vi", "i64": "vl", "bool": "vi"}
STORED = {
    "float32": "float",
    "bfloat16": "bf16",
    "float16": "f16",
    "int32": "int32_t",
    "int64": "int64_t",
    "bool": "flag",
    "int16": "i16",
    "int8": "i8",
    "uint8": "u8",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
}
UNARY, TERNARY = 14, 2
OPERATORS = {
    "mul": ("*", 12), "div": ("/", 12), "quot": ("/", 12), "add": ("+", 11), "sub": ("-", 11),
    "lt": ("<", 8), "le": ("<=", 8), "gt": (">", 8), "ge": (">=", 8), "eq": ("==", 8), "ne": ("!=", 8),
    "and": ("&", 5), "or": ("|", 5), "xor": ("^", 5), "shr": (">>", 10),
}  # fmt: skip
ROUNDINGS = {f"to_{dtype}": f"Format<{name}>::round" for dtype, name in STORED.items()}


class CppValues(Emitter):
    def __init__(self, nest: Nest) -> None:
        super().__init__(nest)
        self.lane_var: Var | None = None
        self.edges: set[Index] = set()
        """Conditions that hold in the inner part of the loop being written."""

    def varies(self, node: Expr | Index) -> bool:
        return self.lane_var in node.vars

    def assignment(self, name: str, node: Expr, text: str) -> str:
        kind = "i32" if self._is_short_place(node) else node.kind
        return f"const {(VECTOR if self.varies(node) else SCALAR)[kind]} {name} = {text};"

    def _is_short_place(self, node: Expr) -> bool:
        """Returns whether a vector of checked indices is only used to look things up, and fits in 32 bits."""
        if node.op != "bounds_check" or not self.varies(node) or (node.indices[0].constant or 2**31) >= 2**31:
            return False
        return not any(node in e.args for e in self.nest.nodes) and all(s.value is not node for s in self.nest.stores)

    def vector(self, node: Expr) -> str:
        text = self.value(node).text
        return text if self.varies(node) else f"splat({text})"

    def index(self, index: Index, per_lane: bool = False) -> str:
        def name(atom: Sym | Var | Lookup) -> str:
            if isinstance(atom, Lookup):
                if self.varies(place := atom.value) and place.op == "cast" and place.args[0].kind == "i32":
                    return f"int64_t({self.value(place.args[0]).within(ATOM)}[lane])"
                is_uniform = place.op == "bounds_check" and not self.varies(place.args[0])  # Only its guard varies.
                text = self.value(place).text + ("" if not self.varies(place) else "[0]" if is_uniform else "[lane]")
                return f"int64_t({text})" if self._is_short_place(place) else text
            return f"({atom.name} + lane)" if per_lane and atom == self.lane_var else atom.name

        return print_index(index, name, "/")

    def address(self, base: str, offset: Index) -> str:
        text = self.index(offset)
        return base if text == "0" else f"{base} + {text}" if not text.startswith("-") else f"{base} + ({text})"

    def step(self, offset: Index) -> str | None:
        """Returns the stride argument of a load or store: empty if contiguous, and None if it needs a gather."""
        assert self.lane_var
        step = offset.stride(self.lane_var)
        return None if step is None else "" if step == ONE else f", {self.index(step)}"

    def print_expr(self, node: Expr) -> Code:
        if node.op in OPERATORS:
            return self._operator(node)
        special = {
            "const": _constant,
            "load": self._load,
            "pick": self._pick,
            "position": self._position,
            "holds": self._holds,
            "bounds_check": self._bounds_check,
            "where": self._where,
            "cast": self._cast,
            "neg": self._prefix,
            "not": self._prefix,
            "max": self._extreme,
            "min": self._extreme,
        }
        return special.get(node.op, self._function)(node)

    def _operator(self, node: Expr) -> Code:
        operator, precedence = OPERATORS[node.op]
        if node.kind == "bool" and self.varies(node) and node.args[0].kind == "i64":
            return Code(f"Longs::{node.op}({', '.join(map(self._narrowest, node.args))})")
        masks = self.varies(node) and node.args[0].kind == "bool"
        left, right = (Code(self.vector(a)) if masks and not self.varies(a) else self.value(a) for a in node.args)
        if precedence < 11:  # Nobody remembers how these bind, so bracket all but arithmetic.
            left, right = Code(left.within(11)), Code(right.within(11))
        code = infix(left, operator, right, precedence)
        return Code(f"bool({code.text})") if node.args[0].kind == "bool" and not self.varies(node) else code

    def _narrowest(self, node: Expr) -> str:
        """Prints 64-bit lanes as a scalar or as 32-bit lanes, where that is what they are made from."""
        if self.varies(node) and node.op == "position" and below(node.indices[0] + 2**30, of(2**31)):
            return self._position(position(node.indices[0], "i32")).text
        is_widened = node.op == "cast" and self.varies(node) and node.args[0].kind == "i32"
        return self.value(node.args[0] if is_widened else node).text

    def _prefix(self, node: Expr) -> Code:
        operator = "-" if node.op == "neg" else "!" if node.kind == "bool" and not self.varies(node) else "~"
        return Code(operator + self.value(node.args[0]).within(UNARY + 1), UNARY)

    def _function(self, node: Expr) -> Code:
        name = ROUNDINGS.get(node.op, f"v{node.op}_{node.attr}" if node.attr else f"v{node.op}")
        return Code(f"{name}({', '.join(map(self.vector, node.args))})" + ("" if self.varies(node) else "[0]"))

    def _like(self, node: Expr, operand: Expr) -> str:
        return self.vector(operand) if self.varies(node) else self.value(operand).text

    def _extreme(self, node: Expr) -> Code:
        a, b = node.args
        limit = node.kind != "f32" or (b.op == "const" and not math.isnan(b.attr))
        name = {"max": "at_least", "min": "at_most"}[node.op] if limit else f"{node.op}imum"
        return Code(f"{name}({self._like(node, a)}, {self._like(node, b)})")

    def _where(self, node: Expr) -> Code:
        condition, yes, no = self.value(node.args[0]), *(self._like(node, a) for a in node.args[1:])
        if self.varies(node.args[0]):
            return Code(f"select({condition.text}, {yes}, {no})")
        return Code(f"{condition.within(TERNARY + 1)} ? {yes} : {no}", TERNARY)

    def _cast(self, node: Expr) -> Code:
        value = self.value(node.args[0])
        if not self.varies(node):
            return Code(f"{SCALAR[node.kind]}({value.text})")
        text = f"{value.within(UNARY)} & 1" if node.args[0].kind == "bool" else value.text
        return Code(f"convert<{VECTOR[node.kind]}>({text})")

    def _small_step(self, index: Index) -> int | None:
        step = index.stride(self.lane_var) if self.lane_var else None
        return step.constant if step and step.constant and abs(step.constant) < 2**24 else None

    def _position(self, node: Expr) -> Code:
        (index,) = node.indices
        if not self.varies(node):
            return Code(f"{SCALAR[node.kind]}({self.index(index)})")
        step = self._small_step(index)
        if step and below(index + 2**30, of(2**31)):
            text = f"iota(){'' if step == 1 else f' * {step}'} + int32_t({self.index(index)})"
            return Code(text, 11) if node.kind == "i32" else Code(f"convert<{VECTOR[node.kind]}>({text})")
        return self._each(node, self.index(index, per_lane=True))

    def _holds(self, node: Expr) -> Code:
        (index,) = node.indices
        if not self.varies(node):
            return Code(f"{self.index(index)} >= 0", 8)
        if step := self._small_step(index):
            lanes = ", lanes" if index in self.edges else ""
            return Code(f"non_negative({self.index(index)}, {step}{lanes})")
        return self._each(node, f"-({self.index(index, per_lane=True)} >= 0)")

    def _each(self, node: Expr, text: str) -> Code:
        return Code(f"each<{VECTOR[node.kind]}>([&](int lane) {{ return {text}; }})")

    def _bounds_check(self, node: Expr) -> Code:
        extent, guard = self.index(node.indices[0]), all_hold(node.indices[1:])
        if not self.varies(node):
            return Code(f"check_bounds({self.value(node.args[0]).text}, {extent}, {self.value(guard).text}, failed)")
        if self._is_short_place(node):
            return Code(f"check_bounds({self.vector(node.args[0])}, {extent}, {self.vector(guard)}, lanes, failed)")
        wanted = "lane < lanes" + ("" if guard.op == "const" else f" && ({self.vector(guard)})[lane]")
        wanted = "false" if guard.attr is False else wanted
        return self._each(node, f"check_bounds(({self.vector(node.args[0])})[lane], {extent}, {wanted}, failed)")

    def _pick(self, node: Expr) -> Code:
        keys = Buffer(self.value(node.args[0]).text, "int64", (as_index(node.args[0].args[2]),), (ONE,))
        return self._load(load(keys, node.indices[0]))

    def _load_near(self, name: str, offset: Index) -> Code | None:
        """Prints a load along a row at computed 32-bit positions, which in resampling lie close together."""
        for atom in offset.atoms():
            if isinstance(atom, Lookup) and atom.value.op == "cast" and atom.value.args[0].kind == "i32":
                row, extent = offset - of(atom), self.index(atom.extent)
                if not self.varies(row):
                    places = self.vector(atom.value.args[0])
                    return Code(f"load_near({self.address(name, row)}, {extent}, {places}, lanes)")
        return None

    def _unless_linear(self, node: Expr, gather: str) -> Code:
        """Prints a plain load for the vectors in which no remainder of the offset wraps round."""
        assert self.lane_var
        if not (stretch := stretch_of(node, self.lane_var)):
            return Code(gather)
        is_linear = " && ".join(f"{self.index(length)} >= W" for length in stretch.lengths)
        plain = f"load({self.address(node.attr.name, node.indices[0])}, lanes, {self.index(stretch.step)})"
        return Code(f"{is_linear} ? {plain} : {gather}", TERNARY)

    def _load(self, node: Expr) -> Code:
        offset, guard, name = node.indices[0], all_hold(node.indices[1:]), node.attr.name
        if not self.varies(node):
            plain = node.attr.dtype in ("float32", "int32", "int64", "bool")
            text = f"{name}[{self.index(offset)}]" if plain else f"load_one({self.address(name, offset)})"
            text = f"bool({text})" if node.kind == "bool" else text
        elif guard.attr is True and (near := self._load_near(name, offset)):
            return near
        elif (step := self.step(offset)) is None:
            mask = f", {self.vector(guard)}" if guard.attr is not True else ""
            text = f"gather({name}, [&](int lane) {{ return {self.index(offset, per_lane=True)}; }}, lanes{mask})"
            return self._unless_linear(node, text)
        elif self.varies(guard):
            return Code(f"load_if({self.value(guard).text}, {self.address(name, offset)}, lanes{step})")
        else:
            text = f"load({self.address(name, offset)}, lanes{step})"
        if guard.attr is True:
            return Code(text)
        zero = (VECTOR if self.varies(node) else SCALAR)[node.kind] + "{}"
        return Code(f"{self.value(guard).within(TERNARY + 1)} ? {text} : {zero}", TERNARY)


def _constant(node: Expr) -> Code:
    value = node.attr
    if node.kind == "bool":
        return Code(str(value).lower())
    if math.isnan(value):
        return Code('__builtin_nanf("")')
    if node.kind == "f32":
        text = repr(value) if math.isinf(value) else shortest(value) + "f"
    elif not -(limit := 2 ** (int(node.kind[1:]) - 1)) < value < limit - 1:
        text = f"INT{node.kind[1:]}_{'MAX' if value > 0 else 'MIN'}"
    else:
        text = str(value) if node.kind == "i32" else f"int64_t({value})"
    return Code(text, UNARY) if text.startswith("-") else Code(text)
