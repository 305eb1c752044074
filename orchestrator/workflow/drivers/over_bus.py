"""Drives a run by sending its steps over the bus.

It keeps no state of its own. When an orchestrator dies, the `optimize` message is delivered again, and the steps
that had finished return their stored results at once.
"""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from agent_runtime.bus.connection import retry
from agent_runtime.bus.presence import Presence
from agent_runtime.bus.producer import Submission
from agent_runtime.contracts.envelope import Envelope, Failure, now
from agent_runtime.contracts.messages import Optimize
from agent_runtime.contracts.problem import Prepared
from agent_runtime.contracts.steps import Plan, PlanRequest, Review, VerifyRequest
from agent_runtime.core.findings import is_faithful
from agent_runtime.errors import CancelledError, FusewrightError, NotFoundError
from agent_runtime.service.job import Job
from agent_runtime.telemetry.genai import note_delivery, run_span
from agent_runtime.telemetry.local import here
from agent_runtime.telemetry.spans import Scope
from orchestrator.storage.recall import Key, RedisMemory, recall
from orchestrator.storage.record import Record, Run
from orchestrator.storage.run_store import RunStore, RunSummary
from orchestrator.workflow.advance import Finished, advance
from orchestrator.workflow.conclusion import conclude
from orchestrator.workflow.learning import learn
from orchestrator.workflow.steps import Step

Result = TypeVar("Result")


def drive(job: Job) -> Envelope:
    driver = _Driver(job)
    with job.traced(), run_span(driver.run.id, driver.run.problem.filename) as span:
        return _to_the_end(driver, job.message, span)


def _to_the_end(driver: "_Driver", message: Envelope, span: Scope) -> Envelope:
    try:
        finished = driver.finish()
        driver.retry(lambda: learn(driver.memory, driver.run, finished))
        delivery = conclude(driver.run, finished)
    except FusewrightError as error:
        span.fail(type(error).__name__, str(error))
        state = "cancelled" if isinstance(error, CancelledError) else "failed"
        return driver.save(message.reply("error", Failure.of(error)), state, str(error))
    note_delivery(span, delivery.receipt, delivery.speedup, delivery.failure)
    state, detail = delivery.ending
    return driver.save(delivery.as_reply(message).lasting(driver.record().spent_s), state, detail, delivery.speedup)


class _Driver:
    def __init__(self, job: Job) -> None:
        self.job, self.producer, self.store = job, job.producer, RunStore(job.producer)
        self.memory, order = RedisMemory(job.producer.connection), job.message.read(Optimize)
        self.run = Run.ordered(order).model_copy(update={"id": job.message.id})
        self._summary = RunSummary(id=self.run.id, problem=order.filename, created=now(), state="running", detail="")
        with contextlib.suppress(NotFoundError):
            created = self.retry(lambda: self.store.summary(self.run.id)).created
            self._summary = self._summary.model_copy(update={"created": created})
        self._replies: list[Envelope] = []
        self._uses: list[Envelope] = []
        self._sent: dict[str, Step] = {}

    def retry(self, action: Callable[[], Result]) -> Result:
        return retry(action, self.job.waiting)

    def record(self) -> Record:
        return Record.of(self.run, [*self._replies, *self._uses])

    def save(
        self, envelope: Envelope, state: str = "running", detail: str = "", speedup: float | None = None
    ) -> Envelope:
        detail = detail or f"with the {' and the '.join(dict.fromkeys(step.agent for step in self._sent.values()))}"
        summary = self._summary.model_copy(update={"state": state, "detail": detail, "speedup": speedup})
        self.retry(lambda: self.store.save(summary, envelope))
        return envelope

    def finish(self) -> Finished:
        while isinstance(steps := advance(self.record()), tuple):
            if isinstance(key := steps[0].payload, Key):
                self._replies.append(self._recalled(steps[0], key))
                continue
            for step in steps:
                if step.id not in self._sent:
                    self._sent[step.id] = step
                    origin = {"team": self.job.message.team, "traceparent": here().traceparent}
                    request = self.save(step.envelope(self.run.id).model_copy(update=origin))
                    submission = Submission(request, step.agent, internal=True, parent=self.run.id)
                    self.retry(partial(self.producer.send, submission))
            self._receive()
        return steps

    def _recalled(self, step: Step, key: Key) -> Envelope:
        """A run that was taken over must see what it saw the first time."""
        trace = self.retry(lambda: self.store.trace(self.run.id))
        if earlier := next((envelope for envelope in trace if envelope.parent_id == step.id), None):
            return earlier
        found = self.retry(lambda: recall(self.memory, key))
        return self.save(step.envelope(self.run.id).reply("result", found), detail="with the planner")

    def _receive(self) -> None:
        step_id, reply = self.producer.wait_for_any(list(self._sent), self.job.waiting)
        self.save(reply)
        step = self._sent.pop(step_id)
        if step.consults:
            trace = self.retry(lambda: self.store.trace(self.run.id))
            self._uses = [envelope for envelope in trace if envelope.payload_type == "model"]
        is_sound = partial(_is_attested, Presence(self.producer.connection), step, reply)
        if reply.payload_type == "result" and not self.retry(is_sound):
            raise FusewrightError(f"the {step.agent} reported something that no runner has vouched for")
        self._replies.append(reply)


def _is_attested(presence: Presence, step: Step, reply: Envelope) -> bool:
    """Whether a runner attests the inspection or verdict in a reply. Agents only pass those on."""
    match step.payload:
        case PlanRequest(problem=problem):
            return presence.is_attested(problem, reply.read(Plan).inspection)
        case VerifyRequest(problem=Prepared() as prepared) as request:
            review = reply.read(Review)
            return is_faithful(review) and presence.is_attested(request.job(prepared), review.verdict)
    return True
