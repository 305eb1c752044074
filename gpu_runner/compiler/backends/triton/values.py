"""Prints expressions as Triton. Row variables have shape [rows, 1], and column variables [1, columns]."""

import math
from collections.abc import Iterable

from gpu_runner.compiler.backends.scopes import Code, Emitter, Scope, infix, shortest
from gpu_runner.compiler.ir.expr import FLOAT8, HALVES, NARROW_INTEGERS, Expr, all_hold
from gpu_runner.compiler.ir.index import ONE, ZERO, Div, Index, Lookup, Mod, Sym, Var, from_terms, of, print_index
from gpu_runner.compiler.ir.nest import Nest, Store

TYPES = {"f32": "tl.float32", "i32": "tl.int32", "i64": "tl.int64", "bool": "tl.int1"}
UNARY = 13
OPERATORS = {
    "mul": ("*", 12), "div": ("/", 12), "quot": ("//", 12), "add": ("+", 11), "sub": ("-", 11),
    "and": ("&", 9), "xor": ("^", 8), "or": ("|", 7), "shr": (">>", 10),
    "lt": ("<", 5), "le": ("<=", 5), "gt": (">", 5), "ge": (">=", 5), "eq": ("==", 5), "ne": ("!=", 5),
}  # fmt: skip
FUNCTIONS = {
    **{op: f"tl.{op}" for op in ("abs", "exp", "log", "erf", "rsqrt", "floor", "ceil", "fma")},
    **{op: f"libdevice.{op}" for op in ("expm1", "log1p", "tanh", "sin", "cos", "pow", "trunc", "rint", "fmod")},
    **{op: f"libdevice.{op}" for op in ("exp2", "log2", "log10", "tan", "atan", "sinh", "cosh", "erfc")},
    **{op: f"libdevice.{op}" for op in ("asin", "acos", "atan2", "asinh", "acosh", "atanh")},
    **{op: f"libdevice.{op}" for op in ("hypot", "erfinv", "lgamma", "copysign")},
    "sqrt": "tl.sqrt_rn",
}


