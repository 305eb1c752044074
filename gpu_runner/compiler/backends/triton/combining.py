"""Launches independent nests as one kernel, if they are small or are all updates in place.

Each nest becomes a device function, and gets its own range of the grid.
"""

from collections.abc import Iterator, Sequence

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler.backends.scopes import indented
from gpu_runner.compiler.backends.triton.launching import arguments, call, parameters
from gpu_runner.compiler.backends.triton.loops import TritonNest
from gpu_runner.compiler.ir.nest import Nest
from gpu_runner.compiler.ir.regions import region_of

LAUNCH_BYTES = 4 << 20
"""A large GPU moves about this much in the time that it takes to start a kernel."""
MOST_COMBINED = 8
MOST_ARGUMENTS = 448
"""A launch can pass 4 kB."""


def launch_groups(run: Sequence[Nest], schedule: Schedule) -> Iterator[list[Nest]]:
    """Cuts consecutive nests into groups that can each be one launch."""

    def is_small(nest: Nest) -> bool:
        region = region_of(nest, schedule.resident)
        return not nest.template and region.bytes_read + region.bytes_written <= LAUNCH_BYTES

    def fit_together(nests: Sequence[Nest]) -> bool:
        if all(map(_is_update, nests)):
            return len(arguments(nests)) <= MOST_ARGUMENTS
        return len(nests) <= MOST_COMBINED and all(map(is_small, nests))

    group: list[Nest] = []
    for nest in run:
        if group and not (all(_are_apart(other, nest) for other in group) and fit_together([*group, nest])):
            yield group
            group = []
        group.append(nest)
    if group:
        yield group


def _is_update(nest: Nest) -> bool:
    """An optimizer's step has one such nest for each parameter. They want the same tile, whatever their sizes."""
    return not nest.template and nest.is_pointwise and all(store.over for store in nest.stores)


def _are_apart(a: Nest, b: Nest) -> bool:
    """Compares names, since a scatter's memory is one buffer before it and another after."""
    return not any(
        written.name == used.name for x, y in ((a, b), (b, a)) for written in x.writes for used in (*y.reads, *y.writes)
    )


class CombinedNests:
    def __init__(self, nests: Sequence[Nest], schedule: Schedule, name: str) -> None:
        untuned = schedule.model_copy(update={"autotune": False})
        self.parts = [TritonNest(nest, untuned, f"{name}_part{k}") for k, nest in enumerate(nests)]
        self.name, self.nests = name, [part.nest for part in self.parts]

    def function(self) -> str:
        body = ['"""Runs independent nests side by side."""', "program = tl.program_id(0).to(INDEX)"]
        for k, part in enumerate(self.parts):
            before = " + ".join(earlier.programs() for earlier in self.parts[:k])
            bound = " + ".join(filter(None, [before, part.programs()]))
            body.append("else:" if part is self.parts[-1] else f"{'elif' if k else 'if'} program < {bound}:")
            given = [f"program - ({before})" if before else "program", *arguments([part.nest]), "INDEX"]
            body += indented([f"{part.name}({', '.join(given)})"])
        head = ["@triton.jit", f"def {self.name}({', '.join(parameters(self.nests))}, INDEX: tl.constexpr):"]
        return "\n\n\n".join([*(part.device_function() for part in self.parts), "\n".join(head + indented(body))])

    def launch(self) -> str:
        options = [f"num_warps={max(part.tiling.warps for part in self.parts)}", "enable_fp_fusion=False"]
        programs = " + ".join(part.programs() for part in self.parts)
        return call(self.name, self.nests[0], [programs], options, tuned=False, others=self.nests[1:])
