"""Code mode: an LLM's program runs in Monty, which has no files, network or imports of ours, and calls its tools."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping
from datetime import UTC, datetime
from typing import Any

from agent_runtime.core.context import Context
from agent_runtime.core.dispatch import dispatch
from agent_runtime.core.journal import once
from agent_runtime.core.tool import Tool, plain
from agent_runtime.core.waiting import aside, awaited
from agent_runtime.errors import CancelledError, FusewrightError, ToolError, needing
from agent_runtime.tools.functions import as_json, tool_of

MOST_AT_ONCE, MOST_PRINTED_BYTES = 8, 1_000_000


def run_code(context: Context, code: str) -> dict[str, Any]:
    """Runs a small Python program, and returns its last expression and what it printed.

    Your other tools are async functions in it, with the same names and arguments: `text = await read_file(path="a")`.
    Use loops, and `asyncio.gather` for calls side by side. A tool that fails raises RuntimeError. The language is a
    subset of Python with `asyncio`, `json`, `math` and `re`, and no files or network.
    """
    assert context.toolkit
    tools = {name: tool for name, tool in context.toolkit.tools(context).items() if name != run_code.__name__}
    # A second delivery must make the same calls, so it gets the same time and the same random numbers.
    now = datetime.fromisoformat(once(context, f"{context.node}.now", lambda: datetime.now(UTC).isoformat()))
    is_over = False
    try:
        within = context.unless(lambda: CancelledError("the program has ended") if is_over else None)
        return awaited(_run(within, code, tools, now), context.heartbeat)
    finally:
        is_over = True


async def _run(context: Context, code: str, tools: Mapping[str, Tool[Any, Any]], now: datetime) -> dict[str, Any]:
    with needing("agents"):
        from pydantic_monty import AsyncMonty, CollectString, MontyError, MontyRuntimeError, MontySyntaxError

    limits, printed = context.card.limits, CollectString(MOST_PRINTED_BYTES)
    room, fatal = asyncio.Semaphore(MOST_AT_ONCE), list[BaseException]()

    def offered(tool: Tool[Any, Any]) -> Callable[..., Awaitable[Any]]:
        async def call(*ordered: Any, **named: Any) -> Any:
            arguments = dict(zip(names := list(tool.parameters.get("properties", ())), ordered, strict=False))
            if len(ordered) > len(names) or arguments.keys() & named.keys():
                raise TypeError(f"{tool.name} takes {', '.join(names) or 'nothing'}, each once")
            async with room:
                try:
                    if fatal:
                        raise fatal[0]
                    return plain(await asyncio.wrap_future(aside(lambda: dispatch(context, tool, arguments | named))))
                except asyncio.CancelledError:
                    raise
                except BaseException as error:  # noqa: BLE001  The program may catch it, so what must end it is kept.
                    if isinstance(error, CancelledError) or not isinstance(error, FusewrightError):
                        fatal.append(error)
                    raise RuntimeError(str(error)) from None

        return call

    try:
        async with (
            AsyncMonty(max_processes=1) as pool,
            pool.checkout(
                limits={
                    "max_feed_duration_secs": limits.code_s,
                    "max_total_sleep_secs": limits.code_s,
                    "max_memory": limits.code_memory,
                    "max_suspensions": 1000 + 4 * limits.tool_calls,
                },
                os_policy={"datetime": now, "random_start": {"seed": int(context.node[-8:], 16)}},
            ) as session,
        ):
            lookup = {name: offered(tool) for name, tool in tools.items()}
            value = await session.feed_run(code, external_lookup=lookup, print_callback=printed)
    except MontyError as error:
        told = error.display() if isinstance(error, MontyRuntimeError | MontySyntaxError) else str(error)
        before = f"\nIt had printed: {json.dumps(printed.output[-2000:])}" if printed.output else ""
        raise (fatal[0] if fatal else ToolError(f"the program failed:\n{told[-3000:]}{before}")) from None
    if fatal:
        raise fatal[0]
    return {"value": as_json(value), "printed": printed.output}


TOOLS = (tool_of(run_code, effect="read"),)
