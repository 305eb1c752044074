"""From the public `agent.<id>.in` channels to the mailboxes. What it has not acknowledged was not accepted."""

import logging
import time

from agent_runtime.bus import keys
from agent_runtime.bus.connection import RETRY_S, BusError, Connection, patiently
from agent_runtime.bus.post import Post
from agent_runtime.contracts.envelope import Envelope, Failure
from agent_runtime.errors import FusewrightError
from orchestrator.intake import accept, address_label, envelope_of, fields_of

log = logging.getLogger(__name__)


class Bridge:
    def __init__(self, connection: Connection) -> None:
        self.connection, self.post = connection, Post(connection)
        self.listening = self.stopping = False

    def run(self) -> None:
        while not self.stopping:
            try:
                with self.connection.raw.pubsub() as subscription:
                    subscription.psubscribe("agent.*.in")
                    while not self.stopping:
                        match subscription.get_message(timeout=0.5):
                            case {"type": "psubscribe"}:
                                self.listening = True
                            case {"type": "pmessage", "channel": channel, "data": data}:
                                self._take(channel.decode(errors="replace")[len("agent.") : -len(".in")], data)
            except BusError as error:
                if self.listening:
                    log.warning("lost Redis: %s", error)
                self.listening = False
                time.sleep(RETRY_S)

    def _take(self, recipient: str, data: bytes) -> None:
        label = address_label({}, recipient)
        try:
            label = address_label(fields := fields_of(data), recipient)
            message = envelope_of(fields, label)
            reply = patiently(lambda: accept(self.post, message))
        except FusewrightError as error:
            reply = label.reply("error", Failure.of(error))
        except Exception as error:
            log.exception("could not take a message for %s", recipient)
            reply = label.reply("error", Failure.of(FusewrightError(f"not accepted: {type(error).__name__}: {error}")))
        if reply.payload_type != "accepted":
            patiently(lambda: self._publish(reply))

    def _publish(self, reply: Envelope) -> None:
        self.connection.redis.publish(keys.replies(reply.sender), reply.model_dump_json())
