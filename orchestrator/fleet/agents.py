"""Follows the folder of the team's own agents, and publishes it for their replicas."""

import contextlib
import logging
import os
from pathlib import Path

from agent_runtime.bundle import Bundle, Listing, files_in
from agent_runtime.bus.roster import Roster
from agent_runtime.custom.folder import listed
from agent_runtime.errors import InputError

log = logging.getLogger(__name__)


class AgentsFolder:
    def __init__(self, roster: Roster, folder: Path) -> None:
        self.roster, self.folder = roster, folder
        self._seen: object = None
        self._names: list[str] = []

    def follow(self) -> list[str]:
        """Publishes any change, and returns the agents' names. One whose file is broken keeps its name and replicas."""
        if (state := self._state()) != self._seen:
            bundle = None
            try:
                listing = self._listing()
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
        try:
            faults = _unreadable(self.folder)
            found = listed(self.folder)
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
        files, faults = dict(found.files), faults | found.faults
        for name, file in self.roster.listing().files.items():
            # An editor empties a file before it writes it.
            if os.path.lexists(self.folder / file) and file not in found.files.values() and name not in files:
                files[name] = file
                faults.setdefault(file, f"{self.folder / file} no longer defines {name}; delete it to remove the agent")
        return Listing(files=files, faults=faults)

    def _state(self) -> object:
        """A folder that defines no agent may be anything, of any size, so only its top is looked at."""
        with contextlib.suppress(OSError, InputError):
            paths = [*sorted(self.folder.glob("*")), *(files_in(self.folder) if self._names else ())]
            paths += [self.folder] if os.path.lexists(self.folder) else []
            return [
                (path, (found := path.lstat() if not path.exists() else path.stat()).st_ctime_ns, found.st_size)
                for path in paths
            ]
        return "unreadable"


def _unreadable(folder: Path) -> dict[str, str]:
    """Returns a fault for each file that a listing would skip. Raises `OSError` if the folder cannot be read."""
    faults = {}
    for path in sorted(folder.iterdir()) if os.path.lexists(folder) else ():
        if path.name[0] in "._#":
            continue
        if path.is_symlink() and not path.exists():
            faults[path.name] = f"cannot read {path}: it links to {path.readlink()}, which is not there"
        elif path.is_dir() and not os.access(path, os.R_OK | os.X_OK, effective_ids=True):
            faults[path.name] = f"cannot read {path}: Permission denied"
    return faults
