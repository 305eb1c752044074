"""Turns a finished run into what the user is given: a kernel's text and its receipt."""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path

from agent_runtime.contracts.envelope import Envelope, Failure, now
from agent_runtime.contracts.messages import Optimized
from agent_runtime.contracts.own_files import top_names
from agent_runtime.contracts.problem import FROZEN, Problem, sha256
from agent_runtime.contracts.receipt import Attempt, Receipt
from agent_runtime.contracts.schedule import outcome_of
from agent_runtime.contracts.search import Search
from agent_runtime.contracts.verdict import Timing
from agent_runtime.core.findings import why_slow
from agent_runtime.errors import FusewrightError, NoKernelError, UndecidedError
from agent_runtime.units import counted, show_time
from agent_runtime.version import VERSION
from orchestrator.storage.record import Run
from orchestrator.workflow.advance import Finished
from orchestrator.workflow.given import fate_of

_HOW_IT_WAS_JUDGED = ("kernel_sha256", "machine", "evidence", "isolation", "seed")
_WHAT_WAS_FOUND = ("gates", "timing", "deterministic", "degenerate", "resources", "scorecard")


@dataclass(frozen=True)
class Delivery:
    kernel: str
    """This is empty if the search found no kernel."""
    receipt: Receipt

    @property
    def result(self) -> Optimized:
        return Optimized(
            run_id=self.receipt.run_id, outcome=self.receipt.outcome, kernel=self.kernel, receipt=self.receipt
        )

    @property
    def ending(self) -> tuple[str, str]:
        """Returns the run's state, and a sentence."""
        if not self.failure:
            return self.receipt.outcome, self.receipt.summary
        has_failed = self.receipt.failure or (self.receipt.search and self.receipt.search.failure)
        return "failed" if has_failed else "unverified", str(self.failure)

    @property
    def speedup(self) -> float | None:
        timing = self.receipt.timing
        return timing.credit(timing.best_baseline) if timing and timing.is_faster else None

    def as_reply(self, message: Envelope) -> Envelope:
        """After a failure it is never a `result`, though it carries the best kernel so far."""
        reply = message.reply("result", self.result)
        if not (failure := self.failure):
            return reply
        return reply.model_copy(
            update={"payload_type": "error", "payload": reply.payload | Failure.of(failure).model_dump()}
        )

    @property
    def failure(self) -> FusewrightError | None:
        """Returns why the run failed: it has no kernel, its search was cut short, or nothing could check the kernel."""
        receipt = self.receipt
        if receipt.failure:
            return receipt.failure.error()
        if not (failure := receipt.search and receipt.search.failure):
            cause = f"cannot be decided: the kernel is written, and its evidence is only `{receipt.evidence}`"
            return UndecidedError(cause) if receipt.outcome == "unverified" else None
        is_unchanged = receipt.outcome == "unchanged"
        kept = "the reference stands in for a kernel" if is_unchanged else "the best kernel so far is kept"
        return failure.model_copy(update={"message": f"the search failed ({failure.message}); {kept}"}).error()


