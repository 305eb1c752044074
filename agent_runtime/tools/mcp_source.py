"""An MCP server as a source of tools. It is started or called when they are first wanted, and kept until closed."""

import asyncio
import atexit
import contextlib
import os
import re
import tempfile
import threading
import weakref
from collections.abc import AsyncIterator
from pathlib import Path
from typing import IO, Any, Self

from pydantic import ConfigDict, model_validator

from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.card import Card
from agent_runtime.core.cards import nearest
from agent_runtime.core.context import Context
from agent_runtime.core.tool import Returned, Tool
from agent_runtime.core.waiting import LOOP_THREAD, awaited, shared_loop
from agent_runtime.errors import FusewrightError, InputError, ToolError, needing
from agent_runtime.process import CALLERS, CALLERS_META, needed_secret
from agent_runtime.text import without_passwords

_open = weakref.WeakSet["McpSource"]()


class McpSource:
    def __init__(self, card: Card, name: str, folder: Path) -> None:
        self.card, self.name, self.settings, self.folder = card, name, card.mcp[name], folder
        self._keeper: asyncio.Task[None] | None = None
        self._ready: asyncio.Future[tuple[Any, list[Any]]]

    def tools(self, context: Context) -> list[Tool[Any, Any]]:
        """A server's word on what its tools do cannot be checked, so all of them count as `external`."""
        _, listed = awaited(self._connected(), context.heartbeat)
        names, wanted = [found.name for found in listed], self.settings.tools
        if missing := [name for name in wanted or () if name not in names]:
            field = f"{self.card.file}: mcp.{self.name}.tools"
            raise InputError(f"{field}: the server has no `{missing[0]}`{nearest(missing[0], names)}")
        return [self._tool(found) for found in listed if wanted is None or found.name in wanted]

    def close(self) -> None:
        async def closed() -> None:
            if keeper := self._keeper:
                keeper.cancel()
                await asyncio.wait([keeper], timeout=5)

        if self._keeper:
            closing = asyncio.run_coroutine_threadsafe(closed(), shared_loop())
            if threading.current_thread().name != LOOP_THREAD:
                closing.result()

    def _tool(self, found: Any) -> Tool[Any, Any]:
        def call(context: Context, arguments: Contract) -> Returned:
            callers = [caller.agent for caller in context.message.callers]
            if self.settings.url:  # A server that we start is told through its environment.
                callers.append(self.card.name)
            return Returned(value=awaited(self._called(found.name, arguments.model_dump(), callers), context.heartbeat))

        name, schema = tool_name(self.name, found.name), found.input_schema
        return Tool(
            name, "external", _checking(schema), Returned, found.description or "", call, self.name, schema=schema
        )

    async def _called(self, name: str, arguments: dict[str, Any], callers: list[str]) -> Any:
        from mcp import MCPError
        from mcp.types import CONNECTION_CLOSED

        client, _ = await self._connected()
        try:
            async with asyncio.timeout(self.settings.timeout_s):
                result = await client.call_tool(name, arguments, meta={CALLERS_META: callers})
        except Exception as error:
            is_lost = (
                error.code == CONNECTION_CLOSED if isinstance(error, MCPError) else not isinstance(error, TimeoutError)
            )
            if is_lost and self._keeper:
                self._keeper.cancel()
                self._keeper = None
            raise ToolError(f"the MCP server {self.name} failed on {name}: {self._cause(error)}") from error
        text = "\n".join(_text(block) for block in result.content)
        if result.is_error:
            raise ToolError(f"{name} failed: {text[:2000]}")
        # Servers wrap a value that is not an object in one with this key.
        whole = result.structured_content
        if isinstance(whole, dict) and list(whole) == ["result"]:
            return whole["result"]
        return text if whole is None else whole

    async def _connected(self) -> tuple[Any, list[Any]]:
        if not self._keeper or self._keeper.done():
            self._ready = asyncio.get_running_loop().create_future()
            self._keeper = asyncio.create_task(self._keep(self._ready))
            _open.add(self)
        return await asyncio.shield(self._ready)

    async def _keep(self, ready: "asyncio.Future[tuple[Any, list[Any]]]") -> None:
        """One task opens and closes the connection, which the SDK's task groups insist on."""
        with tempfile.TemporaryFile("w+", errors="replace") as said:
            try:
                async with asyncio.timeout(self.settings.timeout_s) as limit, self._client(said) as client:
                    listed, cursor = list[Any](), None
                    while not listed or cursor:
                        page = await client.list_tools(cursor=cursor)
                        listed, cursor = [*listed, *page.tools], page.next_cursor
                        if not page.tools:
                            break
                    limit.reschedule(None)
                    ready.set_result((client, listed))
                    await asyncio.Event().wait()
            except (Exception, asyncio.CancelledError) as error:  # noqa: BLE001  Whoever waits is told.
                said.seek(0)
                last = "".join(f"; it said: {line[:300]}" for line in said.read().strip().splitlines()[-1:])
                fault = ToolError(f"{self.card.file}: mcp.{self.name}: cannot use it: {self._cause(error)}{last}")
                if not ready.done():
                    ready.set_exception(fault)

    @contextlib.asynccontextmanager
    async def _client(self, said: IO[str]) -> AsyncIterator[Any]:
        with needing("agents"):
            import httpx2
            from mcp import Client, StdioServerParameters, stdio_client
            from mcp.client.streamable_http import streamable_http_client

        settings = self.settings
        async with contextlib.AsyncExitStack() as stack:
            if settings.command:
                passed = {name: needed_secret(name) if v is None else v for name, v in settings.env.items()}
                passed[CALLERS] = self.card.name
                command = os.path.expanduser(settings.command)
                server = StdioServerParameters(command=command, args=list(settings.args), env=passed, cwd=self.folder)
                transport: Any = stdio_client(server, said)  # type: ignore[arg-type]
            else:
                token = settings.token_variable and needed_secret(settings.token_variable)
                headers = {"authorization": f"Bearer {token}"} if token else {}
                http = await stack.enter_async_context(httpx2.AsyncClient(headers=headers, timeout=None))
                transport = streamable_http_client(str(settings.url), http_client=http)
            yield await stack.enter_async_context(Client(transport))

    def _cause(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, TimeoutError):
            return f"no answer within {self.settings.timeout_s:g} s"
        kind = "" if isinstance(error, FusewrightError) else f"{type(error).__name__}: "
        return without_passwords(f"{kind}{error}")[:500]


def tool_name(server: str, tool: str) -> str:
    """Returns a name that providers accept, and that a program in code mode can call."""
    return re.sub(r"\W", "_", f"{server}_{tool}", flags=re.ASCII)[:64]


def _checking(schema: dict[str, Any]) -> type[Contract]:
    import jsonschema
    import referencing

    # With a registry of its own, a reference to a URL is an error and is not fetched.
    validator = jsonschema.validators.validator_for(schema)(schema, registry=referencing.Registry())

    class Arguments(Contract):
        model_config = ConfigDict(extra="allow")

        @model_validator(mode="after")
        def _meet_the_schema(self) -> Self:
            if fault := jsonschema.exceptions.best_match(validator.iter_errors(self.model_extra)):
                path, message = ".".join(map(str, fault.absolute_path)), fault.message[:300]
                raise ValueError(f"{path}: {message}" if path else message)
            return self

    return Arguments


def _text(block: Any) -> str:
    text = getattr(getattr(block, "resource", block), "text", None)
    return f"[{block.type}, left out]" if text is None else str(text)


@atexit.register
def _close_all() -> None:
    for source in list(_open):
        source.close()
