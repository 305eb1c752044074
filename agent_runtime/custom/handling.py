"""The context of a user's handler. Its calls go through the same dispatch, journal and budget as an LLM's."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent import futures
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from agent_runtime.contracts.asking import Ask, Emitted, Note, Result, Turn
from agent_runtime.contracts.base import explain
from agent_runtime.contracts.card import Scope
from agent_runtime.contracts.conversation import Reply, ToolSpec
from agent_runtime.contracts.messages import Chat
from agent_runtime.core import memory
from agent_runtime.core.cards import read_text
from agent_runtime.core.context import Context, Facade, must_be_awaited
from agent_runtime.core.dispatch import dispatch
from agent_runtime.core.journal import once
from agent_runtime.core.loop.exchange import check_answered
from agent_runtime.core.tool import plain
from agent_runtime.core.waiting import aside
from agent_runtime.custom.prompting import answer_with_tools, open_exchange
from agent_runtime.custom.toolkit import toolkit_in
from agent_runtime.errors import CancelledError, FusewrightError, InputError, NotFoundError, ProviderError, needing
from agent_runtime.tools.functions import as_json, tool_of
from agent_runtime.tools.workspace import Workspace

Value = TypeVar("Value")
Prompt = str | Sequence[Mapping[str, Any]]
_TURNS, _NOTES = TypeAdapter(tuple[Turn, ...]), TypeAdapter(list[Note])


class HandlerContext(Facade):
    """The first argument of a handler, and of any tool that asks for it by its annotation."""

    @property
    def data(self) -> Any:
        """Returns the data that came with the message."""
        return self._context.message.read(Ask).data

    @property
    def session(self) -> str | None:
        return self._context.message.read(Ask).session

    @property
    def workspace(self) -> Path:
        return Workspace(self._context).root

    @must_be_awaited
    async def complete(self, prompt: Prompt, *, system: str | None = None) -> str:
        """Returns the LLM's answer. Text continues the session; a list of messages is the whole conversation."""
        return await self._run(lambda context: _whole(_completed(context, prompt, system, None)))

    async def stream(self, prompt: Prompt, *, system: str | None = None) -> AsyncIterator[str]:
        """Yields the answer of `complete` piece by piece."""
        pieces, loop = asyncio.Queue[str | None](), asyncio.get_running_loop()

        def hear(text: str) -> None:
            loop.call_soon_threadsafe(pieces.put_nowait, text)

        work = asyncio.ensure_future(self._run(lambda context: _whole(_completed(context, prompt, system, hear))))
        work.add_done_callback(lambda _: pieces.put_nowait(None))
        try:
            while (piece := await pieces.get()) is not None:
                yield piece
            await work
        finally:
            work.cancel()

    @must_be_awaited
    async def complete_with_tools(
        self,
        prompt: Prompt,
        *,
        tools: Sequence[str | Callable[..., Any]] | None = None,
        turns: int | None = None,
        system: str | None = None,
    ) -> Result:
        """Runs the tool loop, with all the agent's tools or some of them, for at most the card's turns."""

        def work(context: Context) -> Result:
            toolkit, most = toolkit_in(context), context.card.limits.turns
            wanted = [tools] if isinstance(tools, str) else tools or ()
            names = (given if isinstance(given, str) else tool_of(given).name for given in wanted)
            some = {tool.name: tool for name in names for tool in toolkit.chosen(context, name)}
            offered = toolkit.tools(context) if tools is None else some
            most_turns = max(min(turns or most, most), 1)
            return answer_with_tools(context, turns_of(prompt), list(offered.values()), most_turns, system)

        return await self._run(work)

    @must_be_awaited
    async def call_tool(self, name: str, arguments: Mapping[str, Any] | None = None, /, **named: Any) -> Any:
        """Returns the tool's result as JSON data. Raises `ToolError` if it fails, or `DeniedError` if not approved."""
        return await self._run(lambda context: self._called(context, name, {**(arguments or {}), **named}))

    @must_be_awaited
    async def list_tools(self) -> list[ToolSpec]:
        tools = await self._run(toolkit_in(self._context).tools)
        return [ToolSpec(name=t.name, description=t.description, parameters=t.parameters) for t in tools.values()]

    @must_be_awaited
    async def remember(self, text: str, scope: Scope = "agent") -> None:
        await self._run(lambda context: memory.remember(context, text, scope))

    @must_be_awaited
    async def recall(self, query: str = "", scope: Scope | None = None, limit: int = 5) -> list[Note]:
        """Returns the notes that match best, or with no query the newest."""

        def work(context: Context) -> str:
            scopes, key = [scope] if scope else context.card.memory, context.step("recall", repr((query, scope, limit)))
            return once(context, key, lambda: _NOTES.dump_json(memory.recall(context, query, scopes, limit)).decode())

        return _NOTES.validate_json(await self._run(work))

    def emit(self, name: str, /, **data: Any) -> None:
        """Adds an event to the trace, and publishes it."""
        event = Emitted(name=name, data=as_json(data))
        self._context.note("event", event, self._context.step("event", event.model_dump_json()))

    def log(self, text: str) -> None:
        """Adds a line to the trace and to the replica's log."""
        line = as_json(str(text)[:2000])
        logging.getLogger(f"fusewright.agents.{self._context.card.name}").info("%s", line)
        self._context.note("log", Chat(message=line), self._context.step("log", line))

    @must_be_awaited
    async def delegate(self, agent: str, message: str, data: Any = None) -> Result:
        return await self._run(lambda context: self._delegated(context, agent, message, data))

    @must_be_awaited
    async def ask(self, message: str, data: Any = None, *, capability: str | None = None) -> Result:
        """Delegates to the teammate who suits it best."""
        if not (found := await self.call_tool("discover_agent", task=message, capability=capability)):
            wanted = f"has the capability `{capability}`" if capability else f"suits {message[:100]!r}"
            raise NotFoundError(f"no agent that {self._context.card.name} may ask {wanted}")
        return await self.delegate(found[0]["name"], message, data)

    @must_be_awaited
    async def broadcast(
        self, message: str, data: Any = None, *, agents: Sequence[str] | None = None, capability: str | None = None
    ) -> Result:
        """Asks several at once, takes the first complete answer and cancels the rest."""
        names = agents or [found["name"] for found in await self.call_tool("discover_agent", capability=capability)]

        def work(context: Context) -> str:
            race = context.under(context.step("broadcast", repr((message, as_json(data), agents, capability))))
            context.note("broadcast", Chat(message=", ".join(names)), race.node)
            return once(race, race.node, lambda: self._first(race, names, message, data).model_dump_json())

        return Result.model_validate_json(await self._run(work))

    def document(self, name: str) -> str:
        """Returns a text file from the agent's own folder."""
        folder = toolkit_in(self._context).folder.resolve()
        if not (path := (folder / name).resolve()).is_relative_to(folder):
            raise InputError(f"{name[:200]!r} is outside the agent's folder")
        return read_text(path, "document")

    def template(self, name: str, /, **values: Any) -> str:
        """Renders a Jinja file from the agent's folder. Values stay text, and a missing one is an error."""
        with needing("agents"):
            from agent_runtime.core.loop.prompting import render_own

        return render_own(name, self.document, values)

    async def _run(self, work: Callable[[Context], Value]) -> Value:
        """Runs the work on a thread, which stops if the task is cancelled."""
        is_dropped = False
        context = self._context.unless(lambda: CancelledError("nobody is waiting") if is_dropped else None)
        try:
            return await asyncio.wrap_future(aside(lambda: work(context)))
        except asyncio.CancelledError:
            is_dropped = True
            raise

    def _called(self, context: Context, name: str, arguments: Mapping[str, Any]) -> Any:
        return plain(dispatch(context, toolkit_in(context).tool(context, name), arguments))

    def _delegated(self, context: Context, agent: str, message: str, data: Any) -> Result:
        if "send_agent_message" not in context.card.tools:
            raise InputError(f"{context.card.file}: delegates: {context.card.name} has none, so it may not ask {agent}")
        given = {"agent": agent, "message": message, "data": as_json(data)}
        return Result.model_validate(self._called(context, "send_agent_message", given))

    def _first(self, context: Context, names: Sequence[str], message: str, data: Any) -> Result:
        is_decided, causes = False, []
        racing = context.unless(lambda: CancelledError("another agent answered first") if is_decided else None)
        asked = {aside(partial(self._delegated, racing, name, message, data)): name for name in dict.fromkeys(names)}
        try:
            for future in futures.as_completed(asked):
                try:
                    if (result := future.result()).outcome == "done":
                        return result
                    causes.append(f"{asked[future]}: {result.outcome}")
                except FusewrightError as error:
                    context.heartbeat()
                    causes.append(str(error))
        finally:
            is_decided = True
            futures.wait(asked, 5)  # So that the others have been told to stop before this message ends.
        raise FusewrightError(f"no agent succeeded: {'; '.join(sorted(causes)) or 'there was none to ask'}")


def turns_of(prompt: Prompt) -> Any:
    if not prompt or (isinstance(prompt, str) and not prompt.strip()):
        raise InputError("the prompt is empty")
    try:
        return prompt if isinstance(prompt, str) else _TURNS.validate_python(prompt)
    except ValidationError as error:
        raise InputError(f"bad list of messages: {explain(error)}") from None


def _completed(context: Context, prompt: Prompt, system: str | None, on_text: Callable[[str], None] | None) -> Reply:
    exchange, request = open_exchange(context, turns_of(prompt), system, False, on_text)
    return exchange.complete(request)


def _whole(reply: Reply) -> str:
    check_answered(reply)
    if reply.stop == "length":
        raise ProviderError(f"the model ran past the limit on its reply's length: {reply.text[:200]}")
    return reply.text
