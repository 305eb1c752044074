"""Notes which runs an `optimize_model` has started, so that repeating an interrupted call goes on with them."""

from pathlib import Path

from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.problem import sha256
from agent_runtime.errors import InputError
from agent_runtime.process import home
from agent_runtime.version import VERSION
from fusewright.suite.progress import save


class Started(Contract):
    source: str
    run_id: str
    share_usd: float = 0
    """On a stack, the part of the whole budget that the run may spend."""


class _Stored(Contract):
    version: int = 1
    sources: dict[str, str]
    """Each piece's problem file, by the hash of what the piece computes."""
    runs: tuple[Started, ...]


class Journal:
    """It is on disk from the first run's start until the model is exported. Before `open`, it is only in memory."""

    def __init__(self) -> None:
        self.runs, self._sources = list[Started](), dict[str, str]()
        self._path: Path | None = None

    def open(self, *facts: object) -> None:
        """Takes up the journal of an earlier call with the same `facts`, if that call never finished."""
        self._path = home() / "models" / "unfinished" / f"{sha256(repr((VERSION, facts)))[:16]}.json"
        try:
            stored = _Stored.model_validate_json(self._path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return
        except (OSError, ValueError):
            raise InputError(f"{self._path} cannot be read; delete it to start the agents' work afresh") from None
        self.runs, self._sources = list(stored.runs), dict(stored.sources)

    def source_of(self, identity: str, source: str) -> str:
        """Returns a piece's first problem file. A later one has other means and spreads if the inputs are random."""
        return self._sources.setdefault(sha256(identity), source)

    def run_for(self, source: str) -> Started | None:
        return next((run for run in reversed(self.runs) if run.source == source), None)

    def add(self, run: Started) -> None:
        self.runs.append(run)
        if self._path:
            stored = _Stored(sources=self._sources, runs=tuple(self.runs))
            save(self._path.parent, {self._path.name: stored.model_dump_json()})

    def close(self) -> None:
        if self._path:
            self._path.unlink(missing_ok=True)
