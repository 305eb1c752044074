"""The sender's side of the mailboxes: sending, fetching a result, and cancelling."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from agent_runtime.bus import keys
from agent_runtime.bus.connection import Connection, retry
from agent_runtime.bus.inbox import Inbox, Letter
from agent_runtime.bus.room import memory_is_full
from agent_runtime.bus.watcher import Watcher
from agent_runtime.contracts.envelope import Envelope, Failure
from agent_runtime.contracts.messages import Limits
from agent_runtime.errors import BusyError, CancelledError, ConflictError, FusewrightError, NotFoundError

DEFAULTS = Limits()
MOST_STEPS = 10_000


class Hearing(NamedTuple):
    """One bridge's receipt of a publication. Every bridge receives it, and only the first to bring it counts."""

    key: str = ""
    bridge: str = ""
    since: int = 0


@dataclass(frozen=True)
class Submission:
    message: Envelope
    address: str
    to_replica: bool = False
    internal: bool = False
    """Whether it is a step or a job, which is exempt from the limits and whose result is not published."""
    ack: Envelope | None = None
    """This is published once the message has been stored."""
    kind: str = ""
    """The kind of machine that should do the work."""
    hearing: Hearing = Hearing()  # noqa: RUF009  It cannot be changed.
    parent: str = ""
    """The id of the message that it is sent for. Cancelling that one cancels this one."""

    def arguments(self) -> tuple[str | int, ...]:
        message, internal = self.message, self.internal
        content = (
            "" if internal else json.dumps([message.recipient, message.payload_type, message.payload], sort_keys=True)
        )
        takes_turns = not self.to_replica and message.payload_type != "chat"
        return (
            keys.box(self.address),
            keys.seen(message.id),
            # A release may word a step differently from the one that first sent it, so only its id counts.
            "internal" if internal else hashlib.sha256(content.encode()).hexdigest()[:32],
            message.model_dump_json(),
            "" if internal else keys.replies(message.recipient),
            "" if internal else message.sender or "anonymous",
            self.address if self.to_replica else "",
            DEFAULTS.mailbox,
            DEFAULTS.messages_per_minute,
            self.ack.model_dump_json() if self.ack else "",
            keys.result(message.id),
            keys.lane(message.team, self.kind) if takes_turns else "",
            keys.bell(self.address, self.kind),
            *self.hearing,
            self.parent,
        )

    def refusal(self, outcome: list[Any]) -> FusewrightError | None:
        match outcome:
            case ["clash"]:
                return ConflictError(f"the id {self.message.id} was already used for a different message")
            case ["cancelled"]:
                return CancelledError("cancelled")
            case ["unknown"]:
                return NotFoundError(f"there is no agent {self.address}")
            case ["full", size]:
                return BusyError(f"the mailbox of {self.message.recipient} is full at {size} messages; try again later")
            case ["no room", used, most]:
                return BusyError(memory_is_full(used, most))
            case ["hasty", rate, wait_s]:
                sender = self.message.sender
                return BusyError(f"{sender} is over the rate limit of {rate} messages a minute; wait {wait_s} s")
        return None


