"""Replaces the builder in a generated module's text, so that it loads its libraries and compiles nothing."""

import ast
import re
from collections.abc import Sequence
from pathlib import Path

from gpu_runner.compiler.backends.base import copied_from
from gpu_runner.problem.source import apply_edits, parse

WIDEST_FIRST = ("avx512", "avx2", "neon")
_BUILDERS = {
    "_build": "[source], ''",
    "_build_units": "units, helpers",
    "build_cpp": (
        "[f'{_FW_SHARED}\\n{_SIMD}\\n#line 1 \"cpp\"\\n{source}', "
        "*([_FW_SHARED + _FW_TEMPLATES] if _FW_TEMPLATES else [])], ''"
    ),
}
"""For each builder of runtime/, the translation units of its library and the helpers that they start with."""
_COMPILING = ("_compile_errors", "_precompiled", "_compile", "_cached", "_compiler")
"""What only the builders use. Each comes before those that it calls."""
_TOOLCHAIN = re.compile(r'The\s+kernel\s+also\s+needs\s[^"]*?\sWithout\s+those,')
"""What the header says of the compiler, which a packed module no longer needs."""
_LOADER = Path(__file__).with_name("shipped") / "loader.py"


def has_builder(source: str) -> bool:
    return bool(_builders(parse(source, "kernel.py")))


def packed_source(source: str, libraries: str = "lib", order: Sequence[str] = WIDEST_FIRST) -> str:
    """Returns the module with a loader for a builder. `libraries` is absolute, or relative to the module's folder."""
    loader = copied_from(_LOADER)
    # All in one function, so that none of its names can clash with the reference's.
    body = [
        '"""Loads the library that `fusewright pack` built from these translation units."""',
        *loader.imports,
        "import torch",
        "",
        loader.definitions.replace("\n\n\n", "\n\n"),
        "",
        f"folder = os.path.join(os.path.dirname(os.path.abspath(__file__)), {libraries!r})",
        f"return _load_packed(units, folder, {tuple(order)!r})",
    ]
    if has_builder(source):
        source = _TOOLCHAIN.sub("It is packed, and loads a library that was built ahead. Without one,", source, count=1)
    return _replaced(source, "def _packed_library(units, helpers):\n" + re.sub(r"(?m)^(?=.)", "    ", "\n".join(body)))


def recording_source(source: str) -> str:
    """Returns the module with a builder that reports to the sandbox's `Packer`, and builds nothing."""
    return _replaced(source, "from gpu_runner.service.packing.packer import record as _packed_library")


def _builders(tree: ast.Module) -> list[ast.FunctionDef]:
    """A builder's name ends in underscores if the reference has taken the plain one."""
    functions = (statement for statement in tree.body if isinstance(statement, ast.FunctionDef))
    return [f for f in functions if f.name.rstrip("_") in _BUILDERS and "_cached" in ast.unparse(f)]


def _replaced(source: str, definition: str) -> str:
    if not (builders := _builders(parse(source, "kernel.py"))):
        return source
    edits = []
    for builder in builders:
        names = ", ".join(argument.arg for argument in builder.args.args)
        text = f"def {builder.name}({names}):\n    return _packed_library({_BUILDERS[builder.name.rstrip('_')]})"
        edits.append((builder, f"{definition}\n\n\n{text}" if builder is builders[0] else text))
    source = apply_edits(source, edits)
    tree = parse(source, "kernel.py")
    unused: list[ast.stmt] = []
    for name in _COMPILING:
        used = {n.id for s in tree.body if s not in unused for n in ast.walk(s) if isinstance(n, ast.Name)}
        # A function of the reference's may have such a name too, but comes after the builders.
        unused += [
            s
            for s in tree.body
            if isinstance(s, ast.FunctionDef) and s.name.rstrip("_") == name and s.name not in used
            if s.lineno < builders[0].lineno or name in _COMPILING[:2]
        ][:1]
    return apply_edits(source, [(statement, "") for statement in unused])
