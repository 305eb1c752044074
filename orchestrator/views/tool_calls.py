"""The calls that an LLM made to its tools, as a run's page and the terminal show them."""

import json
import re

from pydantic_core import from_json

from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.envelope import Envelope, ToolUse
from agent_runtime.core.replies import clipped
from agent_runtime.core.skills import READ_SKILL
from agent_runtime.units import counted

MOST_INLINE_CHARACTERS = 40
_CUT_ESCAPE = re.compile(r"(?<!\\)\\+(u[0-9a-f]{0,3})?\.\.\.$")


class ToolCallView(Contract):
    at: str
    agent: str
    attempt: str
    """Such as `1.2`. It is empty for a step that belongs to no attempt."""
    tool: str
    arguments: dict[str, str]
    """A string is given as it is, and any other value as JSON."""
    result: str
    is_error: bool
    duration_s: float
    summary: str
    """The call and its result, on one line."""


def tool_call(request: Envelope | None, event: Envelope) -> ToolCallView | None:
    """Returns None unless the event is a call that an LLM made in `request`'s step. A runner's job is not."""
    if event.payload_type != "tool" or not request or "allowance" not in request.payload:
        return None
    use = event.read(ToolUse)
    # The other steps' code calls tools of its own, such as the analysts.
    if request.payload_type != "write" and use.tool != READ_SKILL.name:
        return None
    attempt = request.payload["allowance"].get("step", "").split(".", 2)[-1]
    arguments, result = _arguments(use.arguments), use.error or use.result or ""
    listed = ", ".join(f"{name}: {_in_brief(value)}" for name, value in arguments.items())
    return ToolCallView(
        at=event.timestamp,
        agent=event.sender,
        attempt=attempt if "." in attempt else "",
        tool=use.tool,
        arguments=arguments,
        result=result,
        is_error=bool(use.error),
        duration_s=use.duration_s,
        summary=f"{use.tool}({listed}){' failed' if use.error else ''}{_first_line(result)}",
    )


def _arguments(traced: str | None) -> dict[str, str]:
    """A trace keeps only the start of long arguments, so their JSON may stop inside a string or an escape."""
    if not traced:
        return {}
    try:
        given = from_json(_CUT_ESCAPE.sub("...", traced), allow_partial="trailing-strings")
    except ValueError:
        given = None
    if not isinstance(given, dict):
        return {"arguments": traced}
    # A trace sorts the arguments by name, which would put an edit's `new` before its `old`.
    return {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in sorted(given.items(), key=lambda argument: argument[0] != "old")
        if value is not None
    }


def _in_brief(value: str) -> str:
    is_short = len(value) <= MOST_INLINE_CHARACTERS and "\n" not in value
    return (value.strip() or '""') if is_short else counted(len(value.splitlines()), "line")


def _first_line(result: str) -> str:
    if not (lines := result.strip().splitlines()):
        return ""
    more = f" (and {counted(len(lines) - 1, 'more line')})" if lines[1:] else ""
    return f": {clipped(lines[0], 160)}{more}"
