"""Finds what a packed kernel imports besides torch, so that the wheel can name it."""

import ast
import importlib.metadata
import sys
from collections.abc import Iterator, Mapping

from agent_runtime.errors import InputError
from gpu_runner.problem.source import parse

_PRESENT = {"torch", "triton", *sys.stdlib_module_names}
"""Each CUDA build of torch brings the Triton that it needs, so a wheel must not ask for another."""


def requirements(texts: Mapping[str, str], carried: Mapping[str, str]) -> tuple[str, ...]:
    """Returns the distributions that these files, by name, and the carried ones cannot be imported without."""
    own = {path.partition("/")[0].removesuffix(".py") for path in carried}
    needed = {
        module: name
        for name, text in {**texts, **carried}.items()
        for module in _imported(parse(text, name).body)
        if module not in _PRESENT and module not in own
    }
    known = importlib.metadata.packages_distributions() if needed else {}
    for module, name in needed.items():
        if module == "fusewright" or module not in known:
            why = "a package cannot need Fusewright" if module == "fusewright" else "pip has not installed that here"
            raise InputError(f"{name} imports `{module}`, and {why}, so the package could neither carry nor name it")
    return tuple(sorted({known[module][0] for module in needed}))


def _imported(body: list[ast.stmt]) -> Iterator[str]:
    """An import under a `try` or an `if` is taken to be optional."""
    for statement in body:
        if isinstance(statement, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
            yield statement.module.partition(".")[0]
        elif isinstance(statement, ast.FunctionDef | ast.ClassDef) and not statement.name.startswith("get_inputs"):
            yield from _imported(statement.body)
