"""Speaks the Model Context Protocol: listing and calling, progress, cancellation, and the two transports."""

import asyncio
import json
import os
import queue
import secrets
import socket
import threading
from importlib import resources
from pathlib import Path
from typing import Any

import uvicorn
from mcp import types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

from agent_runtime.contracts.envelope import Failure
from agent_runtime.errors import CancelledError, FusewrightError, InputError
from agent_runtime.process import CALLERS_META, on_stop, take_secret
from agent_runtime.version import VERSION
from fusewright.exit_codes import INTERRUPTED
from fusewright.mcp.tools import Toolset
from fusewright.terminal import Terminal, plain
from orchestrator.api.http.guard import Guard
from orchestrator.settings import MCP_TOKEN

QUIET_S = 5
"""After this long without news, the last is repeated, so that a client does not give the call up."""
GRACE_S = 1
"""How long calls in progress get to be cancelled, after Ctrl-C."""


def server_of(tools: Toolset) -> Server[Any]:
    async def list_tools(_: ServerRequestContext[Any], __: Any) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[_described(tool) for tool in tools.offered])

    async def call_tool(
        context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        news, abandoned = queue.SimpleQueue[str](), threading.Event()

        def progress(text: str) -> None:
            if abandoned.is_set():
                raise CancelledError("cancelled by the MCP client")
            if text:
                news.put(text)

        callers = dict(context.meta or {}).get(CALLERS_META, ())
        call = asyncio.to_thread(tools.call, params.name, params.arguments or {}, callers, progress)
        work = asyncio.ensure_future(call)
        try:
            await _report(context, work, news)
            answer = work.result()
        except FusewrightError as error:
            answer = {"error": Failure.of(error).model_dump()}
        finally:
            abandoned.set()
            work.add_done_callback(lambda done: done.cancelled() or done.exception())
        text = types.TextContent(type="text", text=json.dumps(answer))
        failed = "error" in answer or answer.get("payload_type") == "error"
        # Structured content must fit the tool's output schema, and an error does not.
        is_typed = any(tool.name == params.name and tool.gives for tool in tools.offered)
        structured = None if failed and is_typed else answer
        return types.CallToolResult(content=[text], structured_content=structured, is_error=failed)

    return Server(
        "fusewright", version=VERSION, instructions=_guide(), on_list_tools=list_tools, on_call_tool=call_tool
    )


async def _report(
    context: ServerRequestContext[Any], work: "asyncio.Future[Any]", news: "queue.SimpleQueue[str]"
) -> None:
    clock, count, latest = asyncio.get_running_loop().time, 0, "working"
    told = clock()
    while not (await asyncio.wait([work], timeout=0.1))[0]:
        while not news.empty() or clock() > told + QUIET_S:
            latest, count, told = latest if news.empty() else news.get(), count + 1, clock()
            await context.session.report_progress(count, message=latest)


def _described(tool: Any) -> types.Tool:
    hints = types.ToolAnnotations(read_only_hint=tool.access == "read", open_world_hint=tool.access == "run")
    return types.Tool(
        name=tool.name,
        description=tool.description,
        input_schema=tool.schema,
        output_schema=tool.gives,
        annotations=hints,
    )


def _guide() -> str:
    """Returns AGENTS.md, which is inside the package in a wheel, and at the top of a checkout."""
    packaged = resources.files("fusewright.mcp") / "AGENTS.md"
    found = packaged if packaged.is_file() else Path(__file__).parents[2] / "AGENTS.md"
    return found.read_text(encoding="utf-8") if found.is_file() else ""


def serve_stdio(tools: Toolset) -> None:
    async def serve() -> None:
        server = server_of(tools)
        async with stdio_server() as (reading, writing):
            await server.run(reading, writing, server.create_initialization_options())

    def leave() -> None:
        tools.close()
        os._exit(INTERRUPTED)

    def interrupt() -> None:
        """The thread that reads stdin cannot be cancelled, and would keep the process alive until the next line."""
        threading.Timer(GRACE_S, leave).start()
        raise KeyboardInterrupt

    on_stop(interrupt)
    asyncio.run(serve())


def serve_http(tools: Toolset, port: int, terminal: Terminal) -> None:
    """Serves behind a token of its own, since the stack's would get a client past the `--allow` flags."""
    token = take_secret(MCP_TOKEN) or secrets.token_urlsafe(24)
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on port {port} ({error}); choose another with --port") from None
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
    terminal.result({"url": url, "token": token}, plain(f"MCP at {url}"), plain(f"Authorization: Bearer {token}"))
    app = Guard(server_of(tools).streamable_http_app(), token)
    uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2)).run([listener])
