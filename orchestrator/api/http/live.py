"""Server-sent events: the fleet's status every second, and each event as it happens."""

import asyncio
import json
import re
import time
from collections.abc import AsyncIterator

from agent_runtime.bus.connection import BusError
from agent_runtime.bus.journal import Journal
from agent_runtime.bus.producer import Producer
from agent_runtime.errors import BusyError
from orchestrator.fleet.status import fleet_status
from orchestrator.fleet.store import FleetStore

MOST_LISTENERS, TICK_S, STATUS_S = 64, 0.25, 1.0


class Live:
    """Serves the event stream. However many clients listen, the status is read once a second."""

    def __init__(self, producer: Producer) -> None:
        self._store, self._journal = FleetStore(producer), Journal(producer.connection)
        self._listeners, self._reading = 0, asyncio.Lock()
        self._status, self._read = "", 0.0

    def listen(self, last_id: str | None) -> AsyncIterator[str]:
        if self._listeners >= MOST_LISTENERS:
            raise BusyError(f"the limit is {MOST_LISTENERS} live streams at once")
        return self._frames(last_id if last_id and re.fullmatch(r"[0-9]{1,15}-[0-9]{1,15}", last_id) else None)

    async def _frames(self, last_id: str | None) -> AsyncIterator[str]:
        self._listeners += 1
        try:
            due = 0.0
            while True:
                try:
                    if last_id is None:
                        latest, _ = await asyncio.to_thread(self._journal.newest, 0, 1)
                        last_id = latest[0].id if latest else "0-0"
                    for event in await asyncio.to_thread(self._journal.after, last_id):
                        last_id = event.id
                        yield f"id: {event.id}\nevent: event\ndata: {event.model_dump_json()}\n\n"
                    if time.monotonic() >= due:
                        due = time.monotonic() + STATUS_S
                        yield f"event: status\ndata: {await self._fresh_status()}\n\n"
                except BusError as error:
                    yield f"event: fault\ndata: {json.dumps(f'Redis is not answering: {error}')}\n\n"
                    await asyncio.sleep(STATUS_S)
                await asyncio.sleep(TICK_S)
        finally:
            self._listeners -= 1

    async def _fresh_status(self) -> str:
        async with self._reading:
            if time.monotonic() > self._read + 0.9 * STATUS_S:
                self._status = await asyncio.to_thread(lambda: fleet_status(self._store).model_dump_json())
                self._read = time.monotonic()
        return self._status
