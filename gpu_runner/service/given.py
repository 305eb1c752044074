"""Reads the kernel that a user starts from: its language, and the part of it that an LLM should see."""

import ast
import re
import textwrap

from agent_runtime.contracts.problem import Problem
from agent_runtime.errors import InputError
from gpu_runner.compiler.backends.building import intolerant
from gpu_runner.compiler.backends.named import python_helpers
from gpu_runner.problem.frameworks import FRAMEWORKS
from gpu_runner.problem.source import apply_edits, parse
from gpu_runner.service.placement import recognised

_WRITTEN = re.compile(r"^# The LLM's code\.\n(.*)^# The guard\.$", re.MULTILINE | re.DOTALL)
_FALL_BACK = re.compile(r"^def _fall_back_*\(", re.MULTILINE)
_ADDED = ("__init__", "refresh", "__reduce_ex__")
_KERNELS = re.compile(r'^(_KERNELS_*) = r"""\n(.*?)"""$', re.MULTILINE | re.DOTALL)


def wanted_dsl(problem: Problem, framework: str) -> str | None:
    """Returns the DSL that was named, or else the one that the user's kernel is written in."""
    if problem.dsl or not problem.start_from or framework in FRAMEWORKS:
        return problem.dsl
    source = problem.start_from.source
    # A file with a syntax error still shows its language in its imports.
    imports = "".join(f"import {name}\n" for name in re.findall(r"(?m)^(?:import|from) ([a-z]\w*)", source))
    dsl = recognised(source, "cpp") or recognised(imports, "cpp")
    return dsl.name if dsl else None


def own_code(source: str, dsl: str) -> str:
    """Takes from a kernel.py of Fusewright's what `assemble` adds again: the helpers, the reference and the guards.
    Any other kernel is returned whole."""
    source = intolerant(source)
    if written := _WRITTEN.search(source):
        return re.sub(r"\b_Written\b", "ModelNew", written[1]).strip() + "\n"
    try:
        return _generated(source, dsl) if _FALL_BACK.search(source) else source
    except (InputError, SyntaxError):  # An edit has broken it, which is for the LLM to mend.
        return source


def _generated(source: str, dsl: str) -> str:
    if kernels := _KERNELS.search(source):
        built = f'build_cpp(r"""\nusing namespace fw;\n\n{kernels[2]}""")'
        source = re.sub(rf"\b_build_*\(_SIMD_* \+ {kernels[1]}\)", lambda _: built, source)
    models = [s for s in parse(source, "kernel.py").body if isinstance(s, ast.ClassDef) and s.name == "ModelNew"]
    if not models:
        return source
    methods = [_unguarded(source, s) for s in models[-1].body if getattr(s, "name", "") not in _ADDED]
    model = "class ModelNew(Model):\n" + "\n\n".join(methods)
    source = apply_edits(source, [(models[-1], model)])
    used = _used_by_the_model(ast.parse(source), dsl)
    imports = dict.fromkeys(ast.unparse(s) for s in used if isinstance(s, ast.Import | ast.ImportFrom))
    others = [_text(source, s) for s in used if not isinstance(s, ast.Import | ast.ImportFrom)]
    return "\n\n\n".join(["\n".join(imports), *others]).strip() + "\n"


def _unguarded(source: str, method: ast.stmt) -> str:
    """A guard's `try` also names the tensors and the sizes, and those lines stay."""
    lines = source.split("\n")
    match method:
        case ast.FunctionDef(body=[ast.Try() as guard, ast.If() as refusal, *_]) if "covered" in _names(refusal.test):
            named = [textwrap.dedent(_text(source, s)) for s in guard.body if "covered" not in _names(s)]
            kept = [textwrap.indent(text, " " * guard.col_offset) for text in named]
            head, body = lines[method.lineno - 1 : guard.lineno - 1], lines[refusal.end_lineno : method.end_lineno]
            return "\n".join([*head, *kept, *body])
    return _text(source, method)


def _used_by_the_model(tree: ast.Module, dsl: str) -> list[ast.stmt]:
    """Returns the top-level statements that `ModelNew` depends on, without the problem's class and our helpers."""
    used, wanted, seen = list[ast.stmt](), {"ModelNew"}, {"Model"}
    while wanted:
        seen.add(name := wanted.pop())
        if python_helpers(name, dsl).definitions:
            continue
        for statement in tree.body:
            if statement not in used and name in _set_by(statement):
                used.append(statement)
                wanted |= _names(statement) - _locals(statement) - seen
    return sorted(used, key=lambda statement: statement.lineno)


def _set_by(statement: ast.stmt) -> set[str]:
    """An assignment to an attribute, such as `_lib.run.argtypes`, counts as setting its owner."""
    match statement:
        case ast.FunctionDef(name) | ast.ClassDef(name):
            return {name}
        case ast.Import(names) | ast.ImportFrom(_, names):
            return {alias.asname or alias.name.partition(".")[0] for alias in names}
        case ast.Assign(targets):
            return {name for target in targets for name in _names(target)}
        case ast.AnnAssign(target):
            return _names(target)
    return set()


def _locals(statement: ast.stmt) -> set[str]:
    nodes = list(ast.walk(statement))
    stored = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return stored | {node.arg for node in nodes if isinstance(node, ast.arg)}


def _names(node: ast.AST) -> set[str]:
    return {found.id for found in ast.walk(node) if isinstance(found, ast.Name)}


def _text(source: str, statement: ast.stmt) -> str:
    first = min([statement.lineno, *(decorator.lineno for decorator in getattr(statement, "decorator_list", ()))])
    return "\n".join(source.split("\n")[first - 1 : statement.end_lineno])
