"""The client for OpenAI's Responses API. It asks OpenAI to store nothing."""

import hashlib
from typing import Any

import openai
from openai.types.responses import Response

from agent_runtime.contracts.conversation import Message, Refusal, Reply, Request, ToolCall
from agent_runtime.llm.providers.failures import CallError, failure_of, translated
from agent_runtime.llm.providers.openai_sdk import OpenAiClient, usage_of
from agent_runtime.llm.providers.provider import OnText, timeout

_ENDINGS = ("response.completed", "response.incomplete", "response.failed")


class Responses(OpenAiClient):
    def complete(self, request: Request, llm: str, timeout_s: float, on_text: OnText) -> Reply:
        arguments: dict[str, Any] = {
            "model": llm,
            "instructions": request.system,
            "input": [
                item for message in request.messages for item in message.native.get(self.name) or _items(message)
            ],
            "max_output_tokens": request.cap,
            "store": False,
            "include": ["reasoning.encrypted_content"],
            "prompt_cache_key": hashlib.sha256(request.system.encode()).hexdigest()[:32],
            "timeout": timeout(timeout_s),
        }
        if request.effort:
            arguments["reasoning"] = {"effort": request.effort}
        if request.tools:
            arguments["tools"] = [{"type": "function", "strict": False, **tool.model_dump()} for tool in request.tools]
        with translated(openai):
            if not request.stream:
                return _reply(self.sdk.responses.create(**arguments))
            with self.sdk.responses.create(**arguments, stream=True) as stream:
                for event in stream:
                    on_text(event.delta if event.type == "response.output_text.delta" else "")
                    if event.type == "error":
                        raise failure_of(None, event.to_dict())
                    if event.type in _ENDINGS:
                        return _reply(event.response)
        raise CallError("cut off", "the stream ended before the reply did")


def _items(message: Message) -> list[dict[str, Any]]:
    if message.role == "tool":
        return [{"type": "function_call_output", "call_id": message.answers, "output": message.text}]
    calls = [
        {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments}
        for call in message.tool_calls
    ]
    return [{"role": message.role, "content": message.text}, *calls] if message.text or not calls else calls


def _reply(response: Response) -> Reply:
    if response.error or response.status not in ("completed", "incomplete"):
        raise failure_of(None, response.error.to_dict() if response.error else f"the response is {response.status}")
    parts = [part for item in response.output if item.type == "message" for part in item.content]
    thoughts = [
        t for item in response.output if item.type == "reasoning" for t in (*item.summary, *(item.content or ()))
    ]
    refusal = "".join(part.refusal for part in parts if part.type == "refusal")
    is_filtered = response.incomplete_details and response.incomplete_details.reason == "content_filter"
    usage = response.usage
    why = Refusal(category="content_filter" if is_filtered else "", explanation=refusal)
    return Reply(
        text=refusal or "".join(part.text for part in parts if part.type == "output_text"),
        reasoning="\n".join(str(vars(thought)["text"]) for thought in thoughts),
        tool_calls=tuple(
            ToolCall(id=item.call_id, name=item.name, arguments=item.arguments)
            for item in response.output
            if item.type == "function_call"
        ),
        stop="refusal" if refusal or is_filtered else "length" if response.status == "incomplete" else "done",
        refusal=why if refusal or is_filtered else None,
        usage=usage_of(usage.input_tokens, usage.input_tokens_details, usage.output_tokens) if usage else None,
        native=[item.model_dump(mode="json", exclude_none=True, warnings=False) for item in response.output],
    )
