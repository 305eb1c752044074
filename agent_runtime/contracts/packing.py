"""The receipt of a package: what it holds, and which of its libraries have been verified."""

from typing import Literal

from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.problem import Problem
from agent_runtime.contracts.verdict import GateResult


class PackedLibrary(Contract):
    """A kernel's native code for one instruction set."""

    isa: str
    files: dict[str, str]
    """The SHA-256 of each file, by its path in the package."""
    compiler: str
    verified: bool
    why_not: str = ""
    gates: tuple[GateResult, ...] = ()


class PackedKernel(Contract):
    name: str
    kind: Literal["module", "function", "model"]
    operator: str | None = None
    """The schema of its `torch.library` operator."""
    kernel_sha256: str
    """The hash of kernel.py as its own receipt has it, before its builder was replaced."""
    dsl: str
    use: str = ""
    """A line of Python that shows how to get it."""
    libraries: tuple[PackedLibrary, ...] = ()
    not_built: dict[str, str] = {}
    """Why an instruction set has no library."""
    requires: tuple[str, ...] = ()
    """The distributions that it imports, besides torch."""
    notes: tuple[str, ...] = ()


class PackReceipt(Contract):
    version: int = 1
    fusewright: str
    created: str
    name: str
    package_version: str
    kernels: tuple[PackedKernel, ...]
    notes: tuple[str, ...] = ()


class Example(Contract):
    """What the Python API leaves beside a kernel, so that the gates can judge it again when it is packed."""

    version: int = 1
    kernel_sha256: str
    pickle_sha256: str
    python: str
    """The release that wrote the pickle, whose bytecode no other can run."""
    problem: Problem
    origin: tuple[str, str] | None = None
    """For a function, the module and the name from which it can be imported."""
    files: dict[str, str] = {}
    """The user's own files which that import needs."""
    script: str = ""
    """For a function of the main script, the part of the script that it uses."""
