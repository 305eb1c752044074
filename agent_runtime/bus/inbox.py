"""The worker's side of the mailboxes: taking messages under a lease, and committing their results."""

import json
import logging
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import redis

from agent_runtime.bus import keys
from agent_runtime.bus.connection import Command, Connection
from agent_runtime.contracts.envelope import Envelope
from agent_runtime.contracts.messages import DeadLetter, Death, Limits
from agent_runtime.errors import CancelledError

LEASE_MS = 5000
MOST_DELIVERIES = 5
GONE_MS = 86_400_000
_RETENTION_S = Limits().retention_s
log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Letter:
    box: str
    entry: str
    message: Envelope
    channel: str
    """The channel on which the result is published. Steps and jobs have none."""
    deliveries: int = 1
    size_bytes: int = 0


class Inbox:
    def __init__(
        self,
        connection: Connection,
        worker: str,
        addresses: Sequence[str],
        lease_ms: int = LEASE_MS,
        kinds: Mapping[str, str] | None = None,
    ) -> None:
        """`kinds` is for a runner: the kind of machine that it serves each address with."""
        self.connection, self.redis, self.worker, self.lease_ms = connection, connection.redis, worker, lease_ms
        self.kinds = {keys.box(address): (kinds or {}).get(address, "") for address in addresses}
        self.boxes, self.is_strict = list(self.kinds), kinds is not None
        self.bells = [keys.bell(a, kind) for a in addresses for kind in {"", self.kinds[keys.box(a)]}]
        self.is_rung = True
        """Whether the lanes may hold something."""
        self._unsent: list[Command] = []

    def open(self) -> None:
        # Now, since a missing script would have a batch sent twice, and the first read's messages would wait a lease.
        self.connection.load_scripts()
        for box in (*self.boxes, *self.bells):
            try:
                self.redis.xgroup_create(box, keys.GROUP, id="0", mkstream=True)
            except redis.ResponseError as error:
                if "BUSYGROUP" not in str(error):
                    raise
                for other in self.redis.xinfo_consumers(box, keys.GROUP):
                    if other["idle"] > GONE_MS and (box in self.bells or not other["pending"]):
                        self.redis.xgroup_delconsumer(box, keys.GROUP, other["name"])

    def take(self, most: int, wait_s: float) -> list[Letter]:
        """Takes up to `most` from each mailbox. One that is lost with a connection is reclaimed when its lease ends."""
        if self.is_rung and (in_turn := self.take_in_turn(most)):
            return in_turn
        self.is_rung, streams = False, [*self.boxes, *self.bells]
        options: Command = ("COUNT", most, "BLOCK", max(int(wait_s * 1000), 1), "STREAMS", *streams)
        read = ("XREADGROUP", "GROUP", keys.GROUP, self.worker, *options, *[">"] * len(streams))
        letters = []
        for box, entries in self.flush(read)[-1] or ():
            if box in self.bells:
                self.is_rung, rings = True, [entry for entry, _ in entries]
                self._unsent += [("XACK", box, keys.GROUP, *rings), ("XDEL", box, *rings)]
            else:
                letters += [self._letter(box, entry, flat, 1) for entry, flat in entries]
        return [letter for letter in letters if letter] or (self.take_in_turn(most) if self.is_rung else [])

    def take_in_turn(self, most: int, passed_over: Sequence[str] = ()) -> list[Letter]:
        """Takes messages of the tenants whose turn it is, without waiting."""
        return [letter for each in self._taken("new", most, passed_over) if (letter := self._letter(*each))]

    def reclaim(self) -> Letter | None:
        """Takes over a message whose lease has run out, and records the death of the worker that had it."""
        for *entry, worker, silent_ms in self._taken("stale", 1, ()):
            if letter := self._letter(*entry):
                at = datetime.fromtimestamp(time.time() - silent_ms / 1000, UTC).isoformat(timespec="milliseconds")
                key, death = keys.deaths(letter.message.id), Death(worker=worker.partition("/")[0], at=at)
                self.flush(
                    ("RPUSH", key, death.model_dump_json()),
                    ("LTRIM", key, -MOST_DELIVERIES, -1),
                    ("EXPIRE", key, _RETENTION_S),
                )
                return letter
        return None

    def deaths(self, letter: Letter) -> tuple[Death, ...]:
        return tuple(map(Death.model_validate_json, self.redis.lrange(keys.deaths(letter.message.id), 0, -1)))

    def _taken(self, wanted: str, most: int, passed_over: Sequence[str]) -> list[Any]:
        for _ in self.boxes:
            self.boxes.append(box := self.boxes.pop(0))
            given: Command = (box, self.worker, self.kinds[box], wanted, most, self.lease_ms, *passed_over)
            if found := self.flush(self.connection.call("take", *given))[-1]:
                return list(found)
        return []

    def renew(self, letters: Mapping[Letter, bool]) -> list[str]:
        """Returns `held`, `lost` or `cancelled` for each. A letter's flag says to forget its earlier deliveries."""
        calls = [
            self.connection.call("renew", one.box, one.entry, self.worker, int(forgive), keys.cancel(one.message.id))
            for one, forgive in letters.items()
        ]
        return self.connection.together(calls) if calls else []

    def park(self, letter: Letter, awaited: Sequence[str], deadline: float) -> None:
        """Leaves a message in Redis until one of the `awaited` keys exists, or until the deadline."""
        condition: dict[str, object] = {"keys": [*awaited, keys.result(letter.message.id)]}
        if math.isfinite(deadline):
            condition["deadline"] = deadline
        box = keys.box(keys.address_of(letter.box))
        self.connection.script("park", box, letter.box, letter.entry, self.worker, json.dumps(condition))

    def wake(self, most: int) -> list[Letter]:
        """Takes parked messages whose wait is over, up to `most` from each mailbox."""
        calls = [self.connection.call("wake", box, self.worker, most, f"{time.time():.3f}") for box in self.boxes]
        woken = [each for found in self.connection.together(calls) for each in found]
        return [letter for each in woken if (letter := self._letter(*each))]

    def commit(self, letter: Letter, reply: Envelope, dead: DeadLetter | None = None, took_s: float = 0) -> bool:
        """Stores the result. Returns False if there already was one, which stands, or if a runner lost its lease."""
        return bool(self.connection.together([self._commit(letter, reply, dead, took_s)])[0])

    def find(self, box: str, entry: str) -> Letter | None:
        (found,) = self.connection.together([("XRANGE", box, entry, entry)])
        return self._letter(box, entry, found[0][1], 1) if found else None

    def commit_soon(self, letter: Letter, reply: Envelope) -> None:
        """Commits with this thread's next `take` or `flush`. If that fails, the message is delivered again."""
        self._unsent.append(self._commit(letter, reply, None))

    def flush(self, *then: Command) -> list[Any]:
        commands, self._unsent = [*self._unsent, *then], []
        return self.connection.together(commands) if commands else []

    def _commit(self, letter: Letter, reply: Envelope, dead: DeadLetter | None, took_s: float = 0) -> Command:
        message_id = letter.message.id
        has_failed = reply.payload_type == "error" and reply.payload.get("kind") != CancelledError.__name__
        return self.connection.call(
            "commit",
            *(letter.box, letter.entry, keys.seen(message_id), keys.result(message_id)),
            *(reply.model_dump_json(), letter.channel, _RETENTION_S),
            *(message_id, dead.model_dump_json() if dead else ""),
            *(self.worker if self.is_strict else "", f"{took_s:.3f}", int(has_failed)),
        )

    def _letter(self, box: str, entry: str, flat: list[str], deliveries: int) -> Letter | None:
        fields = dict(zip(flat[::2], flat[1::2], strict=True))
        try:
            text = fields["envelope"]
            return Letter(box, entry, Envelope.model_validate_json(text), fields["channel"], deliveries, len(text))
        except (KeyError, ValueError):  # Written past the bus, so never accepted.
            log.warning("dropped %s in %s, which is not an envelope", entry, box)
            self.redis.pipeline().xack(box, keys.GROUP, entry).xdel(box, entry).execute()
            return None
