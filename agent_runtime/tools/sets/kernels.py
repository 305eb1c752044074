"""The kernel agents one by one, and the whole workflow.

Graphs and kernels are too long for an LLM to copy, and a copy would not be what was verified. So each result stays in
the journal, and the LLM passes its id on.
"""

import math
from typing import Annotated, Any, TypeVar

from pydantic import Field, NonNegativeInt, ValidationError

from agent_runtime.contracts.base import Contract, explain
from agent_runtime.contracts.jobs import Candidate, DesignRequest, TuneJob
from agent_runtime.contracts.messages import Optimize, Optimized
from agent_runtime.contracts.problem import Problem, sha256
from agent_runtime.contracts.receipt import Receipt
from agent_runtime.contracts.steps import Design, Plan, PlanRequest, Review, VerifyRequest
from agent_runtime.core.context import Context
from agent_runtime.core.delegation import answered, sent, team_of
from agent_runtime.core.journal import keep, kept
from agent_runtime.core.loop.metering import charge, left
from agent_runtime.errors import BudgetError, NotFoundError, ToolError
from agent_runtime.tools.functions import tool_of
from agent_runtime.tools.workspace import Workspace

Gives = TypeVar("Gives", bound=Contract)
ProblemText = Annotated[str, Field(description="The text of a Python file with `Model` and `get_inputs()`.")]
Backward = Annotated[bool, Field(description="Whether the kernel is for training, and gives gradients too.")]


class _Work(Contract):
    plan: Plan | None = None
    design: Design | None = None
    source: str | None = None
    unfused: tuple[str, ...] = ()
    """The operators that the generator left to PyTorch."""
    review: Review | None = None


def _asked(context: Context, agent: str, kind: str, request: Contract, gives: type[Gives]) -> Gives:
    return answered(sent(context, agent, kind, request)).read(gives)


def _stored(context: Context, kind: str, work: _Work) -> str:
    keep(context, handle := f"{kind}-{context.node[-8:]}", work.model_dump_json())
    return handle


def _loaded(context: Context, kind: str, handle: str) -> _Work:
    if not (handle.startswith(f"{kind}-") and (stored := kept(context, handle))):
        raise NotFoundError(f"{handle[:100]!r} is not the id of a {kind} made for this message")
    return _Work.model_validate_json(stored)


def _order(problem: str, **options: Any) -> Optimize:
    try:
        return Optimize(source=problem, **options)
    except ValidationError as error:
        raise ToolError(explain(error)) from None


def plan_kernel(
    context: Context,
    problem: ProblemText,
    dsl: str | None = None,
    target: str | None = None,
    backward: Backward = False,
) -> dict[str, Any]:
    """Asks the planner what can be fused. Returns a `plan` for `design_kernel`."""
    request = PlanRequest(problem=_order(problem, dsl=dsl, target=target, backward=backward).problem())
    plan = _asked(context, "planner", "plan", request, Plan)
    return {"plan": _stored(context, "plan", _Work(plan=plan)), "worthwhile": plan.worthwhile, "reason": plan.reason}


def design_kernel(context: Context, plan: str, cautious: bool = False) -> dict[str, Any]:
    """Asks the designer for schedules. Returns a `design` for `generate_kernel`.

    Args:
        cautious: After a rejection on values: shorter sums, and no algebra.
    """
    work = _loaded(context, "plan", plan)
    assert work.plan
    request = DesignRequest(partition=work.plan.inspection.partition, machine=work.plan.inspection.prepared.machine)
    design = _asked(context, "designer", "design", request, Design)
    if cautious:
        again = request.model_copy(update={"rejected": design.schedules[:1]})
        design = _asked(context.under(context.step("tool", "again")), "designer", "design", again, Design)
    schedules = [schedule.model_dump(exclude_defaults=True) for schedule in design.schedules]
    handle = _stored(context, "design", work.model_copy(update={"design": design}))
    return {"design": handle, "sketch": design.sketch, "schedules": schedules}


def generate_kernel(context: Context, design: str, schedules: tuple[NonNegativeInt, ...] = ()) -> dict[str, Any]:
    """Has kernel-gen build the schedules and keep the fastest. Returns a `kernel` for `verify_kernel`.

    Args:
        schedules: Which of the design's to try, counted from 0. By default, all.
    """
    work = _loaded(context, "design", design)
    assert work.plan and work.design
    if any(k >= len(work.design.schedules) for k in schedules):
        raise ToolError(f"the design has only {len(work.design.schedules)} schedules")
    chosen = tuple(work.design.schedules[k] for k in schedules) or work.design.schedules
    inspection = work.plan.inspection
    job = TuneJob(prepared=inspection.prepared, graph=inspection.graph, schedules=chosen)
    made = _asked(context, "kernel-gen", "generate", job, Candidate)
    handle = _stored(
        context, "kernel", _Work(plan=work.plan, source=made.source, unfused=made.partition.unsupported_ops)
    )
    return {"kernel": handle, "schedule": made.schedule.model_dump(exclude_defaults=True), "code": made.excerpt[:8000]}


