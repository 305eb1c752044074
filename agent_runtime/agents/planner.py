"""The planner has the graph partitioned, and decides whether a kernel is worth writing."""

from agent_runtime.agent import Agent
from agent_runtime.contracts.steps import Plan, PlanRequest
from agent_runtime.dispatch import Context, dispatch
from agent_runtime.errors import NoKernelError
from agent_runtime.tools import INSPECT
from agent_runtime.units import counted, show_bytes


def plan(context: Context, request: PlanRequest) -> Plan:
    inspection = dispatch(context, INSPECT, request.problem)
    if inspection.obstacle:
        raise NoKernelError(inspection.obstacle)
    regions, delegated = inspection.partition.regions, inspection.partition.delegated
    left = ", ".join(map(str, delegated))
    if regions:
        moved = show_bytes(sum(region.bytes_read + region.bytes_written for region in regions))
        reason = f"{counted(len(regions), 'fused loop nest')} moving {moved}"
        return Plan(inspection=inspection, worthwhile=True, reason=reason + (f"; PyTorch keeps {left}" if left else ""))
    if unsupported := next((op for op in delegated if not op.library), None):
        place = request.problem.filename + (f", line {unsupported.line}" if unsupported.line else "")
        cause = f" ({unsupported.reason})" if unsupported.reason else ""
        raise NoKernelError(f"{place}: unsupported operator {unsupported.op}{cause}, and nothing around it to fuse")
    reason = f"all the work is in {left}, which the vendor's library runs" if left else "forward computes nothing"
    return Plan(inspection=inspection, worthwhile=False, reason=reason)


PLANNER = Agent("planner", "plan", PlanRequest, Plan, plan)
