"""What the reconciler also does under Compose: it follows the settings, and records the orchestrator's exits."""

import contextlib
import logging
import time
from pathlib import Path
from typing import Any

from docker.errors import DockerException

from agent_runtime.bus import keys
from agent_runtime.bus.connection import BusError
from agent_runtime.errors import InputError
from orchestrator.fleet.backends.agent_settings import FOLDER_FAULTS
from orchestrator.fleet.backends.docker import KILLED, DockerBackend
from orchestrator.fleet.backends.exits import OUT_OF_MEMORY, exit_cause
from orchestrator.fleet.spec import check_fleet_file
from orchestrator.fleet.store import FleetStore

log = logging.getLogger(__name__)


def _folder_faults() -> list[str]:
    """The service that copies the user's folders has no network, so it leaves its faults in a file."""
    return FOLDER_FAULTS.read_text(encoding="utf-8").splitlines() if FOLDER_FAULTS.exists() else []


class ComposeStack:
    def __init__(self, backend: DockerBackend, store: FleetStore) -> None:
        self.backend, self.store = backend, store
        self._faults: list[str] | None = None
        self._events_until, self._ran_out_of_memory = time.time(), False

    def check(self, fleet: Path | None, agents: Path) -> None:
        """Refuses to start on settings that cannot be used, as there are no earlier ones to keep in force."""
        faults = self.backend.agent_settings.follow()
        if fleet and not self.backend.list():  # Replicas that are running still need their reconciler.
            try:
                check_fleet_file(fleet, agents)
            except InputError as error:
                faults.append(str(error))
        if faults:
            with contextlib.suppress(BusError):
                self.store.set_settings_faults(faults)
            raise InputError("; ".join(faults))

    def follow(self) -> None:
        if (faults := [*self.backend.agent_settings.follow(), *_folder_faults()]) != self._faults:
            self.store.set_settings_faults(faults)
            self._faults = faults
            for fault in faults:
                log.error("%s", fault)
        with contextlib.suppress(DockerException, OSError):
            self._note_exits()

    def _note_exits(self) -> None:
        """Reads exits from the engine's events, since Docker forgets a container's exit code when it restarts it."""
        project = f"com.docker.compose.project={self.backend.stack}"
        labels = [project, f"com.docker.compose.service={keys.ORCHESTRATOR}"]
        since, until = self._events_until, time.time()
        filters = {"type": "container", "event": ["oom", "die"], "label": labels}
        events = list(self.backend.api.events(f"{since:.9f}", f"{until:.9f}", filters, decode=True))
        self._events_until = until
        for event in events:
            if event["Action"] == "oom":
                self._ran_out_of_memory = True
            elif status := int(event["Actor"]["Attributes"].get("exitCode", 0)):
                is_oom, self._ran_out_of_memory = self._ran_out_of_memory and status == KILLED, False
                cause = OUT_OF_MEMORY if is_oom else exit_cause(status, self._last_output(event))
                self.store.journal.note_exit(keys.ORCHESTRATOR, cause)
                self.store.journal.event("fleet", keys.ORCHESTRATOR, cause)

    def _last_output(self, event: dict[str, Any]) -> str:
        with contextlib.suppress(DockerException):  # It may have been removed.
            ended = event["timeNano"] / 1e9
            output: bytes = self.backend.api.logs(event["Actor"]["ID"], since=ended - 5, until=ended)
            return output.decode(errors="replace")
        return ""
