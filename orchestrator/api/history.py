"""The runs that the operations read: a stack's, in Redis, or this machine's own, on disk."""

import contextlib
import itertools
from typing import Any, Protocol

from agent_runtime.bus.presence import Presence
from agent_runtime.contracts.envelope import Envelope
from agent_runtime.contracts.messages import Optimize, Optimized
from agent_runtime.contracts.steps import PlanRequest
from agent_runtime.errors import FusewrightError, NotFoundError
from orchestrator.settings import runs_folder
from orchestrator.storage.run_folder import RunFolder, stored_runs
from orchestrator.storage.run_store import RunStore, RunSummary
from orchestrator.workflow.advance import advance
from orchestrator.workflow.conclusion import conclude
from orchestrator.workflow.salvage import salvage


class History(Protocol):
    def newest(self, offset: int, limit: int) -> tuple[list[RunSummary], int]: ...

    def summary(self, run_id: str) -> RunSummary: ...

    def trace(self, run_id: str) -> list[Envelope]: ...

    def delivered(self, run_id: str) -> Optimized | None:
        """Returns the run's kernel and receipt, if it has any."""

    def order(self, run_id: str) -> dict[str, Any] | None:
        """Returns the arguments of `optimize` that repeat the run."""


class StackHistory(RunStore):
    def delivered(self, run_id: str) -> Optimized | None:
        if (reply := self.producer.result(run_id)) and "receipt" in reply.payload:
            return reply.read(Optimized)
        if self.summary(run_id).state == "cancelled":
            return salvage(run_id, self.trace(run_id), Presence(self.producer.connection))
        return None

    def order(self, run_id: str) -> dict[str, Any] | None:
        """An order that is not stored is rebuilt from the trace, which has all of it but the budget."""
        if stored := super().order(run_id):
            return stored
        if not (asked := next((e.read(PlanRequest) for e in self.trace(run_id) if e.payload_type == "plan"), None)):
            return None
        rebuilt = Optimize.of(asked.problem).model_dump(mode="json", exclude_defaults=True)
        return rebuilt | {"airgap": not asked.with_models}


class DiskHistory:
    def newest(self, offset: int, limit: int) -> tuple[list[RunSummary], int]:
        folders = itertools.islice(stored_runs(runs_folder()), offset, offset + limit)
        return [folder.summary() for folder in folders], len(list(runs_folder().glob("*/")))

    def summary(self, run_id: str) -> RunSummary:
        return self._folder(run_id).summary()

    def trace(self, run_id: str) -> list[Envelope]:
        return self._folder(run_id).trace()

    def delivered(self, run_id: str) -> Optimized | None:
        """The result is rebuilt from the trace, since a later run may have replaced the files."""
        folder = self._folder(run_id)
        with contextlib.suppress(FusewrightError):
            if not isinstance(finished := advance(folder.record()), tuple):
                return conclude(folder.run, finished).result
        return None

    def order(self, run_id: str) -> None:
        """Only a stack's dashboard offers to repeat a run."""

    def _folder(self, run_id: str) -> RunFolder:
        """The id is never used as a path, so that a client cannot name other folders."""
        if not (found := next((path for path in runs_folder().glob("*/") if path.name == run_id), None)):
            raise NotFoundError(f"there is no run {run_id[:200]}")
        return RunFolder.open(found)
