"""Sends spans to the collector with OpenTelemetry's SDK, on a thread that nothing waits for.

The tracer provider is private, so an application's own stays in place, and other libraries' spans are not sent.
"""

import contextlib
import logging
import re
import threading
from collections import deque
from collections.abc import Iterator

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from agent_runtime.telemetry.settings import Collector, header_values
from agent_runtime.telemetry.spans import Span, never_failing, warn_once
from agent_runtime.text import without_passwords
from agent_runtime.version import VERSION

FLUSH_S = 3.0
MOST_QUEUED_BYTES = 32_000_000
MOST_BATCH_BYTES = 1_000_000
"""A collector refuses a gRPC message over 4 MiB by default, and a batch's last span may pass this limit."""
_SDK_LOGGERS = (
    "opentelemetry.exporter.otlp.proto.http.trace_exporter",
    "opentelemetry.exporter.otlp.proto.grpc.exporter",
    "opentelemetry.util.re",
)
_listening = threading.local()


class Exporter:
    """Has its own queue, since the SDK's batch processor ignores the time limit of a flush."""

    def __init__(self, collector: Collector) -> None:
        self.collector, self._ids = collector, _GivenIds()
        with _complaints() as complaints:
            self._otlp = _otlp_exporter(collector)
        if any(name == "opentelemetry.util.re" for name, _ in complaints):  # The SDK's own message quotes the header.
            warn_once("a header in OTEL_EXPORTER_OTLP_HEADERS is left out, since it is not NAME=VALUE")
        provider = TracerProvider(ALWAYS_ON, _resource(), shutdown_on_exit=False, id_generator=self._ids)
        self._tracer = provider.get_tracer("fusewright", VERSION)
        self._queue, self._changed = deque[Span](), threading.Condition()
        self._unsent_bytes, self._has_warned = 0, False
        self._complaints: list[tuple[str, str]] = []
        threading.Thread(target=self._run, name="fusewright-spans", daemon=True).start()

    def send(self, span: Span) -> None:
        with self._changed:
            if self._unsent_bytes > MOST_QUEUED_BYTES:
                self._warn("it does not keep up")
                return
            self._queue.append(span)
            self._unsent_bytes += _size_bytes(span)
            self._changed.notify_all()

    def flush(self) -> None:
        """Waits a few seconds at most for what is queued to be sent."""
        with self._changed:
            if not self._changed.wait_for(lambda: not self._unsent_bytes, FLUSH_S):
                self._warn(f"no answer within {FLUSH_S:g} s")

    def _run(self) -> None:
        while True:
            batch, size_bytes = [], 0
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
                while self._queue and size_bytes < MOST_BATCH_BYTES:
                    batch.append(self._queue.popleft())
                    size_bytes += _size_bytes(batch[-1])
            with never_failing(), _complaints() as self._complaints:
                if self._otlp.export(list(map(self._converted, batch))) != SpanExportResult.SUCCESS:
                    self._warn("it refused them")
            with self._changed:
                self._unsent_bytes -= size_bytes
                self._changed.notify_all()

    def _warn(self, cause: str) -> None:
        """Reports the first loss only. The SDK's first complaint, if it has made one, is the better cause."""
        if self._has_warned:
            return
        self._has_warned, cause = True, next((text for _, text in self._complaints), cause)
        for value in filter(None, header_values()):
            for spelling in (value, repr(value)[1:-1]):
                cause = re.sub(rf"(?<![\w.]){re.escape(spelling)}(?![\w.])", "[key]", cause)
        if found := re.search(r"\[Errno -?\d+\] ([\w ]+)", cause):
            cause = found[1]
        cause = re.sub(r"\?\S+", "", without_passwords(cause))[:300]  # A URL's query may hold a key.
        warn_once(f"spans did not reach the collector at {self.collector} ({cause}); the work is not affected")

    def _converted(self, span: Span) -> ReadableSpan:
        self._ids.trace_id, self._ids.span_id, parent = int(span.trace_id, 16), int(span.id, 16), Context()
        if span.parent_id:
            above = trace.SpanContext(self._ids.trace_id, int(span.parent_id, 16), is_remote=False)
            parent = trace.set_span_in_context(trace.NonRecordingSpan(above), parent)
        kind = trace.SpanKind.CLIENT if span.is_client else trace.SpanKind.INTERNAL
        made = self._tracer.start_span(span.name, parent, kind, span.attributes, start_time=span.start_ns)
        if span.error_type:
            made.set_attribute("error.type", span.error_type)
            made.set_status(trace.StatusCode.ERROR, span.error_text or span.error_type)
        made.end(max(span.end_ns, span.start_ns))  # It may have begun on a machine whose clock is ahead.
        assert isinstance(made, ReadableSpan)
        return made


class _GivenIds(IdGenerator):
    """A span got its ids when it began, perhaps in another process."""

    trace_id = span_id = 0

    def generate_trace_id(self) -> int:
        return self.trace_id

    def generate_span_id(self) -> int:
        return self.span_id


def _otlp_exporter(collector: Collector) -> SpanExporter:
    if collector.protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

        return grpc.OTLPSpanExporter(collector.url)
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

    return http.OTLPSpanExporter(collector.url)


def _resource() -> Resource:
    given = Resource.create()
    if str(given.attributes["service.name"]).startswith("unknown_service"):
        given = given.merge(Resource({"service.name": "fusewright"}))
    return Resource({"service.version": VERSION}).merge(given)


def _size_bytes(span: Span) -> int:
    return 500 + sum(len(str(value).encode()) for value in span.attributes.values())


@contextlib.contextmanager
def _complaints() -> Iterator[list[tuple[str, str]]]:
    """Gathers what the SDK would log on this thread, which is a line for every retry of every batch."""
    for name in _SDK_LOGGERS:
        logging.getLogger(name).addFilter(_is_anothers)
    _listening.complaints = []
    try:
        yield _listening.complaints
    finally:
        _listening.complaints = None


def _is_anothers(record: logging.LogRecord) -> bool:
    if (complaints := getattr(_listening, "complaints", None)) is None:
        return True
    if record.levelno >= logging.WARNING:
        complaints.append((record.name, record.getMessage()))
    return False
