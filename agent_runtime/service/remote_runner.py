"""Sends an agent's runner jobs over the bus, each to a runner that can serve it."""

import hashlib
import time

from agent_runtime.bus import keys
from agent_runtime.bus.blobs import Blobs
from agent_runtime.bus.connection import retry
from agent_runtime.bus.presence import Presence
from agent_runtime.bus.producer import Submission
from agent_runtime.contracts.envelope import Envelope
from agent_runtime.contracts.jobs import Assembled, AssembleJob, Candidate, DesignRequest, Schedules, TuneJob, VerifyJob
from agent_runtime.contracts.messages import Offer
from agent_runtime.contracts.problem import Inspection, Machine, Prepared, Problem
from agent_runtime.contracts.verdict import Verdict
from agent_runtime.contracts.workbench import Draft, DraftJob, TryJob, TryResult
from agent_runtime.core.tool import (
    ASSEMBLE,
    DRAFT,
    INSPECT,
    PREPARE,
    SCHEDULES,
    TRY_OUT,
    TUNE,
    VERIFY,
    Gives,
    Takes,
    Tool,
)
from agent_runtime.errors import InputError, UndecidedError
from agent_runtime.service.job import RUNNER, Job, Wait

PATIENCE_S = 30
"""How long to wait for a first offer, since a runner may be starting."""
RECHECK_S = 5
"""The time between checks that some runner can still serve a queued job."""


class RemoteRunner:
    def __init__(self, job: Job) -> None:
        self.job, self.producer, self.presence = job, job.producer, Presence(job.producer.connection)
        self.blobs, self.queued_s = Blobs(job.producer), 0.0
        """`queued_s` is the time spent waiting for a runner or a device."""

    def prepare(self, problem: Problem) -> Prepared:
        return self._call(PREPARE, problem, problem, None)

    def inspect(self, problem: Problem) -> Inspection:
        return self._call(INSPECT, problem, problem, None)

    def schedules(self, request: DesignRequest) -> Schedules:
        """Any runner can list them, since that needs no device."""
        return self._call(SCHEDULES, request, Problem(source=""), None)

    def tune(self, job: TuneJob) -> Candidate:
        return self._call(TUNE, job, job.prepared.problem, job.prepared.machine)

    def assemble(self, job: AssembleJob) -> Assembled:
        return self._call(ASSEMBLE, job, job.prepared.problem, job.prepared.machine)

    def verify(self, job: VerifyJob) -> Verdict:
        return self._call(VERIFY, job, job.prepared.problem, job.prepared.machine)

    def try_out(self, job: TryJob) -> TryResult:
        return self._call(TRY_OUT, job, job.prepared.problem, job.prepared.machine)

    def draft(self, job: DraftJob) -> Draft:
        return self._call(DRAFT, job, job.prepared.problem, job.prepared.machine)

    def _call(self, tool: Tool[Takes, Gives], arguments: Takes, problem: Problem, machine: Machine | None) -> Gives:
        """`machine` is where the problem was prepared. A run stays on that kind, so that its times compare."""
        if problem.live:
            raise InputError("a live module cannot be sent over the bus; send a problem's text")
        parent, started = self.job.message, time.monotonic()
        # The same id on every delivery of the parent, so a finished job is not done again.
        digest = hashlib.sha256(f"{parent.id}\n{tool.name}\n{arguments.model_dump_json()}".encode()).hexdigest()
        request = Envelope(
            id=f"job-{digest[:32]}",
            parent_id=parent.id,
            trace_id=parent.trace_id,
            sender=parent.recipient,
            recipient=keys.RUNNER,
            payload_type=tool.name,
            payload=retry(lambda: self.blobs.stow(arguments.model_dump(mode="json")), self.job.waiting),
            team=parent.team,
        )
        reply = retry(lambda: self.producer.result(request.id), self.job.waiting)
        target, kind = (
            (machine.aim.target, "" if machine.emulates else machine.kind) if machine else (problem.target, "")
        )
        if not reply:
            with self.job.waiting_for(Wait(RUNNER)):
                reply = self._send(request, problem.dsl, target, kind)
        self.queued_s += time.monotonic() - started - (reply.duration_s or 0)
        reply.raise_if_error()
        return tool.gives.model_validate(retry(lambda: self.blobs.fetch(reply.payload), self.job.waiting))

    def _send(self, request: Envelope, dsl: str | None, target: str | None, kind: str) -> Envelope:
        served = checked = time.monotonic()

        def capable() -> list[Offer]:
            """With no runner at all, one may be starting. With only unsuitable ones, there is no point in waiting."""
            nonlocal served, checked
            offers, checked = retry(self.presence.offers, self.job.waiting), time.monotonic()
            able = [o for o in offers if dsl in (None, o.dsl) and target in (None, o.machine.device, o.machine.target)]
            # Hardware is preferred, and a runner that emulates it says so in the verdict.
            able += [o for o in offers if _emulates(o, dsl, target)]
            if able:
                served = time.monotonic()
                return able
            if offers or time.monotonic() > served + PATIENCE_S:
                wanted = " on ".join(filter(None, (dsl or "a kernel", target)))
                have = ", ".join(f"{o.dsl} on {o.machine.target}" for o in offers) or "nothing, as none is running"
                raise UndecidedError(f"cannot be decided: no runner can serve {wanted}; the runners offer {have}")
            return []

        def waiting() -> None:
            self.job.waiting()
            if time.monotonic() > checked + RECHECK_S:
                capable()

        while not (able := capable()):
            self.job.waiting()
            time.sleep(0.2)
        # Among targets that will do equally well, the one with the shortest queue.
        alike = {o.address: o for o in able if (o.dsl, o.machine.device) == (able[0].dsl, able[0].machine.device)}
        queues = retry(lambda: self.producer.backlogs(list(alike)), self.job.waiting)
        offer = alike[min(alike, key=queues.__getitem__)]
        dsl, target = offer.dsl, offer.machine.target
        submission = Submission(request, offer.address, internal=True, kind=kind, parent=self.job.message.id)
        retry(lambda: self.producer.send(submission), self.job.waiting)
        return self.producer.wait(request.id, waiting)


def _emulates(offer: Offer, dsl: str | None, target: str | None) -> bool:
    """With a DSL named, any target goes through, since the runner knows its other spellings and says what is wrong."""
    return dsl in offer.emulates if dsl else any(target in targets for targets in offer.targets.values())
