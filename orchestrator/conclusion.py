"""Turns a finished run into what the user is given: a kernel's text and its receipt."""

from dataclasses import dataclass

from agent_runtime.contracts.envelope import now
from agent_runtime.contracts.problem import sha256
from agent_runtime.contracts.receipt import Attempt, Receipt
from agent_runtime.errors import NoKernelError
from agent_runtime.version import VERSION
from orchestrator.record import Run
from orchestrator.workflow import Finished


@dataclass(frozen=True)
class Delivery:
    kernel: str
    receipt: Receipt


def conclude(run: Run, finished: Finished) -> Delivery:
    """Raises `NoKernelError` if every attempt was rejected."""
    plan = finished.plan
    prepared, reference = plan.inspection.prepared, plan.inspection.reference
    unchanged = Receipt(
        fusewright=VERSION,
        run_id=run.id,
        created=now(),
        outcome="unchanged",
        summary=f"No kernel is worth writing: {plan.reason}.",
        problem=run.problem.filename,
        problem_sha256=sha256(run.problem.source),
        kernel_sha256=sha256(reference),
        sizes=prepared.sizes,
        input_shapes=prepared.input_shapes,
        eval=run.problem.eval,
        tf32=run.problem.tf32,
        dsl=prepared.dsl,
        machine=prepared.machine,
        left_to_pytorch=plan.inspection.partition.delegated,
        notes=prepared.notes,
        attempts=tuple(
            Attempt(
                kernel_sha256=review.verdict.kernel_sha256,
                schedule=candidate.schedule,
                trials=candidate.trials,
                gates=review.verdict.gates,
                timing=review.verdict.timing,
            )
            for candidate, review in finished.attempts
        ),
    )
    if not finished.attempts:
        return Delivery(reference, unchanged)
    candidate, review = finished.attempts[-1]
    verdict = review.verdict
    if not verdict.accepted:
        raise NoKernelError(f"every attempt was rejected; the last {review.diagnosis}")
    if review.finding == "no faster":
        summary = f"The generated kernel was {review.diagnosis}. It was discarded."
        return Delivery(reference, unchanged.model_copy(update={"summary": summary, "machine": verdict.machine}))
    delegated = candidate.partition.delegated
    proven = {
        "outcome": "kernel" if all(op.library for op in delegated) else "partial",
        "summary": f"The kernel is {review.diagnosis}.",
        "left_to_pytorch": delegated,
    }
    from_verdict = ("kernel_sha256", "machine", "evidence", "isolation", "seed", "gates", "timing", "notes")
    proven |= {field: getattr(verdict, field) for field in (*from_verdict, "deterministic", "degenerate")}
    return Delivery(candidate.source, unchanged.model_copy(update=proven))