def verify_kernel(
    context: Context, kernel: str, problem: ProblemText | None = None, timing: bool = True, backward: Backward = False
) -> dict[str, Any]:
    """Has the verifier judge a kernel. If it passes, returns an id for `read_kernel` and `save_kernel`.

    Args:
        kernel: From `generate_kernel`; or with `problem`, the text of a file with `ModelNew`.
    """
    work = _Work(source=kernel) if problem else _loaded(context, "kernel", kernel)
    against = work.plan.inspection.prepared if work.plan else Problem(source=problem or "", backward=backward)
    if backward and work.plan and not work.plan.inspection.prepared.problem.backward:
        raise ToolError("this kernel was planned without `backward`, so it gives no gradients; plan it again")
    batches = work.plan.inspection.graph.other_batches() if work.plan else ()
    request = VerifyRequest(
        problem=against,
        source=work.source or "",
        timing=timing,
        allow_ops=work.unfused,
        other_batches=batches,
        strict=work.plan is not None,
    )
    review = _asked(context, "verifier", "verify", request, Review)
    handle = _stored(context, "verified", _Work(source=work.source, review=review)) if review.verdict.accepted else None
    diagnosis = "\n".join([review.diagnosis, *(gate.excerpt for gate in review.verdict.gates if gate.excerpt)])
    return {"verified": handle, "finding": review.finding, "diagnosis": diagnosis}


def optimize_kernel(
    context: Context,
    problem: ProblemText,
    dsl: str | None = None,
    target: str | None = None,
    use_models: bool = False,
    backward: Backward = False,
) -> dict[str, Any]:
    """Runs the whole workflow. Returns a `run` for `read_kernel` and `save_kernel`.

    Args:
        use_models: Whether models then try to beat the generator's kernel, on your budget.
    """
    limits = left(context).model_dump(exclude={"step"}, exclude_none=True)
    if use_models and min(limits.values()) <= 0:
        raise BudgetError("the budget has nothing left for a search")
    budget = {name: value for name, value in limits.items() if use_models and math.isfinite(value)}
    order = _order(problem, dsl=dsl, target=target, backward=backward, airgap=not use_models, budget=budget)
    reply = sent(context, "planner", "optimize", order)
    if "receipt" in reply.payload:
        cost = reply.read(Optimized).receipt.cost
        charge(context, cost.tokens, cost.usd, context.node)
    done = answered(reply).read(Optimized)
    return {"run": done.run_id, "outcome": done.outcome, "summary": done.receipt.summary}


def _proven(context: Context, handle: str) -> tuple[str, Receipt | Review]:
    if (stored := kept(context, handle)) and handle.startswith("verified-"):
        work = _Work.model_validate_json(stored)
        assert work.source and work.review
        return work.source, work.review
    if not ((reply := team_of(context).result(handle)) and "receipt" in reply.payload):
        raise NotFoundError(f"{handle[:100]!r} is neither a finished run nor an id from `verify_kernel`")
    done = reply.read(Optimized)
    if done.outcome not in ("kernel", "partial") or sha256(done.kernel) != done.receipt.kernel_sha256:
        raise ToolError(f"run {handle} has no verified kernel: its outcome is `{done.outcome}`")
    return done.kernel, done.receipt


def read_kernel(context: Context, id: str, offset: NonNegativeInt = 0) -> dict[str, Any]:
    """The verdict on a verified kernel, and its code.

    Args:
        id: A run's, or one from `verify_kernel`.
        offset: The character of the code to start at.
    """
    source, proof = _proven(context, id)
    judged = proof if isinstance(proof, Receipt) else proof.verdict
    facts = proof.model_dump(include={"problem", "outcome", "summary", "notes", "rewrites", "finding", "diagnosis"})
    gates = [f"{gate.gate}: {gate.detail}" for gate in judged.gates]
    code = {"characters": len(source), "code": source[offset : offset + 14_000]}
    return facts | {"evidence": judged.evidence, "machine": judged.machine.name, "gates": gates} | code


def save_kernel(context: Context, id: str, folder: str) -> list[str]:
    """Writes a verified kernel and its proof, byte for byte, to a folder of the workspace. Returns their paths.

    Args:
        id: A run's, or one from `verify_kernel`.
    """
    source, proof = _proven(context, id)
    name, record = ("receipt", proof) if isinstance(proof, Receipt) else ("verdict", proof.verdict)
    place = folder.rstrip("/") or "."
    files = {f"{place}/kernel.py": source, f"{place}/{name}.json": record.model_dump_json(indent=2) + "\n"}
    for path, text in files.items():
        Workspace(context).write(path, text)
    return list(files)


_READING = (plan_kernel, design_kernel, generate_kernel, verify_kernel, read_kernel)
TOOLS = (
    *(tool_of(function, effect="read") for function in _READING),
    *(tool_of(function, repeatable=True) for function in (optimize_kernel, save_kernel)),
)
