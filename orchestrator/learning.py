"""What a finished run adds to memory."""

from agent_runtime.contracts.search import Search
from agent_runtime.replies import clipped
from agent_runtime.units import show_time
from agent_runtime.version import VERSION
from orchestrator.judging import Proven
from orchestrator.recall import Memory, Remembered, key_of, recall
from orchestrator.record import Run
from orchestrator.workflow import Finished

MOST_LESSONS = 12


def learn(memory: Memory, run: Run, finished: Finished) -> None:
    """A model's kernel gives way only to a faster one, or when it has failed."""
    if not run.recalls:
        return
    known = recall(memory, key := key_of(finished.plan.inspection))
    changes: dict[str, object] = {}
    if finished.attempts:
        candidate, review = finished.attempts[-1]
        schedule = candidate.schedule if Proven(candidate.source, review).is_of_use else None
        changes |= {"schedule": schedule, "schedule_run": known.schedule_run if schedule == known.schedule else run.id}
        changes["schedule_release"] = VERSION
    if finished.recalled and not finished.recalled.is_correct:
        known = known.model_copy(update={"code": "", "code_ms": None, "searched": None})
    written = finished.best and finished.best.attempt
    if (
        written
        and written.move != "recall"
        and (finished.recalled or written.time_ms <= (known.code_ms or float("inf")))
    ):
        changes |= {"code": written.code, "code_run": run.id, "code_ms": written.timing and written.time_ms}
    if search := finished.search:
        changes["lessons"] = tuple(dict.fromkeys([*known.lessons, *_lessons(search)]))[-MOST_LESSONS:]
        had_its_chance = search.ending == "planner stopped" or any(attempt.is_correct for attempt in search.attempts)
        changes |= (
            {"searched": search.budget, "searched_by": finished.plan.team}
            if had_its_chance and not search.failure
            else {}
        )
    if known.version == 1 and (learnt := known.model_copy(update=changes)) != Remembered():
        memory.write(key, learnt.model_dump_json())


def _lessons(search: Search) -> list[str]:
    lessons = [
        a.lesson or clipped(f"A kernel {a.diagnosis}", 250) for a in search.attempts if a.gates and not a.is_correct
    ]
    for idea in search.ideas:
        if times := [attempt.time_ms for attempt in search.attempts if attempt.idea == idea.number and attempt.timing]:
            lessons.append(f"The idea '{idea.title}' reached {show_time(min(times))}.")
    return lessons
