"""A run: what was asked, and the results that its steps have stored."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from pydantic import Field

from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.envelope import Envelope, now
from agent_runtime.contracts.problem import Problem


def _run_id() -> str:
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"


class Run(Contract):
    version: int = 1
    id: str = Field(default_factory=_run_id)
    created: str = Field(default_factory=now)
    problem: Problem
    out: str | None = None
    """Where `kernel.py` and `receipt.json` are delivered."""
    budget_s: float | None = None


@dataclass(frozen=True)
class Record:
    run: Run
    results: dict[str, dict[str, Any]]
    """By step id. A step that ended in an error has none, so resuming tries it again."""
    spent_s: float = 0

    @classmethod
    def of(cls, run: Run, trace: Iterable[Envelope]) -> "Record":
        first: dict[str, Envelope] = {}
        for envelope in trace:
            if envelope.payload_type == "result" and envelope.parent_id:
                first.setdefault(envelope.parent_id, envelope)
        spent_s = sum(envelope.duration_s or 0 for envelope in first.values())
        return cls(run, {step_id: envelope.payload for step_id, envelope in first.items()}, spent_s)
