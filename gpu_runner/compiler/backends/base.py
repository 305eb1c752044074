"""What a backend provides, and the pieces of kernel.py that it returns."""

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler.ir.nest import Nest

RUNTIME = Path(__file__).parents[1] / "runtime"


@dataclass(frozen=True)
class Rendered:
    imports: tuple[str, ...]
    """The import statements that the kernels need, apart from torch."""
    definitions: str
    """Module-level Python that defines the kernels."""
    launches: list[str]
    """A Python expression for each nest, or nothing if the next launch covers it too. Buffers and symbols are in scope
    under their own names."""
    reports_failure: bool
    """Whether a launch that met an index out of range says so with a true value."""
    kernels: str
    """The kernels alone, for an LLM to read."""


@dataclass(frozen=True)
class Support:
    """Code that is copied into kernel.py for the rest to call, and the imports that it needs."""

    imports: tuple[str, ...] = ()
    definitions: str = ""


@dataclass(frozen=True)
class Backend:
    """A language that the compiler can print loop nests in."""

    render: Callable[[Sequence[Sequence[Nest]], Schedule], Rendered]
    """It takes the nests in runs, within which no other step comes between one and the next."""
    templates: tuple[type, ...]
    """The kinds of template kernel that it has. The others stay calls to the vendor's library."""
    rivals_the_library: bool
    """Whether its template kernels are worth trying even with no epilogue to fuse."""


def copied_from(path: Path) -> Support:
    """Reads a file to copy into kernel.py. Imports of torch and of other copied files are left out."""
    text = path.read_text()
    statements = [s for s in ast.parse(text).body if isinstance(s, ast.Import | ast.ImportFrom)]
    needed = [line for line in map(ast.unparse, statements) if line != "import torch" and "gpu_runner" not in line]
    return Support(tuple(needed), "\n".join(text.split("\n")[statements[-1].end_lineno :]).strip())
