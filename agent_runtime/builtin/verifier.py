"""The verifier asks the runner for a verdict and explains it. It cannot make or change one."""

from agent_runtime.builtin.reproducer import reproducer
from agent_runtime.contracts.problem import FRAMEWORK_LABELS, Prepared
from agent_runtime.contracts.steps import Finding, Review, VerifyRequest
from agent_runtime.contracts.tasks import DiagnoseTask, Diagnosis
from agent_runtime.contracts.verdict import Timing, Verdict
from agent_runtime.core.agent import Agent, Handler
from agent_runtime.core.context import Context
from agent_runtime.core.dispatch import dispatch
from agent_runtime.core.loop.chatting import CHAT
from agent_runtime.core.loop.consulting import Consultation
from agent_runtime.core.replies import clipped, prose, sections
from agent_runtime.core.tool import PREPARE, VERIFY
from agent_runtime.errors import BudgetError


def review(context: Context, request: VerifyRequest) -> Review:
    if request.time_limit_s == 0:  # No runner need be waited for.
        raise BudgetError("the time budget ran out before the gates began")
    problem = request.problem
    prepared = problem if isinstance(problem, Prepared) else dispatch(context, PREPARE, problem)
    verdict = dispatch(context, VERIFY, request.job(prepared))
    finding, diagnosis = classify(verdict)
    script = None if not verdict.failure or prepared.problem.live else reproducer(request.job(prepared), verdict.seed)
    return Review(verdict=verdict, finding=finding, diagnosis=diagnosis, reproducer=script)


def classify(verdict: Verdict) -> tuple[Finding, str]:
    """A kernel is faster only when the whole interval says so."""
    if verdict.undecided:
        return "undecided", f"{verdict.evidence}{' only' * (verdict.evidence == 'compiled')}: {verdict.undecided}"
    if not verdict.accepted:
        failure = verdict.failure
        return "rejected", f"failed the {failure.gate} gate: {failure.detail}" if failure else "was not fully checked"
    if verdict.timing is None:
        if not (absent := verdict.machine.emulates):
            return "correct", "correct; not timed"
        where = " at reduced shapes" * verdict.reduced
        return "correct", f"correct in emulation{where}, and compiled for {absent.target}; not timed"
    return _by_speed(verdict.timing, f"eager {FRAMEWORK_LABELS[verdict.framework]}")


def _by_speed(timing: Timing, eager: str) -> tuple[Finding, str]:
    if timing.contention:
        return "correct", f"correct, but the timing decided nothing, so no speed-up is claimed: {timing.contention}"
    if timing.is_inconclusive:
        return (
            "correct",
            f"correct, but the timing decided nothing, so no speed-up is claimed: {_span(timing, 'eager')}",
        )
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


def diagnose(context: Context, task: DiagnoseTask) -> Diagnosis:
    def read(reply: str) -> Diagnosis:
        parts = dict(sections(reply, "cause", "lesson"))
        return Diagnosis(
            advice=clipped(parts.get("CAUSE") or prose(reply), 700), lesson=clipped(parts.get("LESSON", ""), 250)
        )

    consultation = Consultation(context, task.allowance).offering("diagnose", task.situation.inspection.prepared)
    return consultation.ask("diagnose", read, 4000, situation=task.situation, earlier=task.attempt)


DIAGNOSE = Handler("diagnose", DiagnoseTask, Diagnosis, diagnose)
VERIFIER = Agent("verifier", "verify", VerifyRequest, Review, review, (DIAGNOSE, CHAT))
