"""One conversation with an LLM. Built-in and custom agents both make every call, and run the tool loop, through it."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from agent_runtime.contracts.conversation import LlmUse, Reply, Request, Transcript
from agent_runtime.contracts.messages import Chat
from agent_runtime.contracts.search import unpriced_note
from agent_runtime.core.context import Context
from agent_runtime.core.journal import once
from agent_runtime.core.loop.metering import SharedMeter
from agent_runtime.core.loop.readiness import NO_LLM
from agent_runtime.core.tool import Tool
from agent_runtime.errors import ContextOverflowError, ProviderError, RefusalError, needing
from agent_runtime.llm.fallback import ProviderFallback, Route
from agent_runtime.llm.meter import Meter
from agent_runtime.llm.providers.provider import Client, OnText
from agent_runtime.llm.settings import LlmSettings
from agent_runtime.telemetry.genai import record_chat


@dataclass
class Exchange:
    context: Context
    settings: LlmSettings | None
    meter: Meter = field(default_factory=Meter)
    """A limit on these calls alone, beside the limits of the agent and its callers."""
    clients: dict[str, Client] = field(default_factory=dict)
    journal_key: str | None = None
    """If it is set, replies are journaled under it, so that a redelivered message makes the same tool calls."""
    history_length: int = 0
    """How many of the first messages may be left out if the prompt is too long."""
    on_text: OnText | None = None
    routes: dict[tuple[str, str], Route] = field(default_factory=dict)
    _sent: Request | None = None
    _turn: int = 0
    _dropped: int = 0
    _has_streamed: bool = False

    def converse(self, opening: Request, tools: Sequence[Tool[Any, Any]], most_turns: int) -> Transcript:
        """Runs the tool loop until the LLM answers without calling a tool."""
        with needing("agents"):
            from agent_runtime.core.loop.engine import converse
        return converse(self.context, self, opening, tools, most_turns)

    def complete(self, request: Request) -> Reply:
        """Makes one call, or reads its reply back from the journal."""
        request = request.model_copy(update={"run": self.context.message.trace_id})
        if not self.journal_key:
            return self._call_until_it_fits(request)
        self._turn += 1
        key, self._has_streamed = f"{self.journal_key}.{self._turn}", False
        request = self._as_first_sent(request, key)
        stored = once(self.context, key, lambda: self._call_until_it_fits(request).model_dump_json())
        reply = Reply.model_validate_json(stored)
        if not self._has_streamed:
            self._stream(reply.text)
        if reply.text:
            self.context.note("said", Chat(message=reply.text), key)
        return reply

    def _as_first_sent(self, request: Request, key: str) -> Request:
        """Journals what each turn adds to the prompt, and returns the prompt as the journal has it.

        A reply's signed thinking is valid only under the very prompt that it answered, and after a restart a tool's
        description or a read's result may differ.
        """
        earlier = self._sent.messages if self._sent else ()
        added = request.model_copy(update={"messages": request.messages[len(earlier) :]})
        if self._sent:
            added = added.model_copy(update={"system": "", "tools": ()})
        added = Request.model_validate_json(once(self.context, f"{key}.prompt", added.model_dump_json))
        opening = self._sent or added
        prompt = {"system": opening.system, "tools": opening.tools, "messages": (*earlier, *added.messages)}
        self._sent = request.model_copy(update=prompt)
        return self._sent

    def _call_until_it_fits(self, request: Request) -> Reply:
        """Drops the older half of the remaining history each time that the prompt is too long."""
        if not self.settings:
            raise ProviderError(f"{self.context.card.name} cannot answer: {NO_LLM}")
        while True:
            meter = SharedMeter(self.context, self.meter)
            providers = ProviderFallback(self.settings, meter, self._report, self._receive, self.clients, self.routes)
            providers.trace = functools.partial(record_chat, self.context.scope, self.settings)
            try:
                return providers.complete(request.model_copy(update={"messages": request.messages[self._dropped :]}))
            except ContextOverflowError:
                if self._dropped == self.history_length:
                    raise
                halfway = (self._dropped + self.history_length + 1) // 2
                starts = (k for k in range(halfway, self.history_length) if request.messages[k].role == "user")
                self._dropped = next(starts, self.history_length)
            finally:
                meter.release()

    def _receive(self, text: str) -> None:
        self.context.heartbeat()
        self._stream(text)

    def _stream(self, text: str) -> None:
        if text and self.on_text:
            self._has_streamed = True
            self.on_text(text)

    def _report(self, use: LlmUse) -> None:
        if self.context.toolkit and use.cost_usd is None:  # A run says this in its receipt.
            _warn_once(use.model)
        self.context.note("model", use)
        # A retry would start again, after text that has already been passed on.
        if self._has_streamed and use.error and use.error != "abandoned":
            raise ProviderError(f"the stream broke off: {use.error}")


def check_answered(reply: Reply) -> None:
    """Raises `ProviderError` if there is no answer, and asking again would be wrong or would fare no better."""
    if reply.why_final:
        raise (RefusalError if reply.stop == "refusal" else ProviderError)(reply.why_final)


@functools.cache
def _warn_once(llm: str) -> None:
    logging.getLogger(__name__).warning("%s", unpriced_note([llm]))
