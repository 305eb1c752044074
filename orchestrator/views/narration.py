"""Describes a run's events, a line each, for the terminal and the timeline."""

from agent_runtime.contracts.conversation import LlmUse
from agent_runtime.contracts.envelope import Envelope
from agent_runtime.contracts.jobs import Candidate
from agent_runtime.contracts.steps import Design, Plan, Review
from agent_runtime.contracts.tasks import Diagnosis, Proposal, Sketch, Written
from agent_runtime.core.replies import clipped
from agent_runtime.units import counted, show_time
from orchestrator.views.tool_calls import tool_call


def gist(request: Envelope | None, reply: Envelope) -> str | None:
    if reply.payload_type == "model":
        use = reply.read(LlmUse)
        return use.error and f"{use.provider} failed: {use.error}"
    if call := tool_call(request, reply):
        return f"{call.attempt}: {call.summary}" if call.attempt else call.summary
    if not request or reply.payload_type != "result":
        return None
    attempt = request.payload.get("allowance", {}).get("step", "").split(".", 2)[-1]
    if fault := reply.payload.get("fault"):
        return f"{attempt}: {fault}" if "." in attempt else str(fault)
    match request.payload_type:
        case "plan":
            return reply.read(Plan).reason
        case "design":
            return reply.read(Design).sketch
        case "generate":
            candidate = reply.read(Candidate)
            timed = sum(trial.time_ms is not None for trial in candidate.trials)
            how = f"the fastest of {counted(timed, 'schedule')}" if timed else "not timed"
            return f"{candidate.schedule} ({how})"
        case "verify":
            return _reviewed(request.id.removeprefix(f"{request.trace_id}.").split("."), reply.read(Review))
        case "propose":
            proposal = reply.read(Proposal)
            ideas = "; ".join(idea.title for idea in proposal.ideas)
            return f"{proposal.outlook} {f'Ideas: {ideas}' if ideas else 'It stops here.'}".strip()
        case "sketch":
            return f"{attempt}: {clipped(reply.read(Sketch).text, 160)}"
        case "write":
            written = reply.read(Written)
            made = f"{request.payload['move']}, {counted(len(written.code.splitlines()), 'line')}"
            told = [made if written.code else "", f"no more to gain: {written.stopped}" if written.stopped else ""]
            return f"{attempt}: {'; '.join(filter(None, told))}"
        case "diagnose":
            return f"{attempt}: {reply.read(Diagnosis).advice}"
    return None


def _reviewed(key: list[str], review: Review) -> str:
    timing = review.verdict.timing
    timing = None if timing and timing.contention else timing
    told = review.diagnosis + (f", in {show_time(timing.kernel_ms.median)}" if timing else "")
    told += f"; {review.verdict.scorecard}" if review.verdict.accepted and review.verdict.scorecard else ""
    match key:
        case ["reference", *_] if timing:
            return "; ".join(f"{name} takes {show_time(b.time_ms.median)}" for name, b in timing.baselines.items())
        case ["reference", *_] if review.verdict.timing:
            return f"the baselines' times are only rough, since {review.verdict.timing.contention}"
        case ["given", *_]:
            return f"your kernel: {told}"
        case ["check", "0", "0", *_] | ["recall", *_]:
            return f"remembered: {told}"
        case ["check", idea, number, *_]:
            return f"{idea}.{number}: {told}"
        case ["final", *_]:
            return f"again, on fresh seeds: {told}"
        case ["rival", *_]:
            return f"the kernel to beat, again: {told}"
    return told
