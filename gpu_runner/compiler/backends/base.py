"""What a backend provides, and the pieces of kernel.py that it returns."""

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler.ir.expr import Buffer
from gpu_runner.compiler.ir.nest import Nest

RUNTIME = Path(__file__).parents[1] / "runtime"


class Run(NamedTuple):
    """Nests with no other step between one and the next."""

    nests: tuple[Nest, ...]
    kept: frozenset[str]
    """The names of the buffers that they write, and that are needed afterwards."""


class Launch(NamedTuple):
    code: str
    """A Python expression. Buffers and symbols are in scope under their own names."""
    allocates: Sequence[Buffer]
    """The buffers to allocate beforehand."""
    uses: Sequence[str]
    """The names of the buffers that it is passed."""
    can_fail: bool = False
    """Whether its value is true if it met an index out of range."""


@dataclass(frozen=True)
class Support:
    """Code that is copied into kernel.py for the rest to call, and the imports that it needs."""

    imports: tuple[str, ...] = ()
    definitions: str = ""


@dataclass(frozen=True)
class Rendered:
    imports: tuple[str, ...]
    """The import statements that the kernels need, apart from torch."""
    definitions: str
    """Module-level Python that defines the kernels."""
    launches: list[list[Launch]]
    """The launches of each run."""
    kernels: str
    """The kernels alone, for an LLM to read."""
    as_written: Support
    """The definitions as an LLM would write them, with no builder and no helpers."""


@dataclass(frozen=True)
class Backend:
    """A language that the compiler can print loop nests in."""

    render: Callable[[Sequence[Run], Schedule, bool], Rendered]
    """Its last argument says whether each kernel is to be built and cached by itself."""
    identify: Callable[[Nest, Schedule], str]
    """It returns a digest of a nest's kernel, which is the same for equal kernels in any graph."""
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
