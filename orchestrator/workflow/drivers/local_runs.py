"""A run on disk, told in the same terms as one of the stack's."""

import contextlib
from typing import Any

from agent_runtime.contracts.messages import Optimized
from agent_runtime.errors import FusewrightError, UndecidedError
from orchestrator.storage.run_folder import RunFolder
from orchestrator.storage.run_store import RunSummary
from orchestrator.workflow.advance import advance
from orchestrator.workflow.conclusion import conclude


def summary_of(folder: RunFolder) -> RunSummary:
    run = folder.run
    ending: dict[str, Any] = {"outcome": "unfinished"} if folder.interrupted else folder.trace()[-1].payload
    state = ending.get("outcome", "failed")
    if ending.get("kind") == UndecidedError.__name__ and folder.trace()[-2].payload.get("outcome") == "unverified":
        state = "unverified"
    detail = ending.get("message") or run.out or str(folder.path)
    return RunSummary(
        id=run.id,
        problem=run.problem.filename,
        created=run.created,
        state=state,
        detail=detail.encode(errors="replace").decode(),
    )


def delivered_by(folder: RunFolder) -> Optimized | None:
    """From the trace, since a later run may have replaced the files."""
    with contextlib.suppress(FusewrightError):
        if not isinstance(finished := advance(folder.record()), tuple):
            return conclude(folder.run, finished).result
    return None
