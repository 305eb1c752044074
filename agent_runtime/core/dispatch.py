"""Every tool call goes through here, for permission, limits, approval, the journal and the trace."""

import dataclasses
import json
import time
import traceback
from collections.abc import Mapping, Set
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import to_jsonable_python

from agent_runtime.contracts.base import explain
from agent_runtime.contracts.envelope import ToolUse
from agent_runtime.core.approving import approved, must_ask
from agent_runtime.core.context import Context
from agent_runtime.core.journal import begin, has_effects, journaled, kept
from agent_runtime.core.replies import clipped
from agent_runtime.core.tool import Gives, Takes, Tool, shown
from agent_runtime.core.waiting import aside, waited
from agent_runtime.errors import FusewrightError, InputError
from agent_runtime.telemetry.genai import note_tool_content, record_unmade_call, tool_span
from agent_runtime.telemetry.spans import Scope

MOST_TRACED_CHARACTERS, MOST_TRACED_CODE_CHARACTERS = 2000, 40_000


def dispatch(context: Context, tool: Tool[Takes, Gives], arguments: Takes | Mapping[str, Any]) -> Gives:
    given = _canonical(arguments)
    call = context.under(context.step("tool", f"{tool.name} {given}"))
    # A call that is read back from the journal got its span on an earlier delivery.
    is_replayed = context.scope.sink and has_effects(call) and kept(call, call.node) is not None
    with tool_span(Scope() if is_replayed else context.scope, tool.name, call.node) as scope:
        return _recorded(context, dataclasses.replace(call, scope=scope), tool, arguments, given)


def trace_unmade_call(context: Context, name: str, error: str) -> None:
    """Records an LLM's call that never reaches `dispatch`, because it is not JSON or names no tool."""
    context.note("tool", ToolUse(tool=name[:100], duration_s=0, error=error[:300]))
    record_unmade_call(context.scope, name[:100], error)


def _recorded(
    context: Context, call: Context, tool: Tool[Takes, Gives], arguments: Takes | Mapping[str, Any], given: str
) -> Gives:
    started = time.monotonic()

    def record(error: str | None, result: Gives | None = None) -> None:
        use = ToolUse(tool=tool.name, duration_s=round(time.monotonic() - started, 3), error=error)
        # A built-in agent's LLM passes code to its tools, and a run's page shows that with its lines and indentation.
        is_code = bool(tool.description) and not (context.toolkit or context.node)
        if tool.function or is_code:  # The runner's jobs carry whole graphs, which their steps already hold.
            texts = {"arguments": given, "result": shown(result) if result else None}
            note_tool_content(call.scope, given, texts["result"])
            use = use.model_copy(update={k: text and _traced(text, is_code) for k, text in texts.items()})
        context.note("tool", use, call.node)

    def work() -> Gives:
        return journaled(call, tool, lambda: _performed(call, tool, checked))

    try:
        _permit(context, tool)
        checked = _checked(context, tool, arguments)
        # A function may block for as long as it likes. A runner's processes must be started by a thread that lasts.
        result = waited(aside(work), context.heartbeat) if tool.function else work()
    except FusewrightError as error:
        record(str(error))
        raise
    except Exception as error:
        record(traceback.format_exc())
        cause = f"{type(error).__name__}: {str(error)[:300]}"
        raise FusewrightError(
            f"`{tool.name}` hit a fault in Fusewright itself ({cause}); the trace has more"
        ) from error
    record(None, result)
    context.progress.sources.append(clipped(f"{tool.name} {given}", 200))
    return result


def _traced(text: str, is_code: bool) -> str:
    if not is_code:
        return clipped(text, MOST_TRACED_CHARACTERS)
    return text if len(text) <= MOST_TRACED_CODE_CHARACTERS else f"{text[:MOST_TRACED_CODE_CHARACTERS]}..."


def _canonical(arguments: object) -> str:
    try:
        ordered = _in_order(arguments) if isinstance(arguments, Mapping) else arguments
        return json.dumps(
            to_jsonable_python(ordered, fallback=repr, bytes_mode="base64"), sort_keys=True, ensure_ascii=False
        )
    except (ValueError, RecursionError):  # A lone surrogate, or endless nesting. Checking the arguments will say so.
        return ascii(arguments)


def _in_order(value: object) -> object:
    """Sorts the sets in a value. Their order differs between processes, and a call's id must survive a restart."""
    if isinstance(value, BaseModel):
        value = dict(value)
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: _in_order(part) for key, part in value.items()}
    if isinstance(value, Set):
        return sorted(map(_in_order, value), key=repr)
    return list(map(_in_order, value)) if isinstance(value, list | tuple) else value


def _permit(context: Context, tool: Tool[Takes, Gives]) -> None:
    card, progress = context.card, context.progress
    is_spelt_out = context.toolkit and tool.group not in card.mcp
    if not (tool.name in card.tools if is_spelt_out else tool.is_among(card.tools)):
        raise FusewrightError(f"{card.name} may not call `{tool.name}`: its card does not list that tool")
    if tool.effect not in card.scopes:
        raise FusewrightError(f"{card.name} may not call `{tool.name}`: its card lacks the `{tool.effect}` scope")
    if not tool.function and tool.name not in context.toolbox:
        raise FusewrightError(f"{card.name} cannot call `{tool.name}`: nothing here provides it")
    with progress.lock:
        if progress.calls >= (most := card.limits.tool_calls):
            raise FusewrightError(f"{card.name} reached its limit of {most} tool calls for one message")
        progress.calls += 1


def _checked(context: Context, tool: Tool[Takes, Gives], arguments: Takes | Mapping[str, Any]) -> Takes:
    try:
        return tool.takes.model_validate(arguments)
    except ValidationError as error:
        where = f" ({file})" if (file := tool.file or context.card.file) else ""
        raise InputError(f"bad arguments for `{tool.name}`{where}: {explain(error)}") from None


def _performed(call: Context, tool: Tool[Takes, Gives], arguments: Takes) -> Gives:
    if must_ask(call.card, tool, arguments):
        arguments = approved(call, tool, arguments)
    if tool.function:
        call.heartbeat()
    begin(call, tool)
    given = tool.function(call, arguments) if tool.function else call.toolbox[tool.name](arguments)
    return tool.gives.model_validate(given)