class Producer:
    def __init__(self, connection: Connection) -> None:
        self.connection, self.redis = connection, connection.redis
        self.watcher = Watcher(connection)

    def send(self, submission: Submission) -> None:
        """Sending a message again adds no work."""
        if refusal := self.send_all([submission])[0]:
            raise refusal

    def send_all(self, submissions: Sequence[Submission]) -> list[FusewrightError | None]:
        return [one.refusal(outcome) for one, outcome in zip(submissions, self.outcomes(submissions), strict=True)]

    def outcomes(self, submissions: Sequence[Submission]) -> list[list[Any]]:
        return self.connection.together([self.connection.call("enqueue", *p.arguments()) for p in submissions])

    def is_first_to_bring(self, hearing: Hearing) -> bool:
        """Claims a publication that is answered without being stored. Returns False if another bridge has."""
        return bool(self.connection.script("enqueue", *[""] * 13, *hearing) != ["taken"])

    def result(self, message_id: str) -> Envelope | None:
        stored = self.redis.get(keys.result(message_id))
        return Envelope.model_validate_json(stored) if stored else None

    def was_accepted(self, message_id: str) -> bool:
        return bool(self.redis.exists(keys.seen(message_id)))

    def wait(self, message_id: str, waiting: Callable[[], None]) -> Envelope:
        return self.wait_for_any([message_id], waiting)[1]

    def wait_for_any(self, ids: Sequence[str], waiting: Callable[[], None]) -> tuple[str, Envelope]:
        """`waiting` is called whenever there is no result yet, and can give up by raising, which cancels the work."""

        def first() -> tuple[str, Envelope] | None:
            return next(((one, reply) for one in ids if (reply := self.result(one))), None)

        try:
            while not (found := retry(first, waiting)):
                self.watcher.wait([keys.result(one) for one in ids], waiting)
        except FusewrightError:
            for message_id in ids:
                retry(partial(self.cancel, message_id))
            raise
        return found

    def cancel(self, message_id: str) -> bool:
        """Cancels a message, and returns False if it had already finished.

        It gets its error at once, and its worker then stops. All the work that was sent for it is cancelled here too,
        since that must not depend on a worker staying alive to pass it on.
        """
        if not self.was_accepted(message_id):
            raise NotFoundError(f"no message or run has the id {message_id}")
        if self.redis.exists(keys.result(message_id)):
            return False
        self.redis.set(keys.cancel(message_id), 1, ex=self.retention_s())
        for child in self.redis.smembers(keys.children(message_id)):
            with contextlib.suppress(NotFoundError):  # It finished so long ago that it has expired.
                self.cancel(child)
        if letter := self._unanswered(message_id):
            error = letter.message.reply("error", Failure.of(CancelledError("cancelled")))
            Inbox(self.connection, "", []).commit(letter, error)
        return not (end := self.result(message_id)) or end.payload.get("kind") == CancelledError.__name__

    def retention_s(self) -> int:
        return int(self.redis.hget(keys.LIMITS, "retention_s") or DEFAULTS.retention_s)

    def requests_per_minute(self) -> int:
        return int(self.redis.hget(keys.LIMITS, "requests_per_minute") or DEFAULTS.requests_per_minute)

    def set_limits(self, limits: Limits) -> None:
        fields = limits.model_dump(exclude={"retention_days"}) | {"retention_s": limits.retention_s}
        self.redis.hset(keys.LIMITS, mapping=fields)

    def backlog(self, address: str) -> int:
        """Counts the messages that are queued or being worked on."""
        return self.backlogs([address])[address]

    def backlogs(self, addresses: Sequence[str]) -> dict[str, int]:
        counts = [self.connection.call("backlog", keys.box(address)) for address in addresses]
        return dict(zip(addresses, self.connection.together(counts) if counts else [], strict=True))

    def retire(self, replica: str, pool: str) -> None:
        self.connection.script("retire", replica, keys.box(replica), keys.box(pool))

    def note(self, event: Envelope) -> None:
        """Adds an event to a run's trace. A message outside any run has none."""
        self.redis.xadd(keys.trace(event.trace_id), {"envelope": event.model_dump_json()}, nomkstream=True)

    def note_step(self, event: Envelope) -> None:
        """Adds an event to the trace of work that is not a run."""
        key, text = keys.steps(event.trace_id), event.model_dump_json()
        with self.redis.pipeline() as batch:
            batch.xadd(key, {"envelope": text}, maxlen=MOST_STEPS).expire(key, self.retention_s())
            if event.payload_type in ("event", "approval"):
                batch.publish(keys.replies(event.sender), text)
            batch.execute()

    def steps(self, message_id: str) -> list[Envelope]:
        """Returns the message and all that descends from it. If a step was taken twice, the first record stands."""
        if not (known := self.result(message_id) or ((letter := self._unanswered(message_id)) and letter.message)):
            raise NotFoundError(f"no message has the id {message_id[:200]}; results are kept for a limited time")
        stored = [Envelope.model_validate_json(f["envelope"]) for _, f in self.redis.xrange(keys.steps(known.trace_id))]
        found: dict[str, Envelope] = {}
        for envelope in (*stored, known):
            found.setdefault(envelope.id, envelope)
        # A call is recorded when it ends, after its children, so the links between them may not be there yet.
        asked = {message_id} | {e.id for e in found.values() if any(caller.id == message_id for caller in e.callers)}
        return [e for e in found.values() if asked & {e.id, e.parent_id, *(caller.id for caller in e.callers)}]

    def _unanswered(self, message_id: str) -> Letter | None:
        place = (self.redis.get(keys.seen(message_id)) or "").split()[1:]
        return Inbox(self.connection, "", []).find(*place) if place else None
