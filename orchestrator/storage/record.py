"""A run: what was asked, and the results that its steps have stored."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from pydantic import Field

from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.conversation import LlmUse
from agent_runtime.contracts.envelope import Envelope, Failure, now
from agent_runtime.contracts.messages import Optimize
from agent_runtime.contracts.problem import Problem
from agent_runtime.contracts.search import Described


def _run_id() -> str:
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"


class Run(Contract):
    version: int = 1
    id: str = Field(default_factory=_run_id)
    created: str = Field(default_factory=now)
    problem: Problem
    file: str | None = None
    """Where the problem was read from."""
    named: tuple[str, ...] = ()
    """The words that named the problem, if it was given as `pkg.module:name` or with `--inputs`."""
    out: str | None = None
    """Where `kernel.py` and `receipt.json` are delivered."""
    budget_s: float | None = None
    airgap: bool = True
    """Like `recalls`, its default is what holds for a run that was stored without it."""
    recalls: bool = False
    """Whether it reads and adds to the memory of other runs."""
    fresh: bool = False
    budget: dict[str, Any] = Field(default_factory=dict)
    """Fields of a `SearchBudget`, in place of the planner's own."""
    model_flags: dict[str, Any] = Field(default_factory=dict)
    project: str | None = None
    """The folder whose fusewright.toml applies."""
    described: Described | None = None

    @property
    def earlier_calls(self) -> tuple[LlmUse, ...]:
        """The LLM calls that wrote its problem file."""
        return self.described.calls if self.described else ()

    @classmethod
    def ordered(cls, order: Optimize) -> "Run":
        has_own_limit = order.budget_s != Optimize.model_fields["budget_s"].default
        return cls(
            problem=order.problem(),
            budget_s=order.budget_s,
            airgap=order.airgap,
            budget=({"seconds": order.budget_s} if has_own_limit else {}) | order.budget,
            recalls=True,
            fresh=order.fresh,
            described=order.described,
        )


@dataclass(frozen=True)
class Record:
    run: Run
    results: dict[str, dict[str, Any]]
    """Each step's result, by step id. The fields below have the same keys."""
    durations: dict[str, float] = field(default_factory=dict)
    failures: dict[str, Failure] = field(default_factory=dict)
    uses: dict[str, list[LlmUse]] = field(default_factory=dict)

    @property
    def spent_s(self) -> float:
        return sum(self.durations.values())

    @classmethod
    def of(cls, run: Run, trace: Iterable[Envelope]) -> "Record":
        record = cls(run, {})
        for envelope in trace:
            match envelope.payload_type, envelope.parent_id:
                case "result", str(step_id) if step_id not in record.results:
                    record.results[step_id], record.durations[step_id] = envelope.payload, envelope.duration_s or 0
                case "error", str(step_id):
                    record.failures[step_id] = envelope.read(Failure)
                case "model", str(step_id):
                    record.uses.setdefault(step_id, []).append(envelope.read(LlmUse))
        return record
