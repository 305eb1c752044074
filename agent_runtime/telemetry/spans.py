"""Spans as plain data, and the scope that makes them.

Work can outlive its process: a message is delivered again, or a run is resumed. So a span is stored when it begins,
and whoever takes the work over goes on with the same span, which keeps its start and its children.
"""

import contextlib
import contextvars
import functools
import logging
import os
import re
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.envelope import new_id
from agent_runtime.errors import LeaseLost
from agent_runtime.telemetry.settings import SHORTEST_SECRET, Policy, secrets
from agent_runtime.text import one_line, without_passwords

Attributes = Mapping[str, str | bool | int | float | list[str] | None]
MOST_TEXT_CHARACTERS = 32_000
_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(-.*)?")


class Span(Contract):
    key: str
    """Names the work, and is the same each time that the work is taken up."""
    name: str
    trace_id: str
    id: str
    parent_id: str | None
    start_ns: int
    end_ns: int = 0
    is_client: bool = False
    attributes: dict[str, str | bool | int | float | list[str]] = {}  # noqa: RUF012  Pydantic copies it.
    error_type: str | None = None
    error_text: str | None = None


class Sink(Protocol):
    """Keeps the spans that have begun, and passes on those that have ended."""

    def begin(self, span: Span) -> Span:
        """Returns the span that stands, which is an earlier one of the same key if that never ended."""

    def unfinished(self, trace_id: str) -> list[Span]: ...

    def forget(self, span: Span) -> bool:
        """Returns False if someone else has already ended the span."""

    def send(self, span: Span) -> None: ...


@dataclass
class Ending:
    """What becomes known of a span while its work goes on."""

    attributes: dict[str, Any] = field(default_factory=dict)
    error_type: str | None = None
    error_text: str | None = None


@dataclass(frozen=True)
class Scope:
    """A place in a trace. With no sink, nothing is recorded."""

    sink: Sink | None = None
    policy: Policy = field(default_factory=Policy)
    trace_id: str = field(default_factory=new_id)
    span_id: str | None = None
    is_sampled: bool = True
    start_ns: int = 0
    shared: Attributes = field(default_factory=dict)
    """Attributes that every span below gets too."""
    keys: tuple[str, ...] = field(default=(), repr=False)
    """The providers' keys, whose variables may have any name."""
    ending: Ending = field(default_factory=Ending)

    @property
    def traceparent(self) -> str | None:
        """Returns this place in the format of W3C Trace Context."""
        return f"00-{self.trace_id}-{self.span_id}-{int(self.is_sampled):02}" if self.sink and self.span_id else None

    @property
    def has_content(self) -> bool:
        return bool(self.sink) and self.is_sampled and self.policy.has_content

    def under(self, traceparent: str | None) -> "Scope":
        """Returns the place that a `traceparent` names. The standard says to ignore one that is not valid."""
        if not (found := _TRACEPARENT.fullmatch((traceparent or "").strip())):
            return self
        return replace(self, trace_id=found[1], span_id=found[2], is_sampled=bool(int(found[3], 16) & 1))

    def note(self, attributes: Attributes) -> None:
        if self.sink:
            self.ending.attributes.update(attributes)

    def fail(self, kind: str, text: str = "") -> None:
        """Marks the span as failed. An error's text counts as content, since it quotes code and arguments."""
        if self.sink:
            self.ending.error_type, self.ending.error_text = kind, self.cleaned(text) if self.has_content else None

    def cleaned(self, text: str) -> str:
        """Returns content without any key, and cut to length."""
        known = {secret for secret in (*self.keys, *secrets()) if len(secret) >= SHORTEST_SECRET}
        for secret in sorted(known, key=len, reverse=True):
            text = text.replace(secret, "[key]")
        text = _encodable(re.sub(r"\bsk-[\w*.-]{16,}", "[key]", without_passwords(text)))
        if len(text) > MOST_TEXT_CHARACTERS:
            return f"{text[:MOST_TEXT_CHARACTERS]}\n[cut: {len(text):,} characters in all]"
        return text

    @contextlib.contextmanager
    def entered(self) -> Iterator["Scope"]:
        token = current.set(self)
        try:
            with _as_hosts_parent(self):
                yield self
        finally:
            current.reset(token)

    @contextlib.contextmanager
    def span(self, key: str, name: str, attributes: Attributes) -> Iterator["Scope"]:
        """Records the block as a span, and yields the place inside it."""
        inner, span = Scope(), None
        if self.sink:
            span = self._new(key, name, attributes)
            if is_sampled := self._samples():
                with never_failing():
                    span = self.sink.begin(span)
            place = {"trace_id": span.trace_id, "span_id": span.id, "start_ns": span.start_ns}
            inner = replace(self, **place, is_sampled=is_sampled, ending=Ending())  # type: ignore[arg-type]
        try:
            with inner.entered():
                yield inner
        except LeaseLost:  # The work goes on in another worker, and so does its span.
            span = None
            raise
        except BaseException as error:
            if not inner.ending.error_type:
                inner.fail(type(error).__name__, str(error))
            raise
        finally:
            if self.sink and span and inner.is_sampled:
                with never_failing():
                    _end(self.sink, _ended(span, inner.ending))

    def record(self, name: str, duration_s: float, ending: Ending, is_client: bool = False) -> None:
        """Records a span that has just ended, and that has no children."""
        if self.sink and self._samples():
            with never_failing():
                span = self._new("", name, {})
                start_ns = min(max(span.start_ns - int(duration_s * 1e9), self.start_ns), span.start_ns)
                self.sink.send(_ended(span, ending).model_copy(update={"start_ns": start_ns, "is_client": is_client}))

    def _samples(self) -> bool:
        return self.is_sampled if self.span_id and self.policy.follows_parent else self.policy.samples(self.trace_id)

    def _new(self, key: str, name: str, attributes: Attributes) -> Span:
        return Span(
            key=_encodable(key),
            name=_encodable(name),
            trace_id=self.trace_id,
            id=os.urandom(8).hex(),
            parent_id=self.span_id,
            start_ns=time.time_ns(),
            attributes=_given({**self.shared, **attributes}),
        )


