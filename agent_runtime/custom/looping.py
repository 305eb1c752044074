"""An agent's conversations with its model: the prompt, memory, the tool loop, and the journal of replies."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from agent_runtime.contracts.asking import Ask, Evidence, Note, Result, Turn
from agent_runtime.contracts.conversation import Message, Reply, Request
from agent_runtime.contracts.messages import Chat
from agent_runtime.contracts.problem import sha256
from agent_runtime.core import memory
from agent_runtime.core.context import Context
from agent_runtime.core.journal import once
from agent_runtime.core.loop.metering import Meter
from agent_runtime.core.loop.readiness import NO_LLM
from agent_runtime.core.tool import Tool
from agent_runtime.custom import callback
from agent_runtime.errors import ContextOverflowError, ProviderError, needing
from agent_runtime.llm.providers.provider import OnText

RECALLED_NOTES, RECALLED_CHARACTERS, OUTPUT_TOKENS = 8, 6000, 8000
_UNFINISHED = {
    "turn limit": "It reached its limit of {turns} turns and was still calling tools.",
    "length": "The reply ran past the limit on its length.",
    "refusal": "The model refused.",
}


@dataclass
class Exchange:
    """One conversation. Replies are kept by turn, so a second delivery makes the same calls whatever has changed."""

    context: Context
    name: str
    earlier: int
    """How many of its messages are history, which can be left out."""
    on_text: OnText | None = None
    _turn: int = 0
    _dropped: int = 0

    def complete(self, request: Request) -> Reply:
        self._turn += 1
        key, self._is_heard = f"{self.name}.{self._turn}", False
        reply = Reply.model_validate_json(once(self.context, key, lambda: self._asked(request).model_dump_json()))
        if not self._is_heard:
            self._hear(reply.text)
        if reply.text:
            self.context.note("said", Chat(message=reply.text), key)
        return reply

    def _asked(self, request: Request) -> Reply:
        context = self.context
        own = context.toolkit and context.toolkit.model
        if not (settings := callback.SETTINGS if own else context.llms):
            raise ProviderError(f"{context.card.name} cannot answer: {NO_LLM}")
        meter = Meter(context, settings, clients={callback.NAME: callback.Callback(own, context)} if own else {})
        while True:
            try:
                shorter = request.model_copy(update={"messages": request.messages[self._dropped :]})
                return meter.complete(shorter, self._hear, self._failed)
            except ContextOverflowError:
                if self._dropped == self.earlier:
                    raise
                halfway = (self._dropped + self.earlier + 1) // 2
                starts = (k for k in range(halfway, self.earlier) if request.messages[k].role == "user")
                self._dropped = next(starts, self.earlier)

    def _hear(self, text: str) -> None:
        if text and self.on_text:
            self._is_heard = True
            self.on_text(text)

    def _failed(self, cause: str) -> None:
        if self._is_heard:  # Another try would start again, after what has been passed on.
            raise ProviderError(f"the stream broke off: {cause}")


def opened(
    context: Context, prompt: str | Sequence[Turn], system: str | None, has_tools: bool, on_text: OnText | None = None
) -> tuple[Exchange, Request]:
    """Text continues the session. A list of turns is the whole conversation."""
    with needing("agents"):
        from agent_runtime.core.loop.prompting import render

    card, toolkit = context.card, context.toolkit
    assert toolkit
    given = [Turn(role="user", content=prompt)] if isinstance(prompt, str) else list(prompt)
    name = context.step("said", json.dumps([system, has_tools, [turn.model_dump() for turn in given]]))
    turns = [*memory.history(context), *given] if isinstance(prompt, str) else given
    messages = tuple(Message(role=turn.role, text=turn.content) for turn in turns if turn.role != "system")
    facts: dict[str, Any] = {
        "card": card,
        "role": "\n\n".join(
            [card.role if system is None else system, *(t.content for t in turns if t.role == "system")]
        ),
        "guidance": toolkit.guidance,
        "catalogue": list(toolkit.catalogue.values()) * has_tools,
        "notes": _recalled(context, given[-1].content),
        "has_tools": has_tools,
    }
    request = Request(
        step=f"{sha256(repr(messages))[:8]}.{card.name}",
        level=card.model,
        system=render("own", **facts),
        messages=messages,
        max_output_tokens=OUTPUT_TOKENS,
        stream=True if on_text else None,
    )
    last_asked = max((k for k, message in enumerate(messages) if message.role == "user"), default=0)
    return Exchange(context, name, last_asked, on_text), request


def _recalled(context: Context, query: str) -> list[Note]:
    found = memory.recall(context, query, context.card.memory, RECALLED_NOTES, fills=True)
    return [n for k, n in enumerate(found) if sum(len(note.text) for note in found[: k + 1]) <= RECALLED_CHARACTERS]


def looped(
    context: Context,
    prompt: str | Sequence[Turn],
    tools: Sequence[Tool[Any, Any]],
    turns: int,
    system: str | None = None,
) -> Result:
    with needing("agents"):
        from agent_runtime.core.loop.engine import converse

    exchange, request = opened(context, prompt, system, bool(tools))
    done = converse(context, exchange, request, tools, turns)
    thoughts = [text for r in done.replies for text in (r.reasoning, r.text * bool(r.tool_calls)) if text.strip()]
    text = done.last.text.strip()
    if done.ending != "done":
        text = f"{_UNFINISHED[done.ending].format(turns=turns)}\n\n{text}".strip()
    return Result(message=text, outcome=done.ending, evidence=Evidence(reasoning="\n\n".join(thoughts)[-8000:]))


def worded(asked: Ask) -> str:
    """With its data, for a model."""
    if asked.data is None:
        return asked.message
    with needing("agents"):
        from agent_runtime.core.loop.prompting import fenced

    return f"{asked.message}\n\n{fenced(json.dumps(asked.data, ensure_ascii=False), 'json')}".strip()
