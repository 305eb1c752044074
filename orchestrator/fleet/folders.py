"""Under Compose, copies files between the user's folders and a volume: `python -m orchestrator.fleet.folders`.

No agent has a folder of the host's mounted. One that had could leave a link where a reply is about to be written, and
could use the folder only if its owner and mode happened to allow that. Only the contents of regular files cross over.
"""

import contextlib
import functools
import logging
import os
import re
import stat
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from agent_runtime.errors import InputError
from agent_runtime.llm.providers.relay import REPLY, REQUEST, put_request
from agent_runtime.llm.recording import write_at_once
from agent_runtime.process import on_stop, serve, show_life
from agent_runtime.text import utf8_text
from orchestrator.fleet.backends.agent_settings import FOLDER_FAULTS, FOLDERS

HOST, CHECKOUT = Path("/host"), Path("/host/docker-compose.yml")
"""docker-compose.yml mounts each folder under `HOST`, and /dev/null for one that the user has not named."""
AGENT_ID, PASS_S, MOST_BYTES = 10001, 0.2, 16_000_000
FOLDER_NAMES = ("relay", "record", "replay", "skills")
_CALL = r"[\w%~-][\w.%~-]*\.[\w%~-]+"
_REQUEST_NAME, _RECORDING_NAME = re.compile(_CALL + re.escape(REQUEST)), re.compile(rf"{_CALL}\.json")
Copy = Callable[[], None]
log = logging.getLogger(__name__)


class Folders:
    def __init__(self, host: Path, volume: Path) -> None:
        self.host, self.volume = host, volume
        self.named = [name for name in FOLDER_NAMES if (host / name).is_dir() or (host / name).is_file()]
        self._copied: dict[Path, tuple[int, int, int]] = {}
        """Each host file's state when it was last copied. An agent may move its copy away, and must not get another."""

    def prepare(self, user: tuple[int, int], agent: tuple[int, int]) -> None:
        """Docker makes a folder that is missing as root, so an empty one of root's is handed to `user`."""
        for name in self.named:
            (self.volume / name).mkdir(exist_ok=True)
            if name in ("relay", "record"):
                os.chown(self.volume / name, *agent)
                if (own := self.host / name).is_dir() and own.stat().st_uid == 0 and not any(own.iterdir()):
                    os.chown(own, *user)

    def copy(self) -> list[str]:
        """Makes one pass, and returns its faults. A file that cannot be copied holds up no other."""
        faults: list[str] = []
        for name in self.named:
            with _noting(name, faults):
                for copy in self._copies(name):
                    with _noting(name, faults):
                        copy()
        return list(dict.fromkeys(faults))

    def _copies(self, name: str) -> Iterator[Copy]:
        if (self.host / name).is_file():
            raise InputError("it names a file, and must name a folder")
        if name == "relay":
            yield from self._outgoing(name, _REQUEST_NAME, self._ask)
            yield from self._incoming(name, f"[!.]*{REPLY}")
            # The host has its own copy of a reply that an agent set aside.
            yield from (old.unlink for old in (self.volume / name).glob("*.old.md"))
        elif name == "record":
            yield from self._outgoing(name, _RECORDING_NAME, write_at_once)
        elif name == "replay":
            yield from self._incoming(name, "[!.]*.json")
        else:
            yield from self._incoming(name, "[Ss][Kk][Ii][Ll][Ll].[Mm][Dd]", "[!._]*/[Ss][Kk][Ii][Ll][Ll].[Mm][Dd]")
            yield from (functools.partial(_check_link, path) for path in (self.host / name).glob("[!._]*"))

    def _outgoing(self, name: str, allowed: re.Pattern[str], write: Callable[[Path, str], None]) -> Iterator[Copy]:
        def move(source: Path) -> None:
            if (text := _regular_text(source)) is not None:
                write(target := self.host / name / source.name, text)
                owner = target.parent.stat()
                os.chown(target, owner.st_uid, owner.st_gid, follow_symlinks=False)
            source.unlink()

        return (
            functools.partial(move, path) for path in (self.volume / name).iterdir() if allowed.fullmatch(path.name)
        )

    def _ask(self, request: Path, text: str) -> None:
        """If the same question was asked before, its reply stays, and is copied again for the resumed step."""
        reply = put_request(request, text)
        self._copied.pop(reply, None)

    def _incoming(self, name: str, *patterns: str) -> Iterator[Copy]:
        source, target = self.host / name, self.volume / name
        wanted, present = (
            {path.relative_to(top) for pattern in patterns for path in top.glob(pattern)} for top in (source, target)
        )
        yield from ((target / gone).unlink for gone in present - wanted)
        yield from (functools.partial(self._copy_in, source / file, target / file) for file in wanted)

    def _copy_in(self, source: Path, target: Path) -> None:
        _check_link(source)
        found = source.stat()
        if self._copied.get(source) == (state := (found.st_ino, found.st_ctime_ns, found.st_size)):
            return
        write_at_once(target, utf8_text(source.read_bytes(), source.relative_to(self.host)))
        self._copied[source] = state


def _regular_text(path: Path) -> str | None:
    """Returns None for a link or a pipe, which only an agent that had been taken over would leave."""
    if not stat.S_ISREG(path.lstat().st_mode):
        return None
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        data = file.read(MOST_BYTES + 1) or b""
    if len(data) > MOST_BYTES:
        raise InputError(f"{path.name} is over the limit of 16 MB")
    return data.decode(errors="replace")


def _check_link(path: Path) -> None:
    if path.is_symlink() and not path.exists():
        raise InputError(f"{path.name} links to {path.readlink()}, which is outside the folder or missing")


@contextlib.contextmanager
def _noting(name: str, faults: list[str]) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:  # It was moved or deleted during the pass.
        pass
    except (OSError, InputError) as error:
        faults.append(f"FUSEWRIGHT_{name.upper()}: {error}")


def main() -> None:
    stopping, folders, owner = threading.Event(), Folders(HOST, FOLDERS), CHECKOUT.stat()
    on_stop(stopping.set)
    folders.prepare((owner.st_uid, owner.st_gid), (AGENT_ID, AGENT_ID))
    reported: list[str] | None = None
    while not stopping.is_set():
        if (faults := folders.copy()) != reported:
            write_at_once(FOLDER_FAULTS, "\n".join(faults))
            for fault in (reported := faults):
                log.error("%s", fault)
        show_life()
        stopping.wait(PASS_S if folders.named else None)
    folders.copy()  # The agents have stopped by now, and their last recordings must not stay behind.


if __name__ == "__main__":
    serve(main)
