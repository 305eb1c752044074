"""The client for Chat Completions, which Ollama, vLLM and llama.cpp speak."""

import json
from collections.abc import Iterable
from typing import Any

import openai

from agent_runtime.contracts.conversation import Refusal, Reply, Request, ToolCall
from agent_runtime.contracts.envelope import new_id
from agent_runtime.llm.providers.chat_format import chat_messages, chat_tools
from agent_runtime.llm.providers.failures import CallError, translated
from agent_runtime.llm.providers.openai_sdk import OpenAiClient, usage_of
from agent_runtime.llm.providers.provider import OnText, timeout

_REASONING = ("reasoning_content", "reasoning")


class Chat(OpenAiClient):
    def complete(self, request: Request, llm: str, timeout_s: float, on_text: OnText) -> Reply:
        arguments: dict[str, Any] = {
            "model": llm,
            "messages": chat_messages(request),
            "max_tokens": request.cap,
            "timeout": timeout(timeout_s),
        }
        if request.effort:
            arguments["reasoning_effort"] = request.effort
        if request.tools:
            arguments["tools"] = chat_tools(request)
        with translated(openai):
            create = self.sdk.chat.completions.create
            if not request.stream:
                return _gathered([create(**arguments)], lambda _: None)
            with create(**arguments, stream=True, stream_options={"include_usage": True}) as stream:
                return _gathered(stream, on_text)


def _gathered(chunks: Iterable[Any], on_text: OnText) -> Reply:
    """A whole completion is read as a stream of one chunk."""
    text = reasoning = refusal = finish = ""
    calls: dict[int, dict[str, str]] = {}
    usage = None
    for chunk in chunks:
        usage = chunk.usage or usage
        for choice in chunk.choices[:1]:
            part = getattr(choice, "delta", None) or choice.message
            finish = choice.finish_reason or finish
            on_text(part.content or "")
            text, refusal = text + (part.content or ""), refusal + (part.refusal or "")
            reasoning += next(filter(None, (getattr(part, name, None) for name in _REASONING)), "")
            for place, piece in enumerate(part.tool_calls or ()):
                call = calls.setdefault(getattr(piece, "index", place), {"id": "", "name": "", "arguments": ""})
                arguments = piece.function.arguments or ""
                call["id"], call["name"] = call["id"] or piece.id or "", call["name"] or piece.function.name or ""
                call["arguments"] += arguments if isinstance(arguments, str) else json.dumps(arguments)
    if not finish:
        raise CallError("cut off", "the stream ended before the reply did")
    is_refused = bool(refusal) or finish in ("content_filter", "refusal")
    why = Refusal(category="content_filter" if finish == "content_filter" else "", explanation=refusal)
    return Reply(
        text=refusal or text,
        reasoning=reasoning,
        tool_calls=tuple(ToolCall(**call | {"id": call["id"] or new_id()}) for call in calls.values()),
        stop="refusal" if is_refused else "length" if finish == "length" else "done",
        refusal=why if is_refused else None,
        usage=usage and usage_of(usage.prompt_tokens, usage.prompt_tokens_details, usage.completion_tokens),
    )
