"""The receipt of a package: what it holds, and which of its libraries have been verified."""

from typing import Literal

from agent_runtime.contracts.base import Contract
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
