"""Finds the best kernel that a cancelled run had verified, in its trace, since cancelling waits for nothing."""

from collections.abc import Sequence
from dataclasses import replace

from agent_runtime.bus.presence import Presence
from agent_runtime.contracts.envelope import Envelope
from agent_runtime.contracts.jobs import Candidate
from agent_runtime.contracts.messages import Optimized
from agent_runtime.contracts.problem import Prepared
from agent_runtime.contracts.search import Cost, LlmAttempt, Move
from agent_runtime.contracts.steps import Plan, PlanRequest, Review, VerifyRequest
from orchestrator.storage.record import Record, Run
from orchestrator.workflow.advance import Finished
from orchestrator.workflow.comparing import compared
from orchestrator.workflow.conclusion import conclude
from orchestrator.workflow.given import first_attempt
from orchestrator.workflow.judging import Proven

NOTE = "the run was cancelled, and this is the best kernel that had passed the gates by then"


def salvage(run_id: str, trace: Sequence[Envelope], presence: Presence) -> Optimized | None:
    """Only a verdict that a runner has attested counts, as in a run that goes on to its end."""
    requests = {envelope.id: envelope for envelope in trace if not envelope.parent_id}
    answered = [(requests[e.parent_id], e) for e in trace if e.payload_type == "result" and e.parent_id in requests]
    if not answered or answered[0][0].payload_type != "plan":
        return None
    run = Run(id=run_id, problem=answered[0][0].read(PlanRequest).problem)
    uses = (use for uses in Record.of(run, trace).uses.values() for use in uses)
    finished = Finished(answered[0][1].read(Plan), cost=Cost.of(uses), notes=[NOTE])
    candidates: dict[str, Candidate] = {}
    judged: dict[str, Proven] = {}
    for request, reply in answered:
        purpose, *key = request.id.removeprefix(f"{run_id}.").split(".")
        if request.payload_type == "generate":
            candidate = reply.read(Candidate)
            candidates[candidate.source] = candidate
        elif request.payload_type == "verify" and purpose != "reference":
            asked, review = request.read(VerifyRequest), reply.read(Review)
            if not (
                isinstance(asked.problem, Prepared) and presence.is_attested(asked.job(asked.problem), review.verdict)
            ):
                continue
            if asked.source in judged:  # It was judged again, and the later verdict stands.
                judged[asked.source] = replace(judged[asked.source], review=review)
                continue
            if purpose == "given" and run.problem.start_from:
                finished.given, judged[asked.source] = first_attempt(
                    run.problem.start_from, finished.plan.inspection, review
                )
                continue
            if purpose == "check":
                attempt = _attempt(key, review)
            elif asked.source in candidates:
                attempt = None
                finished.attempts.append((candidates[asked.source], review))
            else:
                continue
            judged[asked.source] = Proven(asked.source, review, attempt)
    for proven in judged.values():
        if proven.is_of_use and (not finished.best or compared(proven, finished.best) == "faster"):
            finished.best = proven
    if not finished.best:
        return None
    result = conclude(run, finished).result
    return result.model_copy(update={"receipt": result.receipt.model_copy(update={"created": trace[-1].timestamp})})


def _attempt(key: list[str], review: Review) -> LlmAttempt:
    idea, turn = key[:2]
    move: Move = "recall" if turn == "0" else "write"
    return LlmAttempt(
        id=f"{idea}.{turn}", idea=int(idea), move=move, finding=review.finding, diagnosis=review.diagnosis
    )
