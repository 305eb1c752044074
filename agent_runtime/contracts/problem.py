"""What is to be optimised, and what the runner found out about it."""

import hashlib

from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.graph import Graph
from agent_runtime.contracts.schedule import Partition


class LiveModule(Contract):
    """A module from the caller's own process, which stands in for a problem file."""

    path: str
    """A file that the caller wrote, holding a copy of the module and its example inputs for the gates."""
    graph: Graph


class Problem(Contract):
    source: str
    filename: str = "problem.py"
    overrides: dict[str, str] = {}
    """Module-level names, and the Python literals that replace their values."""
    fit_bytes: int | None = None
    eval: bool = False
    dsl: str | None = None
    """None takes the DSL of the best device present."""
    target: str | None = None
    timeout_s: float = 60
    """The limit on any one call into the problem's or a kernel's code."""
    live: LiveModule | None = None


class Machine(Contract):
    device: str
    """The torch device type."""
    name: str
    target: str
    """The instruction set: avx2, neon, sm_90 and so on."""
    threads: int
    toolchain: dict[str, str]


class Prepared(Contract):
    """A problem that is known to load and run here, with every option written into its source."""

    problem: Problem
    machine: Machine
    sizes: dict[str, str] = {}
    """What `--set` and `--fit` changed."""
    input_shapes: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def dsl(self) -> str:
        assert self.problem.dsl, "preparing a problem settles its DSL"
        return self.problem.dsl


class Inspection(Contract):
    prepared: Prepared
    graph: Graph
    partition: Partition
    reference: str
    """The problem in the form of a kernel file, which is handed over when no kernel beats it."""


def sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
