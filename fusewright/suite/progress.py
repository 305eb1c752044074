"""What a suite has finished so far, kept in its output folder so that it can be resumed."""

import contextlib
from pathlib import Path

from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.problem import Machine, sha256
from agent_runtime.contracts.receipt import Receipt
from agent_runtime.files import write_whole
from fusewright.suite.totals import Entry
from orchestrator.os_errors import reported_as
from orchestrator.workflow.drivers.files import KERNEL, RECEIPT

FINISHED = ".finished.json"


class Finished(Contract):
    """One problem's result, beside its kernel."""

    version: int = 1
    key: str
    """A hash of all that it depends on: the problem, the options, the release and the host."""
    entry: Entry
    machine: Machine

    def save(self, out: Path) -> None:
        save(out, {FINISHED: self.model_dump_json()})

    @staticmethod
    def find(out: Path, key: str) -> "Finished | None":
        with contextlib.suppress(OSError, ValueError):
            found = Finished.model_validate_json((out / FINISHED).read_bytes())
            receipt = Receipt.model_validate_json((out / RECEIPT).read_bytes())
            if found.key == key and sha256((out / KERNEL).read_text(encoding="utf-8")) == receipt.kernel_sha256:
                return found
        return None


def save(out: Path, files: dict[str, str]) -> None:
    with reported_as(f"cannot write in {out}"):
        out.mkdir(parents=True, exist_ok=True)
        write_whole(out, files)
