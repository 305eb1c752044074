"""What a DSL provides."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.codegen.nest import Nest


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
    interpreted_module: str | None
    """If its kernels can also be checked on a CPU, the module whose import marks one."""

    def toolchain(self) -> dict[str, str]:
        """Names and versions. Raises `UndecidedError`, saying what to install, if something is missing."""

    def render(self, nests: Sequence[Nest], schedule: Schedule) -> Rendered: ...

    def support(self, code: str) -> Support: ...
