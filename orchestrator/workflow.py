"""The workflow: a pure function from a run's record to its next step. Code owns retries and acceptance."""

from dataclasses import dataclass

from agent_runtime.agent import Agent
from agent_runtime.agents.designer import DESIGNER
from agent_runtime.agents.kernel_gen import KERNEL_GEN
from agent_runtime.agents.planner import PLANNER
from agent_runtime.agents.verifier import VERIFIER
from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.envelope import Envelope
from agent_runtime.contracts.jobs import Candidate, TuneJob
from agent_runtime.contracts.steps import DesignRequest, Plan, PlanRequest, Review, VerifyRequest
from agent_runtime.errors import NoKernelError
from agent_runtime.tools import Gives, Takes
from orchestrator.record import Record

SENDER = "orchestrator"
MOST_ATTEMPTS = 2


@dataclass(frozen=True)
class Step:
    id: str
    agent: str
    payload_type: str
    payload: Contract

    def envelope(self, trace_id: str) -> Envelope:
        return Envelope(
            id=self.id,
            trace_id=trace_id,
            sender=SENDER,
            recipient=self.agent,
            payload_type=self.payload_type,
            payload=self.payload.model_dump(mode="json"),
        )


@dataclass(frozen=True)
class Finished:
    plan: Plan
    attempts: tuple[tuple[Candidate, Review], ...]


def advance(record: Record) -> Step | Finished:
    """Raises `NoKernelError` when the budget is spent."""

    def ask(agent: Agent[Takes, Gives], attempt: int, request: Takes) -> Gives | Step:
        step_id = f"{record.run.id}.{attempt}.{agent.name}"
        if step_id in record.results:
            return agent.gives.model_validate(record.results[step_id])
        if (budget_s := record.run.budget_s) and record.spent_s > budget_s:
            raise NoKernelError(
                f"the budget of {budget_s:g} s was spent before the {agent.name}'s turn; raise `budget_s`"
            )
        return Step(step_id, agent.name, agent.accepts, request)

    if isinstance(plan := ask(PLANNER, 0, PlanRequest(problem=record.run.problem)), Step):
        return plan
    prepared, graph, partition = plan.inspection.prepared, plan.inspection.graph, plan.inspection.partition
    attempts: list[tuple[Candidate, Review]] = []
    for attempt in range(MOST_ATTEMPTS if plan.worthwhile else 0):
        rejected = tuple(candidate.schedule for candidate, _ in attempts)
        wanted = DesignRequest(partition=partition, machine=prepared.machine, rejected=rejected)
        if isinstance(design := ask(DESIGNER, attempt, wanted), Step):
            return design
        job = TuneJob(prepared=prepared, graph=graph, schedules=design.schedules)
        if isinstance(candidate := ask(KERNEL_GEN, attempt, job), Step):
            return candidate
        check = VerifyRequest(
            problem=prepared,
            source=candidate.source,
            other_batches=graph.other_batches(),
            allow_ops=tuple(left.op for left in candidate.partition.delegated if not left.library),
        )
        if isinstance(review := ask(VERIFIER, attempt, check), Step):
            return review
        attempts.append((candidate, review))
        if review.verdict.accepted:
            break
    return Finished(plan, tuple(attempts))
