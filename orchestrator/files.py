"""Writing a run's output so that a crash or a second run loses nothing."""

import tempfile
from pathlib import Path

from pydantic import ValidationError

from agent_runtime.contracts.problem import sha256
from agent_runtime.contracts.receipt import Receipt
from agent_runtime.errors import InputError
from agent_runtime.files import write_whole
from orchestrator.conclusion import Delivery
from orchestrator.views.report import MARK

KERNEL, RECEIPT, REPORT = "kernel.py", "receipt.json", "report.html"


def check_destination(out: Path) -> None:
    """Refuse at the start what would fail at the end. Creates nothing."""
    try:
        nearest = next(folder for folder in (out, *out.absolute().parents) if folder.exists())
        if not nearest.is_dir():
            raise InputError(f"cannot write to {out}: {nearest} is not a folder")
        if folders := [name for name in (KERNEL, RECEIPT) if (out / name).is_dir()]:
            raise InputError(f"cannot write to {out}: {folders[0]} is a folder")
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(f"cannot write to {out}: {error.strerror}") from None


def deliver(delivery: Delivery, out: Path) -> Path | None:
    """Write the kernel and its receipt. Returns where a `kernel.py` with someone's own edits was kept, if anywhere."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        kept = _keep_edits(out, delivery)
        write_whole(out, {KERNEL: delivery.kernel, RECEIPT: delivery.receipt.model_dump_json(indent=2) + "\n"})
    except OSError as error:
        again = f"`fusewright resume {delivery.receipt.run_id}` writes it again"
        raise InputError(f"cannot write to {out}: {error.strerror}; {again}") from None
    return kept


def write_report(page: str, out: Path, run_id: str) -> Path:
    """Beside, not over, a report.html that Fusewright did not write."""
    file = out / REPORT
    try:
        if file.is_dir() or (file.exists() and MARK.encode() not in file.read_bytes()[:500]):
            file = out / f"report_{sha256(run_id)[:8]}.html"
        write_whole(out, {file.name: page})
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}") from None
    return file


def _keep_edits(out: Path, delivery: Delivery) -> Path | None:
    """A kernel that matches its receipt is still in its run's trace; any other exists only here."""
    if not (out / KERNEL).exists():
        return None
    earlier = (out / KERNEL).read_bytes()
    found = sha256(earlier.decode(errors="replace"))
    try:
        generated = Receipt.model_validate_json((out / RECEIPT).read_bytes()).kernel_sha256
    except (OSError, ValidationError):
        generated = None
    if found == delivery.receipt.kernel_sha256 or (found == generated and not delivery.failure):
        return None
    if found == generated:  # A search that was cut short may have got less far than the one before it.
        (out / f"receipt_{found[:8]}.json").write_bytes((out / RECEIPT).read_bytes())
    kept = out / f"kernel_{found[:8]}.py"
    kept.write_bytes(earlier)
    return kept
