"""The LLMs' search, as a pure function of the run's record.

It goes in rounds. A round's attempts are chosen, and given their shares of the budget, before any of them starts, so
the same record always gives the same tree, in whatever order the results came.
"""

from dataclasses import dataclass, field, replace

from agent_runtime.builtin.designer import DESIGNER, SKETCH
from agent_runtime.builtin.kernel_gen import KERNEL_GEN, WRITE
from agent_runtime.builtin.planner import NEAR_THE_ROOFLINE, PLANNER, PROPOSE
from agent_runtime.builtin.verifier import DIAGNOSE, VERIFIER
from agent_runtime.contracts.conversation import Budget, SearchBudget
from agent_runtime.contracts.envelope import Failure
from agent_runtime.contracts.problem import sha256
from agent_runtime.contracts.search import Ending, LlmAttempt, Search
from agent_runtime.contracts.steps import Review
from agent_runtime.contracts.tasks import Answer, DiagnoseTask, ProposeTask, Situation, Sketch, SketchTask, WriteTask
from agent_runtime.contracts.verdict import Standing, Timing
from agent_runtime.errors import BudgetError, CancelledError, FusewrightError, ProviderError, RefusalError
from orchestrator.storage.record import Record
from orchestrator.workflow.comparing import compared
from orchestrator.workflow.ideas import PROMISE, REPAIRS, TOKENS_TO_GO_ON, Branch, Choice, Progress, choose
from orchestrator.workflow.judging import Proven, judged, verified, with_review
from orchestrator.workflow.steps import Asker, Step, WaitingError

MOST_PROPOSALS, MOST_FINALISTS = 3, 3
PAST_THE_ROOFLINE = 0.8
"""A kernel that takes under this share of the bound does less work than the reference, so the bound says nothing."""
_NO_TIME = Budget(seconds=0)
_JUDGED_ONCE = (
    "the time budget ran out before the best kernels were judged again side by side, so the choice rests on their "
    "first verdicts, and the winner's time may be a lucky one"
)


def _after(budget: Budget, *askers: Asker, also: tuple[str, ...] = ()) -> Budget:
    """Returns what is left after the askers' steps. They worked side by side, so only the slowest one's time counts."""
    uses = [use for asker in askers for use in asker.uses(*also)]
    return budget.less(uses, max(asker.spent_s for asker in askers))


