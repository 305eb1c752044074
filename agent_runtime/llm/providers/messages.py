"""The client for Anthropic's Messages API."""

import json
from typing import Any, Literal

import anthropic

from agent_runtime.contracts.conversation import Message, Refusal, Reply, Request, ToolCall, Usage
from agent_runtime.llm.providers.failures import CallError, translated
from agent_runtime.llm.providers.provider import OnText, timeout
from agent_runtime.llm.settings import VENDORS, Provider

_CACHED = {"type": "ephemeral"}
_STOPS: dict[str, Literal["length", "refusal"]] = {"max_tokens": "length", "refusal": "refusal"}
_STOPS["model_context_window_exceeded"] = "length"


class Messages:
    def __init__(self, name: str, provider: Provider) -> None:
        key = provider.key()
        self.name = name
        self._sdk = anthropic.Anthropic(
            api_key=key.get_secret_value() if key else "none",  # Given one, the SDK looks for no other credentials.
            base_url=provider.url or VENDORS["anthropic"],
            max_retries=0,
        )
        if not provider.is_vendors_own(name, "anthropic"):
            self._sdk._custom_headers = {}  # The SDK has no option that keeps ANTHROPIC_CUSTOM_HEADERS out.

    def default_llm(self) -> str:
        with translated(anthropic):
            return self._sdk.models.list(timeout=timeout(30)).data[0].id

    def complete(self, request: Request, llm: str, timeout_s: float, on_text: OnText) -> Reply:
        arguments: dict[str, Any] = {
            "model": llm,
            "max_tokens": request.cap,
            # One mark after what every call of an agent shares, and one that follows the conversation.
            "system": [{"type": "text", "text": request.system, "cache_control": _CACHED}],
            "cache_control": _CACHED,
            "messages": self._turns(request.messages),
            "timeout": timeout(timeout_s),
        }
        if request.effort:
            arguments["output_config"] = {"effort": request.effort}
        if request.tools:
            arguments["tools"] = [
                {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
                for tool in request.tools
            ]
        with translated(anthropic):
            if not request.stream:
                return _reply(self._sdk.messages.create(**arguments))
            with self._sdk.messages.stream(**arguments) as stream:
                for event in stream:
                    on_text(event.text if event.type == "text" else "")
                    if event.type == "message_stop":
                        return _reply(event.message)
        raise CallError("cut off", "the stream ended before the reply did")

    def _turns(self, messages: tuple[Message, ...]) -> list[dict[str, Any]]:
        """The results of one turn's tool calls must come in one message."""
        turns: list[dict[str, Any]] = []
        for message in messages:
            role = "assistant" if message.role == "assistant" else "user"
            if not turns or turns[-1]["role"] != role:
                turns.append({"role": role, "content": []})
            turns[-1]["content"] += message.native.get(self.name) or _blocks(message)
        return turns


def _blocks(message: Message) -> list[dict[str, Any]]:
    if message.role == "tool":
        result = {"tool_use_id": message.answers, "content": message.text, "is_error": message.is_error}
        return [{"type": "tool_result", **result}]
    calls = [
        {"type": "tool_use", "id": c.id, "name": c.name, "input": json.loads(c.as_object())} for c in message.tool_calls
    ]
    text = message.text if message.text.strip() else "" if calls else "(nothing)"  # The API refuses blank text.
    return [{"type": "text", "text": text}, *calls] if text else calls


def _usage(usage: anthropic.types.Usage) -> Usage:
    return Usage(
        input_tokens=usage.input_tokens,
        cache_read_tokens=usage.cache_read_input_tokens or 0,
        cache_write_tokens=usage.cache_creation_input_tokens or 0,
        output_tokens=usage.output_tokens,
    )


def _reply(message: anthropic.types.Message) -> Reply:
    blocks, why = message.content, message.stop_details
    refusal = Refusal(category=why.category or "", explanation=why.explanation or "") if why else Refusal()
    return Reply(
        text="".join(block.text for block in blocks if block.type == "text"),
        reasoning="".join(block.thinking for block in blocks if block.type == "thinking"),
        tool_calls=tuple(
            ToolCall(id=block.id, name=block.name, arguments=json.dumps(block.input))
            for block in blocks
            if block.type == "tool_use"
        ),
        stop=_STOPS.get(message.stop_reason or "", "done"),
        refusal=refusal if message.stop_reason == "refusal" else None,
        usage=_usage(message.usage) if message.usage else None,
        native=[block.model_dump(mode="json", exclude_none=True, warnings=False) for block in blocks],
    )
