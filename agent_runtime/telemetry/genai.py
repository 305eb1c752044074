"""The four kinds of span, with the names and attributes of OpenTelemetry's GenAI conventions."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from agent_runtime.contracts.conversation import LlmUse, Message, Reply, Request
from agent_runtime.contracts.envelope import Envelope
from agent_runtime.contracts.receipt import Receipt
from agent_runtime.errors import BudgetError, FusewrightError, InputError
from agent_runtime.llm.settings import VENDORS, LlmSettings
from agent_runtime.telemetry.local import LocalSink, here
from agent_runtime.telemetry.spans import Attributes, Ending, Scope, never_failing

OPERATION = "gen_ai.operation.name"
RUN_FILE = "spans.json"
MOST_PROMPT_CHARACTERS = 250_000
_FINISH_REASONS = {"done": "stop", "refusal": "content_filter"}


@contextlib.contextmanager
def run_span(run_id: str, problem: str, folder: Path | None = None) -> Iterator[Scope]:
    """A run that has a `folder` keeps its place there, so that resuming it goes on in the same trace."""
    scope = here()
    if scope.sink and folder:
        sink = LocalSink(scope.sink.send, folder / RUN_FILE)
        scope = replace(scope, sink=sink).under(sink.first)
    attributes = {OPERATION: "invoke_workflow", "gen_ai.workflow.name": "optimize"}
    attributes |= {"fusewright.run.id": run_id, "fusewright.problem": problem}
    with replace(scope, shared={}).span(f"run {run_id}", "invoke_workflow optimize", attributes) as inner:
        yield inner


def note_delivery(scope: Scope, receipt: Receipt, speedup: float | None, failure: FusewrightError | None) -> None:
    """The totals have names of their own, so that a sum over the spans counts each call once."""
    scope.note(
        {
            "fusewright.run.outcome": receipt.outcome,
            "fusewright.run.evidence": receipt.evidence,
            "fusewright.run.author": receipt.author,
            "fusewright.run.speedup": speedup,
            "fusewright.run.tokens": receipt.cost.tokens,
            "fusewright.run.cost_usd": None if receipt.cost.usd is None else float(receipt.cost.usd),
        }
    )
    if failure:
        scope.fail(type(failure).__name__, str(failure))


@contextlib.contextmanager
def agent_span(agent: str, message: Envelope, llms: LlmSettings | None) -> Iterator[Scope]:
    scope, session = here(), message.payload.get("session")
    shared = {"gen_ai.agent.name": agent, "gen_ai.conversation.id": str(session)[:200] if session else None}
    scope = replace(scope, shared=shared, keys=_keys(llms) if llms and scope.policy.has_content else ())
    attributes = {OPERATION: "invoke_agent", "fusewright.step.id": message.id, "fusewright.task": message.payload_type}
    with scope.span(f"agent {message.id}", f"invoke_agent {agent}", attributes) as inner:
        yield inner


def note_reply(scope: Scope, message: Envelope, reply: Envelope) -> None:
    payload = reply.payload
    if reply.payload_type == "error":
        scope.fail(payload["kind"], payload["message"])
    elif fault := payload.get("fault"):
        scope.fail(BudgetError.__name__ if payload.get("out_of_budget") else "BadReplyError", fault)
    elif message.payload_type == "verify":
        scope.note({"fusewright.finding": payload.get("finding")})
    if scope.has_content and message.payload_type == "chat" and reply.payload_type != "error":
        asked = {"role": "user", "parts": _text_parts(scope, str(message.payload.get("message", "")))}
        said = {"role": "assistant", "parts": _text_parts(scope, payload.get("message", ""))}
        said["finish_reason"] = _finish_reason(payload.get("outcome", "done"))
        scope.note({"gen_ai.input.messages": _json([asked]), "gen_ai.output.messages": _json([said])})


def tool_span(scope: Scope, tool: str, call_id: str) -> contextlib.AbstractContextManager[Scope]:
    return scope.span(call_id, f"execute_tool {tool}", _tool_attributes(tool) | {"gen_ai.tool.call.id": call_id})


def note_tool_content(scope: Scope, arguments: str, result: str | None) -> None:
    if scope.has_content:
        texts = {"gen_ai.tool.call.arguments": arguments, "gen_ai.tool.call.result": result}
        scope.note({name: text and scope.cleaned(text) for name, text in texts.items()})


def record_unmade_call(scope: Scope, tool: str, error: str) -> None:
    """Records a call that named no tool, or whose arguments were not JSON."""
    ending = Ending(_tool_attributes(tool), InputError.__name__, scope.cleaned(error) if scope.has_content else None)
    scope.record(f"execute_tool {tool}", 0, ending)


def record_chat(scope: Scope, llms: LlmSettings, use: LlmUse, request: Request, reply: Reply | None) -> None:
    """Records one try at one provider, since each may be billed."""
    if not scope.sink:
        return
    with never_failing():
        ending = Ending({**_request_attributes(llms, use, request), **_usage_attributes(use)})
        if reply:
            reason = "tool_call" if reply.tool_calls and reply.stop == "done" else _finish_reason(reply.stop)
        else:
            reason, error = "error", use.error or ""
            ending.error_type = error.partition(":")[0]  # The text starts with the kind of failure.
            ending.error_text = scope.cleaned(error) if scope.has_content else None
        ending.attributes["gen_ai.response.finish_reasons"] = [reason]
        if use.refusal and use.refusal.category:
            ending.attributes["fusewright.refusal.category"] = use.refusal.category
        if scope.has_content:
            ending.attributes |= _prompt_attributes(scope, request)
            if reply:
                said = _message(scope, reply.message())
                said["parts"][:0] = _text_parts(scope, reply.reasoning, "reasoning")
                said["finish_reason"] = reason
                ending.attributes["gen_ai.output.messages"] = _json([said])
        scope.record(f"chat {use.model}".strip(), use.duration_s, ending, is_client=True)


def _tool_attributes(tool: str) -> dict[str, Any]:
    return {OPERATION: "execute_tool", "gen_ai.tool.name": tool, "gen_ai.tool.type": "function"}


def _request_attributes(llms: LlmSettings, use: LlmUse, request: Request) -> Attributes:
    provider = llms.providers.get(use.provider)
    server = urlsplit((provider and provider.url) or VENDORS.get(use.provider, ""))
    return {
        OPERATION: "chat",
        "gen_ai.provider.name": use.provider,
        "gen_ai.request.model": use.model or None,
        "gen_ai.request.max_tokens": use.max_output_tokens,
        "gen_ai.request.stream": request.stream or None,
        "server.address": server.hostname,
        "server.port": server.port or {"https": 443, "http": 80}.get(server.scheme),
        "fusewright.call": use.step,
        "fusewright.effort": use.effort,
    }


def _usage_attributes(use: LlmUse) -> Attributes:
    usage = use.usage
    return {
        # Unlike ours, the conventions' count includes the cached tokens.
        "gen_ai.usage.input_tokens": usage.prompt_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens or None,
        # The conventions renamed this one, and back ends read either name.
        "gen_ai.usage.cache_write.input_tokens": usage.cache_write_tokens or None,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens or None,
        "fusewright.usage.estimated": usage.estimated or None,
        "fusewright.cost_usd": None if use.cost_usd is None else float(use.cost_usd),
    }


def _prompt_attributes(scope: Scope, request: Request) -> dict[str, str]:
    """Keeps the latest messages of a long conversation. The earlier ones are in the earlier calls' spans."""
    kept: list[dict[str, Any]] = []
    room = MOST_PROMPT_CHARACTERS
    for message in reversed(request.messages):
        if room < 0:
            break
        kept.insert(0, _message(scope, message))
        room -= len(_json(kept[0]))
    system = _text_parts(scope, request.system)
    return {"gen_ai.system_instructions": _json(system), "gen_ai.input.messages": _json(kept)}


def _message(scope: Scope, message: Message) -> dict[str, Any]:
    if message.role == "tool":
        part = {"type": "tool_call_response", "id": message.answers, "response": scope.cleaned(message.text)}
        return {"role": "tool", "parts": [part]}
    calls = [
        {"type": "tool_call", "id": call.id, "name": call.name, "arguments": _parsed(scope.cleaned(call.arguments))}
        for call in message.tool_calls
    ]
    return {"role": message.role, "parts": [*_text_parts(scope, message.text), *calls]}


def _text_parts(scope: Scope, text: str, kind: str = "text") -> Any:
    return [{"type": kind, "content": scope.cleaned(text)}] if text else []


def _parsed(arguments: str) -> Any:
    try:
        return json.loads(arguments)
    except (ValueError, RecursionError):
        return arguments


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _finish_reason(stop: str) -> str:
    return _FINISH_REASONS.get(stop, stop)


def _keys(llms: LlmSettings) -> tuple[str, ...]:
    found = []
    for provider in llms.providers.values():
        with contextlib.suppress(InputError):  # A key that cannot be read was not used.
            found += [key.get_secret_value()] if (key := provider.key()) else []
    return tuple(found)
