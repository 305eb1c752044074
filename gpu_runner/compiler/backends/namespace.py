"""Keeps the names in our part of kernel.py apart from the problem's, since the two share one module.

The problem's text stays as it was written. Where it binds a name that our part needs, such as `os`, `_lib` or `len`,
our part uses another.
"""

import ast
import builtins
import re
from collections.abc import Iterator, Mapping, Sequence

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_SHARED = ("Model", "ModelNew")
_Edit = tuple[int, int, str, str]
"""An edit is a line number, a byte offset in that line, the text that stands there, and its replacement."""


def without_clashes(parts: Sequence[str], taken: Mapping[str, str]) -> list[str]:
    """Renames the globals of `parts` that clash with the problem's. `taken` maps each of the problem's globals to its
    dotted import name, if it has one."""
    trees = [ast.parse(part) for part in parts]
    ours = [pair for tree in trees for pair in _bindings(tree)]
    bound = {name for name, _ in ours}
    used = {node.id for tree in trees for node in _global_uses(tree, frozenset())}
    hidden = sorted(name for name in used - bound if name in taken and name in vars(builtins) and name[:2] != "__")
    clashes = {name for name, origin in ours if name in taken and (not origin or origin != taken[name])}
    words, renamed = {*taken, *re.findall(r"\w+", "\n".join(parts))}, {}
    for name in sorted({*clashes, *hidden} - set(_SHARED)):
        renamed[name] = name
        while renamed[name] in words:
            renamed[name] += "_"
        words.add(renamed[name])
    edited = [_edited(part, list(_edits(tree, part, renamed))) for part, tree in zip(parts, trees, strict=True)]
    if hidden:
        edited[0] += f"\nfrom builtins import {', '.join(f'{name} as {renamed[name]}' for name in hidden)}"
    return edited


def unbound_names(tree: ast.Module) -> set[str]:
    """Returns the globals that a module uses and does not bind."""
    return {node.id for node in _global_uses(tree, frozenset())} - {name for name, _ in _bindings(tree)}


def _own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """Yields every node of a scope, without entering the scopes nested in it."""
    for node in ast.iter_child_nodes(scope):
        yield node
        if not isinstance(node, (*_FUNCTIONS, ast.ClassDef, *_COMPREHENSIONS)):
            yield from _own_nodes(node)


def _bindings(scope: ast.AST) -> Iterator[tuple[str, str]]:
    """Yields the names that a scope binds, each with what it imports, if anything."""
    for node in _own_nodes(scope):
        match node:
            case ast.Name(name, ast.Store()) | ast.arg(name) | ast.ExceptHandler(_, str(name)):
                yield name, ""
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                yield name, ""
            case ast.Import(names):
                packages = ((alias, alias.name.partition(".")[0]) for alias in names)
                yield from ((a.asname, a.name) if a.asname else (package, package) for a, package in packages)
            case ast.ImportFrom(module, names):
                yield from ((alias.asname or alias.name, f"{module}.{alias.name}") for alias in names)


def _global_uses(node: ast.AST, local: frozenset[str], in_class: frozenset[str] = frozenset()) -> Iterator[ast.Name]:
    if isinstance(node, ast.Name) and node.id not in local | in_class:
        yield node
    inner, inner_class = local, in_class
    if isinstance(node, (*_FUNCTIONS, *_COMPREHENSIONS)):
        declared = {name for found in _own_nodes(node) if isinstance(found, ast.Global) for name in found.names}
        inner, inner_class = (local | {name for name, _ in _bindings(node)}) - declared, frozenset()
    elif isinstance(node, ast.ClassDef):
        inner_class = frozenset(name for name, _ in _bindings(node))
    for field, value in ast.iter_fields(node):
        is_outside = field in ("decorator_list", "bases", "args", "returns")  # Defaults are evaluated outside too.
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST):
                yield from _global_uses(child, *((local, in_class) if is_outside else (inner, inner_class)))


def _edits(tree: ast.Module, text: str, renamed: Mapping[str, str]) -> Iterator[_Edit]:
    lines = text.encode().split(b"\n")

    def word(node: ast.stmt, name: str) -> _Edit:
        found = re.compile(rb"\b%b\b" % name.encode()).search(lines[node.lineno - 1], node.col_offset + 1)
        return node.lineno, found.start() if found else 0, name, renamed[name]

    for use in _global_uses(tree, frozenset()):
        if use.id in renamed:
            yield use.lineno, use.col_offset, use.id, renamed[use.id]
    for node in ast.walk(tree):
        if isinstance(node, ast.Global):
            yield from (word(node, name) for name in node.names if name in renamed)
    for node in _own_nodes(tree):
        if isinstance(node, _DEFINITIONS) and node.name in renamed:
            yield word(node, node.name)
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            if (name := alias.asname or alias.name.partition(".")[0]) in renamed:
                old = lines[alias.lineno - 1][alias.col_offset : alias.end_col_offset].decode()
                yield alias.lineno, alias.col_offset, old, f"{alias.name if alias.asname else name} as {renamed[name]}"


def _edited(text: str, edits: list[_Edit]) -> str:
    lines = text.encode().split(b"\n")
    for number, start, old, new in sorted(set(edits), reverse=True):
        line = lines[number - 1]
        if line.startswith(old.encode(), start):
            lines[number - 1] = line[:start] + new.encode() + line[start + len(old.encode()) :]
    return b"\n".join(lines).decode()
