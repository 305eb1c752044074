"""A run on disk: `run.json` says what was asked, and `trace.jsonl` holds every envelope, one to a line.

The `json` module reads and writes both, because pydantic refuses a path that is not valid Unicode.
"""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from agent_runtime.contracts.base import explain
from agent_runtime.contracts.envelope import Envelope
from agent_runtime.errors import InputError, ProviderError, UndecidedError
from agent_runtime.files import write_whole
from orchestrator.os_errors import reported_as
from orchestrator.storage.record import Record, Run
from orchestrator.storage.run_store import RunSummary

RUN, TRACE = "run.json", "trace.jsonl"
ENDINGS = ("delivered", "error")


@dataclass(frozen=True)
class RunFolder:
    path: Path
    run: Run

    @classmethod
    def create(cls, runs: Path, run: Run) -> "RunFolder":
        path = runs / run.id
        with reported_as(f"cannot keep the run in {runs}", "set FUSEWRIGHT_HOME"):
            path.mkdir(parents=True, mode=0o700)
            write_whole(path, {TRACE: "", RUN: json.dumps(run.model_dump(), indent=2) + "\n"})
        return cls(path, run)

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        try:
            stored = json.loads((path / RUN).read_bytes())
            if isinstance(stored, dict) and stored.get("version") != Run.model_fields["version"].default:
                raise InputError(f"{path} has format version {stored.get('version')}; upgrade Fusewright to open it")
            return cls(path, Run.model_validate(stored))
        except ValidationError as error:
            raise InputError(f"{path / RUN} is damaged: {explain(error)}") from None
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read {path / RUN}: {error}") from None

    def trace(self) -> list[Envelope]:
        envelopes = []
        for number, line in enumerate(self._whole_lines().splitlines(), 1):
            try:
                envelopes += [Envelope.model_validate(json.loads(line))] if line.strip() else []
            except ValueError as error:
                cause = explain(error) if isinstance(error, ValidationError) else error
                raise InputError(f"{self.path / TRACE}, line {number} is damaged: {cause}") from None
        return envelopes

    def record(self) -> Record:
        return Record.of(self.run, self.trace())

    def summary(self) -> RunSummary:
        run = self.run
        ending: dict[str, Any] = {"outcome": "unfinished"} if self.interrupted else self.trace()[-1].payload
        state = ending.get("outcome", "failed")
        if ending.get("kind") == UndecidedError.__name__ and self.trace()[-2].payload.get("outcome") == "unverified":
            state = "unverified"
        detail = (ending.get("message") or run.out or str(self.path)).encode(errors="replace").decode()
        return RunSummary(id=run.id, problem=run.problem.filename, created=run.created, state=state, detail=detail)

    @property
    def interrupted(self) -> bool:
        trace = self.trace()
        return not trace or trace[-1].payload_type not in ENDINGS

    @property
    def can_go_on(self) -> bool:
        """Whether the run can be resumed: it was interrupted, or a provider failed."""
        return self.interrupted or self.trace()[-1].payload.get("kind") == ProviderError.__name__

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the right to append to the trace. The system drops the lock if this process is killed."""
        with (self.path / TRACE).open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"run {self.run.id} is still going in another process") from None
            file.truncate(len(self._whole_lines()))
            yield

    def append(self, envelope: Envelope) -> None:
        with (self.path / TRACE).open("ab") as file:
            file.write(json.dumps(envelope.model_dump()).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())

    def _whole_lines(self) -> bytes:
        """A crash can leave half a line at the end. Its step is simply done again."""
        data = (self.path / TRACE).read_bytes() if (self.path / TRACE).exists() else b""
        return data[: data.rfind(b"\n") + 1]


def stored_runs(runs: Path) -> Iterator[RunFolder]:
    """Yields the runs, newest first. One damaged run does not hide the others."""
    for path in sorted(runs.glob(f"*/{RUN}"), key=lambda path: path.stat().st_mtime_ns, reverse=True):
        with contextlib.suppress(InputError):
            folder = RunFolder.open(path.parent)
            folder.trace()
            yield folder


def find_run(runs: Path, wanted: str | None) -> RunFolder:
    """Finds a run by its id, its folder or its output folder; given nothing, the newest that was interrupted."""
    for path in (runs / wanted, Path(wanted)) if wanted else ():
        if (path / RUN).is_file():
            return RunFolder.open(path)
    for folder in stored_runs(runs):
        matches = folder.run.out == str(Path(wanted).resolve()) if wanted else folder.can_go_on
        if matches and not folder.run.problem.live:
            return folder
    if wanted:
        raise InputError(f"{wanted} is not a run's id, folder or output folder")
    raise InputError(f"no interrupted run in {runs}")
