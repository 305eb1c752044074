"""A folder of custom agents as plain data, which the reconciler publishes and replicas unpack."""

import base64
import os
from functools import cached_property
from pathlib import Path

from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.problem import sha256
from agent_runtime.errors import InputError

MOST_BYTES, MOST_FILES = 8_000_000, 1000


class Listing(Contract):
    files: dict[str, str] = {}  # noqa: RUF012
    """Maps each agent to the file that defines it."""
    faults: dict[str, str] = {}  # noqa: RUF012
    """Maps each broken file to what is wrong with it."""


class Bundle(Contract):
    """The folder as it was at one moment. Replicas load from this, so they need no shared disk."""

    version: int = 1
    origin: str
    agents: dict[str, str]
    contents: dict[str, str]
    """Maps each relative path to the file's bytes in base64."""

    @cached_property
    def digest(self) -> str:
        return sha256(self.model_dump_json())[:24]

    @classmethod
    def of(cls, folder: Path, agents: dict[str, str]) -> "Bundle":
        try:
            contents = {str(p.relative_to(folder)): base64.b64encode(p.read_bytes()).decode() for p in files_in(folder)}
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
        return cls(origin=str(folder), agents=agents, contents=contents)

    def unpack(self, folder: Path) -> None:
        for name, content in self.contents.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data := base64.b64decode(content))
            (folder / name).chmod(0o700 if data.startswith(b"#!") else 0o600)


def files_in(folder: Path) -> list[Path]:
    """Returns the folder's files, without those that editors and Python leave behind."""
    found, size = list[Path](), 0
    for place, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if name[0] != "." and name != "__pycache__")
        for path in (Path(place, name) for name in sorted(names) if name[0] not in ".#" and name.isprintable()):
            if path.is_file() and not path.name.endswith("~"):
                found.append(path)
                size += path.stat().st_size
            if size > MOST_BYTES or len(found) > MOST_FILES:
                raise InputError(f"{folder} is over the limit of 8 MB or {MOST_FILES:,} files for a folder of agents")
    return found
