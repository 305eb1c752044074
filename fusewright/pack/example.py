"""Leaves beside the Python API's kernel what packing it needs: the module or function, and its example calls."""

import ast
import hashlib
import inspect
import shutil
import sys
from pathlib import Path
from typing import Any

from agent_runtime.contracts.packing import Example
from agent_runtime.contracts.problem import Problem
from agent_runtime.contracts.receipt import Receipt
from agent_runtime.errors import InputError
from agent_runtime.files import write_whole
from gpu_runner.problem.imports.finding import Search, find_imports
from gpu_runner.problem.imports.statements import with_absolute_imports
from gpu_runner.problem.source import imports
from orchestrator.os_errors import reported_as

EXAMPLE, PICKLE = "fusewright_example.json", "fusewright_example.pickle"
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
SCRIPT = "._script"
"""The module, beside a packed kernel, that holds what was cut out of the user's script."""


def keep_example(original: object, problem: Problem, receipt: Receipt, out: Path) -> None:
    if not problem.live or receipt.outcome not in ("kernel", "partial"):
        return
    with reported_as(f"cannot write to {out}"):
        shutil.copyfile(problem.live.path, out / PICKLE)
        with (out / PICKLE).open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        live = problem.live.model_copy(update={"path": PICKLE})
        kept = problem.model_copy(update={"live": live, "start_from": None})
        example = Example(
            kernel_sha256=receipt.kernel_sha256, pickle_sha256=digest, python=PYTHON, problem=kept, **_origin(original)
        )
        write_whole(out, {EXAMPLE: example.model_dump_json() + "\n"})


def _origin(function: object) -> dict[str, Any]:
    """Finds the source of a module-level function, so that a package can hold its reference. Anything else has none."""
    home = inspect.isfunction(function) and sys.modules.get(function.__module__)
    name = getattr(function, "__name__", "")
    if not home or getattr(home, name, None) is not function:
        return {}
    try:
        source = inspect.getsource(home)
        if home.__name__ != "__main__" and not imports(source, "fusewright"):
            files = find_imports(f"import {home.__name__}", Search.here()).files
            return {"origin": (home.__name__, name), "files": files}
        script = _part_for(with_absolute_imports(source, home.__package__ or ""), name)
        return {"origin": (SCRIPT, name), "script": script, "files": find_imports(script, Search.here()).files}
    except (OSError, TypeError, SyntaxError, InputError):  # It has no file, as in a notebook.
        return {}


def _part_for(source: str, name: str) -> str:
    """Returns the statements of a script that define `name`, and those that define what they use."""
    body = [each for statement in ast.parse(source).body for each in _one_name_each(statement)]
    wanted, kept = {name, "annotations"}, set[ast.stmt]()
    while found := [statement for statement in body if statement not in kept and _defined_by(statement) & wanted]:
        kept.update(found)
        for statement in found:
            nodes = list(ast.walk(statement))
            used = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
            own = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
            own |= {node.arg for node in nodes if isinstance(node, ast.arg)}
            wanted |= used - own if isinstance(statement, ast.FunctionDef) else used
    return "\n\n\n".join(ast.unparse(statement) for statement in body if statement in kept) + "\n"


def _one_name_each(statement: ast.stmt) -> list[ast.stmt]:
    """Splits `import torch, fusewright`, so that needing one does not bring the other."""
    if isinstance(statement, ast.Import):
        return [ast.Import([alias]) for alias in statement.names]
    if isinstance(statement, ast.ImportFrom):
        return [ast.ImportFrom(statement.module, [alias], statement.level) for alias in statement.names]
    return [statement]


def _defined_by(statement: ast.stmt) -> set[str]:
    match statement:
        case ast.FunctionDef() | ast.ClassDef():
            return {statement.name}
        case ast.Import() | ast.ImportFrom():
            return {(alias.asname or alias.name).partition(".")[0] for alias in statement.names}
        case ast.Assign() | ast.AnnAssign() | ast.AugAssign():
            names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
            return {node.id for node in names if isinstance(node.ctx, ast.Store)}
    return set()
