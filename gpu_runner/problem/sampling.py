"""Chooses the other sizes at which a problem is exported and its kernel is checked."""

from typing import NamedTuple

from agent_runtime.contracts.problem import Problem
from agent_runtime.units import show_bytes
from gpu_runner.problem import sizing
from gpu_runner.problem.hints import Family, Sizes, sizes_text, with_listed_case

LARGEST_SAMPLE_BYTES = 600_000_000
"""No sample is larger than this or the problem itself, which bounds the time that a check takes."""


class Sampled(NamedTuple):
    sizes: list[Sizes]
    cases: list[int]
    """The positions of the chosen cases in `get_inputs_dyn_list()`."""
    notes: list[str]


def sample(problem: Problem, cases: int, seed: int, most_bytes: int, free_bytes: int, folder: str) -> Sampled:
    """Chooses sizes and cases. A size that is too large gives way to the nearest that is not, and a note says so."""

    def footprint(source: str) -> sizing.Footprint:
        return sizing.measure(problem.model_copy(update={"source": source}), folder)

    def fits(source: str) -> bool:
        return (found := footprint(source)).size_bytes <= most_bytes and found.needed_bytes <= free_bytes

    most_bytes = max(most_bytes, footprint(problem.source).size_bytes)
    family, found = Family.of(problem.source, problem.filename), Sampled([], [], [])
    why = f"is too large to check here (the limit is {show_bytes(most_bytes)} of tensors, or the free memory)"
    for wanted in family.samples(seed):
        sizes: Sizes | None = wanted
        while sizes and not fits(family.at(sizes)):
            sizes = family.halved(sizes)
        if sizes and sizes not in found.sizes:
            found.sizes.append(sizes)
        if sizes != wanted:
            found.notes.append(f"{sizes_text(wanted)} {why}" + (f", so {sizes_text(sizes)} stood in" if sizes else ""))
    for case in range(cases):
        if fits(with_listed_case(problem.source, case)):
            found.cases.append(case)
        else:
            found.notes.append(f"listed case {case + 1} {why}")
    return found
