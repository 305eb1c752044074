"""Moves messages from the public `agent.<id>.in` channels to mailboxes. Only what it acknowledges is accepted.

Several may listen at once. Each publication is then taken by one of them.
"""

import hashlib
import logging
import time
from dataclasses import replace
from functools import partial
from typing import Any

from agent_runtime.bus import keys
from agent_runtime.bus.connection import RETRY_S, BusError, Connection, retry
from agent_runtime.bus.producer import Hearing, Producer, Submission
from agent_runtime.contracts.envelope import Envelope, Failure, new_id
from agent_runtime.errors import FusewrightError
from orchestrator.api.intake import address_label, envelope_of, fields_of, index, route, salvaged

BATCH = 16
log = logging.getLogger(__name__)


class Bridge:
    def __init__(self, connection: Connection) -> None:
        self.connection, self.producer = connection, Producer(connection)
        self.listening = self.stopping = False
        self.poll_s = 0.5
        self._gathered: list[Submission] = []
        self._listener = "", 0

    def run(self) -> None:
        while not self.stopping:
            try:
                with self.connection.raw.pubsub() as subscription:
                    self._listener = new_id()[:12], int(self.connection.redis.incr(keys.BRIDGES))
                    subscription.psubscribe("agent.*.in")
                    while not self.stopping:
                        # What has already arrived is stored in one write.
                        heard = subscription.get_message(timeout=0 if self._gathered else self.poll_s)
                        self.listening |= bool(heard)
                        if heard and heard["type"] == "pmessage":
                            channel = heard["channel"].decode(errors="replace")
                            self._take(channel.removeprefix("agent.").removesuffix(".in"), heard["data"])
                        if not heard or len(self._gathered) >= BATCH:
                            self._store()
            except BusError as error:
                if self.listening:
                    log.warning("lost Redis: %s", error)
                self.listening = False
                time.sleep(RETRY_S)

    def _take(self, recipient: str, data: bytes) -> None:
        fields: dict[str, Any] = {}
        try:
            fields = fields_of(data)
            message = envelope_of(fields, address_label(fields, recipient))
            if message.payload_type == "cancel":  # What it names may be among those gathered.
                self._store()
            routed = retry(lambda: route(self.producer, message))
        except FusewrightError as error:
            routed = address_label(fields or salvaged(data), recipient).reply("error", Failure.of(error))
        except Exception as error:
            log.exception("could not take a message for %s", recipient)
            fault = FusewrightError(f"not accepted: {type(error).__name__}: {error}")
            routed = address_label(fields, recipient).reply("error", Failure.of(fault))
        digest = hashlib.sha256(f"{recipient}\n".encode(errors="replace") + data).hexdigest()[:32]
        hearing = Hearing(keys.heard(digest), *self._listener)
        if isinstance(routed, Submission):
            self._gathered.append(replace(routed, hearing=hearing))
        else:
            self._store()
            if retry(lambda: self.producer.is_first_to_bring(hearing)):
                self._publish(routed)

    def _store(self) -> None:
        submissions, self._gathered = self._gathered, []
        outcomes = retry(lambda: self.producer.outcomes(submissions)) if submissions else []
        for submission, outcome in zip(submissions, outcomes, strict=True):
            if refusal := submission.refusal(outcome):
                self._publish(submission.message.reply("error", Failure.of(refusal)))
            elif outcome != ["taken"]:
                retry(partial(index, self.producer, submission.message))

    def _publish(self, reply: Envelope) -> None:
        retry(lambda: self.connection.redis.publish(keys.replies(reply.sender), reply.model_dump_json()))
