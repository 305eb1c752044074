"""The tool loop, on AutoGen's `AssistantAgent`. The history is ours, and every tool call goes through `dispatch`."""

import asyncio
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.messages import TextMessage
from autogen_core import CancellationToken, FunctionCall
from autogen_core.models import CreateResult, FunctionExecutionResultMessage, LLMMessage, RequestUsage
from autogen_core.tools import StaticWorkbench, TextResultContent, ToolResult, ToolSchema
from opentelemetry import trace

from agent_runtime.contracts.conversation import Message, Outcome, Reply, Request, ToolSpec, Transcript
from agent_runtime.core.context import Context
from agent_runtime.core.dispatch import dispatch, trace_unmade_call
from agent_runtime.core.tool import Tool, shown
from agent_runtime.core.waiting import aside
from agent_runtime.errors import CancelledError, FusewrightError

MOST_RESULT_CHARACTERS = 20_000
MOST_AT_ONCE = 8


class Completer(Protocol):
    def complete(self, request: Request) -> Reply: ...


def converse(
    context: Context, llm: Completer, opening: Request, tools: Sequence[Tool[Any, Any]] = (), most_turns: int = 8
) -> Transcript:
    """Raises what `llm` raises. A tool's failure is reported to the LLM, which may try again."""
    specs = tuple(ToolSpec(name=tool.name, description=tool.description, parameters=tool.parameters) for tool in tools)
    workbench = _Workbench(context, tools)
    client = _Client(llm, opening.model_copy(update={"tools": specs}), list(opening.messages), workbench)
    # In an application that has a tracer provider, AutoGen's spans would repeat ours. So the one for making an agent
    # gets a parent that is not sampled, and `on_messages` stands in for `run`, which only adds another.
    with trace.use_span(trace.NonRecordingSpan(trace.SpanContext(1, 1, is_remote=False))):
        options: dict[str, Any] = {"workbench": workbench, "system_message": None, "max_tool_iterations": most_turns}
        agent = AssistantAgent("agent", client, **options)  # type: ignore[arg-type]
    with _event_loop() as loop:
        loop.run_until_complete(agent.on_messages([TextMessage(content="", source="user")], CancellationToken()))
        last = client.replies[-1]
        is_calling = bool(last.tool_calls) and last.stop == "done"
        if is_calling:
            client.note_results(loop.run_until_complete(agent.model_context.get_messages()))
    ending: Outcome = "turn limit" if is_calling else last.stop
    return Transcript(messages=tuple(client.history), replies=tuple(client.replies), ending=ending)


@contextlib.contextmanager
def _event_loop() -> Iterator[asyncio.AbstractEventLoop]:
    """Replaces `asyncio.run`, which would hold Ctrl-C back until a blocking call had ended."""
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        try:
            yield loop
        finally:  # An error leaves AutoGen's generators open, and they complain on stderr unless they are wound up.
            loop.run_until_complete(loop.shutdown_asyncgens())
            while tasks := asyncio.all_tasks(loop):
                for task in tasks:
                    task.cancel()
                loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))


@dataclass
class _Client:
    """As much of a `ChatCompletionClient` as the loop uses. AutoGen's own messages cannot hold signed reasoning."""

    llm: Completer
    opening: Request
    history: list[Message]
    workbench: "_Workbench"
    replies: list[Reply] = field(default_factory=list)
    model_info: Mapping[str, Any] = field(default_factory=lambda: {"vision": False, "function_calling": True})

    def note_results(self, messages: Sequence[LLMMessage]) -> None:
        if self.workbench.stopped:
            raise self.workbench.stopped
        if isinstance(results := messages[-1], FunctionExecutionResultMessage):
            self.workbench.note_unmade(results)
            self.history += [
                Message(role="tool", text=result.content, answers=result.call_id, is_error=bool(result.is_error))
                for result in results.content
            ]

    async def create(self, messages: Sequence[LLMMessage], **_: Any) -> CreateResult:
        self.note_results(messages)
        turn = {"step": f"{self.opening.step}.{len(self.replies)}", "messages": tuple(self.history)}
        self.replies.append(reply := self.llm.complete(self.opening.model_copy(update=turn)))
        if reply.stop != "done":  # Its calls may be cut short, so they are neither made nor left dangling.
            reply = reply.model_copy(update={"tool_calls": (), "native": []})
        self.history.append(reply.message())
        calls = [FunctionCall(call.id, call.arguments or "{}", call.name) for call in reply.tool_calls]
        return CreateResult(finish_reason="stop", content=calls or reply.text, usage=RequestUsage(0, 0), cached=False)


class _Workbench(StaticWorkbench):
    """AutoGen starts a turn's calls together. Without `parallel_tools` none yields, so they keep their order."""

    def __init__(self, context: Context, tools: Sequence[Tool[Any, Any]]) -> None:
        super().__init__([])
        self._context, self._offered = context, {tool.name: tool for tool in tools}
        self._made, self._room = set[str](), asyncio.Semaphore(MOST_AT_ONCE)
        self.stopped: BaseException | None = None
        """AutoGen waits for ever on a call that raises, so what must end the loop is kept for the next turn."""

    async def list_tools(self) -> list[ToolSchema]:
        return [{"name": name} for name in self._offered]

    async def call_tool(
        self, name: str, arguments: Mapping[str, Any] | None = None, *_: Any, **more: Any
    ) -> ToolResult:
        self._made.add(more["call_id"])
        if not self._context.card.parallel_tools:
            return self._call(name, arguments)
        async with self._room:
            return await asyncio.wrap_future(aside(lambda: self._call(name, arguments)))

    def note_unmade(self, results: FunctionExecutionResultMessage) -> None:
        """Traces the calls that AutoGen answers itself, because they are not JSON or name no tool."""
        for result in results.content:
            if result.call_id not in self._made:
                trace_unmade_call(self._context, result.name, result.content)
        self._made.clear()

    def _call(self, name: str, arguments: Mapping[str, Any] | None) -> ToolResult:
        is_error = True
        try:
            if self.stopped:
                raise self.stopped
            text = shown(dispatch(self._context, self._offered[name], {} if arguments is None else arguments))
            text, is_error = text or "(nothing)", False
        except FusewrightError as error:
            text, self.stopped = str(error), error if isinstance(error, CancelledError) else self.stopped
        except BaseException as error:  # noqa: BLE001
            text, self.stopped = "", error
        if len(text) > MOST_RESULT_CHARACTERS:
            text = f"{text[:MOST_RESULT_CHARACTERS]}\n[cut: {len(text):,} characters in all]"
        return ToolResult(name=name, result=[TextResultContent(content=text)], is_error=is_error)
