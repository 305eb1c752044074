"""Drives a run by sending its steps over the bus.

It keeps no state of its own. When an orchestrator dies, the `optimize` message is delivered again, and the steps
that had finished return their stored results at once.
"""

from functools import partial

from agent_runtime.agents.verifier import classify
from agent_runtime.bus.connection import patiently
from agent_runtime.bus.post import Posting
from agent_runtime.bus.presence import Presence
from agent_runtime.contracts.envelope import Envelope, Failure, now
from agent_runtime.contracts.messages import Optimize, Optimized
from agent_runtime.contracts.problem import Prepared
from agent_runtime.contracts.steps import Plan, PlanRequest, Review, VerifyRequest
from agent_runtime.errors import CancelledError, FusewrightError
from agent_runtime.worker import Job
from orchestrator.conclusion import conclude
from orchestrator.record import Record, Run
from orchestrator.run_store import RunStore, RunSummary
from orchestrator.workflow import Step, advance


def drive(job: Job) -> Envelope:
    message, post, store = job.message, job.post, RunStore(job.post)
    order = message.read(Optimize)
    run = Run(id=message.id, problem=order.problem(), budget_s=order.budget_s)
    summary = RunSummary(id=run.id, problem=order.filename, created=now(), state="running", detail="")

    def save(envelope: Envelope, state: str, detail: str) -> Envelope:
        patiently(
            lambda: store.save(summary.model_copy(update={"state": state, "detail": detail}), envelope), job.waiting
        )
        return envelope

    replies: list[Envelope] = []
    try:
        while isinstance(step := advance(Record.of(run, replies)), Step):
            request = save(step.envelope(run.id), "running", f"with the {step.agent}")
            patiently(partial(post.send, Posting(request, step.agent, internal=True)), job.waiting)
            reply = save(post.wait(step.id, job.waiting), "running", f"with the {step.agent}")
            reply.raise_if_error()
            if not patiently(partial(_is_the_runners_word, Presence(post.connection), step, reply), job.waiting):
                raise FusewrightError(f"the {step.agent} reported something that no runner has vouched for")
            replies.append(reply)
        delivery = conclude(run, step)
    except FusewrightError as error:
        state = "cancelled" if isinstance(error, CancelledError) else "failed"
        return save(message.reply("error", Failure.of(error)), state, str(error))
    receipt = delivery.receipt
    result = Optimized(run_id=run.id, outcome=receipt.outcome, kernel=delivery.kernel, receipt=receipt)
    return save(
        message.reply("result", result).lasting(Record.of(run, replies).spent_s), receipt.outcome, receipt.summary
    )


def _is_the_runners_word(presence: Presence, step: Step, reply: Envelope) -> bool:
    """Agents only pass on what the problem is and how a kernel fared. Runners alone can write the proof."""
    match step.payload:
        case PlanRequest(problem=problem):
            return presence.is_vouched(problem, reply.read(Plan).inspection)
        case VerifyRequest(problem=Prepared() as prepared) as request:
            review = reply.read(Review)
            faithful = (review.finding, review.diagnosis) == classify(review.verdict)
            return faithful and presence.is_vouched(request.job(prepared), review.verdict)
    return True