def conclude(run: Run, finished: Finished, out: Path | None = None) -> Delivery:
    """A search that found no correct kernel still gets a receipt. With no search, that raises `NoKernelError`."""
    plan, search, best = finished.plan, finished.search, finished.best or finished.unverified
    prepared, reference = plan.inspection.prepared, plan.inspection.reference
    receipt = Receipt(
        fusewright=VERSION,
        run_id=run.id,
        created=now(),
        outcome="unchanged",
        summary="",
        problem=run.problem.filename,
        problem_sha256=run.problem.digest,
        imports=_hashes(run.problem.files),
        kernel_sha256=sha256(reference),
        sizes=prepared.sizes,
        input_shapes=prepared.input_shapes,
        serves=prepared.serves,
        eval=run.problem.eval,
        tf32=run.problem.tf32,
        freeze=run.problem.freeze,
        backward=run.problem.backward,
        dsl=prepared.dsl,
        framework=prepared.problem.framework,
        machine=finished.attempts[-1][1].verdict.machine if finished.attempts else prepared.machine,
        left_to_pytorch=plan.inspection.partition.delegated,
        notes=(*prepared.notes, *finished.notes, *_needs(run.problem.files)),
        attempts=tuple(
            Attempt(
                kernel_sha256=review.verdict.kernel_sha256,
                schedule=candidate.schedule,
                trials=candidate.trials,
                gates=review.verdict.gates,
                timing=review.verdict.timing,
                scorecard=review.verdict.scorecard,
            )
            for candidate, review in finished.attempts
        ),
        search=search,
        started_from=finished.given,
        cost=finished.cost,
        description=run.described.description if run.described else None,
    )
    fate = fate_of(finished.given, best, search, bool(plan.budget)) if finished.given else ""
    if not best:
        try:
            why = _why_unchanged(finished)
        except FusewrightError as error:
            failure = Failure(
                kind=type(error).__name__, message=f"{error}. {fate}".removesuffix(".") if fate else str(error)
            )
            if not search:
                raise failure.error() from None
            failed = {"outcome": "failed", "summary": failure.message, "failure": failure, "kernel_sha256": ""}
            return Delivery("", receipt.model_copy(update=failed | {"left_to_pytorch": ()}))
        generators, others = _why_discarded(finished)
        summary = " ".join(filter(None, [why, generators, fate, _fruitless(search) if search else "", others]))
        return Delivery(reference, receipt.model_copy(update={"summary": summary, "why_slow": generators or others}))
    verdict = best.review.verdict
    generated = None if best.attempt or best.given_as else finished.attempts[-1][0].partition
    delegated = generated.delegated if generated else verdict.left_to_pytorch
    told = [f"The kernel is {best.review.diagnosis}.", _origin(finished), fate, FROZEN if run.problem.freeze else ""]
    files = run.problem.files if generated else run.problem.files | run.problem.kernel_files
    notes = (*verdict.notes, *finished.notes, *_needs(files), *_unpromised(run, finished))
    proven = {field: getattr(verdict, field) for field in (*_HOW_IT_WAS_JUDGED, *_WHAT_WAS_FOUND)} | {
        "outcome": outcome_of(delegated) if verdict.accepted else "unverified",
        "summary": " ".join(filter(None, told)),
        "left_to_pytorch": delegated,
        "rewrites": generated.rewrites if generated else (),
        "imports": _hashes(files),
        "notes": (*notes, *_time_again(run, verdict.timing, out)),
        "author": "generator" if generated else "model" if best.attempt else "user",
        "remembered": finished.remembered,
    }
    return Delivery(best.source, receipt.model_copy(update=proven))


def _hashes(files: dict[str, str]) -> dict[str, str]:
    return {path: sha256(source) for path, source in files.items()}


def _needs(files: dict[str, str]) -> list[str]:
    return [f"kernel.py imports your own {top_names(files)}, which must be installed or on sys.path"] if files else []


def _time_again(run: Run, timing: Timing | None, out: Path | None) -> list[str]:
    """Says how to repeat an inconclusive timing. A stack does not know its caller's paths, so it gives bare names."""
    if not (timing and timing.is_inconclusive):
        return []
    if run.problem.live:
        return ["to time it again, repeat the call of `fusewright.optimize` on a quiet machine"]
    folder = out.absolute() if out and run.file else Path()
    named = run.named or [run.file or run.problem.filename]
    words = [*named, str(folder / "kernel.py"), "--receipt", str(folder / "receipt.json")]
    if run.problem.timeout_s != Problem.model_fields["timeout_s"].default:
        words += ["--timeout", f"{run.problem.timeout_s:g}"]
    command = os.fsencode(shlex.join(words)).decode(errors="replace")
    return [f"to time it again on a quiet machine: fusewright verify {command}"]


def _unpromised(run: Run, finished: Finished) -> list[str]:
    """Warns of a kernel from a resumed run of release 0.1.0, which froze the weights unasked."""
    best = finished.best
    if run.problem.freeze or not best or best.attempt or best.given_as or not finished.attempts[-1][0].schedule.holds:
        return []
    return ["an earlier release made this kernel, and it may miss an edit of its weights; run `optimize` again"]


