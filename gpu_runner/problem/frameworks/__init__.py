"""The frameworks, other than PyTorch, that a problem can be written in. The gates see each through an adapter."""

import ast
from collections.abc import Iterable

from gpu_runner.problem.frameworks.base import Framework
from gpu_runner.problem.frameworks.mindspore import MindSpore
from gpu_runner.problem.frameworks.numpy import NumPy
from gpu_runner.problem.imports.statements import tree_of
from gpu_runner.problem.source import parse

FRAMEWORKS: dict[str, Framework] = {framework.name: framework for framework in (MindSpore(), NumPy())}


def framework_of(source: str, filename: str, imported: Iterable[str] = ()) -> str:
    """Detects the framework by the method that computes, in `Model` or in its base classes in the file and in the
    `imported` texts."""
    own = parse(source, filename)
    trees = [*((text, tree_of(text)) for text in imported), (source, own)]
    classes = {s.name: (text, s) for text, tree in trees for s in tree.body if isinstance(s, ast.ClassDef)}
    renamed = {a.asname: a.name for s in own.body if isinstance(s, ast.ImportFrom) for a in s.names if a.asname}
    texts = {source}
    methods, bases, waiting = set[str](), set[str](), ["Model"]
    while waiting:
        name = waiting.pop()
        if defined := classes.pop(name, None) or classes.pop(renamed.get(name, ""), None):
            text, found = defined
            texts.add(text)
            methods |= {s.name for s in found.body if isinstance(s, ast.FunctionDef)}
            waiting += map(ast.unparse, found.bases)
        else:
            bases.add(name)
    if any(base.endswith("Module") or "torch" in base for base in bases):
        return "torch"
    return next((f.name for f in FRAMEWORKS.values() if any(f.recognises(text, methods) for text in texts)), "torch")
