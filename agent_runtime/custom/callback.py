"""Lets a user's function act as an LLM provider. It is given messages in the format of Chat Completions."""

import json
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import Any

from agent_runtime.contracts.conversation import Reply, Request, ToolCall, Usage
from agent_runtime.contracts.envelope import new_id
from agent_runtime.core.context import Context
from agent_runtime.core.waiting import awaited, called
from agent_runtime.llm.providers.chat_format import chat_messages, chat_tools
from agent_runtime.llm.providers.failures import CallError
from agent_runtime.llm.providers.provider import OnText
from agent_runtime.llm.settings import LlmSettings, Provider

LlmCallback = Callable[[list[dict[str, Any]], list[dict[str, Any]]], Any]
NAME = "callback"
# Like a relay, it has no price and may be slow.
SETTINGS = LlmSettings(providers={NAME: Provider(protocol="relay")}, ladder=(NAME,))
_COUNTS = {"prompt_tokens": "input_tokens", "completion_tokens": "output_tokens"}


class Callback:
    def __init__(self, function: LlmCallback, context: Context) -> None:
        self.function, self.loop = function, context.dependencies.loop

    def default_llm(self) -> str:
        return NAME

    def complete(self, request: Request, llm: str, timeout_s: float, on_text: OnText) -> Reply:
        def heartbeat() -> None:
            on_text("")

        def passed(piece: str) -> str:
            on_text(piece)
            return piece

        async def gathered(pieces: AsyncIterator[str]) -> str:
            return "".join([passed(piece) async for piece in pieces])

        try:
            given = called(lambda: self.function(chat_messages(request), chat_tools(request)), heartbeat, self.loop)
            if isinstance(given, AsyncIterator):
                return Reply(text=awaited(gathered(given), heartbeat, self.loop))
            if isinstance(given, Iterator):
                return Reply(text="".join(map(passed, given)))
            reply = _reply(given.model_dump() if hasattr(given, "model_dump") else given)
            passed(reply.text)
            return reply
        except CallError:
            raise
        except (Exception, SystemExit) as error:
            raise CallError("no reply", f"{type(error).__name__}: {error}") from error


def _reply(given: Any) -> Reply:
    if isinstance(given, str):
        return Reply(text=given)
    if not isinstance(given, Mapping) or not {"content", "tool_calls"} & set(given):
        raise TypeError(f"it returned {given!r:.80}, not text or a message with `content` or `tool_calls`")
    usage = Usage.model_validate({_COUNTS.get(key, key): n for key, n in dict(given.get("usage") or {}).items()})
    calls = tuple(map(_call, given.get("tool_calls") or ()))
    return Reply(text=given.get("content") or "", tool_calls=calls, usage=usage if usage.total_tokens else None)


def _call(given: Mapping[str, Any]) -> ToolCall:
    function = given.get("function", given)
    arguments = function.get("arguments", {})
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return ToolCall(id=given.get("id") or new_id(), name=function["name"], arguments=text)
