"""The runner's jobs for kernel-gen's workbench. Their results inform an LLM, and no verdict rests on them."""

from typing import Literal

from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.graph import Graph
from agent_runtime.contracts.jobs import AssembleJob
from agent_runtime.contracts.problem import Prepared
from agent_runtime.contracts.schedule import Schedule

Action = Literal["build", "check", "check all", "time", "assembly"]


class TryJob(AssembleJob):
    action: Action
    allow_ops: tuple[str, ...] = ()
    rival: str | None = None
    """An earlier draft, which a timing runs in the same rounds. Without one, it runs eager."""
    number: int = 0
    """Counts a conversation's jobs. The bus would answer one that is the same as an earlier one from its store."""
    time_limit_s: float | None = None


class TryResult(Contract):
    passed: bool
    text: str
    time_ms: float | None = None
    rival_ms: float | None = None
    charge: float | None = None
    """The draft's scorecard's charge, where nothing can be timed."""
    rival_failed: bool = False
    """Whether the rival spoilt the timing. The text is then about the rival, and the draft is not at fault."""


class DraftJob(Contract):
    prepared: Prepared
    graph: Graph
    schedule: Schedule


class Draft(Contract):
    code: str
    """The generator's kernel, in the form that an LLM writes."""
