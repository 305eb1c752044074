"""Describes a problem's own files: to an LLM, and in the kernel.py that needs them."""

import ast
import textwrap
from collections import deque
from dataclasses import replace

from agent_runtime.contracts.own_files import top_names
from agent_runtime.contracts.problem import Problem
from gpu_runner.problem.imports.statements import bound_by, reachable, tree_of
from gpu_runner.problem.source import Embedded, embeddable


def reference_of(problem: Problem) -> Embedded | None:
    """Returns the problem as it stands in kernel.py. A live module has no text."""
    if problem.live:
        return None
    reference = embeddable(problem.source)
    if not (needs := top_names(problem.files)):
        return reference
    comment = f"It needs your own {needs} to be importable: installed, or in a folder on sys.path or PYTHONPATH."
    lines = textwrap.fill(comment, 118, initial_indent="# ", subsequent_indent="# ")
    return replace(reference, body=f"{lines}\n{reference.body}")


def used_code(problem: Problem) -> str:
    """Returns the imported definitions that the problem names, then those that they name, and so on. The nearest come
    first, since a prompt cuts the rest. Names are matched across all the files, which errs towards showing more."""
    defining: dict[str, list[tuple[str, ast.stmt]]] = {}
    for path, source in problem.files.items():
        for statement in tree_of(source).body:
            for name in bound_by(statement):
                defining.setdefault(name, []).append((path, statement))
    used: dict[str, list[ast.stmt]] = {}
    waiting = deque(_mentioned(tree_of(problem.source)))
    while waiting:
        for path, statement in defining.pop(name := waiting.popleft(), ()):
            if isinstance(statement, ast.Import | ast.ImportFrom):
                waiting += [alias.name for alias in statement.names if alias.asname == name]
            elif statement not in used.setdefault(path, []):
                used[path].append(statement)
                waiting += _mentioned(statement)
    return "\n\n\n".join(_excerpt(path, problem.files[path], statements) for path, statements in used.items())


def _mentioned(tree: ast.AST) -> list[str]:
    fields = {ast.Name: "id", ast.Attribute: "attr", ast.alias: "name"}
    return sorted({getattr(node, fields[type(node)]) for node in reachable(tree) if type(node) in fields})


def _excerpt(path: str, source: str, statements: list[ast.stmt]) -> str:
    imports = [ast.unparse(s) for s in tree_of(source).body if isinstance(s, ast.Import | ast.ImportFrom)]
    lines, parts = source.split("\n"), ["\n".join([f"# From {path}", *imports])]
    for statement in sorted(statements, key=lambda each: each.lineno):
        first = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
        parts.append("\n".join(lines[first - 1 : statement.end_lineno]))
    return "\n\n".join(parts)
