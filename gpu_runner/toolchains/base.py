"""What a DSL provides."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler.ir.nest import Nest


@dataclass(frozen=True)
class Rendered:
    imports: tuple[str, ...]
    """Import statements beyond torch."""
    definitions: str
    """Module-level Python that defines the kernels."""
    launches: list[str]
    """A Python expression for each nest. Buffers and symbols are in scope under their own names."""
    reports_failure: bool
    """Whether a launch that met an index out of range says so with a true value."""
    kernels: str
    """The kernels alone, for a model to read."""


@dataclass(frozen=True)
class Support:
    """What is put in front of a model's code."""

    imports: tuple[str, ...] = ()
    definitions: str = ""


class Dsl(Protocol):
    name: str
    device: str
    """The torch device type that its kernels run on."""
    targets: tuple[str, ...]
    """What it can be written for without the hardware. The first is the default."""
    emulator: str | None
    """The module of `gpu_runner.toolchains.emulation` that takes the hardware's place."""

    def recognises(self, source: str) -> bool:
        """Whether a kernel's text looks like this language."""

    def toolchain(self, native: bool) -> dict[str, str]:
        """Names and versions. Raises `UndecidedError`, saying what to install, if something is missing."""

    def support(self, code: str) -> Support: ...


class Generated(Dsl, Protocol):
    """One that the generator can write."""

    contractions: tuple[type, ...]
    """The kinds that it can compute itself."""
    rivals_the_library: bool
    """Whether that is worth trying even with nothing to fuse."""

    def render(self, nests: Sequence[Nest], schedule: Schedule) -> Rendered: ...


def copied_from(path: Path) -> Support:
    """A builder's code, and its imports but for torch, which every kernel has, and our own, which are copied too."""
    text = path.read_text()
    statements = [s for s in ast.parse(text).body if isinstance(s, ast.Import | ast.ImportFrom)]
    needed = [line for line in map(ast.unparse, statements) if line != "import torch" and "gpu_runner" not in line]
    return Support(tuple(needed), "\n".join(text.split("\n")[statements[-1].end_lineno :]).strip())
