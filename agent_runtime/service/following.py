"""A replica's copy of its agent. It loads each new version of the folder, and keeps the old if the new is broken."""

import contextlib
import logging
import tempfile
import time
import weakref
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agent_runtime.bus.connection import retry
from agent_runtime.bus.roster import Roster
from agent_runtime.core.agent import Agent
from agent_runtime.core.delegation import profile_of
from agent_runtime.core.dependencies import HeartbeatCallback
from agent_runtime.core.waiting import aside
from agent_runtime.custom.definition import Definition, runnable
from agent_runtime.custom.loading import load_one
from agent_runtime.errors import InputError

LOAD_S, MOST_CRASHES = 60, 2
log = logging.getLogger(__name__)


@dataclass(eq=False)
class Version:
    """One loaded version of an agent. Its files and servers last as long as any message that started with it."""

    agent: Agent[Any, Any]
    origin: Path
    folder: Path

    def named(self, text: str) -> str:
        """Replaces the temporary folder's path in the text with the one that the user knows."""
        return text.replace(str(self.folder), str(self.origin))


class Follower:
    def __init__(self, roster: Roster, name: str, replica: str) -> None:
        self.roster, self.name, self.replica = roster, name, replica
        self.current: Version | None = None
        self._seen, self._fault, self._since = "", "", 0.0
        self._loading: Future[Version] | None = None
        self._is_fallback = False

    def follow(self) -> None:
        """Advances the loading without waiting, as the consume loop calls it. If Redis fails, the next call retries."""
        if (wanted := self.roster.digest()) and wanted != self._seen:
            self._begin(wanted, is_fallback=False)
            self._seen = wanted
        if not (loading := self._loading) or not (loading.done() or time.monotonic() > self._since + LOAD_S):
            return
        error = loading.exception() if loading.done() else InputError(f"{self.name} did not load within {LOAD_S} s")
        if not error:
            self.current = loading.result()
            self.roster.announce(profile_of(self.current.agent.card), self._digest)
        if not self._is_fallback:
            self._fault = str(error or "")
            self.roster.report(self.name, self._fault)
            log.log(logging.ERROR if error else logging.INFO, "%s", error or f"loaded version {self._digest[:8]}")
            if error and not self.current and (good := self.roster.last_good(self.name)):
                return self._begin(good, is_fallback=True)
        self._loading = None

    def ready(self, heartbeat: HeartbeatCallback) -> Version:
        """Waits for the current version, so that a message that follows a save gets the new one."""
        while retry(self.roster.digest, heartbeat) not in (self._seen, None) or self._loading:
            if self.current and time.monotonic() > self._since + 5 and self._loading:
                break
            heartbeat()
            time.sleep(0.05)
        if not self.current:
            raise InputError(self._fault or f"no file in the folder of agents defines {self.name}")
        return self.current

    def _begin(self, digest: str, is_fallback: bool) -> None:
        def counted() -> Version:
            crashes = retry(lambda: self.roster.attempt(self.replica, digest, 1)) - 1
            try:
                return self._loaded(digest, crashes)
            finally:
                retry(lambda: self.roster.attempt(self.replica, digest, -1))

        self._digest, self._is_fallback, self._since = digest, is_fallback, time.monotonic()
        self._loading = aside(counted)

    def _loaded(self, digest: str, crashes: int) -> Version:
        bundle = retry(lambda: self.roster.bundle(digest))
        if not bundle or self.name not in bundle.agents:
            raise InputError(f"no file in the folder of agents defines {self.name}")
        file = bundle.agents[self.name]
        if crashes >= MOST_CRASHES:
            raise InputError(f"{Path(bundle.origin, file)}: loading it has ended the process {crashes} times")
        with contextlib.ExitStack() as undo:
            folder = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="fusewright-agents-")))
            try:
                bundle.unpack(folder)
                definition = load_one(folder / file, self.name, Definition)
            except (InputError, OSError) as error:
                raise InputError(str(error).replace(str(folder), bundle.origin)) from None
            undo.callback(definition.close)
            version = Version(runnable(definition), Path(bundle.origin), folder)
            # Aside, since the last to let go of it may be the consume loop, and a server takes time to stop.
            weakref.finalize(version, aside, undo.pop_all().close).atexit = False
        return version
