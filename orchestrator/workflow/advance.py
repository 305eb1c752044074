"""The workflow: a pure function from a run's record to its next steps. Code owns budgets, retries and acceptance."""

from dataclasses import dataclass, field

from agent_runtime.builtin.designer import DESIGNER
from agent_runtime.builtin.kernel_gen import KERNEL_GEN
from agent_runtime.builtin.planner import PLANNER
from agent_runtime.builtin.verifier import VERIFIER
from agent_runtime.contracts.conversation import SearchBudget
from agent_runtime.contracts.envelope import Failure
from agent_runtime.contracts.jobs import Candidate, DesignRequest, TuneJob
from agent_runtime.contracts.schedule import Schedule
from agent_runtime.contracts.search import Cost, GivenAttempt, LlmAttempt, Search, unpriced_note
from agent_runtime.contracts.steps import Plan, PlanRequest, Review, VerifyRequest
from agent_runtime.contracts.tasks import Situation, Tried
from agent_runtime.core.agent import Agent
from agent_runtime.core.tool import Gives, Takes
from agent_runtime.errors import NoKernelError, UndecidedError
from agent_runtime.units import show_time
from orchestrator.storage.recall import MEMORY, RECALL, Remembered, key_of
from orchestrator.storage.record import Record
from orchestrator.workflow.comparing import compared
from orchestrator.workflow.given import branch_of, first_attempt
from orchestrator.workflow.judging import Proven, allowed_ops, as_given, judged
from orchestrator.workflow.search import Searcher
from orchestrator.workflow.steps import Asker, Step, WaitingError

MOST_ATTEMPTS = 3
"""The third attempt is only for a kernel with its own matmuls, which can still leave them to the library."""


@dataclass
class Finished:
    plan: Plan
    attempts: list[tuple[Candidate, Review]] = field(default_factory=list)
    """The generator's attempts, with their reviews."""
    best: Proven | None = None
    """The best kernel that is correct, and was not shown to be no faster than eager."""
    unverified: Proven | None = None
    """A kernel whose values could not be checked, which is delivered if there is no `best`."""
    remembered: str | None = None
    """The run that first found the kernel, if it came from memory."""
    recalled: LlmAttempt | None = None
    """How an LLM's kernel from memory fared."""
    given: GivenAttempt | None = None
    """How the user's own kernel fared."""
    generator_failure: str | None = None
    search: Search | None = None
    cost: Cost = field(default_factory=Cost)
    notes: list[str] = field(default_factory=list)


def advance(record: Record) -> tuple[Step, ...] | Finished:
    """Returns the next steps, or the finished run. Raises the error that ended the run."""
    try:
        return _Workflow(record).run()
    except WaitingError as wait:
        return wait.steps


