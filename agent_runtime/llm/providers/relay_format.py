"""The text of a relay's request, and the tool blocks in its reply. Code passes through them with nothing escaped."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from agent_runtime.contracts.conversation import Message, Reply, Request, ToolCall, ToolSpec

_HOW_TO_CALL = """\
To call tools, end your reply with a block for each call. They run in order, and you will be sent their results.

```tool NAME
<argument>
Its value, on as many lines as it takes. Escape nothing: quotes, backslashes and indentation are kept as they are.
</argument>
<another>42</another>
```

The line break after an opening tag and the one before a closing tag are not part of the value. Write a value that is \
not a string as JSON. A tool that takes no arguments has an empty block. A block may hold one JSON object instead of \
tags."""
_UNREADABLE = "This block holds neither one JSON object nor `<argument>...</argument>` pairs, each closed, each once."
_OPENING = re.compile(r"^`{3,}tool[ \t]+([^\s`]+)[ \t]*(?:\n|\Z|(?=```))", re.MULTILINE)
_CLOSING = re.compile(r"^`{3,}[ \t]*$|\Z", re.MULTILINE)
_END = re.compile(r"\s*(?:`{3,}[ \t]*$|\Z)", re.MULTILINE)
# A closing tag counts only before the next argument or the block's end, so a value may hold fences and most tags.
_ARGUMENT = re.compile(r"\s*<([\w-]+)>(?:[ \t]*\n)?(.*?)\n?</\1>(?=\s*(?:<[\w-]+>|```|\Z))", re.DOTALL)
_RESULTS = re.compile(r"^# Tool (?:result|error)\n.*?(?=^# You$|\Z)", re.MULTILINE | re.DOTALL)


def page(request: Request, reply_file: str) -> str:
    """Returns the request as text. Below its first line, each turn's page begins with the whole of the last turn's."""
    parts = [f"Write your reply, and nothing else, to `{reply_file}` in this folder.", f"# System\n\n{request.system}"]
    if request.tools:
        listed = [f"- `{t.name}`: {t.description} Takes {json.dumps(t.parameters)}" for t in request.tools]
        parts += ["# Tools", "\n".join(listed), _HOW_TO_CALL]
    calls = [call for message in request.messages for call in message.tool_calls]
    unreadable = {call.id for call in calls if _as_object(call) is None}
    for message in request.messages:
        parts += _turn(message, request.tools)
        if message.answers in unreadable:
            parts.append(_UNREADABLE)
    return "\n\n".join(parts) + "\n"


def is_same_question(one: str, other: str) -> bool:
    """Ignores the figures in tools' results, since a resumed step calls its tools again and no timing repeats."""

    def without_figures(text: str) -> str:
        return _RESULTS.sub(lambda results: re.sub(r"\d[\d.,]*", "0", results[0]), text)

    return without_figures(one) == without_figures(other)


def read_reply(text: str, request: Request) -> Reply:
    """Splits a reply into prose and calls. A block that cannot be read is still a call, so that its writer is told."""
    prose, calls, at = [], list[ToolCall](), 0
    while opening := _OPENING.search(text, at):
        prose.append(text[at : opening.start()])
        arguments, at = _read_block(text, opening.end(), _properties(opening[1], request.tools))
        calls.append(ToolCall(id=f"{request.step}-{len(calls)}", name=opening[1], arguments=arguments))
    return Reply(text="".join([*prose, text[at:]]).strip(), tool_calls=tuple(calls))


def _read_block(text: str, start: int, properties: Mapping[str, Any]) -> tuple[str, int]:
    """Returns the arguments, as JSON if they are tagged and as written otherwise, and where the block ends."""
    values, at = dict[str, Any](), start
    while (found := _ARGUMENT.match(text, at)) and found[1] not in values:
        values[found[1]], at = _value(found[2], properties.get(found[1])), found.end()
    if end := _END.match(text, at):
        return json.dumps(values, ensure_ascii=False), end.end()
    closing = _CLOSING.search(text, at)
    assert closing
    return text[start : closing.start()].strip(), closing.end()


def _value(text: str, schema: Any) -> Any:
    options = [schema, *schema.get("anyOf", ())] if isinstance(schema, dict) else []
    if any(isinstance(option, dict) and "string" in option.get("type", "") for option in options):
        return text
    try:
        return json.loads(text)
    except ValueError:
        return text


def _properties(name: str, tools: Sequence[ToolSpec]) -> Mapping[str, Any]:
    return next((tool.parameters.get("properties", {}) for tool in tools if tool.name == name), {})


def _as_object(call: ToolCall) -> dict[str, Any] | None:
    try:
        values = json.loads(call.arguments or "{}")
    except ValueError:
        return None
    return values if isinstance(values, dict) else None


def _turn(message: Message, tools: Sequence[ToolSpec]) -> list[str]:
    title = {"user": "User", "assistant": "You", "tool": "Tool error" if message.is_error else "Tool result"}
    blocks = [f"```tool {call.name}\n{_body(call, _properties(call.name, tools))}```" for call in message.tool_calls]
    return list(filter(None, [f"# {title[message.role]}", message.text, *blocks]))


def _body(call: ToolCall, properties: Mapping[str, Any]) -> str:
    """Returns the arguments in tags, unless they would read back as something else."""
    if (values := _as_object(call)) is not None:
        tagged = "".join(_tagged(name, value) for name, value in values.items())
        if _read_block(tagged, 0, properties) == (json.dumps(values, ensure_ascii=False), len(tagged)):
            return tagged
    return f"{call.arguments}\n"


def _tagged(name: str, value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    is_one_word = not re.search(r"\s", text)
    return f"<{name}>{text}</{name}>\n" if is_one_word else f"<{name}>\n{text}\n</{name}>\n"
