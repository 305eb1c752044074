"""The kernel that a user starts from: its place in the search, and what the receipt says became of it."""

from agent_runtime.contracts.problem import GivenKernel, Inspection
from agent_runtime.contracts.search import GivenAttempt, Idea, Search
from agent_runtime.contracts.steps import Review
from agent_runtime.errors import InputError
from agent_runtime.units import show_time
from orchestrator.workflow.ideas import Branch
from orchestrator.workflow.judging import Proven, with_review

_MEND = Idea(
    title="Mend the user's kernel",
    reason="The user wrote this kernel, and it is wrong. Keep its design and its names where they are sound.",
    needs_sketch=False,
)
_SPEED_UP = Idea(
    title="Speed up the user's kernel",
    reason="The user wrote this kernel, and it is right. Change as much as a real gain takes, and keep it readable.",
    needs_sketch=False,
)


def first_attempt(kernel: GivenKernel, inspection: Inspection, review: Review) -> tuple[GivenAttempt, Proven]:
    """Raises `InputError` if the kernel is for another kind of device than the run."""
    ours, theirs = inspection.prepared.machine.aim, review.verdict.machine.aim
    if ours.device != theirs.device:
        raise InputError(
            f"{kernel.filename} is written for {theirs.device}, and the run is for {ours.device} "
            f"({inspection.prepared.dsl}), so no kernel could be compared with it; leave out --dsl and --target"
        )
    attempt = GivenAttempt(filename=kernel.filename, code=inspection.given_code, finding="rejected", diagnosis="")
    return with_review(attempt, review), Proven(kernel.source, review, given_as=kernel.filename)


def branch_of(attempt: GivenAttempt) -> Branch:
    return Branch(attempt.idea, _SPEED_UP if attempt.is_correct else _MEND, attempts=[attempt], turns=1)


def fate_of(attempt: GivenAttempt, best: Proven | None, search: Search | None, has_llm: bool) -> str:
    """Returns the receipt's sentences on the user's kernel."""
    name = attempt.filename
    if best and best.given_as:
        told = [f"It is your {name}, unchanged, since nothing was shown to be better."]
    elif attempt.is_correct:
        takes = f"; it takes {show_time(attempt.time_ms)}" if attempt.quiet_timing else ""
        scores = f"; its scorecard has {attempt.scorecard}" if attempt.scorecard else ""
        told = [f"Your {name} is {attempt.diagnosis}{takes}{scores}."]
    else:
        verb = "was rejected: it" if attempt.finding == "rejected" else "is"
        told = [f"Your {name} {verb} {attempt.diagnosis.rstrip('.')}."]
    derived = [a for a in search.attempts if a.idea == attempt.idea and a.is_correct] if search else []
    if best and best.attempt and best.attempt.move != "recall" and best.attempt.idea == attempt.idea:
        told.append(f"This kernel is yours, {'made faster' if attempt.quiet_timing else 'reworked'}.")
        if attempt.finding == "rejected":
            told[-1] = "This kernel is yours, mended."
    elif derived and not attempt.is_correct:
        told.append(f"Attempt {derived[-1].id} mends it but is not the best kernel; its code is in the receipt.")
    elif best and not best.given_as:
        told.append("This kernel does not derive from it.")
    if not has_llm:
        undone = "tuned" if attempt.is_correct else "mended"
        told.append(f"Yours was judged and not {undone}, since that takes an LLM and this run had none (--provider).")
    return " ".join(told)