class _Workflow:
    def __init__(self, record: Record) -> None:
        self.record, self.order, self.asker = record, record.run, Asker(record)
        plan = self._ask(PLANNER, "0", PlanRequest(problem=self.order.problem, with_models=not self.order.airgap))
        self.done, self.inspection = Finished(plan), plan.inspection
        # A plan that an earlier release stored has None for `usd`, and gets the default cap.
        limits = plan.budget.model_dump(exclude_none=True) if plan.budget else None
        self.budget = SearchBudget(**limits | self.order.budget).for_one_run() if limits else None

    def run(self) -> Finished:
        done, known = self.done, Remembered()
        if self.order.recalls:
            known = self.asker.ask(MEMORY, RECALL, "recall.0", key_of(self.inspection))
            known = Remembered(lessons=known.lessons) if self.order.fresh else known
        from_user = self._given()
        from_memory = self._recalled(known)
        is_settled = not self.budget or (
            not from_user and known.settles(self.budget, done.plan.team) and bool(from_memory or not known.code)
        )
        if not (from_memory and is_settled and known.code_has_won):
            self._generate(known)
        if from_memory:
            self._weigh(from_memory, known)
        if from_user:
            self._weigh_given(from_user)
        if self.budget and is_settled:
            done.notes.append(
                "these models have searched this graph before; --fresh, or a larger budget, searches again"
            )
        elif self.budget and (why := self._why_unbeatable()):
            done.notes.append(f"no model was asked, since {why}")
        elif self.budget:
            self._search(self.budget, known)
        done.cost = Cost.of([*self.order.earlier_calls, *(use for uses in self.record.uses.values() for use in uses)])
        if unpriced := done.cost.unpriced_llms:
            done.notes.append(unpriced_note(unpriced))
        return done

    def _why_unbeatable(self) -> str | None:
        """Returns why no kernel could be shown to be better than the one in hand, where the hardware is absent."""
        kernel, absent = self.done.best or self.done.unverified, self.inspection.prepared.machine.emulates
        if not (kernel and absent) or (self.done.given and self.done.given.finding == "rejected"):
            return None
        if not (self.done.best and (scorecard := kernel.review.verdict.scorecard)):
            return f"without an {absent.name} nothing can show its kernel faster"
        return "the kernel's scorecard leaves too little to gain" if scorecard.is_unbeatable else None

    def _search(self, budget: SearchBudget, known: Remembered) -> None:
        done = self.done
        branches = [branch_of(done.given)] if done.given and done.given.finding != "undecided" else []
        searcher = Searcher(self.record, budget, self._situation(known), done.best, branches)
        search, winner = searcher.run()
        if not (done.unverified and done.unverified.given_as):
            done.unverified = searcher.unverified or done.unverified
        done.notes += searcher.notes
        if winner:
            done.best, done.remembered = winner, None
        elif done.best and not searcher.incumbent:
            done.best, done.remembered = None, None
            done.notes.append("the best kernel before the search was discarded, since it failed on fresh seeds")
        has_answer = done.best or any(attempt.is_correct for attempt in search.attempts)
        if searcher.unjudged and not has_answer and (done.plan.beyond_generator or done.generator_failure):
            # The only kernel that there may be was neither accepted nor rejected.
            error = UndecidedError(f"the time ran out before attempt {searcher.unjudged} was judged")
            search = search.model_copy(update={"failure": search.failure or Failure.of(error)})
        done.search = search

    def _ask(self, agent: Agent[Takes, Gives], key: str, request: Takes) -> Gives:
        try:
            return self.asker.ask(agent.name, agent.main, key, request)
        except WaitingError:
            if (budget_s := self.order.budget_s) and self.asker.spent_s > budget_s:
                raise NoKernelError(
                    f"the budget of {budget_s:g} s was spent before the {agent.name}'s turn; raise `budget_s`"
                ) from None
            raise

    def _given(self) -> Proven | None:
        if not (kernel := self.order.problem.start_from):
            return None
        review = self._ask(VERIFIER, "given.0", as_given(self.inspection, kernel.source, kernel.filename))
        self.done.given, proven = first_attempt(kernel, self.inspection, review)
        return proven

    def _weigh_given(self, from_user: Proven) -> None:
        """The user's kernel stays unless another is clearly better."""
        done, verdict = self.done, from_user.review.verdict
        if verdict.undecided:
            done.unverified = from_user
        if verdict.accepted and verdict.machine.emulates and not verdict.resources:
            done.notes.append(f"{from_user.given_as} launches nothing on the target, so it is only a starting point")
        if not from_user.is_of_use:
            return
        standing = compared(done.best, from_user) if done.best else "no faster"
        if standing != "faster":
            done.best, done.remembered = from_user, None
        if standing == "inconclusive":
            what, where = ("scorecard", "the hardware") if verdict.machine.emulates else ("timing", "a quiet machine")
            done.notes.append(
                f"the {what} did not decide between {from_user.given_as} and Fusewright's own kernel; "
                f"repeat the run on {where} to compare them"
            )

    def _recalled(self, known: Remembered) -> Proven | None:
        """Judges the remembered kernel again. An air-gapped run delivers nothing that an LLM wrote."""
        if self.order.airgap or not known.code:
            return None
        attempt = LlmAttempt(id="0.0", idea=0, move="recall", finding="bad reply", diagnosis="", code=known.code)
        self.done.recalled, proven = judged(self.asker, self.inspection, attempt)
        if proven and proven.is_of_use:
            return proven
        self.done.notes.append(
            f"the kernel remembered from run {known.code_run} was dropped: {self.done.recalled.diagnosis}"
        )
        return None

    def _weigh(self, from_memory: Proven, known: Remembered) -> None:
        """Chooses the remembered kernel or the generator's. If the timings do not decide, the old result stands."""
        done = self.done
        standing = compared(from_memory, done.best) if done.best else "faster"
        if standing == "faster" or (standing == "inconclusive" and known.code_has_won):
            done.best, done.remembered = from_memory, known.code_run
        if standing == "inconclusive":
            done.notes.append(
                f"the timing did not decide between the generator's kernel and the one from run {known.code_run}; "
                "repeat the run on a quiet machine to compare them"
            )

    def _generate(self, known: Remembered) -> None:
        done = self.done
        if not done.plan.worthwhile:
            return
        try:
            if known.schedule and self._try("recall.0", (known.schedule,)).is_of_use:
                done.remembered = known.schedule_run
                return
            for attempt in map(str, range(MOST_ATTEMPTS)):
                rejected = tuple(tried.schedule for tried, review in done.attempts if not review.verdict.accepted)
                wanted = DesignRequest(
                    partition=self.inspection.partition, machine=self.inspection.prepared.machine, rejected=rejected
                )
                verdict = self._try(attempt, self._ask(DESIGNER, attempt, wanted).schedules).review.verdict
                if verdict.accepted or verdict.undecided or (rejected and not done.attempts[-1][0].schedule.products):
                    return
        except NoKernelError as error:
            if not (self.budget or done.given) or self.asker.asked[-1] not in self.record.failures:
                raise
            done.generator_failure = str(error)

    def _try(self, key: str, schedules: tuple[Schedule, ...]) -> Proven:
        prepared, graph = self.inspection.prepared, self.inspection.graph
        candidate = self._ask(KERNEL_GEN, key, TuneJob(prepared=prepared, graph=graph, schedules=schedules))
        check = VerifyRequest(
            problem=prepared,
            source=candidate.source,
            other_batches=graph.other_batches(),
            allow_ops=candidate.partition.unsupported_ops,
            profile=bool(self.budget),
            strict=True,
        )
        proven = Proven(candidate.source, self._ask(VERIFIER, key, check))
        self.done.attempts.append((candidate, proven.review))
        self.done.best = proven if proven.is_of_use else None
        self.done.unverified = proven if proven.review.verdict.undecided else None
        return proven

    def _situation(self, known: Remembered) -> Situation:
        """Returns what the LLMs are told. With no kernel, the reference is timed, to show that the gates can decide."""
        done, (candidate, review) = self.done, self.done.attempts[-1] if self.done.attempts else (None, None)
        said = done.plan.reason
        if review:
            said = f"its kernel is {review.diagnosis}" if review.verdict.accepted else f"its kernel {review.diagnosis}"
        verdict = review and review.verdict
        if not (verdict and verdict.timing) and not self.inspection.prepared.machine.emulates:
            given = {"problem": self.inspection.prepared, "source": self.inspection.reference}
            check = VerifyRequest.model_validate(given | {"allow_ops": ("*",), "profile": True})
            verdict, candidate = self._ask(VERIFIER, "reference.0", check).verdict, None
        timing = verdict.timing if verdict else None
        times = [baseline.time_ms.median for baseline in timing.baselines.values()] if timing else []
        times += [best.kernel_ms.median] if done.best and (best := done.best.review.verdict.timing) else []
        history = []
        if done.recalled and done.recalled.quiet_timing:
            history.append(Tried(idea="the best kernel of an earlier run", results=(show_time(done.recalled.time_ms),)))
        return Situation(
            inspection=self.inspection,
            timing=timing,
            generated=candidate.excerpt if candidate else "",
            schedule=candidate.schedule if candidate else None,
            generator_said=done.generator_failure or said,
            profile=verdict.profile if verdict else "",
            breakdown=verdict.breakdown if verdict else None,
            resources=verdict.resources if verdict else (),
            best_ms=min(times, default=None),
            allow_ops=allowed_ops(self.inspection),
            lessons=known.lessons,
            history=tuple(history),
        )
