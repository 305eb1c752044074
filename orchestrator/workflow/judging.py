"""Puts an LLM's code through the gates, and decides whether it has beaten the incumbent."""

from dataclasses import dataclass
from typing import TypeVar

from agent_runtime.builtin.kernel_gen import FINISH, KERNEL_GEN
from agent_runtime.builtin.verifier import VERIFIER
from agent_runtime.contracts.jobs import AssembleJob
from agent_runtime.contracts.problem import Inspection, sha256
from agent_runtime.contracts.search import LlmAttempt
from agent_runtime.contracts.steps import Review, VerifyRequest
from agent_runtime.contracts.verdict import Timing
from orchestrator.workflow.steps import Asker

Attempt = TypeVar("Attempt", bound=LlmAttempt)


@dataclass(frozen=True)
class Proven:
    """A kernel and its review."""

    source: str
    review: Review
    attempt: LlmAttempt | None = None
    """This is None for the generator's kernel and for the user's."""
    given_as: str | None = None
    """The file's name, if it is the user's own kernel."""

    @property
    def is_of_use(self) -> bool:
        """The user's own kernel gives way to the reference only if it is shown to be slower."""
        verdict = self.review.verdict
        if not self.given_as:
            return verdict.accepted and self.review.finding != "no faster"
        if verdict.machine.emulates:
            return verdict.accepted and bool(verdict.resources)
        return verdict.accepted and not (verdict.timing and verdict.timing.bounds("eager")[1] < 1)


def allowed_ops(inspection: Inspection) -> tuple[str, ...]:
    """Returns what the generator leaves to PyTorch, unless that is everything: a wrapper is no kernel."""
    partition = inspection.partition
    return partition.unsupported_ops if partition.regions else ()


def as_given(inspection: Inspection, source: str, filename: str) -> VerifyRequest:
    """The user's kernel is judged as `verify` would judge it, and may leave any operator to PyTorch."""
    return VerifyRequest(problem=inspection.prepared, source=source, filename=filename, allow_ops=("*",))


def verified(
    asker: Asker,
    inspection: Inspection,
    purpose: str,
    source: str,
    left_s: float | None = None,
    given_as: str | None = None,
) -> Review:
    """The step's id holds the kernel's hash, so no stored verdict can pass for another kernel's.

    Raises `BudgetError` if the gates take longer than `left_s`.
    """
    request = VerifyRequest(
        problem=inspection.prepared,
        source=source,
        other_batches=inspection.graph.other_batches(),
        allow_ops=allowed_ops(inspection),
        strict=True,
    )
    request = as_given(inspection, source, given_as) if given_as else request
    request = request.model_copy(update={"time_limit_s": None if left_s is None else max(round(left_s, 3), 0.0)})
    return asker.ask(VERIFIER.name, VERIFIER.main, f"{purpose}.{sha256(source)[:8]}.0", request)


def judged(
    asker: Asker, inspection: Inspection, attempt: LlmAttempt, left_s: float | None = None
) -> tuple[LlmAttempt, Proven | None]:
    job = AssembleJob(prepared=inspection.prepared, graph=inspection.graph, code=attempt.code)
    assembled = asker.ask(KERNEL_GEN.name, FINISH, f"assemble.{sha256(attempt.code)[:8]}.{attempt.id}", job)
    if assembled.fault:
        return attempt.model_copy(update={"finding": "rejected", "diagnosis": assembled.fault}), None
    review = verified(asker, inspection, f"check.{attempt.id}", assembled.source, left_s)
    attempt = with_review(attempt, review)
    is_usable = review.verdict.accepted or review.verdict.undecided
    return attempt, Proven(assembled.source, review, attempt) if is_usable else None


def with_review(attempt: Attempt, review: Review) -> Attempt:
    found = {name: getattr(review.verdict, name) for name in ("kernel_sha256", "gates", "timing", "scorecard")}
    return attempt.model_copy(update={**found, "finding": review.finding, "diagnosis": review.diagnosis})


def beats(challenger: Timing | None, incumbent: Timing | None) -> bool:
    """Requires the whole interval to be faster, and a gain against eager too, so a quieter machine wins nothing."""
    if not (challenger and incumbent):
        return False
    ours, theirs = (timing.baselines["eager"].speedup.median for timing in (challenger, incumbent))
    return challenger.kernel_ms.high < incumbent.kernel_ms.low and ours > theirs
