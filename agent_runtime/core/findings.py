"""Puts a verdict into words, for the verifier and for the analysis of stored verdicts."""

from agent_runtime.contracts.problem import FRAMEWORK_LABELS
from agent_runtime.contracts.steps import Finding
from agent_runtime.contracts.verdict import Timing, Verdict
from agent_runtime.units import show_bytes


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
        return "faster", f"correct, and {timing.claim(timing.best_baseline)} the speed of {timing.best_baseline}"
    unbeaten = next(name for name in timing.baselines if timing.standing(name) != "faster")
    if timing.standing(unbeaten) == "no faster":
        rest = f"no faster than {unbeaten}: {timing.claim(unbeaten)}"
    else:
        rest = f"the timing did not decide the rest: {_span(timing, unbeaten)}"
    return "faster than eager only", f"correct, and {timing.claim('eager')} the speed of eager, but {rest}"


def _span(timing: Timing, name: str) -> str:
    least, most = timing.bounds(name)
    return f"it may have anything from {least:.2f} to {most:.2f} times the speed of {name}"
