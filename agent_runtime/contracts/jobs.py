"""The runner's jobs, which agents call as tools."""

from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.graph import Graph
from agent_runtime.contracts.problem import Machine, Prepared
from agent_runtime.contracts.schedule import Partition, Schedule
from agent_runtime.contracts.verdict import Earlier


class DesignRequest(Contract):
    partition: Partition
    machine: Machine
    rejected: tuple[Schedule, ...] = ()
    """Schedules whose kernels failed a gate."""


class Schedules(Contract):
    schedules: tuple[Schedule, ...]
    """The likeliest to be fastest comes first."""


class TuneJob(Contract):
    prepared: Prepared
    graph: Graph
    schedules: tuple[Schedule, ...]


class Trial(Contract):
    schedule: Schedule
    time_ms: float | None = None
    failure: str | None = None


class Candidate(Contract):
    source: str
    schedule: Schedule
    partition: Partition
    trials: tuple[Trial, ...] = ()
    excerpt: str = ""
    """Its kernels and their launches, without the helpers and the guard."""


class AssembleJob(Contract):
    prepared: Prepared
    graph: Graph
    code: str
    """The code as an LLM wrote it."""


class Assembled(Contract):
    source: str = ""
    fault: str | None = None


class VerifyJob(Contract):
    prepared: Prepared
    source: str
    filename: str = "kernel.py"
    timing: bool = True
    seed: int | None = None
    """None has the runner draw one, so that a kernel cannot be written against known inputs."""
    other_batches: tuple[dict[int, int], ...] = ()
    """Further shapes that the kernel claims: each maps a tensor input's position to its leading size."""
    allow_ops: tuple[str, ...] = ()
    """PyTorch's operators that the kernel may call, beyond those that any kernel may. `*` stands for any text."""
    against: Earlier | None = None
    profile: bool = False
    strict: bool = False
    """Whether Fusewright would deliver this kernel. If so, what is only a note for a user's kernel rejects it."""
    time_limit_s: float | None = None
    """The limit on all the gates together. Past it, the job ends in a `BudgetError` with no verdict."""
