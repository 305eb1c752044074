"""Lets kernel.py load where its kernels cannot be built, by putting a `try` around each statement that may build."""

import ast
import re
import sys
import textwrap
from collections.abc import Iterator

_TOLERATED = re.compile(
    r"^( *)try:  # It may fail to build\.\n(?: +_require_cpu_*\(.*\n)?\1    ((?s:.*?))\n"
    r"\1except Exception_*:\n.*_Unbuilt_*\(\)$",
    re.MULTILINE,
)
_ALWAYS_THERE = {"torch", *sys.stdlib_module_names}
WITH_TRITON = "Triton, a GPU, and the C compiler and writable cache that Triton itself needs"
WITH_A_COMPILER = "a C++17 compiler with OpenMP (c++, or $CXX) and a writable temporary folder for its first build"


def tolerant(code: str, precondition: str = "") -> str:
    """Wraps the imports and calls that run when `code` is loaded. `precondition` is a statement to run before each.
    Only a statement's first line is indented, so that no string changes."""
    lines = code.split("\n")
    for statement in sorted(_may_build(ast.parse(code).body), key=lambda each: -each.lineno):
        first, last = statement.lineno - 1, (statement.end_lineno or statement.lineno) - 1
        indent = lines[first].encode()[: statement.col_offset].decode()
        rest = lines[last].encode()[statement.end_col_offset :].strip()
        if indent.strip(" ") or rest[:1] not in (b"", b"#"):  # It shares a line with another statement.
            continue
        lines[first] = f"    {lines[first]}"
        replaced = " = ".join([*_bound_by(statement), "_Unbuilt()"])
        lines[last + 1 : last + 1] = [f"{indent}except Exception:", f"{indent}    {replaced}"]
        before = [f"{indent}    {precondition}"] if precondition else []
        lines[first:first] = [f"{indent}try:  # It may fail to build.", *before]
    return "\n".join(lines)


def intolerant(source: str) -> str:
    """Undoes `tolerant`."""
    return _TOLERATED.sub(r"\1\2", source)


def _bound_by(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return [alias.asname or alias.name.partition(".")[0] for alias in statement.names if alias.name != "*"]
    targets = [statement.target] if isinstance(statement, ast.AnnAssign) else getattr(statement, "targets", [])
    nodes = (node for target in targets for node in ast.walk(target))
    return [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]


def _may_build(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in body:
        match statement:
            case ast.Import() | ast.ImportFrom() if not _is_always_there(statement):
                yield statement
            case ast.Assign() | ast.AnnAssign() | ast.Expr() | ast.Assert():
                if any(isinstance(node, ast.Call) for node in ast.walk(statement)):
                    yield statement
            case ast.If() | ast.For() | ast.With() | ast.ClassDef(decorator_list=[]):
                yield from _may_build([*statement.body, *getattr(statement, "orelse", ())])


def _is_always_there(statement: ast.stmt) -> bool:
    """PyTorch's builder of extensions imports setuptools, which may be missing."""
    return set(_packages(statement)) <= _ALWAYS_THERE and "cpp_extension" not in ast.unparse(statement)


def _packages(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module.partition(".")[0]


def needs(framework: str, toolchain: str, reference: str) -> str:
    """Prints the header's lines on what the file needs. `toolchain` is what its kernels do."""
    packages = dict.fromkeys([framework, *sorted(set(_packages(ast.parse(reference))) - sys.stdlib_module_names)])
    text = f"{', '.join(filter(None, packages))}, and not Fusewright."
    if toolchain:
        text += f" The kernel also needs {toolchain}. Without those, the file runs the reference and warns once."
    return textwrap.fill(f"{'Needs':<12}{text}", 118, subsequent_indent=" " * 12)
