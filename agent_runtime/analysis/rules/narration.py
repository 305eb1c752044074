"""Tells verdicts and comparisons in a few sentences. Nothing here can change a verdict."""

from collections.abc import Iterator

from agent_runtime.analysis.contracts import Case, Comparison, Narration
from agent_runtime.analysis.digest import Judged
from agent_runtime.analysis.knowledge import sheet
from agent_runtime.analysis.rules.wording import percent
from agent_runtime.contracts.verdict import Timing
from agent_runtime.units import counted, show_time

MOST_REMARKS = 12


def narrate_verdicts(case: Case) -> Narration:
    """Reports what the gates found, on what evidence, and what to do next. The worst verdict is the answer."""
    judged = case.run.judged
    if not judged:
        advice = "give a receipt, the output of `fusewright verify --json`, or a baseline to compare with"
        return Narration(verdict="undecided", summary=f"The input holds no verdict: {advice}.")
    worst = min(judged, key=lambda one: (one.accepted, bool(one.undecided)))
    return Narration(
        verdict="accepted" if worst.accepted else "undecided" if worst.undecided else "rejected",
        summary=f"{worst.subject}: {worst.summary}",
        story=tuple(f"{one.subject}: {line}" if len(judged) > 1 else line for one in judged for line in _story(one)),
    )


def with_comparison(told: Narration | None, comparison: Comparison) -> Narration:
    """Adds a comparison to the narration. A kernel that is wrong stays wrong, however fast it has become."""
    if told and told.verdict != "accepted":
        return told.model_copy(update={"comparison": comparison, "story": (*told.story, comparison.summary)})
    story = (told.summary, *told.story) if told else ()
    return Narration(verdict=comparison.verdict, summary=comparison.summary, story=story, comparison=comparison)


def _story(judged: Judged) -> Iterator[str]:
    known = sheet("verdicts")
    if passed := [gate.gate for gate in judged.gates if gate.passed]:
        yield f"It passed {counted(len(passed), 'gate')}: {', '.join(passed)}."
    for gate in judged.gates:
        if not gate.passed:
            yield f"It failed the {gate.gate} gate: {gate.detail}"
            if gate.gate in known["gates"] and not judged.undecided:
                yield known["gates"][gate.gate]
    if judged.gates or judged.evidence == "measured":
        yield f"The evidence is `{judged.evidence}`: {known['evidence'][judged.evidence]}"
    if judged.timing:
        yield from _timing(judged.timing)
    yield from judged.remarks[:MOST_REMARKS]
    if len(judged.remarks) > MOST_REMARKS:
        yield f"The file has {counted(len(judged.remarks) - MOST_REMARKS, 'more remark')}."


def _timing(timing: Timing) -> Iterator[str]:
    if timing.contention:
        yield f"The timing decided nothing, since {timing.contention}. Time it again on a quiet machine."
        return
    yield f"A call takes {show_time(timing.kernel_ms.median)}, over {counted(timing.rounds, 'round')}."
    for name, baseline in timing.baselines.items():
        claim = "faster" if timing.standing(name) == "faster" else "no speed-up is claimed"
        yield f"Against {name}, at {show_time(baseline.time_ms.median)}: {timing.claim(name)}, so {claim}."
    if (roof := timing.roofline) and roof.bytes_per_s and roof.operations_per_s and timing.kernel_ms.median:
        yield f"It reaches {percent(timing.roofline_share or 0)} of the roofline that was measured beside it."
