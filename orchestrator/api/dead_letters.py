"""Messages that five workers died with: what each is, how its workers died, and sending it again."""

import json
import re
from datetime import datetime
from typing import Any

from agent_runtime.bus import keys
from agent_runtime.bus.blobs import Blobs
from agent_runtime.bus.journal import Journal
from agent_runtime.bus.producer import Producer, Submission
from agent_runtime.contracts.envelope import Envelope
from agent_runtime.contracts.messages import DeadLetter, Death
from agent_runtime.core.replies import clipped
from agent_runtime.errors import ConflictError, NotFoundError, UndecidedError
from agent_runtime.service.dependencies import is_deployed
from orchestrator.api.intake import JOB_ID, STEP_ID, index, route
from orchestrator.storage.run_store import RunStore

MOST_CHARACTERS = 8000
NOTICED_WITHIN_S = 120
"""How long after a worker's last sign of life the reconciler may record its exit."""
_TEXTS = ("message", "source", "kernel", "code", "problem", "prepared", "inspection", "situation")
"""The fields of a payload that hold what a person or an LLM wrote, or that lead to it."""


class ExplainedLetter(DeadLetter):
    content: str
    """What was sent, as text, and only its start if it is long."""
    run_id: str | None


class DeadLetters:
    def __init__(self, producer: Producer) -> None:
        self.producer, self.redis = producer, producer.redis

    def newest(self, offset: int, limit: int) -> tuple[list[ExplainedLetter], int]:
        """Returns a page, and how many there are in all."""
        letters = map(DeadLetter.model_validate_json, self.redis.hvals(keys.DEAD))
        ordered = sorted(letters, key=lambda dead: (dead.died, dead.message.id), reverse=True)
        return [self._explained(dead) for dead in ordered[offset : offset + limit]], len(ordered)

    def discard(self, message_id: str) -> ExplainedLetter:
        dead = self._explained(self._find(message_id))
        if self.redis.hdel(keys.DEAD, message_id):
            Journal(self.producer.connection).event("fleet", message_id, "the dead letter was discarded")
        return dead

    def replay(self, message_id: str) -> str:
        """Sends again the message that the dead letter was work for, and returns the new id.

        The original keeps its one result, the error. A run goes on from the steps that it had finished.
        """
        dead = self._find(message_id)
        if dead.pool and dead.pool != keys.RUNNER:  # Which runner can do a job is decided when the job is sent.
            self._address(dead.address, dead.pool)
        origin = self._origin(dead.message)
        again = origin.model_copy(update={"id": f"{origin.id}.replay", "parent_id": origin.id, "callers": ()})
        if origin.payload_type == "optimize":
            self._inherit_steps(origin.id, again.id)
            submission = Submission(again, keys.ORCHESTRATOR)
        else:
            address = self._address(origin.recipient, dead.pool if origin is dead.message else "")
            submission = Submission(again, address, to_replica=bool(self.redis.hexists(keys.ADDRESSES, address)))
        self.producer.send(submission)
        index(self.producer, again)
        self.redis.hdel(keys.DEAD, message_id)
        Journal(self.producer.connection).event("fleet", message_id, f"the dead letter was replayed as {again.id}")
        return again.id

    def _find(self, message_id: str) -> DeadLetter:
        if not (stored := self.redis.hget(keys.DEAD, message_id)):
            raise NotFoundError(f"no dead letter has the id {message_id[:200]}; it may have been replayed or discarded")
        return DeadLetter.model_validate_json(stored)

    def _address(self, recipient: str, pool: str) -> str:
        """Returns the mailbox that someone serves: the recipient's own, or its pool's if that replica has gone."""
        if self.redis.hexists(keys.ADDRESSES, recipient):
            return recipient
        probe = Envelope(trace_id="", sender="", recipient=pool or recipient, payload_type="chat", payload={})
        try:
            routed = route(self.producer, probe)
        except NotFoundError:
            routed = None
        # A stack that was put together without a reconciler has no deployments to go by.
        if isinstance(routed, Submission) and (
            is_deployed(self.producer, routed.address) or not self.redis.exists(keys.DEPLOYMENTS)
        ):
            return routed.address
        raise ConflictError(
            f"{recipient} is gone from the fleet, so nobody would read this message; deploy it again, or discard it"
        )

    def _origin(self, message: Envelope) -> Envelope:
        """A runner's job or a run's step is of no use alone, since whoever wanted its result has failed."""
        while parent := message.parent_id if JOB_ID.fullmatch(message.id) else _run_of_step(message.id, message):
            if not (stored := self.redis.get(keys.failed(parent))):
                raise ConflictError(self._why_not(parent))
            message = Envelope.model_validate_json(stored)
        return message

    def _why_not(self, parent: str) -> str:
        if self.producer.was_accepted(parent) and not self.producer.result(parent):
            return f"it is part of {parent}, which has not ended yet; replay it then"
        return f"it was part of {parent}, which did not fail or is no longer stored; send that again, and discard this"

    def _inherit_steps(self, run_id: str, new_id: str) -> None:
        """Stores the finished steps' results under the new run's ids, where its driver finds them."""
        if self.producer.was_accepted(new_id):
            return

        def moved(step_id: str | None) -> str | None:
            return step_id and re.sub(rf"^{re.escape(run_id)}(?=\.)", lambda _: new_id, step_id)

        retention_s = self.producer.retention_s()
        with self.redis.pipeline() as batch:
            for earlier in RunStore(self.producer).trace(run_id):
                if earlier.payload_type == "error" or earlier.parent_id == run_id or earlier.id == run_id:
                    continue
                ids = {"id": moved(earlier.id), "parent_id": moved(earlier.parent_id), "trace_id": new_id}
                text = (envelope := earlier.model_copy(update=ids)).model_dump_json()
                batch.xadd(keys.trace(new_id), {"envelope": text}).expire(keys.trace(new_id), retention_s)
                if envelope.payload_type == "result" and envelope.parent_id:
                    batch.set(keys.seen(envelope.parent_id), "internal", ex=retention_s)
                    batch.set(keys.result(envelope.parent_id), text, ex=retention_s)
            batch.execute()

    def _explained(self, dead: DeadLetter) -> ExplainedLetter:
        message = dead.message
        try:
            content = _readable(Blobs(self.producer).fetch(message.payload))
        except UndecidedError:
            content = "Its content is no longer stored."
        step_id = message.parent_id if JOB_ID.fullmatch(message.id) else message.id
        return ExplainedLetter(
            **dead.model_dump(exclude={"deaths"}),
            deaths=tuple(map(self._with_cause, dead.deaths)),
            content=clipped(content, MOST_CHARACTERS),
            run_id=message.id if message.payload_type == "optimize" else _run_of_step(step_id, message),
        )

    def _with_cause(self, death: Death) -> Death:
        at_ms = int(datetime.fromisoformat(death.at).timestamp() * 1000)
        exits = self.redis.xrange(keys.EXITS, at_ms, at_ms + NOTICED_WITHIN_S * 1000)
        causes = (fields["cause"] for _, fields in exits if fields["replica"] == death.worker)
        unknown = "it fell silent; its own machine's log may say why"
        if not death.worker.startswith(keys.REMOTE):
            unknown = "it stopped renewing its lease, and no exit was recorded"
        return death.model_copy(update={"cause": next(causes, unknown)})


def _run_of_step(step_id: str | None, message: Envelope) -> str | None:
    """A step, and each job of a step, has its run's id as its trace id."""
    is_a_step = step_id and STEP_ID.fullmatch(step_id) and step_id.startswith(f"{message.trace_id}.")
    return message.trace_id if is_a_step else None


def _readable(payload: dict[str, Any]) -> str:
    """Returns a payload's chat text and source files as they were written, or else its JSON."""
    return "\n\n".join(dict.fromkeys(_texts(payload))) or json.dumps(payload, indent=2, ensure_ascii=False)


def _texts(payload: dict[str, Any]) -> list[str]:
    found = []
    for name in _TEXTS:
        if isinstance(value := payload.get(name), dict):
            found += _texts(value)
        elif isinstance(value, str) and value.strip():
            label = payload.get("filename") if name == "source" else None
            found.append(f"# {label}\n{value}" if label else value)
    return found
