"""Asks an agent from a pure function: either the record has the answer, or the function stops and names the step."""

from dataclasses import dataclass, field, replace

from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.conversation import LlmUse
from agent_runtime.contracts.envelope import Envelope
from agent_runtime.contracts.steps import VerifyRequest
from agent_runtime.contracts.tasks import Task
from agent_runtime.core.agent import Handler
from agent_runtime.core.tool import Gives, Takes
from orchestrator.storage.record import Record

SENDER = "orchestrator"


@dataclass(frozen=True)
class Step:
    id: str
    agent: str
    payload_type: str
    payload: Contract
    consults: bool = False
    """Whether the step waits for an LLM, and uses no runner."""

    @property
    def time_limit_s(self) -> float | None:
        """Returns the time that the record says is left, for a step of the search."""
        if isinstance(self.payload, Task):
            return self.payload.allowance.seconds
        return self.payload.time_limit_s if isinstance(self.payload, VerifyRequest) else None

    def within(self, left_s: float) -> "Step":
        """Returns the step with that time limit, if it has one at all."""
        if self.time_limit_s is None:
            return self
        change: dict[str, object] = {"time_limit_s": left_s}
        if isinstance(self.payload, Task):
            change = {"allowance": self.payload.allowance.model_copy(update={"seconds": left_s})}
        return replace(self, payload=self.payload.model_copy(update=change))

    def envelope(self, trace_id: str) -> Envelope:
        return Envelope(
            id=self.id,
            trace_id=trace_id,
            sender=SENDER,
            recipient=self.agent,
            payload_type=self.payload_type,
            payload=self.payload.model_dump(mode="json"),
        )


class WaitingError(Exception):
    """The run can go no further until one of these is done. They can be done at the same time."""

    def __init__(self, *steps: Step) -> None:
        self.steps = steps


@dataclass
class Asker:
    record: Record
    asked: list[str] = field(default_factory=list)

    def step_id(self, agent: str, key: str) -> str:
        return f"{self.record.run.id}.{key}.{agent}"

    def ask(self, agent: str, handler: Handler[Takes, Gives], key: str, request: Takes) -> Gives:
        """Returns the step's result. Raises `WaitingError` if it has none yet, or the error that it ended in.

        `key` must end in a number, which is how the bus tells a step's id from a user's (`STEP_ID` in intake.py).
        """
        self.asked.append(step_id := self.step_id(agent, key))
        if step_id in self.record.results:
            return handler.gives.model_validate(self.record.results[step_id])
        if step_id in self.record.failures:
            raise self.record.failures[step_id].error()
        raise WaitingError(Step(step_id, agent, handler.name, request, handler.consults))

    def uses(self, *also: str) -> list[LlmUse]:
        return [use for step_id in (*self.asked, *also) for use in self.record.uses.get(step_id, ())]

    @property
    def spent_s(self) -> float:
        return sum(self.record.durations.get(step_id, 0) for step_id in self.asked)