class TritonValues(Emitter):
    def __init__(self, nest: Nest) -> None:
        super().__init__(nest)
        self.masks: dict[Var, str] = {}
        """The mask that says where each variable in scope is in range; empty if it always is."""
        self.flattened: dict[Var, Index] = {}
        """Each variable in terms of the flat row or column that it was taken from."""
        self.var_names: dict[Var, str] = {}
        self.peeled: dict[Var, tuple[Index, Index]] = {}
        """In the body of a peeled row: the row's start, and `start + var` in a form that is plainly aligned."""

    def eviction(self, load: Expr) -> str:
        """Returns the load's eviction policy, or nothing for the default."""
        return ""

    def stored_as(self, dtype: str, value: str) -> str:
        """A store converts its value, and that is right for every dtype but this one."""
        return f"_to_e5m2({value})" if dtype == "float8_e5m2" else value

    def assignment(self, name: str, node: Expr, text: str) -> str:
        return f"{name} = {text}"

    def begin(self, variables: Iterable[Var], is_kernel: bool = True) -> None:
        """Starts the body of a kernel whose programs each cover a tile of these variables."""
        self.scopes = [Scope(frozenset(variables))]
        for symbol in (symbol for symbol in self.nest.symbols if not symbol.pinned):
            self.line(f"{symbol.name} = tl.cast({symbol.name}, INDEX)")
        if is_kernel:
            self.line("program = tl.program_id(0).to(INDEX)")

    def store(self, store: Store, value: str, variables: frozenset[Var], options: str = "") -> None:
        if mask := self.mask(variables):
            options = f", mask={mask}{options}"
        value = self.stored_as(store.buffer.dtype, value)
        self.line(f"tl.store({self.pointer(store.buffer.name, store.offset)}, {value}{options})")

    def index(self, index: Index) -> str:
        def name(atom: Sym | Var | Lookup) -> str:
            if isinstance(atom, Lookup):
                return self.value(atom.value).text
            return self.var_names.get(atom, atom.name) if isinstance(atom, Var) else atom.name

        for var, (start, aligned) in self.peeled.items():
            if index.stride(var) == ONE and set(start.terms) <= set(index.terms):
                index = index - start - of(var) + aligned
        # In terms of the flat variables, the compiler can see that a whole tile is contiguous.
        flat = index.substitute(self.flattened)
        return print_index(index if any(isinstance(a, Div | Mod) for a in flat.atoms()) else flat, name)

    def pointer(self, name: str, offset: Index) -> str:
        text = self.index(offset)
        if not offset.vars and not any(isinstance(atom, Lookup) for atom in offset.atoms()):  # That is a block already.
            return f"{name} + tl.full([1, 1], {text}, INDEX)"
        return f"{name} + {text}" if text.isidentifier() else f"{name} + ({text})"

    def mask(self, variables: frozenset[Var], guard: Expr | None = None) -> str:
        parts = sorted({self.masks[v] for v in variables} - {""}, reverse=True)
        if guard and guard.attr is not True:
            parts.append(self.tensor(guard).within(9))
        return " & ".join(parts)

    def tensor(self, node: Expr) -> Code:
        """Prints a value as a tensor, even if it is a constant."""
        code = self.value(node)
        if node.op == "const" and not code.text.startswith("tl."):
            return Code(f"tl.full([1, 1], {code.text}, {TYPES[node.kind]})")
        return code

    def print_expr(self, node: Expr) -> Code:
        match node.op, node.args:
            case "const", _:
                return _constant(node)
            case "position", _:
                return Code(f"tl.cast({self.index(node.indices[0])}, {TYPES[node.kind]})")
            case "holds", _:
                return self._holds(node.indices[0])
            case "load", _:
                return self._load(node)
            case "bounds_check", _:
                return self._bounds_check(node)
            case "where", (condition, *branches):
                yes, no = self._pair(*branches)
                return Code(f"tl.where({self.value(condition).text}, {yes.text}, {no.text})")
            case "cast", (x,):
                return Code(f"{self.tensor(x).within(UNARY + 1)}.to({TYPES[node.kind]})")
            case "to_float8_e5m2", (x,):
                return Code(f"_to_e5m2({self.tensor(x).text}).to(tl.float32)")
            case op, (x,) if op.startswith("to_"):
                narrow = "float8e4nv" if op == "to_float8_e4m3fn" else op[3:]
                return Code(f"{self.tensor(x).within(UNARY + 1)}.to(tl.{narrow}).to({TYPES[node.kind]})")
            case "bits" | "from_bits", (x,):
                return Code(f"{self.tensor(x).within(UNARY + 1)}.to({TYPES[node.kind]}, bitcast=True)")
            case "high", (x,):
                return Code(f"({self.tensor(x).within(11)} >> 32).to(tl.int32)")
            case "low", (x,):
                return Code(f"{self.tensor(x).within(UNARY + 1)}.to(tl.int32)")
            case "ndtr", (x,):
                return Code(f"0.5 + 0.5 * tl.erf({self.tensor(x).within(12)} * 0.70710678)", 11)
            case "div", (a, b) if node.attr == "exact":
                return Code(f"tl.div_rn({self.tensor(a).text}, {self.tensor(b).text})")
            case "neg", (x,) if node.kind == "f32":
                # Older Tritons negate by subtracting from zero, which makes +0.0 of +0.0.
                return infix(self.tensor(x), "*", Code("-1.0"), 12)
            case "neg" | "not", (x,):
                return Code(("-" if node.op == "neg" else "~") + self.tensor(x).within(UNARY + 1), UNARY)
            case "max" | "min", (a, b):
                left, right = self._pair(a, b)
                return Code(f"{'_' if node.kind == 'f32' else 'tl.'}{node.op}imum({left.text}, {right.text})")
            case op, (a, b) if op in OPERATORS:
                operator, precedence = OPERATORS[op]
                left, right = self._pair(a, b)
                # Python would chain `a < b == c`.
                return infix(Code(left.within(6)) if precedence == 5 else left, operator, right, precedence)
        return Code(f"{FUNCTIONS[node.op]}({', '.join(self.tensor(a).text for a in node.args)})")

    def _holds(self, index: Index) -> Code:
        """Compares the rising side with the rest. In that form the compiler sees that neighbours share a result."""
        rising = from_terms(term for term in index.terms if any(of(atom).vars for atom in term[0]))
        if rising == ZERO:
            return Code(f"tl.cast({self.index(index)}, INDEX) >= 0", 5)
        if any(coefficient == -1 for _, coefficient in rising.terms):
            return Code(f"{self.index(-rising)} < {self.index(index - rising + 1)}", 5)
        return Code(f"{self.index(rising)} >= {self.index(rising - index)}", 5)

    def _pair(self, a: Expr, b: Expr) -> tuple[Code, Code]:
        """Prints two operands with at least one as a tensor, so that Triton and not Python decides the type."""
        if a.kind == "bool":
            return self.tensor(a), self.tensor(b)
        return self.tensor(a) if b.op == "const" else self.value(a), self.value(b)

    def _load(self, node: Expr) -> Code:
        mask = self.mask(node.vars, all_hold(node.indices[1:]))
        dtype = node.attr.dtype
        options = f", mask={mask}, other={0.0 if dtype in FLOAT8 else 0}" if mask else ""
        if policy := self.eviction(node):
            options += f', eviction_policy="{policy}"'
        text = f"tl.load({self.pointer(node.attr.name, node.indices[0])}{options})"
        return Code(f"{text}.to({TYPES[node.kind]})" if dtype in (*HALVES, *FLOAT8, *NARROW_INTEGERS) else text)

    def _bounds_check(self, node: Expr) -> Code:
        home, index, inside = self._home(node), self.tensor(node.args[0]).text, self.fresh("t")
        wanted = self.mask(node.vars, all_hold(node.indices[1:]))
        if not index.isidentifier():
            home.lines.append(f"{(name := self.fresh('t'))} = {index}")
            index = name
        home.lines.append(f"{inside} = ({index} >= 0) & ({index} < {self.index(node.indices[0])})")
        home.lines.append(f'tl.device_assert({inside}{f" | ~({wanted})" if wanted else ""}, "index out of range")')
        return Code(f"tl.where({inside}, {index}, 0).to(INDEX)")


def _constant(node: Expr) -> Code:
    if node.kind == "f32" and not math.isfinite(node.attr):
        return Code(f'float("{node.attr}")')
    # Triton reads a literal below the smallest normal float32 as a float64.
    if node.kind == "f32" and 0 < abs(node.attr) < 2**-126:
        return Code(f"tl.full([1, 1], {node.attr!r}, tl.float32)")
    # Older Tritons take any literal that equals zero for +0.0.
    if node.kind == "f32" and node.attr == 0 and math.copysign(1, node.attr) < 0:
        return Code("tl.full([1, 1], -(2**31), tl.int32).to(tl.float32, bitcast=True)")
    text = shortest(node.attr) if node.kind == "f32" else str(node.attr)
    return Code(text, UNARY) if text.startswith("-") else Code(text)
