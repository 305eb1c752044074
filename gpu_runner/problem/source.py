"""Reads and edits a problem's text without running it. Edits keep line numbers, so errors point at the user's file."""

import ast
import contextlib
import importlib.util
import operator
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from agent_runtime.contracts.problem import normalised
from agent_runtime.errors import InputError
from agent_runtime.units import show_bytes

MAX_SOURCE_BYTES = 2_000_000
IMPORTS_FOLDER = "user-imports-"
"""How the name starts of the folder in which a child keeps the files that a problem imports."""
_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
}
_ACCELERATORS = ("cuda", "npu")
Edit = tuple[ast.expr | ast.stmt, str]


def read_source(path: Path) -> str:
    """Returns a Python file's text with LF line ends. Like Python, it reads UTF-8 or the declared encoding."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_SOURCE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_SOURCE_BYTES:
        raise InputError(f"{path} is larger than the limit of {show_bytes(MAX_SOURCE_BYTES)} for a source file")
    try:
        return normalised(importlib.util.decode_source(data))
    except (SyntaxError, UnicodeError, LookupError) as error:
        raise InputError(
            f"{path} is not UTF-8, and has no `# coding:` line that fits it ({error}); save it as UTF-8, "
            "in PowerShell with `Out-File -Encoding utf8`"
        ) from None


def parse(source: str, filename: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(source, filename, "exec", dont_inherit=True)
            return ast.parse(source, filename)
    except SyntaxError as error:
        place = f"{filename}, line {error.lineno}" if error.lineno else filename
        raise InputError(f"{place}: syntax error: {error.msg}{quoted_line(source, error.lineno)}") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"{filename} is not Python source: {error}") from None


def quoted_line(source: str, line: int | None) -> str:
    lines = source.split("\n")
    return f"\n    {lines[line - 1].strip()[:200]}" if line and 0 < line <= len(lines) else ""


def apply_edits(source: str, edits: Iterable[Edit]) -> str:
    """Replaces each node with its text. The nodes must not overlap."""
    data = source.encode()
    starts = [0, *(match.end() for match in re.finditer(b"\n", data))]
    for node, text in sorted(edits, key=lambda edit: (edit[0].lineno, edit[0].col_offset), reverse=True):
        assert node.end_lineno is not None and node.end_col_offset is not None
        if spanned := node.end_lineno - node.lineno - text.count("\n"):
            text = f"({text}{chr(10) * spanned})" if isinstance(node, ast.expr) else text + "\n" * spanned
        begin, end = starts[node.lineno - 1] + node.col_offset, starts[node.end_lineno - 1] + node.end_col_offset
        data = data[:begin] + text.encode() + data[end:]
    return data.decode()


def assignments(tree: ast.Module | ast.FunctionDef) -> Iterator[tuple[ast.Assign | ast.AnnAssign, list[str]]]:
    """Yields the assignments directly in a body, with the names that each binds."""
    for statement in tree.body:
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            parts = (node for target in targets for node in ast.walk(target))
            yield statement, [n.id for n in parts if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]


def settable(tree: ast.Module) -> list[tuple[ast.Assign | ast.AnnAssign, list[str]]]:
    """Returns the module's assignments, and those of other names in the functions that make the inputs."""
    found = list(assignments(tree))
    taken = {name for _, names in found for name in names}
    makers = [f for f in tree.body if isinstance(f, ast.FunctionDef) and f.name in ("get_inputs", "get_init_inputs")]
    return found + [(s, names) for maker in makers for s, names in assignments(maker) if not taken & set(names)]


def whole_number(node: ast.AST, known: Mapping[str, int] | None = None) -> int | None:
    """Returns the value of an integer expression such as `4096` or `2 ** 14`, which may use the `known` names."""
    if isinstance(node, ast.Name):
        return (known or {}).get(node.id) or None
    if isinstance(node, ast.Constant):
        return node.value if type(node.value) is int else None
    if not isinstance(node, ast.BinOp) or type(node.op) not in _ARITHMETIC:
        return None
    left, right = whole_number(node.left, known), whole_number(node.right, known)
    grows = isinstance(node.op, ast.Pow | ast.LShift)
    if left is None or right is None or abs(left) > 2**64 or (grows and not 0 <= right <= 64):
        return None
    with contextlib.suppress(ZeroDivisionError):
        return int(_ARITHMETIC[type(node.op)](left, right))
    return None


def with_overrides(source: str, filename: str, overrides: Mapping[str, str]) -> str:
    """Gives names new values at the place where they are set, so that derived sizes follow."""
    found = settable(parse(source, filename))
    known = list(dict.fromkeys(name for _, names in found for name in names))
    values = {}
    for name, text in overrides.items():
        if name not in known:
            raise InputError(f"{filename} sets no module-level `{name}`; it sets: {', '.join(known) or 'nothing'}")
        values[name] = python_literal(name, text)
    edits: list[Edit] = []
    for statement, names in found:
        if changed := [name for name in names if name in values]:
            target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
            if len(names) == 1 and isinstance(target, ast.Name) and statement.value:
                edits.append((statement.value, values[names[0]]))
            else:
                again = "".join(f"; {name} = {values[name]}" for name in changed)
                edits.append((statement, f"{ast.get_source_segment(source, statement)}{again}"))
    return apply_edits(source, edits)


