"""Writes a run's output so that a crash or a second run loses nothing."""

import hashlib
import itertools
import json
import tempfile
from pathlib import Path

from pydantic import ValidationError

from agent_runtime.contracts.problem import normalised, sha256
from agent_runtime.contracts.receipt import Receipt
from agent_runtime.errors import InputError
from agent_runtime.files import write_whole
from orchestrator.os_errors import reported_as
from orchestrator.views.report import MARK
from orchestrator.workflow.conclusion import Delivery

KERNEL, RECEIPT, REPORT = "kernel.py", "receipt.json", "report.html"


def check_destination(out: Path) -> None:
    """Refuse at the start what would fail at the end. Creates nothing."""
    with reported_as(f"cannot write to {out}"):
        nearest = next(folder for folder in (out, *out.absolute().parents) if folder.exists())
        if not nearest.is_dir():
            raise InputError(f"cannot write to {out}: {nearest} is not a folder")
        if folders := [name for name in (KERNEL, RECEIPT) if (out / name).is_dir()]:
            raise InputError(f"cannot write to {out}: {folders[0]} is a folder")
        tempfile.TemporaryFile(dir=nearest).close()


def deliver(delivery: Delivery, out: Path) -> tuple[Delivery, list[Path]]:
    """Write the kernel and its receipt. Returns them as written, and the copies that were kept of earlier ones."""
    again = f"`fusewright resume {delivery.receipt.run_id}` writes it again"
    with reported_as(f"cannot write to {out}", again):
        out.mkdir(parents=True, exist_ok=True)
        if (name := receipt_name(out, delivery.receipt)) != RECEIPT:
            write_whole(out, {name: delivery.receipt.model_dump_json(indent=2) + "\n"})
            return delivery, []
        if kept := _keep_earlier(out, delivery):
            note = f"what was in the folder before is kept as {' and '.join(file.name for file in kept)}"
            receipt = delivery.receipt.model_copy(update={"notes": (*delivery.receipt.notes, note)})
            delivery = Delivery(delivery.kernel, receipt)
        kernel = {KERNEL: delivery.kernel} if delivery.kernel else {}
        write_whole(out, kernel | {RECEIPT: delivery.receipt.model_dump_json(indent=2) + "\n"})
    return delivery, kept


def receipt_name(out: Path, receipt: Receipt) -> str:
    """The receipt of a search that found nothing must not pass for that of a kernel which is in the folder."""
    is_aside = receipt.outcome == "failed" and (out / KERNEL).exists()
    return f"receipt_failed_{sha256(receipt.run_id)[:8]}.json" if is_aside else RECEIPT


def write_report(page: str, out: Path, run_id: str) -> Path:
    """Writes report.html, under another name if the one there is not Fusewright's, or goes with another receipt."""
    file = out / REPORT
    try:
        receipt = out / RECEIPT
        is_aside = receipt.is_file() and json.dumps(run_id, ensure_ascii=False).encode() not in receipt.read_bytes()
        if is_aside or file.is_dir() or (file.exists() and MARK.encode() not in file.read_bytes()[:500]):
            file = out / f"report_{sha256(run_id)[:8]}.html"
        write_whole(out, {file.name: page})
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}") from None
    return file


def _keep_earlier(out: Path, delivery: Delivery) -> list[Path]:
    """Copies the kernel and the receipt that are about to be replaced, under one stamp, if that would lose work."""
    found = {name: (out / name).read_bytes() for name in (KERNEL, RECEIPT) if (out / name).exists()}
    if not found or _loses_nothing(found, delivery):
        return []
    stamp = hashlib.sha256(found.get(KERNEL) or found.get(RECEIPT, b"")).hexdigest()[:8]
    for number in itertools.count(1):
        suffix = f"_{stamp}" if number == 1 else f"_{stamp}_{number}"
        copies = {(out / name).with_stem(Path(name).stem + suffix): data for name, data in found.items()}
        if all(not file.exists() or (file.is_file() and file.read_bytes() == data) for file, data in copies.items()):
            break
    for file, data in copies.items():
        file.write_bytes(data)
    return list(copies)


def _loses_nothing(found: dict[str, bytes], delivery: Delivery) -> bool:
    """Only an unedited result that cost nothing gives way, and only to one that does the same job as well."""
    new, kernel = delivery.receipt, sha256(found.get(KERNEL, b"").decode(errors="replace"))
    is_same_kernel = KERNEL not in found or kernel == new.kernel_sha256
    given = new.started_from and new.started_from.kernel_sha256
    if not is_same_kernel and given == sha256(normalised(found[KERNEL].decode(errors="replace"))):
        return False
    try:
        old = Receipt.model_validate_json(found.get(RECEIPT, b""))
    except ValidationError:
        return is_same_kernel and RECEIPT not in found
    if not is_same_kernel and kernel != old.kernel_sha256:
        return False
    if old.run_id == new.run_id and is_same_kernel:
        return True
    if old.search or old.cost.calls or (old.author in ("model", "user") and not is_same_kernel):
        return False
    if is_same_kernel or old.outcome == "unchanged":
        return True
    job = {"problem_sha256", "sizes", "eval", "tf32", "freeze", "backward", "dsl"}
    is_same_job = old.model_dump(include=job) == new.model_dump(include=job) and old.machine.aim == new.machine.aim
    is_proven = new.outcome in ("kernel", "partial") and not (new.timing and new.timing.is_inconclusive)
    return is_same_job and is_proven and not delivery.failure
