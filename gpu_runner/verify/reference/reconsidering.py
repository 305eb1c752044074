"""Judges results that differ from a case's, by running the reference again with other valid choices."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from gpu_runner.problem.backward.step import is_gradient
from gpu_runner.verify.reference.choices import Choice, Decide
from gpu_runner.verify.reference.kinks import Shake
from gpu_runner.verify.reference.outcomes import Judgement, judged, returned_choices
from gpu_runner.verify.reference.subgradients import OpenKinks, judged_gradients
from gpu_runner.verify.reference.ties import Ties
from gpu_runner.verify.tolerance import Expected, compare, recentred


class Rerun(NamedTuple):
    """A float64 run with other choices. All is empty if the reference raised."""

    results: dict[str, Tensor]
    choices: list[Choice]
    behind: dict[str, int]


def reconsidered(
    expected: list[Expected],
    results: dict[str, Tensor],
    stress: bool,
    choices: Sequence[Sequence[Choice]],
    behind: dict[str, int],
    expect: Callable[..., Expected],
    rerun: Callable[[Decide, Shake | None], Rerun],
) -> Judgement:
    """`choices` are those of eager, of float64 and of the other runs that `expect` takes. `behind` has the number of
    each index output's choice."""
    outputs = [each for each in expected if each["name"] in results and not is_gradient(each["name"])]
    gradients = [each for each in expected if each["name"] in results and is_gradient(each["name"])]
    ties, found = Ties(choices, expect), Judgement(None, [])

    def outcome(decide: Decide) -> dict[str, Expected]:
        run = rerun(decide, None)
        return {each["name"]: _as_chosen(each, run) for each in outputs if run.results}

    def differ(group: list[Expected]) -> bool:
        return any(compare(results[each["name"]], each, stress).mismatch for each in group)

    if differ(outputs):
        found = judged(outputs, results, stress, ties, behind, outcome)
    if found.mismatch or not differ(gradients):
        return found
    kinks, given = OpenKinks(choices, expect, stress), returned_choices(outputs, results, behind)
    mismatch, unjudged = judged_gradients(
        gradients, results, stress, kinks, ties, given, lambda decide, shake: rerun(decide, shake).results
    )
    return Judgement(mismatch, found.unjudged + unjudged)


def _as_chosen(expected: Expected, run: Rerun) -> Expected:
    """Returns what is expected given this run's choices. Indices are ranked by the scores that those led to."""
    result, ranking, number = run.results[expected["name"]], expected["ranking"], run.behind.get(expected["name"])
    if not ranking or number is None:
        return recentred(expected, result)
    choice = run.choices[number]
    scores = recentred(ranking["scores"], choice.operands[0])
    return recentred(expected, choice.own.reshape(result.shape)) | {"ranking": ranking | {"scores": scores}}