def _why_unchanged(finished: Finished) -> str:
    plan, search = finished.plan, finished.search
    review = finished.attempts[-1][1] if finished.attempts else None
    if review and review.verdict.accepted:
        return f"The generated kernel was {review.diagnosis}. It was discarded."
    if not (plan.worthwhile or plan.beyond_generator):
        return f"No kernel is worth writing: {plan.reason}."
    cause = finished.generator_failure or (
        f"every attempt was rejected; the last {review.diagnosis}" if review else plan.reason
    )
    is_answered = search and (
        (search.ending == "planner stopped" and not search.attempts) or any(a.is_correct for a in search.attempts)
    )
    if is_answered or (plan.budget and not search) or (finished.given and finished.given.is_correct):
        return f"The generator has no kernel: {cause}."
    if not search:
        raise NoKernelError(cause)
    told = f"{cause}. {_fruitless(search)} It took {finished.cost}"
    if search.failure:
        message = f"the search failed ({search.failure.message}), and {told}"
        raise Failure(kind=search.failure.kind, message=message).error()
    raise NoKernelError(told)


def _why_discarded(finished: Finished) -> tuple[str, str]:
    """Says why the generator's kernel was slow, and why the fastest of the user's and the LLMs' was."""
    generators = others = ""
    review = finished.attempts[-1][1] if finished.attempts else None
    if review and review.finding == "no faster" and review.verdict.timing:
        generators = f"{why_slow(review.verdict.timing, review.verdict.breakdown)}."
    written = [*filter(None, [finished.given]), *(finished.search.attempts if finished.search else ())]
    if slow := [(each.timing, each.id) for each in written if each.finding == "no faster" and each.timing]:
        timing, name = min(slow, key=lambda pair: pair[0].kernel_ms.median)
        others = f"Attempt {name} was discarded. {why_slow(timing)}."
    return generators, others


def _fruitless(search: Search) -> str:
    if not search.attempts:
        return f"Models wrote nothing ({search.ending}). {search.outlook}".rstrip()
    correct = sum(attempt.is_correct for attempt in search.attempts)
    told = f"Models made {counted(len(search.attempts), 'attempt')} ({search.ending})"
    if search.runner_up and search.rival_scorecard:
        return (
            f"{told}: {correct} correct. Attempt {search.runner_up} has a better scorecard, which cannot show that it "
            "is faster than yours. Its code is in the receipt; repeat the run on the hardware to compare them."
        )
    if search.runner_up:
        return (
            f"{told}: {correct} correct, and the timing did not decide whether attempt {search.runner_up} is faster. "
            "Its code is in the receipt; repeat the run on a quiet machine to compare them."
        )
    if any(attempt.is_correct and attempt.scorecard for attempt in search.attempts):
        return f"{told}: {correct} correct, none with a clearly better scorecard."
    if correct:
        return f"{told}: {correct} correct, none clearly faster."
    return f"{told}, none correct; the last: {search.attempts[-1].diagnosis.rstrip('.')}."


def _origin(finished: Finished) -> str:
    search = finished.search
    told = [f"It was remembered from run {finished.remembered}, and verified again."] if finished.remembered else []
    rival = "the best before it" if finished.recalled or finished.given else "the generator's"
    scorecard = finished.best.review.verdict.scorecard if finished.best else None
    if search and search.winner and scorecard and search.rival_scorecard:
        how = (
            "it was chosen by its scorecard" if scorecard.beats(search.rival_scorecard) else "its scorecard is as good"
        )
        told.append(
            f"A model wrote it, and {how}, which is a count and no time: {scorecard}. "
            f"For {rival} that was {search.rival_scorecard}."
        )
    elif search and search.winner and finished.best and (own := finished.best.review.verdict.timing):
        other = search.rival
        versus = f", and {rival} {show_time(other.kernel_ms.median)}" if other and not other.contention else ""
        takes = "" if own.contention else f"; it takes {show_time(own.kernel_ms.median)}{versus}"
        told.append(f"A model wrote it{takes}.")
    elif search and not search.winner and finished.best:
        told.append(_fruitless(search))
    return " ".join(told)
