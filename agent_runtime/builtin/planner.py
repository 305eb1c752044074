"""The planner has the graph partitioned, and decides whether a kernel is worthwhile. With an LLM, it proposes ideas."""

import re
from typing import Any

from agent_runtime.builtin.describing import DESCRIBE, PLANNERS_CHAT
from agent_runtime.builtin.estimates import time_ms_in
from agent_runtime.contracts.problem import Inspection
from agent_runtime.contracts.search import Idea
from agent_runtime.contracts.steps import Plan, PlanRequest
from agent_runtime.contracts.tasks import Proposal, ProposeTask
from agent_runtime.core.agent import Agent, Handler
from agent_runtime.core.context import Context
from agent_runtime.core.dispatch import dispatch
from agent_runtime.core.loop.consulting import Consultation
from agent_runtime.core.replies import BadReplyError, clipped, nonempty, sections
from agent_runtime.core.tool import INSPECT
from agent_runtime.errors import NoKernelError
from agent_runtime.units import counted, show_bytes, show_time

MOST_IDEAS = 3
NEAR_THE_ROOFLINE = 1.15


def plan(context: Context, request: PlanRequest) -> Plan:
    inspection = dispatch(context, INSPECT, request.problem)
    llms = context.llms if request.with_models else None
    search: dict[str, Any] = {"budget": llms.budget, "team": llms.team} if llms else {}
    try:
        worthwhile, reason = _assess(inspection)
    except NoKernelError as error:
        if not (request.with_models or request.problem.start_from):
            raise NoKernelError(f"{error}\nThat is beyond the generator; a language model may write it.") from None
        return Plan(inspection=inspection, worthwhile=False, reason=str(error), beyond_generator=True, **search)
    return Plan(inspection=inspection, worthwhile=worthwhile, reason=reason, **search)


def _assess(inspection: Inspection) -> tuple[bool, str]:
    if inspection.obstacle:
        raise NoKernelError(inspection.obstacle)
    regions, delegated = inspection.partition.regions, inspection.partition.delegated
    left = ", ".join(map(str, delegated))
    if regions:
        moved = show_bytes(sum(region.bytes_read + region.bytes_written for region in regions))
        fused = f"{counted(len(regions), 'fused loop nest')} moving {moved}"
        return True, f"{fused}; PyTorch keeps {left}" if left else fused
    if inspection.partition.has_large_products and inspection.prepared.machine.aim.device == "cpu":
        return True, f"all the work is in {left}, so kernels of our own will race the vendor's library"
    if inspection.partition.has_sdpa:
        return True, f"all the work is in {left}, so our flash attention will race the vendor's library"
    if unsupported := next((op for op in delegated if not op.library), None):
        place = inspection.prepared.problem.filename + (f", line {unsupported.line}" if unsupported.line else "")
        cause = f" ({unsupported.reason})" if unsupported.reason else ""
        raise NoKernelError(f"{place}: unsupported operator {unsupported.op}{cause}, and nothing around it to fuse")
    return False, f"all the work is in {left}, which the vendor's library runs" if left else "forward computes nothing"


def propose(context: Context, task: ProposeTask) -> Proposal:
    from agent_runtime.builtin.advising import advice_on  # Late, to keep the other agents' memory small.

    situation = task.situation
    facts = {"situation": situation, "most_ideas": MOST_IDEAS, "advice": advice_on(context, situation)}
    facts |= {"earlier_ideas": task.earlier_ideas, "best": task.best, "bar_ms": task.bar_ms}
    consultation = Consultation(context, task.allowance).offering("plan", situation.inspection.prepared)
    proposal = consultation.ask("propose", _proposal, 8000, **facts)
    if situation.inspection.prepared.machine.emulates:  # No time is claimed for hardware that is absent.
        ideas = tuple(idea.model_copy(update={"expected_ms": None}) for idea in proposal.ideas)
        return proposal.model_copy(update={"ideas": ideas})
    floor_ms = situation.timing and situation.timing.floor_ms
    if floor_ms and situation.best_ms and situation.best_ms < NEAR_THE_ROOFLINE * floor_ms:
        measured = (
            f"Little to gain without algebra: {show_time(situation.best_ms)} against a floor of {show_time(floor_ms)}."
        )
        return proposal.model_copy(update={"outlook": f"{measured} {proposal.outlook}".strip()})
    return proposal


def _proposal(reply: str) -> Proposal:
    """A reply that ignores the form is taken as one idea."""
    parts = sections(reply, "outlook", "idea", "stop") or [("IDEA", nonempty(reply))]
    ideas = [_idea(text) for label, text in parts if label == "IDEA" and text]
    if not ideas and "STOP" not in dict(parts):
        raise BadReplyError("the reply has neither an `IDEA:` nor a `STOP:` line")
    outlook = " ".join(text for label, text in parts if label == "OUTLOOK" or not ideas)
    return Proposal(outlook=clipped(outlook, 700), ideas=tuple(ideas[:MOST_IDEAS]))


def _idea(text: str) -> Idea:
    """An idea that names no route goes to the designer."""
    title, _, rest = text.partition("\n")
    reason, fields = list[str](), dict[str, str]()
    for line in rest.split("\n"):
        if field := sections(line, "route", "expect"):
            fields.update(field)
        else:
            reason.append(line)
    return Idea(
        title=clipped(title.strip("*_# "), 120),
        reason=clipped(" ".join(reason).strip() or title, 2500),
        needs_sketch=not re.match(r"\W*(straight to |to )?kernel", fields.get("ROUTE", ""), re.IGNORECASE),
        expected_ms=time_ms_in(fields.get("EXPECT", "")),
    )


PROPOSE = Handler("propose", ProposeTask, Proposal, propose)
PLANNER = Agent("planner", "plan", PlanRequest, Plan, plan, (PROPOSE, DESCRIBE, PLANNERS_CHAT))
