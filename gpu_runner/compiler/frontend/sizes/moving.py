"""Finds the dimensions and integer settings that change with a problem's sizes, and gives each a symbolic meaning.

The problem is built, but not run, at a few sizes. A number that follows one size linearly means that multiple of its
symbol, and any other gets a symbol of its own. A kernel's guard checks every meaning on every call, so a wrong one
costs a fall-back and never a wrong result. Only a global cannot be checked, since kernel.py has one value for it.
"""

import ast
import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
from torch import Tensor

from agent_runtime.contracts.graph import Size, Symbol
from agent_runtime.errors import NoKernelError
from gpu_runner.compiler.frontend.guards.assumptions import bound_arguments, shared_arguments
from gpu_runner.compiler.frontend.guards.binding import Binding
from gpu_runner.compiler.ir.names import Names
from gpu_runner.compiler.runtime import checks
from gpu_runner.compiler.runtime.function import _Function
from gpu_runner.problem.adapter import Adapter
from gpu_runner.problem.source import apply_edits

Point = dict[str, int]
"""A value for each symbol."""
Column = tuple[int, ...]
"""The values that one number has: in the exported instance, and then in each probe."""
UNREADABLE = (AttributeError, LookupError, TypeError, ValueError, RuntimeError)


class NotGeneralError(NoKernelError):
    """More than sizes changes from one size to another. The text says what."""


class Instance(NamedTuple):
    """A problem at one size."""

    model: Any
    inputs: list[Any]
    init_args: Sequence[Any] | None
    module_globals: Mapping[str, Any]
    homes: Sequence[dict[str, Any]] = ()
    """The globals of the user's other files whose code runs."""

    def binding(self) -> Binding:
        method = self.model.framework.method if isinstance(self.model, Adapter) else "forward"
        forward, kind = getattr(self._owner, method), type(self._owner)
        # A kernel's class goes in front of the model's. One that an LLM wrote for a problem need not derive from it.
        home = "Model" if self.module_globals.get("Model") is kind else f"type(self).__mro__[{-len(kind.__mro__)}]"
        holders = {"self.function": self.model.function} if self.is_function else {f"{home}.{method}": forward}
        return Binding(forward, self.inputs, holders)

    @property
    def is_function(self) -> bool:
        return isinstance(self.model, _Function)

    def scope(self) -> dict[str, Any]:
        """Returns the namespace in which a kernel's guard would see the arguments of this call."""
        return {**vars(checks), **self.binding().arguments, "self": self._owner, "globals": lambda: self.module_globals}

    def made_from(self) -> str | None:
        """Prints the constructor's arguments, bound by name."""
        if self.init_args is None or (isinstance(self.model, Adapter) and not self.init_args):
            return None
        return bound_arguments(self._owner, self.init_args)

    @property
    def _owner(self) -> Any:
        return self.model.model if isinstance(self.model, Adapter) else self.model


class Probe(NamedTuple):
    point: Point
    build: Callable[[], Instance]


class Varying(NamedTuple):
    """The sizes that one graph should serve."""

    symbols: Sequence[Symbol]
    """One for each size that has a name. Its example is its value in the instance that is exported."""
    probes: Sequence[Probe]
    rebinds_globals: bool = False
    """Whether kernel.py's globals are given new values along with the sizes."""
    shift: int = 0
    """How much longer than its value the tensor is that stands for an integer. Export fixes a length of 0 or 1."""


def variable(name: str) -> sympy.Symbol:
    return sympy.Symbol(name, integer=True, positive=True)


def dimension(access: str, axis: int) -> str:
    return f"{access}.shape[{axis}]"


def stride(access: str, axis: int) -> str:
    return f"{access}.stride({axis})"