@dataclass
class Searcher:
    record: Record
    budget: SearchBudget
    situation: Situation
    incumbent: Proven | None
    """The kernel to beat."""
    branches: list[Branch] = field(default_factory=list)
    proven: list[Proven] = field(default_factory=list)
    outlook: str = ""
    failure: Failure | None = None
    unjudged: str | None = None
    """An attempt whose gates were stopped because the time ran out."""
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        whole = Budget(tokens=self.budget.tokens, usd=self.budget.usd, seconds=self.budget.seconds)
        self._left = whole.less(self.record.run.earlier_calls)
        self._given_up = 0
        """The conversations at the workbench that ended with no new code, each of which counts as an attempt."""
        self._latest: list[Branch] = []
        """The ideas of the latest proposal."""
        self._rival: Timing | None = None
        self._runner_up: str | None = None
        self._width, self._proposals = 1 if self._is_untimed else self.budget.parallel, 0

    def run(self) -> tuple[Search, Proven | None]:
        """Returns the search's record, and its kernel if that beat the incumbent. Raises `WaitingError`."""
        while not (ending := self._turn()):
            pass
        winner = self._winner() or self._mended()
        search = Search(
            budget=self.budget,
            outlook=self.outlook,
            ending="failed" if self.failure else ending,
            failure=self.failure,
            ideas=tuple(branch.searched() for branch in self.branches),
            attempts=tuple(self._attempts),
            winner=winner.attempt.id if winner and winner.attempt else None,
            rival=self._rival,
            rival_scorecard=self.incumbent.review.verdict.scorecard if self.incumbent else None,
            runner_up=None if winner else self._runner_up,
        )
        return search, winner

    @property
    def unverified(self) -> Proven | None:
        """Returns the latest kernel whose values could not be checked."""
        return next((proven for proven in reversed(self.proven) if proven.review.verdict.undecided), None)

    @property
    def _attempts(self) -> list[LlmAttempt]:
        return [attempt for branch in self.branches for attempt in branch.attempts if attempt.move != "given"]

    def _turn(self) -> Ending | None:
        if self.failure:
            return "failed"
        if self.unjudged:
            return "budget spent"
        leader = self._best_scored() if self._is_untimed else None
        scorecard = leader.review.verdict.scorecard if leader else None
        if (leader and not scorecard and not self._is_mending) or (self.proven and self._is_beyond_checking):
            return "nothing to time"
        if scorecard and scorecard.is_unbeatable and not self._is_mending:
            return "little to gain"
        if (left := self.budget.attempts - len(self._attempts) - self._given_up) <= 0:
            return "attempts spent"
        best_ms = min([self.situation.best_ms or float("inf"), *(attempt.time_ms for attempt in self._attempts)])
        history = (*self.situation.history, *(branch.told() for branch in self.branches))
        now = self.situation.model_copy(
            update={"history": history, "best_ms": best_ms if best_ms < float("inf") else None, "scorecard": scorecard}
        )
        progress = Progress(
            scorecard.charge if scorecard else best_ms, self._has_won(leader), TOKENS_TO_GO_ON * self.budget.tokens
        )
        floor_ms = now.timing.floor_ms if now.timing else None
        is_tuned = any(attempt.tool_calls and attempt.is_correct for attempt in self._attempts)
        if is_tuned and floor_ms and PAST_THE_ROOFLINE < best_ms / floor_ms < NEAR_THE_ROOFLINE:
            return "little to gain"
        if choices := choose(self.branches, progress, min(self._width, left)):
            return self._round(choices, now)
        if progress.has_won and self.budget.tokens - self._left.tokens >= progress.tokens_to_go_on:
            return "little to gain"
        if progress.has_won and self._is_untimed:
            return "little to gain"  # After a win an idea needs an expected time, and here it can have none.
        if self._proposals and not any(branch.turns for branch in self._latest):
            return "little to gain"  # The planner's own estimates have ruled out all its ideas.
        return self._propose(now, progress) if self._proposals < MOST_PROPOSALS else "out of ideas"

    def _has_won(self, leader: Proven | None) -> bool:
        """Returns whether kernel-gen has tuned a kernel on its workbench that beats all there was before."""
        if self._is_untimed:
            return bool(leader and leader is not self.incumbent and leader.attempt and leader.attempt.tool_calls)
        to_beat_ms = PROMISE * (self.situation.best_ms or float("inf"))
        return any(a.tool_calls and a.is_correct and a.time_ms < to_beat_ms for a in self._attempts)

    def _best_scored(self) -> Proven | None:
        """With no hardware, each correct kernel in turn takes the lead if its scorecard is clearly better."""
        best = self.incumbent
        for proven in self.proven:
            if proven.is_of_use and (not best or compared(proven, best) != "no faster"):
                best = proven
        return best

    @property
    def _is_mending(self) -> bool:
        """Returns whether the user's kernel is wrong, and its repairs have neither succeeded nor run out."""
        own = next((branch for branch in self.branches if not branch.number and not branch.closed), None)
        return bool(own and len(own.attempts) <= REPAIRS and not any(attempt.is_correct for attempt in own.attempts))

    @property
    def _is_untimed(self) -> bool:
        return bool(self.situation.inspection.prepared.machine.emulates)

    @property
    def _is_beyond_checking(self) -> bool:
        absent = self.situation.inspection.prepared.machine.emulates
        return bool(absent and not absent.has_stand_in)

    def _propose(self, now: Situation, progress: Progress) -> Ending | None:
        self._proposals += 1
        asker, key = Asker(self.record), f"propose.{self._proposals}"
        correct = [attempt for branch in self.branches for attempt in branch.attempts if attempt.is_correct]
        task = ProposeTask(
            allowance=self._step_budget(self._left, asker, PLANNER.name, key),
            situation=now,
            earlier_ideas=tuple(branch.idea for branch in self.branches),
            best=next((attempt for attempt in correct if attempt.score == progress.best_score), None),
            bar_ms=progress.bar if self.branches and now.best_ms else None,  # The first idea is always tried.
        )
        try:
            proposal = asker.ask(PLANNER.name, PROPOSE, key, task)
        except FusewrightError as error:
            self._fail(error)
            return None
        self._left = _after(self._left, asker)
        self.outlook = self.outlook or proposal.outlook or proposal.fault or ""
        first = self.branches[-1].number + 1 if self.branches else 1
        self._latest = [Branch(number, idea) for number, idea in enumerate(proposal.ideas, first)]
        self.branches += self._latest
        if proposal.fault:
            return "budget spent" if proposal.out_of_budget else "bad reply"
        return None if proposal.ideas else "planner stopped"

    def _round(self, choices: list[Choice], now: Situation) -> Ending | None:
        askers, waiting, is_short = [Asker(self.record) for _ in choices], list[Step](), False
        for choice, asker in zip(choices, askers, strict=True):
            try:
                self._attempt(choice, now, asker, self._left.share(len(choices)))
            except WaitingError as wait:
                waiting += wait.steps
            except BudgetError:
                is_short = True
            except FusewrightError as error:
                self._fail(error)
            choice.branch.tokens += sum(use.usage.total_tokens for use in asker.uses())
        if waiting:
            raise WaitingError(*waiting)
        self._left = self._left.within(_NO_TIME) if self.unjudged else _after(self._left, *askers)
        self._width = 1 if is_short else self._width  # What is too little for each of several may do for one.
        return "budget spent" if is_short and len(choices) == 1 else None

    def _attempt(self, choice: Choice, now: Situation, asker: Asker, share: Budget) -> None:
        branch, parent = choice.branch, choice.parent
        branch.turns += 1
        name = f"{branch.number}.{branch.turns}"
        attempt = LlmAttempt(
            id=name,
            idea=branch.number,
            parent=parent.id if parent else None,
            move=choice.move,
            finding="bad reply",
            diagnosis="",
        )

        def failed(answer: Answer) -> bool:
            if answer.out_of_budget:
                raise BudgetError(answer.fault)
            if answer.fault:
                branch.attempts.append(attempt.model_copy(update={"diagnosis": answer.fault}))
            return bool(answer.fault)

        if branch.idea.needs_sketch and not branch.sketch:
            budget = self._step_budget(share, asker, DESIGNER.name, key := f"sketch.{name}")
            sketch = asker.ask(
                DESIGNER.name, SKETCH, key, SketchTask(allowance=budget, situation=now, idea=branch.idea)
            )
            if failed(sketch):
                return
            branch.sketch = sketch
        budget = self._step_budget(share, asker, KERNEL_GEN.name, key := f"write.{name}")
        task = WriteTask(
            allowance=budget,
            situation=now,
            idea=branch.idea,
            sketch=branch.sketch or Sketch(),
            move=choice.move,
            earlier=parent,
            tool_calls=self.budget.tool_calls,
        )
        written = asker.ask(KERNEL_GEN.name, WRITE, key, task)
        if failed(written):
            return
        branch.stopped = written.stopped or branch.stopped
        if written.stopped and not written.code:
            self._given_up += bool(written.tool_calls)
            branch.closed = True
            return
        if written.cut_short:
            self.notes.append(f"attempt {name} was cut short, and its best draft was judged: {written.cut_short}")
        attempt = attempt.model_copy(update={"code": written.code, "tool_calls": written.tool_calls})
        try:
            attempt, proven = judged(asker, now.inspection, attempt, _after(share, asker).seconds)
        except BudgetError as error:
            self.unjudged = name
            branch.attempts.append(
                attempt.model_copy(update={"finding": "undecided", "diagnosis": f"not judged: {error}"})
            )
            return
        branch.attempts.append(attempt)
        self.proven += [proven] if proven else []
        if attempt.gates and not proven:
            budget = self._step_budget(share, asker, VERIFIER.name, key := f"diagnose.{name}")
            try:
                told = asker.ask(
                    VERIFIER.name, DIAGNOSE, key, DiagnoseTask(allowance=budget, situation=now, attempt=attempt)
                )
            except RefusalError:  # A repair would put the same code to the provider again.
                raise
            except ProviderError:  # The gates' own diagnosis will do, and the receipt's costs show the failure.
                return
            branch.attempts[-1] = attempt.model_copy(update={"advice": told.advice, "lesson": told.lesson})

    def _step_budget(self, share: Budget, asker: Asker, agent: str, key: str) -> Budget:
        """Returns one step's budget. What an interrupted try at the same step has spent counts too."""
        left = _after(share, asker, also=(asker.step_id(agent, key),))
        step = f"{sha256(self.record.run.problem.source)[:6]}.{key}"
        return left.model_copy(update={"step": step})

    def _fail(self, error: FusewrightError) -> None:
        if isinstance(error, CancelledError):
            raise error
        self.failure = self.failure or Failure.of(error)

    def _winner(self) -> Proven | None:
        """The best of several is partly the luckiest, so it is judged again on fresh seeds, with the incumbent."""
        if self._is_untimed:  # It was not chosen for a time, so luck had no part.
            return self._winner_by_scorecard()
        useful = [proven for proven in self.proven if proven.is_of_use]
        for finalist in sorted(useful, key=lambda p: p.attempt.time_ms if p.attempt else 0)[:MOST_FINALISTS]:
            if self._standing(finalist) == "no faster":
                continue
            assert finalist.attempt
            try:
                review = self._again("final", finalist)
                if self.incumbent and review.verdict.accepted:
                    rival = self._again("rival", self.incumbent)
                    if rival.verdict.accepted:
                        self.incumbent, self._rival = replace(self.incumbent, review=rival), rival.verdict.timing
                    elif rival.verdict.failure:  # It is wrong on some seeds, so its speed counts for nothing.
                        self.incumbent = None
            except FusewrightError as error:
                self._fail(error)
                return None
            again = Proven(finalist.source, review, with_review(finalist.attempt, review))
            standing = self._standing(again) if again.is_of_use else "no faster"
            if standing == "faster":
                return again
            if standing == "inconclusive":
                self._runner_up = self._runner_up or finalist.attempt.id
                if review.verdict.timing and review.verdict.timing.contention:  # The next would fare no better.
                    return None
            if not review.verdict.accepted and again.attempt:
                attempts = next(branch.attempts for branch in self.branches if finalist.attempt in branch.attempts)
                attempts[attempts.index(finalist.attempt)] = again.attempt.model_copy(
                    update={"diagnosis": f"when judged again, {review.diagnosis}"}
                )
        return None

    def _winner_by_scorecard(self) -> Proven | None:
        best = self._best_scored()
        if not (best and best.attempt) or best is self.incumbent:
            return None
        if self.incumbent and self.incumbent.given_as and compared(best, self.incumbent) != "faster":
            self._runner_up = best.attempt.id
            return None
        return best

    def _mended(self) -> Proven | None:
        """Returns the user's kernel, mended, if the incumbent is no better. It is the one that they asked for."""
        own = next((branch.attempts for branch in self.branches if not branch.number), [])
        if not (own and self.incumbent) or own[0].is_correct:
            return None
        # An attempt that failed when it was judged again is no longer among the branch's.
        mended = (proven for proven in reversed(self.proven) if proven.is_of_use and proven.attempt in own)
        return next((proven for proven in mended if compared(self.incumbent, proven) == "no faster"), None)

    def _again(self, purpose: str, proven: Proven) -> Review:
        """Judges a kernel again. If there is no time left for that, the first verdict stands, and a note says so."""
        asker = Asker(self.record)
        try:
            review = verified(
                asker, self.situation.inspection, purpose, proven.source, self._left.seconds, proven.given_as
            )
        except BudgetError:
            self._left = self._left.within(_NO_TIME)
            self.notes += [] if _JUDGED_ONCE in self.notes else [_JUDGED_ONCE]
            return proven.review
        self._left = _after(self._left, asker)
        return review

    def _standing(self, proven: Proven) -> Standing:
        if not self.incumbent:
            return "faster"
        # A run moves to another kind of machine when the last of its own kind is lost.
        if proven.review.verdict.machine.kind != self.incumbent.review.verdict.machine.kind:
            return "inconclusive"
        return compared(proven, self.incumbent)
