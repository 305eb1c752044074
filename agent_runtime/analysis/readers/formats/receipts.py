"""Reads Fusewright's own documents: receipts of kernels and of models, verdicts, and digests."""

from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError

from agent_runtime.analysis.digest import Device, Digest, Judged, Kernel, Origin, Times, Vendor
from agent_runtime.analysis.readers.formats.nsight import kernels_in_brief
from agent_runtime.analysis.readers.opening import Source
from agent_runtime.contracts.base import explain
from agent_runtime.contracts.problem import Machine
from agent_runtime.contracts.receipt import Receipt
from agent_runtime.contracts.verdict import Interval, Resources, Timing, Verdict
from agent_runtime.contracts.whole_model import ModelReceipt
from agent_runtime.core.findings import classify

MEASURED = "kernel.py"
"""The name under which a kernel file's whole call is compared."""


def read(source: Source, document: Any) -> Digest | None:
    """Returns None if the document is not one of ours. A result from the bus holds one in its payload."""
    for key in ("payload", "receipt", "verdict"):
        document = document[key] if isinstance(document, dict) and isinstance(document.get(key), dict) else document
    if not (isinstance(document, dict) and {"fusewright_digest", "kernel_sha256", "swaps"} & document.keys()):
        return None
    if (version := document.get("fusewright_digest", document.get("version", 1))) != 1:
        raise source.fault(f"it has format version {str(version)[:20]}; upgrade Fusewright to open it")
    try:
        if "fusewright_digest" in document:
            return Digest.model_validate(document)
        if "swaps" in document:
            return of_model(source.name, ModelReceipt.model_validate(document))
        if "accepted" in document:
            return of_verdict(source.name, Verdict.model_validate(document))
        return of_receipt(source.name, Receipt.model_validate(document))
    except ValidationError as error:
        raise source.fault(f"it is one of Fusewright's files, but damaged: {explain(error)}") from None


def device_of(machine: Machine, timing: Timing | None = None) -> Device:
    aim, roof = machine.aim, timing.roofline if timing and not timing.contention else None
    vendor: Vendor = "cpu" if aim.device == "cpu" else "amd" if aim.target.startswith("gfx") else "nvidia"
    return Device(
        vendor=vendor if aim.device != "npu" else "",
        name=aim.name,
        architecture=aim.target,
        bytes_per_s=roof.bytes_per_s if roof else None,
        flops_per_s=roof.operations_per_s if roof else None,
    )


def _timed(name: str, time_ms: Interval, rounds: int, **more: Any) -> Kernel:
    """The interval's ends stand for every quantile beyond the middle, so a comparison asks that they do not overlap."""
    low, median, high = (1000 * end for end in (time_ms.low, time_ms.median, time_ms.high))
    times = Times(quantiles_us=(*[low] * 10, median, *[high] * 10), repeats=rounds)
    return Kernel(name=name, total_us=median, times=times, **more)


def kernel_of(timing: Timing, name: str = MEASURED) -> Kernel:
    roof = timing.roofline
    work = {"flops": roof.operations, "bytes": roof.bytes_moved} if roof else {}
    return _timed(name, timing.kernel_ms, timing.rounds, **work)


def _launch(launch: Resources) -> Kernel:
    given = launch.model_dump(include={"threads", "registers", "spilled_bytes", "shared_bytes"}, exclude_none=True)
    return Kernel(name=launch.label, counters=given | ({"blocks": launch.blocks} if launch.grid else {}))


def kernels_of(timing: Timing | None, resources: Sequence[Resources], profile: str) -> tuple[Kernel, ...]:
    """The profiler's launches are parts of the timed call, so only their counters are kept beside it."""
    timing = None if timing and timing.contention else timing  # Such a time must not reach a comparison.
    parts = [part.model_copy(update={"total_us": 0}) if timing else part for part in kernels_in_brief(profile)]
    return (*([kernel_of(timing)] if timing else []), *parts, *map(_launch, resources))


def _digest(origin: Origin, judged: Judged, machine: Machine, resources: Sequence[Resources], profile: str) -> Digest:
    kernels = kernels_of(judged.timing, resources, profile)
    return Digest(origins=(origin,), device=device_of(machine, judged.timing), kernels=kernels, judged=(judged,))


def of_receipt(name: str, receipt: Receipt) -> Digest:
    last = receipt.attempts[-1] if receipt.attempts and not receipt.gates else None
    judged = Judged(
        subject=receipt.problem,
        summary=f"{receipt.outcome}: {receipt.summary}",
        accepted=receipt.outcome not in ("unverified", "failed"),
        undecided=receipt.summary if receipt.outcome == "unverified" else None,
        evidence=receipt.evidence,
        isolation=receipt.isolation or "",
        machine=receipt.machine,
        gates=last.gates if last else receipt.gates,
        timing=receipt.timing,
        remarks=(*(f"Left to PyTorch: {op}." for op in receipt.left_to_pytorch), *receipt.notes),
    )
    return _digest(Origin(name=name, format="receipt"), judged, receipt.machine, receipt.resources, "")


def of_verdict(name: str, verdict: Verdict) -> Digest:
    judged = Judged(
        subject=name,
        summary=classify(verdict)[1],
        accepted=verdict.accepted,
        undecided=verdict.undecided,
        evidence=verdict.evidence,
        isolation=verdict.isolation,
        machine=verdict.machine,
        gates=verdict.gates,
        timing=verdict.timing,
        remarks=verdict.notes,
    )
    return _digest(Origin(name=name, format="verdict"), judged, verdict.machine, verdict.resources, verdict.profile)


def of_model(name: str, receipt: ModelReceipt) -> Digest:
    timing = receipt.timing
    swaps = (f"{s.group.name}: {s.decision}" + (f"; {s.reason}" if s.reason else "") for s in receipt.swaps)
    judged = Judged(
        subject=receipt.plan.model,
        summary=f"{receipt.outcome}: {receipt.summary}",
        accepted=True,
        evidence="measured",
        machine=receipt.plan.machine,
        remarks=(*swaps, *receipt.notes),
    )
    time_ms = timing.optimized.time_ms if timing.optimized else timing.original_ms
    return Digest(
        origins=(Origin(name=name, format="model's receipt"),),
        device=device_of(receipt.plan.machine),
        kernels=() if timing.contention else (_timed(receipt.plan.model, time_ms, timing.rounds),),
        judged=(judged,),
    )