class Moving:
    """The numbers that vary, each known by its *path*: the Python expression that reads it in a kernel's guard."""

    def __init__(
        self,
        varying: Varying,
        own: Instance,
        accesses: Sequence[str],
        conditions: Sequence[str],
    ) -> None:
        """`accesses` read the tensors, the arguments first, and `conditions` guard all else that `forward` reads."""
        self.symbols: list[Symbol] = []
        self.meanings: dict[str, sympy.Expr] = {}
        self.settings: dict[str, int] = {}
        """The numbers that belong to no tensor, with their values in `own`."""
        self.unstable: list[str] = []
        """The conditions that fail at another size, because more than an integer changes."""
        self.init_args = own.made_from()
        self._varying, self.shift = varying, varying.shift
        self._points = [{s.name: s.example for s in varying.symbols}, *(probe.point for probe in varying.probes)]
        self._names = Names([*own.binding().names, *(symbol.name for symbol in varying.symbols)])
        self._by_column: dict[Column, sympy.Expr] = {}
        shapes, settings = self._measured(own, accesses, conditions)
        self.settings = {path: column[0] for path, column in settings.items()}
        # A symbol is read from the first number that has it, so the globals come last.
        for path, column in sorted((shapes | settings).items(), key=lambda item: _is_global(item[0])):
            reading = None if _is_global(path) else f"int({path})" if path in settings else path
            if (meaning := self._meaning(column, reading)) is not None:
                self.meanings[path] = meaning
            else:
                self.unstable.append(path)
                self.settings.pop(path, None)

    def size(self, path: str, value: int) -> Size:
        return str(self.meanings[path]) if path in self.meanings else value

    def moves(self, access: str) -> bool:
        return any(path.startswith(f"{access}.shape[") for path in self.meanings)

    def rewritten(self, condition: str) -> str:
        """Puts the symbols in place of the integers that vary."""
        edits = [
            (node, str(self.meanings[path]))
            for path, node in _integers(condition)
            if path in self.meanings and (self._varying.rebinds_globals or not _is_global(path))
        ]
        return apply_edits(condition, edits)

    def _measured(
        self, own: Instance, accesses: Sequence[str], conditions: Sequence[str]
    ) -> tuple[dict[str, Column], dict[str, Column]]:
        """Returns the tensors' numbers that vary, and the settings that do."""
        scope = own.scope()
        strided = {a for a in accesses if isinstance(tensor := eval(a, scope), Tensor) and not tensor.is_contiguous()}
        shapes = {path: [size] for path, size in _shapes(accesses, strided, scope).items()}
        settings = {path: [eval(path, scope)] for condition in conditions for path, _ in _integers(condition)}
        # Each integer is compared with itself, which leaves whatever else the condition says.
        rests = {c: apply_edits(c, [(node, path) for path, node in _integers(c)]) for c in conditions}
        for probe in self._varying.probes:
            scope = (instance := probe.build()).scope()
            if (found := _shapes(accesses, strided, scope)).keys() != shapes.keys():
                raise NotGeneralError("the size changes which tensors there are, or their ranks")
            for path, size in found.items():
                shapes[path].append(size)
            for path, column in settings.items():
                column.append(_read(path, scope))
            self.unstable += [c for c, rest in rests.items() if c not in self.unstable and not _read(rest, scope)]
            self.init_args = shared_arguments([self.init_args, instance.made_from()])
        sound = {path: column for path, column in settings.items() if all(type(n) is int for n in column)}
        self.unstable += [path for path, column in settings.items() if path not in sound and len(set(column)) > 1]
        return _changing(shapes), _changing(sound)

    def _meaning(self, column: Column, reading: str | None) -> sympy.Expr | None:
        """Returns a number as an expression in symbols. A new symbol needs a `reading` from which a call can get it."""
        for symbol in self._varying.symbols:
            if not (line := _line([point[symbol.name] for point in self._points], column)):
                continue
            slope, start = line
            if all(found.name != symbol.name for found in self.symbols):
                if not reading:
                    continue
                formula = f"({reading} {'-' if start > 0 else '+'} {abs(start)})" if start else reading
                formula += f" // {slope}" if slope > 1 else ""
                self.symbols.append(symbol.model_copy(update={"formula": formula}))
            return slope * variable(symbol.name) + start
        if column not in self._by_column and reading and min(column) > 0:
            self.symbols.append(own := self._own_symbol(column, reading))
            self._by_column[column] = variable(own.name)
        return self._by_column.get(column)

    def _own_symbol(self, column: Column, formula: str) -> Symbol:
        by_pins = defaultdict(set)
        for point, size in zip(self._points, column, strict=True):
            by_pins[tuple(point[s.name] for s in self._varying.symbols if s.pinned)].add(size)
        pinned = all(len(sizes) == 1 for sizes in by_pins.values())
        # Listed cases are all probed. Of a range, the largest sizes may not be.
        is_bounded = all(symbol.pinned for symbol in self._varying.symbols)
        return Symbol(
            name=self._names.new("size"),
            example=column[0],
            least=1 if self._varying.symbols else min(column),
            most=max(column) if is_bounded or pinned else None,
            hinted=not pinned,
            pinned=pinned,
            formula=formula,
        )


def _is_global(path: str) -> bool:
    return path.startswith("globals()")


def _read(path: str, scope: dict[str, Any]) -> Any:
    with contextlib.suppress(*UNREADABLE):
        return eval(path, scope)
    return None


def _shapes(accesses: Sequence[str], strided: set[str], scope: dict[str, Any]) -> dict[str, int]:
    found = {dimension(a, k): n for a in accesses for k, n in enumerate(_read(f"{a}.shape", scope) or ())}
    return found | {stride(a, k): n for a in strided for k, n in enumerate(_read(f"{a}.stride()", scope) or ())}


def _changing(columns: Mapping[str, list[int]]) -> dict[str, Column]:
    return {path: tuple(column) for path, column in columns.items() if len(set(column)) > 1}


def _line(sizes: Sequence[int], column: Column) -> tuple[int, int] | None:
    """Returns the whole, positive slope and the start with which a number follows a size, if it does."""
    pairs = list(zip(sizes, column, strict=True))
    slope = next(((n - column[0]) // (size - sizes[0]) for size, n in pairs if size != sizes[0]), 0)
    start = column[0] - slope * sizes[0]
    return (slope, start) if slope > 0 and all(n == slope * size + start for size, n in pairs) else None


def _integers(condition: str) -> Iterator[tuple[str, ast.expr]]:
    """Yields each integer that a condition holds a setting to, with the path of that setting."""

    def leaves(path: str, value: ast.expr) -> Iterator[tuple[str, ast.expr]]:
        match value:
            case ast.Constant(number) | ast.UnaryOp(ast.USub(), ast.Constant(number)) if type(number) is int:
                yield path, value
            case ast.Tuple(items) | ast.List(items):
                yield from (leaf for k, item in enumerate(items) for leaf in leaves(f"{path}[{k}]", item))

    for node in ast.walk(ast.parse(condition, mode="eval")):
        match node:
            case ast.Call(ast.Name("_equals"), [setting, value]) | ast.Compare(setting, [ast.Eq()], [value]):
                if isinstance(setting, ast.Name | ast.Attribute | ast.Subscript):
                    yield from leaves(ast.unparse(setting), value)
