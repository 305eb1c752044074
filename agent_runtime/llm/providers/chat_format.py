"""Converts a request to the format of Chat Completions, which local servers and users' callbacks take."""

from typing import Any

from agent_runtime.contracts.conversation import Message, Request


def chat_messages(request: Request) -> list[dict[str, Any]]:
    return [{"role": "system", "content": request.system}, *map(_turn, request.messages)]


def chat_tools(request: Request) -> list[dict[str, Any]]:
    return [{"type": "function", "function": tool.model_dump()} for tool in request.tools]


def _turn(message: Message) -> dict[str, Any]:
    turn: dict[str, Any] = {"role": message.role, "content": message.text}
    if message.answers:
        turn["tool_call_id"] = message.answers
    if message.tool_calls:
        turn["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.as_object()}}
            for call in message.tool_calls
        ]
    return turn
