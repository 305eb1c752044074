"""Adds what a finished run found to memory, and to the store of kept kernels."""

from agent_runtime.contracts.search import Search
from agent_runtime.core.replies import clipped
from agent_runtime.errors import InputError
from agent_runtime.units import show_time
from agent_runtime.version import VERSION
from orchestrator.storage.kernel_store import Kept, KernelStore, id_of
from orchestrator.storage.recall import Memory, Remembered, key_of, recall
from orchestrator.storage.record import Run
from orchestrator.workflow.advance import Finished
from orchestrator.workflow.conclusion import Delivery
from orchestrator.workflow.judging import Proven

MOST_LESSONS = 12


def learn(memory: Memory, run: Run, finished: Finished) -> None:
    """An LLM's kernel gives way only to a faster one, or when it has failed."""
    if not run.recalls:
        return
    known = recall(memory, key := key_of(finished.plan.inspection))
    changes: dict[str, object] = {}
    if finished.attempts:
        candidate, review = finished.attempts[-1]
        schedule = candidate.schedule if Proven(candidate.source, review).is_of_use else None
        # On a busy machine the choice among schedules was partly luck, and a later run should make it again.
        if not (review.verdict.timing and review.verdict.timing.contention):
            first_run = known.schedule_run if schedule == known.schedule else run.id
            changes |= {"schedule": schedule, "schedule_run": first_run, "schedule_release": VERSION}
    if finished.recalled and not finished.recalled.is_correct:
        known = known.model_copy(update={"code": "", "code_ms": None, "searched": None})
    changes |= _code(known, run, finished)
    if search := finished.search:
        changes["lessons"] = tuple(dict.fromkeys([*known.lessons, *_lessons(search)]))[-MOST_LESSONS:]
        had_its_chance = search.ending == "planner stopped" or any(attempt.is_correct for attempt in search.attempts)
        if had_its_chance and not (search.failure or finished.given):
            changes |= {"searched": search.budget, "searched_by": finished.plan.team}
    if known.version == 1 and (learnt := known.model_copy(update=changes)) != Remembered():
        memory.write(key, learnt.model_dump_json())


def keep(finished: Finished, delivery: Delivery) -> Delivery:
    """Stores a kernel that an LLM has won, for the back end. Returns the delivery with a note that says so."""
    store, inspection = KernelStore(), finished.plan.inspection
    try:
        if finished.recalled and finished.recalled.finding == "rejected":
            stale = store.read(id_of(inspection))
            if isinstance(stale, Kept) and stale.receipt.kernel_sha256 == finished.recalled.kernel_sha256:
                store.remove([stale.id])
        if not (name := store.keep(inspection, delivery.kernel, delivery.receipt)):
            return delivery
        note = f"it is kept as {name}, which torch.compile and optimize_model use under the option allow_model_code"
    except (OSError, InputError) as error:  # The run itself has succeeded.
        note = f"it could not be kept in {store.folder} for torch.compile: {error}"
    return Delivery(delivery.kernel, delivery.receipt.model_copy(update={"notes": (*delivery.receipt.notes, note)}))


def _code(known: Remembered, run: Run, finished: Finished) -> dict[str, object]:
    """A kernel that may be the faster is remembered too, so that comparing it again costs nothing."""
    written, search = finished.best and finished.best.attempt, finished.search
    if written and written.move == "recall":
        return {"code_has_won": True}
    if written:
        time_ms = written.time_ms if written.quiet_timing else None
        if finished.recalled or known.code_ms is None or (time_ms is not None and time_ms <= known.code_ms):
            return {"code": written.code, "code_run": run.id, "code_ms": time_ms, "code_has_won": True}
    elif search and search.runner_up and not known.code:
        code = next(attempt.code for attempt in search.attempts if attempt.id == search.runner_up)
        return {"code": code, "code_run": run.id, "code_ms": None, "code_has_won": False}
    return {}


def _lessons(search: Search) -> list[str]:
    lessons = [
        a.lesson or clipped(f"A kernel {a.diagnosis}", 250) for a in search.attempts if a.gates and not a.is_correct
    ]
    for idea in search.ideas:
        if times := [a.time_ms for a in search.attempts if a.idea == idea.number and a.quiet_timing]:
            lessons.append(f"The idea '{idea.title}' reached {show_time(min(times))}.")
    return lessons