def python_literal(name: str, text: str) -> str:
    if re.fullmatch(r"\d{1,3}(,\d{3})+", text.strip()):
        raise InputError(f"{name}={text} could be one number or several; drop the commas, or add brackets")
    try:
        return repr(ast.literal_eval(text.strip()))
    except (ValueError, SyntaxError, TypeError):
        raise InputError(f"{name}={text}: the value must be a Python literal, such as 64 or '(8, 128)'") from None


def on_cpu(source: str, filename: str, is_imported: bool = False) -> str:
    """Turns requests for an accelerator into requests for the CPU. Tests of which device is in use are left alone. So
    are an imported module's tables and decorators, which may hold something for each device."""
    while "cuda" in source or "npu" in source:  # One edit at a time, since `x.cuda().cuda()` nests.
        tree = parse(source, filename)
        asking = [n for n in ast.walk(tree) if isinstance(n, ast.Compare) or _calls(n, "autocast")]
        if is_imported:
            tables = ast.Dict | ast.Set | ast.List | ast.Tuple | ast.Subscript | ast.MatchValue
            asking += [node for node in ast.walk(tree) if isinstance(node, tables)]
            asking += [each for node in ast.walk(tree) for each in getattr(node, "decorator_list", ())]
        parts = [part for node in asking for part in ast.iter_child_nodes(node)]
        parts += [part.value for part in parts if isinstance(part, ast.keyword)]
        spared = {id(part) for part in parts if isinstance(part, ast.Constant)}
        edits = ((node, _for_cpu(node, source)) for node in ast.walk(tree) if id(node) not in spared)
        if not (edit := next(((cast(ast.expr, node), text) for node, text in edits if text), None)):
            break
        source = apply_edits(source, [edit])
    return source


def _for_cpu(node: ast.AST, source: str) -> str | None:
    """Returns the text to put in the node's place, if it asks for an accelerator."""
    if isinstance(node, ast.Constant) and re.fullmatch(r"(cuda|npu)(:\d+)?", str(node.value)):
        return '"cpu"'
    if isinstance(node, ast.JoinedStr) and re.fullmatch(r"f.(cuda|npu):\{.*\}.", ast.unparse(node)):
        return '"cpu"'
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _ACCELERATORS:
        owner = ast.get_source_segment(source, node.func.value)
        is_bare = isinstance(node.func.value, ast.Name | ast.Call | ast.Attribute | ast.Subscript)
        return f"{owner}.cpu()" if is_bare else f"({owner}).cpu()"
    return None


def as_if_on_gpu(source: str, filename: str) -> str:
    """Edits a kernel for emulation, so that CPU tensors also pass its tests of which device they are on."""
    source, edits = on_cpu(source, filename), list[Edit]()
    for node in ast.walk(parse(source, filename)):
        if isinstance(node, ast.Constant) and node.value in _ACCELERATORS:
            edits.append((node, '"cpu"'))
        elif _calls(node, "cuda.is_available"):
            edits.append((cast(ast.Call, node), "True"))
        elif isinstance(node, ast.Attribute) and node.attr in ("is_cuda", "is_npu"):
            edits.append((node, f"({ast.get_source_segment(source, node.value)}).is_cpu"))
    return apply_edits(source, edits)


def imports(source: str, package: str) -> bool:
    """Whether the source imports the package. A file that cannot be parsed does not, and loading it will say why."""
    try:
        nodes = list(ast.walk(parse(source, "")))
    except InputError:
        return False
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    return any(name.partition(".")[0] == package for name in names)


def _calls(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func).endswith(name)


@dataclass(frozen=True)
class Embedded:
    """A problem's text, made fit to stand in the middle of another file."""

    futures: tuple[str, ...]
    body: str


def embeddable(source: str) -> Embedded:
    tree = parse(source, "problem")
    futures = [s for s in tree.body if isinstance(s, ast.ImportFrom) and s.module == "__future__"]
    guards = ("__name__ == '__main__'", "'__main__' == __name__")
    mains = [s for s in tree.body if isinstance(s, ast.If) and not s.orelse and ast.unparse(s.test) in guards]
    shares_a_line = [s for s in futures if ";" in source.split("\n")[s.lineno - 1]]
    body = apply_edits(source, [(s, "pass" if s in shares_a_line else "") for s in (*futures, *mains)])
    return Embedded(tuple(map(ast.unparse, futures)), without_encoding_line(body).strip())


def without_encoding_line(source: str) -> str:
    """Blanks a `# coding:` line, since the text is written out as UTF-8 whatever it was saved as."""
    lines = source.split("\n")
    head = ["" if re.match(r"\s*#.*?coding[:=]", line) else line for line in lines[:2]]
    return "\n".join(head + lines[2:])
