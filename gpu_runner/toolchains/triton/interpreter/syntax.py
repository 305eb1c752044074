"""Rewrites a kernel's Python so that it means what it does to Triton's compiler."""

import ast
import functools
import inspect
import itertools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import triton.language as tl

from gpu_runner.toolchains.triton.interpreter.lockstep import as_tensor, numpy_type, plain, tensor_of, uniform

_HERE = "_emulator"
"""The name by which rewritten code reaches this module."""


@functools.cache
def rewritten(function: Any) -> Any:
    lines, first = inspect.getsourcelines(function)
    is_indented = lines[0][0].isspace()
    tree = ast.parse("if 1:\n" * is_indented + "".join(lines))
    definition = next(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    ast.increment_lineno(definition, first - 1 - is_indented)
    # These were evaluated in a scope that is gone, so the original's are used.
    definition.decorator_list, definition.returns, definition.args.defaults = [], None, []
    for parameter in (*definition.args.args, *definition.args.kwonlyargs):
        parameter.annotation = None
    scope = {name: value for name, value in _BUILTINS.items() if name not in function.__globals__}
    scope |= {**inspect.getclosurevars(function).nonlocals, _HERE: sys.modules[__name__]}
    factory: Any = ast.parse(f"def factory({', '.join(scope)}): return {definition.name}")
    factory.body[0].body.insert(0, _Rewriter().visit(definition))
    made: dict[str, Any] = {}
    exec(compile(ast.fix_missing_locations(factory), function.__code__.co_filename, "exec"), function.__globals__, made)
    result: types.FunctionType = made["factory"](**scope)
    result.__defaults__, result.__annotations__ = function.__defaults__, function.__annotations__
    return result


def _call(name: str, like: ast.AST, *args: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Call(ast.Attribute(ast.Name(_HERE, ast.Load()), name, ast.Load()), [*args], []), like)


class _Rewriter(ast.NodeTransformer):
    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.value, ast.Tuple) and isinstance(node.targets[0], ast.Tuple):
            node.value.elts = [_call("as_tensor", part, part) for part in node.value.elts]
        else:
            node.value = _call("as_tensor", node.value, node.value)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        """A constexpr is held as a plain value here."""
        self.generic_visit(node)
        if node.attr in ("to", "dtype"):
            node.value = _call("as_tensor", node.value, node.value)
        return _call("value_of", node, node.value) if node.attr == "value" and type(node.ctx) is ast.Load else node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        nothing = ast.arguments(posonlyargs=[], args=[], kwonlyargs=[], kw_defaults=[], defaults=[])
        is_or = ast.Constant(isinstance(node.op, ast.Or))
        return _call("logical", node, is_or, *(ast.Lambda(nothing, operand) for operand in node.values))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _call("negated", node, node.operand) if isinstance(node.op, ast.Not) else node

    def visit_Compare(self, node: ast.Compare) -> Any:
        if len(node.ops) == 1:
            return self.generic_visit(node)
        pairs = zip(node.ops, itertools.pairwise([node.left, *node.comparators]), strict=True)
        both = " and ".join(ast.unparse(ast.Compare(left, [op], [right])) for op, (left, right) in pairs)
        return self.visit(ast.increment_lineno(ast.parse(both, mode="eval").body, node.lineno - 1))


def value_of(constant: Any) -> Any:
    return getattr(constant, "value", constant)


def negated(value: Any) -> Any:
    return value == 0 if isinstance(value, tl.tensor) else not value


def logical(is_or: bool, *operands: Callable[[], Any]) -> Any:
    """`and` and `or` work lane by lane on tensors, and only a constant cuts them short."""
    result = None
    for operand in operands:
        if not isinstance(value := operand(), tl.tensor):
            if bool(value) == is_or:
                return value
        elif result is None:
            result = value
        else:
            result = result.logical_or(value) if is_or else result.logical_and(value)
    return value if result is None else result


def steps(arg1: Any, arg2: Any = None, step: Any = None, *_: Any, **__: Any) -> Iterator[Any]:
    """Yields a loop's variable as a tensor. Programs stay in lockstep as long as they take as many steps."""
    start, stop = (0, arg1) if arg2 is None else (arg1, arg2)
    bounds = [as_tensor(bound) for bound in (start, stop, 1 if plain(step) is None else step)]
    dtype = max((bound.dtype for bound in bounds), key=lambda d: (d.primitive_bitwidth, d.is_int_unsigned()))
    start, stop, step = (bound.handle.data.ravel().astype(np.int64) for bound in bounds)
    if not step.all():
        raise RuntimeError("a loop has a step of 0")
    for count in range(uniform(np.maximum(-((start - stop) // step), 0))):
        yield tensor_of((start + count * step).astype(numpy_type(dtype)), dtype)


def _extreme(of_numbers: Callable[..., Any], of_tensors: str, *values: Any) -> Any:
    if any(isinstance(value, tl.tensor) for value in values):
        return functools.reduce(getattr(tl, of_tensors), values)
    return of_numbers(*values)


_BUILTINS = {
    "range": steps,
    "min": functools.partial(_extreme, min, "minimum"),
    "max": functools.partial(_extreme, max, "maximum"),
    "print": lambda *_, **__: None,
}
