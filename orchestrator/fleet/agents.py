"""Follows the folder of the team's own agents, and publishes it for their replicas."""

import contextlib
import logging
from pathlib import Path

from agent_runtime.bus.roster import Roster
from agent_runtime.errors import InputError
from agent_runtime.own.folder import Bundle, Listing, files_in, listed

log = logging.getLogger(__name__)


class AgentsFolder:
    def __init__(self, roster: Roster, folder: Path) -> None:
        self.roster, self.folder = roster, folder
        self._seen: object = None
        self._names: list[str] = []

    def follow(self) -> list[str]:
        """The agents' names. One whose file is broken keeps its name, and so its replicas."""
        if (state := self._state()) != self._seen:
            listing, bundle = self._listing(), None
            try:
                bundle = Bundle.of(self.folder, listing.files) if listing.files else None
            except InputError as error:
                listing = Listing(files=self.roster.listing().files, faults={"": str(error)})
            self.roster.publish(listing, bundle)
            for fault in listing.faults.values():
                log.error("%s", fault)
            self._seen, self._names = state, sorted(listing.files)
        return self._names

    def forget(self) -> None:
        self._seen = None

    def _listing(self) -> Listing:
        found = listed(self.folder)
        files, faults = dict(found.files), dict(found.faults)
        for name, file in self.roster.listing().files.items():
            # An editor empties a file before it writes it.
            if (self.folder / file).exists() and file not in found.files.values() and name not in files:
                files[name] = file
                faults.setdefault(file, f"{self.folder / file} no longer defines {name}; delete it to remove the agent")
        return Listing(files=files, faults=faults)

    def _state(self) -> object:
        """A folder that defines no agent may be anything, of any size, so only its top is looked at."""
        with contextlib.suppress(OSError, InputError):
            paths = files_in(self.folder) if self._names else sorted(self.folder.glob("*"))
            return [
                (path, (found := path.lstat() if not path.exists() else path.stat()).st_ctime_ns, found.st_size)
                for path in paths
            ]
        return "unreadable"