current = contextvars.ContextVar[Scope | None]("scope", default=None)


def _ended(span: Span, ending: Ending) -> Span:
    attributes = span.attributes | _given(ending.attributes)
    error = {"error_type": ending.error_type, "error_text": ending.error_text}
    return span.model_copy(update={"end_ns": time.time_ns(), "attributes": attributes, **error})


def _end(sink: Sink, span: Span) -> None:
    """Also ends what is still open below the span: its worker may be dead, and its children would have no parent."""
    for child in sink.unfinished(span.trace_id):
        if child.parent_id == span.id:
            _end(sink, child.model_copy(update={"end_ns": span.end_ns, "error_type": "abandoned"}))
    if sink.forget(span):
        sink.send(span)


def _given(attributes: Attributes) -> dict[str, Any]:
    return {k: _encodable(v) if isinstance(v, str) else v for k, v in attributes.items() if v is not None}


def _encodable(text: str) -> str:
    """A file's name can hold a lone surrogate, which would spoil a whole batch."""
    return text.encode(errors="replace").decode()


def _as_hosts_parent(scope: Scope) -> contextlib.AbstractContextManager[object]:
    """Puts the spans that an application makes in its own tools and handlers under ours."""
    api = sys.modules.get("opentelemetry.trace")
    if not (api and hasattr(api, "use_span") and scope.sink and scope.span_id):  # Another thread may be importing it.
        return contextlib.nullcontext()
    place = api.SpanContext(int(scope.trace_id, 16), int(scope.span_id, 16), False, api.TraceFlags(scope.is_sampled))
    return api.use_span(api.NonRecordingSpan(place))  # type: ignore[no-any-return]


@contextlib.contextmanager
def never_failing() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # noqa: BLE001  A span is never worth the work that it describes.
        warn_once(f"some spans were lost ({type(error).__name__})")


@functools.cache
def warn_once(text: str) -> None:
    logging.getLogger("fusewright.telemetry").warning("OpenTelemetry: %s", one_line(text))
