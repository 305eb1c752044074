"""The orchestrator's process: the bridge, the runs and the HTTP API. `python -m orchestrator.serve`."""

import argparse
import contextlib
import logging
import threading
from collections.abc import Callable
from typing import Any

import uvicorn

from agent_runtime.bus import keys
from agent_runtime.bus.connection import BusError, Connection
from agent_runtime.bus.journal import Journal
from agent_runtime.bus.presence import Presence
from agent_runtime.bus.producer import Producer
from agent_runtime.errors import FusewrightError, InputError
from agent_runtime.process import on_stop, redis_url, serve, take_secret
from agent_runtime.service.worker import Worker
from orchestrator.api.bridge import Bridge
from orchestrator.api.http.app import application
from orchestrator.settings import DEFAULT_PORT, TOKEN, ServerSettings, login_link
from orchestrator.span_relay import SpanRelay
from orchestrator.workflow.drivers.over_bus import drive

CONCURRENT_RUNS = 64
CHECK_S, HTTP_STALL_S = 0.2, 45
log = logging.getLogger(__name__)


def run_worker(connection: Connection) -> Worker:
    return Worker(
        connection, keys.ORCHESTRATOR, "", [keys.ORCHESTRATOR], drive, "", CONCURRENT_RUNS, guests=CONCURRENT_RUNS
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=DEFAULT_PORT)
    parser.add_argument("--published-port", type=int, help="print a link that logs in through this port")
    args = parser.parse_args()
    connection, token = Connection(redis_url()), take_secret(TOKEN)
    if not token:
        raise InputError(f"{TOKEN} is not set")
    for warning in connection.check():
        log.warning("%s", warning)
    bridge, runs, spans = Bridge(connection), run_worker(connection), SpanRelay(connection)
    app = application(Producer(connection), token, lambda: bridge.listening, ServerSettings.read().host_names)
    ended, asked, served = threading.Event(), threading.Event(), threading.Event()

    async def tick() -> None:
        served.set()

    options: dict[str, Any] = {"log_level": "warning", "log_config": None, "callback_notify": tick, "timeout_notify": 1}
    server = uvicorn.Server(uvicorn.Config(app, args.host, args.port, **options))

    def part(work: Callable[[], None]) -> None:
        """If any part ends, the whole process does, and is started again."""
        try:
            work()
        finally:
            ended.set()

    on_stop(asked.set)
    for work in (bridge.run, runs.run, spans.run, server.run):
        threading.Thread(target=part, args=(work,), daemon=True).start()
    if args.published_port:
        log.info("the dashboard is at %s", login_link(args.published_port, token))
    stuck_s = 0.0
    while not asked.wait(CHECK_S):
        if ended.is_set():
            raise FusewrightError("a part of the orchestrator ended")
        stuck_s = 0 if served.is_set() else stuck_s + CHECK_S
        served.clear()
        if stuck_s > HTTP_STALL_S:
            runs.fall_silent()  # If a stuck thread keeps the process from ending, its supervisor then kills it.
            raise FusewrightError(f"the HTTP server was stuck for {HTTP_STALL_S} s")
    # Runs are not drained: they continue from their stored results on the next start.
    runs.fall_silent()
    spans.stop()
    with contextlib.suppress(BusError):
        Presence(connection).leave(keys.ORCHESTRATOR)
        Journal(connection).note_exit(keys.ORCHESTRATOR, "it was told to stop")


if __name__ == "__main__":
    serve(main)
