"""The verifier asks the runner for a verdict and explains it. It cannot make or change one."""

from agent_runtime.builtin.reproducer import reproducer
from agent_runtime.contracts.problem import Prepared
from agent_runtime.contracts.steps import Review, VerifyRequest
from agent_runtime.contracts.tasks import DiagnoseTask, Diagnosis
from agent_runtime.core.agent import Agent, Handler
from agent_runtime.core.context import Context
from agent_runtime.core.dispatch import dispatch
from agent_runtime.core.findings import classify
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
