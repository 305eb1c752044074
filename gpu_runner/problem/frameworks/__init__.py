"""The frameworks, other than PyTorch, that a problem can be written in. The gates see each through an adapter."""

import ast

from gpu_runner.problem.frameworks.base import Framework
from gpu_runner.problem.frameworks.mindspore import MindSpore
from gpu_runner.problem.frameworks.numpy import NumPy
from gpu_runner.problem.source import parse

FRAMEWORKS: dict[str, Framework] = {framework.name: framework for framework in (MindSpore(), NumPy())}


def framework_of(source: str, filename: str) -> str:
    """Detects the framework by the method that computes, in `Model` or in its base classes in the file."""
    classes = {s.name: s for s in parse(source, filename).body if isinstance(s, ast.ClassDef)}
    methods, bases, waiting = set[str](), set[str](), ["Model"]
    while waiting:
        if found := classes.pop(name := waiting.pop(), None):
            methods |= {s.name for s in found.body if isinstance(s, ast.FunctionDef)}
            waiting += map(ast.unparse, found.bases)
        else:
            bases.add(name)
    if any(base.endswith("Module") or "torch" in base for base in bases):
        return "torch"
    return next((f.name for f in FRAMEWORKS.values() if f.recognises(source, methods)), "torch")
