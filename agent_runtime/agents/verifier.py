"""The verifier asks the runner for a verdict and explains it. It cannot make or change one."""

from agent_runtime.agent import Agent
from agent_runtime.contracts.problem import Prepared
from agent_runtime.contracts.steps import Finding, Review, VerifyRequest
from agent_runtime.contracts.verdict import Verdict
from agent_runtime.dispatch import Context, dispatch
from agent_runtime.reproducer import reproducer
from agent_runtime.tools import PREPARE, VERIFY


def review(context: Context, request: VerifyRequest) -> Review:
    problem = request.problem
    prepared = problem if isinstance(problem, Prepared) else dispatch(context, PREPARE, problem)
    verdict = dispatch(context, VERIFY, request.job(prepared))
    finding, diagnosis = classify(verdict)
    script = None if verdict.accepted or prepared.problem.live else reproducer(request.job(prepared), verdict.seed)
    return Review(verdict=verdict, finding=finding, diagnosis=diagnosis, reproducer=script)


def classify(verdict: Verdict) -> tuple[Finding, str]:
    """A kernel is faster only when the whole interval says so."""
    if not verdict.accepted:
        failure = verdict.failure
        return "rejected", f"failed the {failure.gate} gate: {failure.detail}" if failure else "was not fully checked"
    if verdict.timing is None:
        return "correct", "correct in emulation; not timed" if verdict.evidence == "emulated" else "correct; not timed"
    baselines, best = verdict.timing.baselines, verdict.timing.best_baseline
    if not baselines["eager"].beaten:
        return "no faster", f"correct, but no faster than eager PyTorch: {baselines['eager'].speedup}"
    if not verdict.timing.steady:
        return "correct", "correct, but its times alone and interleaved disagree, so no speed-up is claimed"
    if verdict.timing.is_faster:
        return "faster", f"correct, and {baselines[best].speedup} the speed of {best}"
    unbeaten = next(name for name, baseline in baselines.items() if not baseline.beaten)
    return "faster than eager only", (
        f"correct, and {baselines['eager'].speedup} the speed of eager, "
        f"but no faster than {unbeaten}: {baselines[unbeaten].speedup}"
    )


VERIFIER = Agent("verifier", "verify", VerifyRequest, Review, review)
