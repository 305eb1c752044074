"""Tracing with no stack: this process keeps its own open spans, and sends them to the collector itself."""

import atexit
import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from agent_runtime.contracts.base import Contract
from agent_runtime.errors import FusewrightError, needing
from agent_runtime.files import write_whole
from agent_runtime.telemetry.settings import Collector, inherited_traceparent, named_collector
from agent_runtime.telemetry.spans import Scope, Span, current, never_failing, warn_once

if TYPE_CHECKING:
    from agent_runtime.telemetry.exporting import Exporter

_airgap, _starting = threading.Event(), threading.Lock()


class _Stored(Contract):
    version: int = 1
    first: str | None = None
    """The `traceparent` of the run's first span."""
    unfinished: dict[str, Span] = {}  # noqa: RUF012  Pydantic copies it.


class LocalSink:
    """With a `file`, it keeps the open spans there, for the process that resumes the run."""

    def __init__(self, send: Callable[[Span], None], file: Path | None = None) -> None:
        self._send, self._file, self._lock = send, file, threading.Lock()
        stored = _Stored()
        if file and file.exists():
            with never_failing():
                stored = _Stored.model_validate_json(file.read_bytes())
        self.first, self._unfinished = stored.first, dict(stored.unfinished)

    def begin(self, span: Span) -> Span:
        with self._lock:
            span = self._unfinished.setdefault(span.key, span)
            self.first = self.first or f"00-{span.trace_id}-{span.id}-01"
            self._save()
        return span

    def unfinished(self, trace_id: str) -> list[Span]:
        with self._lock:
            return [span for span in self._unfinished.values() if span.trace_id == trace_id]

    def forget(self, span: Span) -> bool:
        with self._lock:
            was_open = self._unfinished.pop(span.key, None) is not None
            self._save()
        return was_open

    def send(self, span: Span) -> None:
        self._send(span)

    def _save(self) -> None:
        if self._file:
            with never_failing():
                text = _Stored(first=self.first, unfinished=self._unfinished).model_dump_json()
                write_whole(self._file.parent, {self._file.name: text})


def here() -> Scope:
    """Returns the place for work that starts now: within the work that asked for it, or else at the top of a trace."""
    if found := current.get():
        return found
    if not (exporter := running_exporter()):
        return Scope()
    scope = Scope(LocalSink(exporter.send), exporter.collector.policy)
    return scope.under(inherited_traceparent()).under(_hosts_traceparent())


def running_exporter() -> "Exporter | None":
    """Returns the exporter for the collector that the variables name. If it cannot be had, a warning says why."""
    try:
        if not (collector := named_collector()):
            return None
        if _airgap.is_set():
            warn_once("no spans are sent, since the run is air-gapped")
            return None
        with _starting:
            return _exporter(collector, os.getpid())
    except FusewrightError as error:
        warn_once(f"no spans are sent: {error}")
    except Exception as error:  # noqa: BLE001  The SDK raises what it likes, as for a certificate that is missing.
        warn_once(f"no spans are sent, since the exporter did not start: {type(error).__name__}: {error}")
    return None


@functools.cache
def _exporter(collector: Collector, pid: int) -> "Exporter":
    """A forked child needs its own, since it does not inherit the thread."""
    with needing("telemetry"):
        from agent_runtime.telemetry.exporting import Exporter

        exporter = Exporter(collector)
    atexit.register(lambda: exporter.flush() if os.getpid() == pid else None)
    return exporter


@contextlib.contextmanager
def airgapped(is_wanted: bool) -> Iterator[None]:
    """Keeps every thread of this process from connecting to a collector."""
    if not is_wanted or _airgap.is_set():
        yield
        return
    _airgap.set()
    try:
        yield
    finally:
        _airgap.clear()


def _hosts_traceparent() -> str | None:
    """Returns the current span of an application that uses OpenTelemetry itself."""
    if not hasattr(api := sys.modules.get("opentelemetry.trace"), "get_current_span"):
        return None
    place = api.get_current_span().get_span_context()  # type: ignore[union-attr]
    return f"00-{place.trace_id:032x}-{place.span_id:016x}-{place.trace_flags:02x}"
