"""Passes the stack's spans from Redis to the OpenTelemetry collector."""

import contextlib
import threading

from agent_runtime.bus.connection import BusError, Connection
from agent_runtime.bus.spans import RedisSink
from agent_runtime.telemetry.local import running_exporter
from agent_runtime.telemetry.spans import never_failing

POLL_S, BATCH = 0.5, 100


class SpanRelay:
    """It empties the queue even if the collector is down, so that spans never fill Redis."""

    def __init__(self, connection: Connection) -> None:
        self._sink, self._exporter, self._stopping = RedisSink(connection), running_exporter(), threading.Event()
        with contextlib.suppress(BusError):  # Now, so that the first message is traced too.
            self._sink.want(self._exporter.collector.policy if self._exporter else None)

    def run(self) -> None:
        while not self._stopping.wait(POLL_S):
            self._pass_on()

    def stop(self) -> None:
        self._stopping.set()
        self._pass_on()

    def _pass_on(self) -> None:
        if not self._exporter:
            return
        with never_failing(), contextlib.suppress(BusError):  # The worker reports a lost Redis.
            while spans := self._sink.take(BATCH):
                for span in spans:
                    self._exporter.send(span)
            self._sink.want(self._exporter.collector.policy)
