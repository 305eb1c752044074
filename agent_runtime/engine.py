"""The tool loop, on AutoGen's `AssistantAgent`. The history is ours, and every tool call goes through `dispatch`."""

import asyncio
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from autogen_agentchat.agents import AssistantAgent
from autogen_core import FunctionCall
from autogen_core.models import CreateResult, FunctionExecutionResultMessage, LLMMessage, RequestUsage
from autogen_core.tools import StaticWorkbench, TextResultContent, ToolResult, ToolSchema
from pydantic import ValidationError

from agent_runtime.contracts.base import explain
from agent_runtime.contracts.conversation import Message, Reply, Request, ToolSpec
from agent_runtime.dispatch import Context, dispatch
from agent_runtime.errors import CancelledError, FusewrightError
from agent_runtime.llm.ladder import Ladder
from agent_runtime.tools import Tool

MOST_RESULT_CHARACTERS = 20_000


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    last: Reply
    ending: Literal["done", "length", "refusal", "turn limit"]


def converse(
    context: Context, ladder: Ladder, opening: Request, tools: Sequence[Tool[Any, Any]] = (), most_turns: int = 8
) -> Conversation:
    """Raises what the ladder raises. A tool's failure is told to the model, which may try again."""
    specs = tuple(
        ToolSpec(name=tool.name, description=tool.description, parameters=tool.takes.model_json_schema())
        for tool in tools
    )
    workbench = _Workbench(context, tools)
    model = _Model(ladder, opening.model_copy(update={"tools": specs}), list(opening.messages), workbench)
    agent = AssistantAgent(
        "agent",
        model,  # type: ignore[arg-type]
        workbench=workbench,
        system_message=None,
        max_tool_iterations=most_turns,
    )
    with _event_loop() as loop:
        loop.run_until_complete(agent.run(task=""))
        last = model.replies[-1]
        if not (last.tool_calls and last.stop == "done"):
            return Conversation(tuple(model.history), last, last.stop)
        model.note_results(loop.run_until_complete(agent.model_context.get_messages()))
    return Conversation(tuple(model.history), last, "turn limit")


@contextlib.contextmanager
def _event_loop() -> Iterator[asyncio.AbstractEventLoop]:
    """Not `asyncio.run`, which would hold Ctrl-C back until a blocking call had ended."""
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
class _Model:
    """As much of a `ChatCompletionClient` as the loop uses. AutoGen's own messages cannot hold signed reasoning."""

    ladder: Ladder
    opening: Request
    history: list[Message]
    workbench: "_Workbench"
    replies: list[Reply] = field(default_factory=list)
    model_info: Mapping[str, Any] = field(default_factory=lambda: {"vision": False, "function_calling": True})

    def note_results(self, messages: Sequence[LLMMessage]) -> None:
        if self.workbench.stopped:
            raise self.workbench.stopped
        if isinstance(results := messages[-1], FunctionExecutionResultMessage):
            self.history += [
                Message(role="tool", text=result.content, answers=result.call_id, is_error=bool(result.is_error))
                for result in results.content
            ]

    async def create(self, messages: Sequence[LLMMessage], **_: Any) -> CreateResult:
        self.note_results(messages)
        turn = {"step": f"{self.opening.step}.{len(self.replies)}", "messages": tuple(self.history)}
        self.replies.append(reply := self.ladder.complete(self.opening.model_copy(update=turn)))
        if reply.stop != "done":  # Its calls may be cut short, so they are neither made nor left dangling.
            reply = reply.model_copy(update={"tool_calls": (), "native": []})
        self.history.append(reply.message())
        calls = [FunctionCall(call.id, call.arguments or "{}", call.name) for call in reply.tool_calls]
        return CreateResult(finish_reason="stop", content=calls or reply.text, usage=RequestUsage(0, 0), cached=False)


class _Workbench(StaticWorkbench):
    """Its calls never wait, so those of one turn run in the order given."""

    def __init__(self, context: Context, tools: Sequence[Tool[Any, Any]]) -> None:
        super().__init__([])
        self._context, self._offered = context, {tool.name: tool for tool in tools}
        self.stopped: BaseException | None = None
        """AutoGen waits for ever on a call that raises, so what must end the loop is kept for the next turn."""

    async def list_tools(self) -> list[ToolSchema]:
        return [{"name": name} for name in self._offered]

    async def call_tool(self, name: str, arguments: Mapping[str, Any] | None = None, *_: Any, **__: Any) -> ToolResult:
        tool, is_error = self._offered[name], True
        try:
            if self.stopped:
                raise self.stopped
            result = dispatch(self._context, tool, tool.takes.model_validate(arguments))
            text = str(result) if "__str__" in vars(type(result)) else result.model_dump_json()
            is_error = False
        except ValidationError as error:
            text = f"bad arguments: {explain(error)}"
        except FusewrightError as error:
            text, self.stopped = str(error), error if isinstance(error, CancelledError) else None
        except BaseException as error:  # noqa: BLE001
            text, self.stopped = "", error
        if len(text) > MOST_RESULT_CHARACTERS:
            text = f"{text[:MOST_RESULT_CHARACTERS]}\n[cut: {len(text):,} characters in all]"
        return ToolResult(name=name, result=[TextResultContent(content=text)], is_error=is_error)
