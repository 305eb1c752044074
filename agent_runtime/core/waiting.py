"""Runs work on other threads and event loops. The waiter keeps up its heartbeat, and can be cancelled."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent import futures
from typing import Any, TypeVar

from agent_runtime.errors import FusewrightError

Value = TypeVar("Value")
LOOP_THREAD = "fusewright-loop"
_starting = threading.Lock()


def aside(work: Callable[[], Value]) -> "futures.Future[Value]":
    """Runs the work on a new thread. A pool could fill up with callers who wait for work queued behind them."""
    future, variables = futures.Future[Value](), contextvars.copy_context()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(variables.run(work))
        except BaseException as error:  # noqa: BLE001  It is raised again for whoever waits.
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def waited(future: "futures.Future[Value]", heartbeat: Callable[[], None]) -> Value:
    try:
        while not (futures.wait([future], 0.1).done or future.cancelled()):
            heartbeat()
    except BaseException:
        future.cancel()
        raise
    return future.result()


def awaited(
    work: Awaitable[Value], heartbeat: Callable[[], None], loop: asyncio.AbstractEventLoop | None = None
) -> Value:
    async def run() -> Value:
        try:
            return await work
        except SystemExit as error:  # It would stop the loop for everyone.
            raise FusewrightError(f"it called exit({error.code!r})") from None

    return waited(asyncio.run_coroutine_threadsafe(run(), loop or shared_loop()), heartbeat)


def called(function: Callable[[], Any], heartbeat: Callable[[], None], loop: asyncio.AbstractEventLoop | None) -> Any:
    """Returns what a user's function returns, whether it is async or not."""
    given = waited(aside(function), heartbeat)
    return awaited(given, heartbeat, loop) if inspect.isawaitable(given) else given


def shared_loop() -> asyncio.AbstractEventLoop:
    """Returns the process's one event loop, since a client or a lock that was used on one loop fails on another."""
    with _starting:
        return _started_loop()


@functools.cache
def _started_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    threading.Thread(target=run, name=LOOP_THREAD, daemon=True).start()
    return loop
