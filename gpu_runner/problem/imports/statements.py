"""Reads what a file imports, without running it."""

import ast
import importlib.util
from collections.abc import Iterator

from agent_runtime.errors import InputError
from gpu_runner.problem.source import Edit, apply_edits, parse

_NEVER_TRUE = ("__name__ == '__main__'", "'__main__' == __name__", "TYPE_CHECKING", "typing.TYPE_CHECKING")


def tree_of(source: str) -> ast.Module:
    """A file that cannot be parsed is taken as empty. If it is ever imported, that says why."""
    try:
        return parse(source, "")
    except InputError:
        return ast.Module([], [])


def reachable(tree: ast.AST) -> Iterator[ast.AST]:
    """Yields the nodes that can run once the file is imported, those inside functions included."""
    waiting = [tree]
    while waiting:
        yield (node := waiting.pop())
        if isinstance(node, ast.If) and ast.unparse(node.test) in _NEVER_TRUE:
            waiting += node.orelse
        else:
            waiting += ast.iter_child_nodes(node)


def imported_names(source: str, package: str) -> list[str]:
    """Returns the full names that the source may import. `from a import b` gives `a.b`, which need be no module."""
    names = list[str]()
    for node in reachable(tree_of(source)):
        match node:
            case ast.Import(aliases):
                names += [alias.name for alias in aliases]
            case ast.ImportFrom(module, aliases, level):
                owner = _absolute("." * level + (module or ""), package)
                names += [f"{owner}.{alias.name}" for alias in aliases if owner]
            case ast.Call(function, [ast.Constant(str(name)), *rest], keywords) if _is_importer(function):
                anchors = [*rest[:1], *(keyword.value for keyword in keywords if keyword.arg == "package")]
                named = [a.value for a in anchors if isinstance(a, ast.Constant) and isinstance(a.value, str)]
                names.append(_absolute(name, named[0] if named else package))
    return sorted(set(filter(None, names)))


def exported_names(source: str) -> list[str]:
    """Returns a package's `__all__`, whose submodules `from package import *` imports."""
    lists = [s for s in tree_of(source).body if isinstance(s, ast.Assign) and ast.unparse(s.targets[0]) == "__all__"]
    return [str(node.value) for each in lists for node in ast.walk(each) if isinstance(node, ast.Constant)]


def relative_depth(source: str) -> int:
    """Returns how many packages up the file's relative imports reach."""
    return max((node.level for node in reachable(tree_of(source)) if isinstance(node, ast.ImportFrom)), default=0)


def with_absolute_imports(source: str, package: str) -> str:
    """Spells out relative imports, so that the text means the same in a runner and inside kernel.py."""
    edits: list[Edit] = []
    for node in ast.walk(tree_of(source)):
        if not (isinstance(node, ast.ImportFrom) and node.level):
            continue
        if owner := _absolute("." * node.level + (node.module or ""), package):
            edits.append((node, ast.unparse(ast.ImportFrom(owner, node.names, 0))))
    return apply_edits(source, edits)


def bound_by(statement: ast.stmt) -> set[str]:
    """Returns the names that a top-level statement defines or imports, under any condition."""
    match statement:
        case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
            return {name}
        case ast.Import(aliases) | ast.ImportFrom(_, aliases):
            return {alias.asname or alias.name.partition(".")[0] for alias in aliases}
        case ast.If(test) if ast.unparse(test) in _NEVER_TRUE:
            return {name for inner in statement.orelse for name in bound_by(inner)}
        case ast.Assign() | ast.AnnAssign() | ast.AugAssign():
            return {n.id for n in ast.walk(statement) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    parts = list(ast.iter_child_nodes(statement))
    parts += [inner for part in parts if isinstance(part, ast.ExceptHandler) for inner in part.body]
    return {name for part in parts if isinstance(part, ast.stmt) for name in bound_by(part)}


def _is_importer(function: ast.expr) -> bool:
    return getattr(function, "attr", getattr(function, "id", "")) in ("import_module", "__import__")


def _absolute(name: str, package: str) -> str:
    try:
        return importlib.util.resolve_name(name, package)
    except ImportError:
        return ""
