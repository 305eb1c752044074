"""What the slices have found so far, and the folder that keeps it from one slice to the next."""

import os
import shutil
import zipfile
from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError

from agent_runtime.contracts.base import Contract, explain
from agent_runtime.contracts.verdict import Interval, Timing
from agent_runtime.errors import InputError
from agent_runtime.files import write_whole

DATA, REPORT, DETAILS = "results.json", "results.md", "details.zip"


class Rival(Contract):
    """Another library's kernel, timed in the same rounds as ours."""

    time_ms: Interval
    speedup: Interval
    """Its time over that of what Fusewright delivered."""
    error: float
    """How far its results are from eager's, relative to their norm. It does not go through the gates."""


class Result(Contract):
    state: Literal["passed", "failed", "cut"]
    """A step that was `cut` by the end of its slice runs again in the next."""
    detail: str
    diagnosis: str = ""
    """For a failure, what its processes said."""
    retry: Literal["memory", "time"] | None = None
    """What it ran short of while other steps were running, if it is still to be tried alone."""
    duration_s: float = 0
    code: str = ""
    """A digest of the source tree that it ran."""
    machine: str = ""
    outcome: str = ""
    timing: Timing | None = None
    """If the outcome is `unchanged`, this is of the kernel that was discarded."""
    rival: Rival | None = None
    collected: tuple[str, ...] = ()
    tests: dict[str, int] = Field(default_factory=dict)
    """How many passed, failed and were skipped."""


class Results(Contract):
    version: int = 1
    is_rehearsal: bool = False
    machines: dict[str, str] = Field(default_factory=dict)
    """A description of each machine that ran a slice, by its GPU's name."""
    steps: dict[str, Result] = Field(default_factory=dict)


class Folder:
    def __init__(self, path: Path, copy: Path | None = None) -> None:
        self.path = path
        self._copy = copy if copy and copy.resolve() != path.resolve() else None

    def load(self, is_rehearsal: bool) -> Results:
        try:
            results = Results.model_validate_json((self.path / DATA).read_bytes())
        except FileNotFoundError:
            return Results(is_rehearsal=is_rehearsal)
        except ValidationError as error:
            raise InputError(f"{self.path / DATA} is damaged ({explain(error)}); delete it to start again") from None
        if results.is_rehearsal != is_rehearsal:
            held = "a rehearsal" if results.is_rehearsal else "a GPU's results"
            raise InputError(f"{self.path} holds {held}; choose another --out")
        return results

    def save(self, results: Results, report: str) -> None:
        texts = {DATA: results.model_dump_json(indent=1, exclude_none=True), REPORT: report}
        for folder in filter(None, (self.path, self._copy)):
            folder.mkdir(parents=True, exist_ok=True)
            write_whole(folder, texts)
        if self._copy and (self.path / DETAILS).exists():
            shutil.copy(self.path / DETAILS, self._copy / f".{DETAILS}")
            os.replace(self._copy / f".{DETAILS}", self._copy / DETAILS)

    def keep(self, step: str, folder: Path) -> None:
        """Archives a step's logs, kernel, receipt and trace, in place of any from an earlier try."""
        self.path.mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(staged := self.path / f".{DETAILS}", "w", zipfile.ZIP_DEFLATED) as archive:
            if (self.path / DETAILS).exists():
                with zipfile.ZipFile(self.path / DETAILS) as earlier:
                    for name in earlier.namelist():
                        if not name.startswith(f"{step}/"):
                            archive.writestr(name, earlier.read(name))
            for file in sorted(folder.rglob("*")):
                if file.is_file() and file.suffix != ".html":
                    archive.write(file, f"{step}/{file.relative_to(folder)}")
        staged.replace(self.path / DETAILS)

    def kept(self, step: str, name: str) -> str | None:
        try:
            with zipfile.ZipFile(self.path / DETAILS) as archive:
                return archive.read(f"{step}/{name}").decode()
        except (FileNotFoundError, KeyError):
            return None
