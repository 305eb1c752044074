"""What each of the four agents takes and gives. Kernel-gen's are the runner's `TuneJob` and `Candidate`."""

from typing import Literal

from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.problem import Inspection, Machine, Prepared, Problem
from agent_runtime.contracts.schedule import Partition, Schedule
from agent_runtime.contracts.verdict import Verdict


class PlanRequest(Contract):
    problem: Problem


class Plan(Contract):
    inspection: Inspection
    worthwhile: bool
    reason: str


class DesignRequest(Contract):
    partition: Partition
    machine: Machine
    rejected: tuple[Schedule, ...] = ()
    """Schedules whose kernels failed a gate."""


class Design(Contract):
    schedules: tuple[Schedule, ...]
    """The likeliest first."""
    sketch: str


class VerifyRequest(Contract):
    problem: Prepared | Problem
    source: str
    filename: str = "kernel.py"
    timing: bool = True
    seed: int | None = None
    """None draws a new one, so that a kernel cannot be written against known inputs."""
    other_batches: tuple[dict[int, int], ...] = ()


Finding = Literal["faster", "faster than eager only", "no faster", "correct", "rejected"]


class Review(Contract):
    verdict: Verdict
    finding: Finding
    diagnosis: str
