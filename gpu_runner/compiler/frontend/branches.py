"""Finds where a problem's code decides something by a size, which exports at a few sizes could never rule out."""

import ast
from collections.abc import Collection, Iterator

from gpu_runner.problem.hints import LIST_FUNCTION

_SIZES = ("shape", "size", "numel", "nelement", "stride")
_KEEP_A_SIZE = ("int", "float", "bool", "min", "max", "abs", "round", "divmod", "sum", "tuple", "list", "any", "all")
_MAKERS = ("get_inputs", "get_init_inputs", LIST_FUNCTION)


def branch_on_size(source: str, hinted: Collection[str], constructor_varies: bool) -> int | None:
    """Returns the first line that branches on a size. It goes by names alone, so it errs towards finding one."""
    tree = ast.parse(source)
    nodes = [n for s in tree.body if getattr(s, "name", "") not in _MAKERS for n in _reached(s)]
    sized = set(hinted)
    if constructor_varies:
        given = [n.args.args[1:] for n in nodes if isinstance(n, ast.FunctionDef) and n.name == "__init__"]
        flags = {n.test.id for n in nodes if isinstance(n, ast.If | ast.IfExp) and isinstance(n.test, ast.Name)}
        sized |= {argument.arg for arguments in given for argument in arguments} - flags
    while more := {name for node in nodes for name, value in _bindings(node, nodes) if _is_size(value, sized)} - sized:
        sized |= more
    return next((n.lineno for node in nodes for n in _decisions(node) if _is_size(n, sized)), None)


def _reached(node: ast.AST) -> Iterator[ast.AST]:
    """Walks the tree, leaving out checks that can only raise."""
    only_raises = isinstance(node, ast.If) and not node.orelse and isinstance(node.body[0], ast.Raise)
    if not (only_raises or isinstance(node, ast.Assert)):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _reached(child)


def _bindings(node: ast.AST, everything: list[ast.AST]) -> Iterator[tuple[str, ast.expr]]:
    """Yields names with the values that they may get: by assignment, as a function's result, or as its argument."""
    match node:
        case ast.Assign(targets, value):
            yield from ((name, value) for target in targets for name in _names(target))
        case (
            ast.AnnAssign(target, _, ast.expr() as value)
            | ast.AugAssign(target, _, value)
            | ast.NamedExpr(target, value)
        ):
            yield from ((name, value) for name in _names(target))
        case ast.For(target, value) | ast.comprehension(target, value):
            yield from ((name, value) for name in _names(target))
        case ast.FunctionDef(name):
            yield from ((f"{name}()", n.value) for n in ast.walk(node) if isinstance(n, ast.Return) and n.value)
        case ast.Call(function, arguments, keywords):
            yield from ((keyword.arg, keyword.value) for keyword in keywords if keyword.arg)
            for called in (f for f in everything if isinstance(f, ast.FunctionDef) and f.name in _names(function)):
                yield from zip((a.arg for a in called.args.args if a.arg != "self"), arguments, strict=False)


def _names(node: ast.AST) -> list[str]:
    match node:
        case ast.Name(name) | ast.Attribute(_, name):
            return [name]
        case ast.Tuple(parts) | ast.List(parts):
            return [name for part in parts for name in _names(part)]
    return _names(node.value) if isinstance(node, ast.Starred) else []


def _is_size(node: ast.AST, sized: set[str]) -> bool:
    """Returns whether an expression may be a size. An unknown call is taken to give a tensor, and a comparison with
    text or None to be about no size."""
    match node:
        case ast.Name(name) | ast.Attribute(_, name):
            return name in sized or (name in _SIZES and isinstance(node, ast.Attribute))
        case ast.Call(function, arguments):
            name = "".join(_names(function))
            if name in (*_SIZES, "len") or f"{name}()" in sized:
                return True
            is_builtin = name in _KEEP_A_SIZE and isinstance(function, ast.Name)
            passes_on = is_builtin or ast.unparse(function).startswith("math.")
            return passes_on and any(_is_size(argument, sized) for argument in arguments)
        case ast.Subscript(value):
            return _is_size(value, sized)
        case ast.Compare(_, _, others) if any(
            isinstance(o, ast.Constant) and not isinstance(o.value, int | float) for o in others
        ):
            return False
    return any(_is_size(child, sized) for child in ast.iter_child_nodes(node))


def _decisions(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.If(test) | ast.IfExp(test) | ast.While(test) | ast.Match(test):
            return [test]
        case ast.Compare(left, _, others):
            return [node] if any(isinstance(side, ast.Constant) for side in (left, *others)) else []
        case ast.BoolOp():
            return [node]
    return []
