"""Builds a custom agent's prompt from its card, its memory and the session, and its `Result` from the replies."""

import json
from collections.abc import Sequence
from typing import Any

from pydantic import TypeAdapter

from agent_runtime.contracts.asking import Ask, Evidence, Note, Result, Turn
from agent_runtime.contracts.conversation import Message, Refusal, Request
from agent_runtime.contracts.problem import sha256
from agent_runtime.core import memory
from agent_runtime.core.context import Context
from agent_runtime.core.journal import once
from agent_runtime.core.loop.exchange import Exchange
from agent_runtime.core.tool import Tool
from agent_runtime.custom import callback
from agent_runtime.custom.toolkit import toolkit_in
from agent_runtime.errors import needing
from agent_runtime.llm.providers.provider import OnText

RECALLED_NOTES, RECALLED_CHARACTERS, OUTPUT_TOKENS = 8, 6000, 8000
_TURNS = TypeAdapter(list[Turn])
_UNFINISHED = {
    "turn limit": "It reached its limit of {turns} turns and was still calling tools.",
    "length": "The reply ran past the limit on its length.",
}


def open_exchange(
    context: Context, prompt: str | Sequence[Turn], system: str | None, has_tools: bool, on_text: OnText | None = None
) -> tuple[Exchange, Request]:
    """Text continues the session. A list of turns is the whole conversation."""
    with needing("agents"):
        from agent_runtime.core.loop.prompting import render

    card, toolkit = context.card, toolkit_in(context)
    given = [Turn(role="user", content=prompt)] if isinstance(prompt, str) else list(prompt)
    name = context.step("said", json.dumps([system, has_tools, [turn.model_dump() for turn in given]]))

    def history() -> str:
        return _TURNS.dump_json(memory.history(context)).decode()

    # The session may have moved on before a restart. The exchange journals the rest of the prompt.
    earlier = _TURNS.validate_json(once(context, f"{name}.history", history)) if isinstance(prompt, str) else []
    turns = [*earlier, *given]
    messages = tuple(Message(role=turn.role, text=turn.content) for turn in turns if turn.role != "system")
    facts: dict[str, Any] = {
        "card": card,
        "role": "\n\n".join(
            [card.role if system is None else system, *(t.content for t in turns if t.role == "system")]
        ),
        "guidance": toolkit.guidance,
        "catalogue": list(toolkit.catalogue.values()) if has_tools else [],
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
    exchange = Exchange(context, context.llms, journal_key=name, history_length=last_asked, on_text=on_text)
    if toolkit.llm:
        exchange.settings = callback.SETTINGS
        exchange.clients[callback.NAME] = callback.Callback(toolkit.llm, context)
    return exchange, request


def _recalled(context: Context, query: str) -> list[Note]:
    found = memory.recall(context, query, context.card.memory, RECALLED_NOTES, fills=True)
    return [n for k, n in enumerate(found) if sum(len(note.text) for note in found[: k + 1]) <= RECALLED_CHARACTERS]


def answer_with_tools(
    context: Context, prompt: str | Sequence[Turn], tools: list[Tool[Any, Any]], turns: int, system: str | None = None
) -> Result:
    exchange, request = open_exchange(context, prompt, system, bool(tools))
    done = exchange.converse(request, tools, turns)
    thoughts = [text for r in done.replies for text in (r.reasoning, r.text if r.tool_calls else "") if text.strip()]
    text = done.last.text.strip()
    if done.ending == "refusal":  # What it wrote before the refusal is incomplete.
        text = f"The model refused: {done.last.refusal or Refusal(explanation=text)}"
    elif done.ending != "done":
        cause = f"{_UNFINISHED[done.ending].format(turns=turns)} {done.last.out_of_room}".strip()
        text = f"{cause}\n\n{text}".strip()
    return Result(message=text, outcome=done.ending, evidence=Evidence(reasoning="\n\n".join(thoughts)[-8000:]))


def worded(asked: Ask) -> str:
    """Returns the message with its data, as text for an LLM."""
    if asked.data is None:
        return asked.message
    with needing("agents"):
        from agent_runtime.core.loop.prompting import fenced

    return f"{asked.message}\n\n{fenced(json.dumps(asked.data, ensure_ascii=False), 'json')}".strip()
