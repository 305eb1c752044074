"""Reads a problem together with the user's own files that it imports."""

import warnings
from collections.abc import Mapping
from pathlib import Path

from agent_runtime.contracts.problem import Problem
from gpu_runner.problem.imports.finding import Found, Search, find_imports, imports_of_file, imports_of_kernel
from gpu_runner.problem.imports.naming import find_named, is_named, start_of_problem
from gpu_runner.problem.source import python_literal, read_source


def read_own_code(
    given: Path, inputs: str | None = None, init: str | None = None, sizes: Mapping[str, str] | None = None
) -> tuple[Found, Search]:
    """Reads a problem file, or what `pkg.module:name` stands for. A file that is given arguments means its `Model`."""
    if not is_named(given) and inputs is None and init is None:
        source = read_source(given)
        return imports_of_file(given, source), Search.around(given, source)
    named = find_named(str(given) if is_named(given) else f"{given}:Model")
    literals = {name: python_literal(name, text) for name, text in (sizes or {}).items()}
    source, search = start_of_problem(named, inputs, init, literals)
    return find_imports(source, search), search


def with_own_files(problem: Problem, file: Path | None, kernel: Path | None) -> Problem:
    """Adds what the problem and the kernel import, for each that was read from a file."""
    search = Search.around(file, problem.source) if file else Search((), ())
    if file:
        found = imports_of_file(file, problem.source)
        for warning in found.warnings:
            warnings.warn(warning, stacklevel=3)
        files = dict(sorted((found.files | problem.files).items()))
        problem = problem.model_copy(update={"source": found.source, "files": files, "searched": found.searched})
    return with_kernel(problem, search, kernel) if kernel else problem


def with_kernel(problem: Problem, search: Search, kernel: Path) -> Problem:
    """Adds the files that only the user's kernel imports."""
    found = imports_of_kernel(kernel, read_source(kernel), search, problem.files)
    searched = tuple(dict.fromkeys([*problem.searched, *found.searched]))
    files = dict(sorted((found.files | problem.kernel_files).items()))
    return problem.model_copy(update={"kernel_files": files, "searched": searched})
