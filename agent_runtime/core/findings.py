"""Puts a verdict into words, for the verifier and for the analysis of stored verdicts."""

from collections.abc import Sequence

from agent_runtime.contracts.problem import FRAMEWORK_LABELS
from agent_runtime.contracts.steps import Finding, Review
from agent_runtime.contracts.verdict import Breakdown, TimeShare, Timing, Verdict
from agent_runtime.units import show_bytes, show_time

AT_THE_BOUND, DOMINANT = 0.7, 0.5
"""Eager leaves little to gain from this share of the roofline, and a part dominates from this share of a call."""
NOTABLE, TINY_MS = 0.1, 0.05
"""A smaller share of a call is not mentioned, and a shorter call may be mostly overhead."""


def classify(verdict: Verdict) -> tuple[Finding, str]:
    """Returns the finding and its diagnosis. A kernel is faster only when the whole interval says so."""
    if verdict.undecided:
        evidence = "compiled only" if verdict.evidence == "compiled" else verdict.evidence
        return "undecided", f"{evidence}: {verdict.undecided}"
    if not verdict.accepted:
        failure = verdict.failure
        return "rejected", f"failed the {failure.gate} gate: {failure.detail}" if failure else "was not fully checked"
    if not verdict.backward:
        return _accepted(verdict)
    finding, diagnosis = _accepted(verdict)
    return finding, f"{diagnosis}; that is for forward and backward together{_memory(verdict.timing)}"


def is_faithful(review: Review) -> bool:
    """Whether a review's words follow from its verdict. A run can outlive an upgrade, so earlier wordings count."""
    (finding, diagnosis), timing = classify(review.verdict), review.verdict.timing
    if timing and timing.disturbed_rounds is None and review.finding in ("correct", "no faster"):
        return True  # Release 0.1.0 had other words for a timing that decided nothing.
    earlier = diagnosis.replace(_over_eager(timing), "") if timing and finding == "faster" else diagnosis
    return review.finding == finding and review.diagnosis in (diagnosis, earlier)


def why_slow(timing: Timing, breakdown: Breakdown | None = None) -> str:
    """Says from the measurements why a kernel is no faster than eager, in a sentence with no full stop."""
    own_ms, eager_ms, bound_ms = timing.kernel_ms.median, timing.baselines["eager"].time_ms.median, timing.floor_ms
    causes = [_by_parts(breakdown, own_ms, eager_ms)] if breakdown and breakdown.kernel else []
    if bound_ms:
        bound = f"the roofline bound ({show_time(bound_ms)} to move the operands once or do the matmuls)"
        if bound_ms >= AT_THE_BOUND * eager_ms:
            causes.insert(0, f"eager is already at {min(bound_ms / eager_ms, 1):.0%} of {bound}")
        elif not causes and own_ms < TINY_MS and bound_ms < DOMINANT * own_ms:
            causes.append(f"the problem is so small, by {bound}, that a call's fixed overhead decides")
        elif not causes:
            causes.append(f"it reaches only {min(bound_ms / own_ms, 1):.0%} of {bound}")
    times = f"It took {show_time(own_ms)}, and eager {show_time(eager_ms)}"
    return f"{times}: {'; '.join(causes)}" if causes else times


def _by_parts(breakdown: Breakdown, own_ms: float, eager_ms: float) -> str:
    """Blames the largest of a call's three parts: what PyTorch still runs, the kernel's launches, and the rest."""

    def shown(share: float) -> str:
        return f"{share:.0%} of its time ({show_time(share * own_ms)})"

    left = [part for part in breakdown.kernel if not part.is_own]
    in_pytorch, launches = _total(left), _total([part for part in breakdown.kernel if part.is_own])
    overhead = max(1 - in_pytorch - launches, 0)
    if in_pytorch >= max(launches, overhead):
        return f"{shown(in_pytorch)} is in what PyTorch still runs, led by {left[0].name}, which fusing cannot shorten"
    if overhead >= launches:
        return (
            f"{shown(overhead)} is a call's fixed overhead (guards, Python and allocation), "
            f"and its own code runs for only {show_time(launches * own_ms)}"
        )
    names = {part.name for part in left}
    told = f"{shown(launches)} is in its own code"
    if replaced := [part for part in breakdown.eager if part.name not in names]:
        theirs = show_time(_total(replaced) * eager_ms)
        told += f", where the operators that it replaces, led by {replaced[0].name}, take {theirs} in eager"
    return told + (f"; a call's fixed overhead adds {show_time(overhead * own_ms)}" if overhead >= NOTABLE else "")


def _total(parts: Sequence[TimeShare]) -> float:
    return sum(part.share for part in parts)


def _over_eager(timing: Timing) -> str:
    return "" if timing.best_baseline == "eager" else f", and {timing.claim('eager')} that of eager"


def _memory(timing: Timing | None) -> str:
    """Memory is known even where a busy machine spoilt the times."""
    if not timing:
        return ""
    eager = timing.baselines["eager"]
    figures = {"peak": (timing.peak_bytes, eager.peak_bytes), "saved": (timing.saved_bytes, eager.saved_bytes)}
    told = [
        f"{show_bytes(own)} of {kind} memory (eager: {show_bytes(theirs)})"
        for kind, (own, theirs) in figures.items()
        if own is not None and theirs is not None
    ]
    return f", with {' and '.join(told)}" if told else ""


def _accepted(verdict: Verdict) -> tuple[Finding, str]:
    if verdict.timing is None:
        if not (absent := verdict.machine.emulates):
            return "correct", "correct; not timed"
        where = " at reduced shapes" if verdict.reduced else ""
        return "correct", f"correct in emulation{where}, and compiled for {absent.target}; not timed"
    return _by_speed(verdict.timing, f"eager {FRAMEWORK_LABELS[verdict.framework]}")


def _by_speed(timing: Timing, eager: str) -> tuple[Finding, str]:
    if timing.is_inconclusive:  # Which it always is on a busy machine.
        cause = timing.contention or _span(timing, "eager")
        return "correct", f"correct, but the timing decided nothing, so no speed-up is claimed: {cause}"
    if timing.standing("eager") == "no faster":
        return "no faster", f"correct, but no faster than {eager}: {timing.claim('eager')}"
    if timing.is_faster:
        best = timing.best_baseline
        return "faster", f"correct, and {timing.claim(best)} the speed of {best}{_over_eager(timing)}"
    unbeaten = next(name for name in timing.baselines if timing.standing(name) != "faster")
    if timing.standing(unbeaten) == "no faster":
        rest = f"no faster than {unbeaten}: {timing.claim(unbeaten)}"
    else:
        rest = f"the timing did not decide the rest: {_span(timing, unbeaten)}"
    return "faster than eager only", f"correct, and {timing.claim('eager')} the speed of eager, but {rest}"


def _span(timing: Timing, name: str) -> str:
    least, most = timing.bounds(name)
    return f"it may have anything from {least:.2f} to {most:.2f} times the speed of {name}"
