"""The worker's side of the mailboxes: taking messages under a lease, and committing their results."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import redis

from agent_runtime.bus import keys
from agent_runtime.bus.connection import Command, Connection
from agent_runtime.contracts.envelope import Envelope
from agent_runtime.contracts.messages import DeadLetter, Limits

LEASE_MS = 5000
_RETENTION_S = Limits().retention_s
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Letter:
    box: str
    entry: str
    message: Envelope
    channel: str
    """Where its result is published; empty for steps and jobs."""
    deliveries: int = 1


class Inbox:
    def __init__(self, connection: Connection, worker: str, addresses: Sequence[str], lease_ms: int = LEASE_MS) -> None:
        self.connection, self.redis, self.worker, self.lease_ms = connection, connection.redis, worker, lease_ms
        self.boxes = [keys.box(address) for address in addresses]
        self._unsent: list[Command] = []

    def open(self) -> None:
        # Now, since a missing script would have a batch sent twice, and the first read's messages would wait a lease.
        self.connection.load_scripts()
        for box in self.boxes:
            try:
                self.redis.xgroup_create(box, keys.GROUP, id="0", mkstream=True)
            except redis.ResponseError as error:
                if "BUSYGROUP" not in str(error):
                    raise

    def take(self, most: int, wait_s: float) -> list[Letter]:
        """Up to `most` from each mailbox. One that a dying connection swallows is reclaimed when its lease ends."""
        options: Command = (
            "COUNT",
            most,
            "BLOCK",
            max(int(wait_s * 1000), 1),
            "STREAMS",
            *self.boxes,
            *[">"] * len(self.boxes),
        )
        found = self.flush(("XREADGROUP", "GROUP", keys.GROUP, self.worker, *options))[-1] or ()
        letters = (self._letter(box, entry, flat, 1) for box, entries in found for entry, flat in entries)
        return [letter for letter in letters if letter]

    def reclaim(self) -> Letter | None:
        for box in self.boxes:
            if found := self.connection.script("reclaim", box, self.worker, self.lease_ms):
                entry, flat, deliveries = found
                return self._letter(box, entry, flat, deliveries)
        return None

    def renew(self, letter: Letter, forgive: bool = False) -> str:
        """Returns `held`, `lost` or `cancelled`. `forgive` forgets earlier deliveries."""
        mark = keys.cancel(letter.message.id)
        with contextlib.suppress(redis.ResponseError):  # Its mailbox has been retired.
            return str(self.connection.script("renew", letter.box, letter.entry, self.worker, int(forgive), mark))
        return "lost"

    def commit(self, letter: Letter, reply: Envelope, dead: DeadLetter | None = None) -> bool:
        """False if the message already had a result, which then stands."""
        return bool(self.connection.together([self._commit(letter, reply, dead)])[0])

    def find(self, box: str, entry: str) -> Letter | None:
        """Without taking it."""
        (found,) = self.connection.together([("XRANGE", box, entry, entry)])
        return self._letter(box, entry, found[0][1], 1) if found else None

    def commit_soon(self, letter: Letter, reply: Envelope) -> None:
        """With the next `take` or `flush`, on the same thread. If that fails, the message is delivered again."""
        self._unsent.append(self._commit(letter, reply, None))

    def flush(self, *then: Command) -> list[Any]:
        commands, self._unsent = [*self._unsent, *then], []
        return self.connection.together(commands) if commands else []

    def _commit(self, letter: Letter, reply: Envelope, dead: DeadLetter | None) -> Command:
        message_id = letter.message.id
        return self.connection.call(
            "commit",
            *(letter.box, letter.entry, keys.seen(message_id), keys.result(message_id)),
            *(reply.model_dump_json(), letter.channel, _RETENTION_S),
            *(message_id, dead.model_dump_json() if dead else ""),
        )

    def _letter(self, box: str, entry: str, flat: list[str], deliveries: int) -> Letter | None:
        fields = dict(zip(flat[::2], flat[1::2], strict=True))
        try:
            return Letter(box, entry, Envelope.model_validate_json(fields["envelope"]), fields["channel"], deliveries)
        except (KeyError, ValueError):  # Written past the bus, so never accepted.
            log.warning("dropped %s in %s, which is not an envelope", entry, box)
            self.redis.pipeline().xack(box, keys.GROUP, entry).xdel(box, entry).execute()
            return None
