"""Groups the marked places of a call into the sizes that vary independently."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from agent_runtime.contracts.graph import Symbol
from agent_runtime.errors import InputError
from gpu_runner.compiler.frontend.examples.marks import Mark, Marks, Place
from gpu_runner.compiler.ir.names import Names

Numbers = Mapping[Place, int]
MOST_TRIED = 128
"""So many sets of places are tried for one that can change together."""


class Variable(NamedTuple):
    """A size that varies, and the places that follow it."""

    label: str
    symbol_name: str
    marks: dict[Place, Mark]
    least: int
    most: int | None

    @classmethod
    def of(cls, marks: dict[Place, Mark], names: Names) -> "Variable":
        place, first = next(iter(marks.items()))
        # No axis may be empty, and an integer may be 0.
        floors = (-((mark.start - (at.axis is not None)) // mark.slope) for at, mark in marks.items())
        least = max(0, *floors, *(mark.least for mark in marks.values()))
        most = min((mark.most for mark in marks.values() if mark.most is not None), default=None)
        stem = first.name or (place.path if place.axis is None else f"{place.path}_dim{place.axis}")
        suffix = "_plus_1" if not least else "_size" if first.name or place.axis is None else ""
        return cls(first.name or str(place), names.new(stem + suffix), marks, least, most)

    @property
    def offset(self) -> int:
        """What its symbol adds to it, since no symbol is below 1."""
        return 0 if self.least else 1

    def symbol(self, size: int) -> Symbol:
        most = None if self.most is None else self.most + self.offset
        example, least = size + self.offset, self.least + self.offset
        return Symbol(name=self.symbol_name, example=example, least=least, most=most, hinted=True)

    def admits(self, size: int) -> bool:
        return self.least <= size and (self.most is None or size <= self.most)

    def numbers_at(self, size: int) -> dict[Place, int]:
        return {place: mark.slope * size + mark.start for place, mark in self.marks.items()}

    def size_in(self, numbers: Numbers) -> int:
        """Reads the size from an example. Raises `InputError` if the example contradicts the marks."""
        place, mark = next(iter(self.marks.items()))
        size = (numbers[place] - mark.start) // mark.slope
        if any(numbers[at] != number for at, number in self.numbers_at(size).items()):
            found = " and ".join(f"{at} is {numbers[at]}" for at in self.marks)
            raise InputError(f"no one value of `{self.label}` fits an example, in which {found}")
        if not self.admits(size):
            limits = f"from {self.least} {'up' if self.most is None else f'to {self.most}'}"
            raise InputError(f"`{self.label}` can vary {limits}, and an example has {size}")
        return size


def variables_of(
    marks: Marks, examples: Sequence[Numbers], names: Names, runs_at: Callable[[Numbers], bool]
) -> list[Variable]:
    """`examples` are calls of one form, and `runs_at` tries the first with other numbers.

    Places that share a named `Dim` are one size. Any other mark says nothing of which places go together, so each gets
    the fewest companions with which the reference still runs.
    """
    own, named = examples[0], dict[str, dict[Place, Mark]]()
    marked = {place: mark for place in own if (mark := marks.get(place))}
    for place, mark in marked.items():
        if mark.name:
            named.setdefault(mark.name, {})[place] = mark
    groups = list(named.values())
    taken = {place for group in groups for place in group}
    for place, mark in marked.items():
        if place in taken:
            continue
        alike = [at for at in own if at != place and all(each[at] == each[place] for each in examples)]
        # An unmarked axis may follow a marked one. A named size may too, and the place then joins it.
        followers = [at for at in alike if at not in marks and at.axis is not None]
        companions = [*(at for at in alike if at in marked and at not in taken), *followers]
        joined = [g for g in groups if all(at in alike and m.slope == 1 and not m.start for at, m in g.items())]
        for chosen, group in itertools.islice(_choices(companions, joined), MOST_TRIED):
            steps = (step for step in (1, -1, 8, -8, own[place]) if step and own[place] + step > 1)
            if any(runs_at(dict.fromkeys([place, *chosen, *group], own[place] + step)) for step in steps):
                groups += [] if group else [group]
                group |= {at: marked.get(at, Mark(False)) for at in (place, *chosen)}
                taken |= set(group)
                break
        else:
            if mark.is_required:
                raise InputError(
                    f"{place} is marked as varying, and the reference fails at the other values that were tried. "
                    "Give the sizes that change with it the same torch.export.Dim, or a multiple of it"
                )
    return [Variable.of(group, names) for group in groups]


def _choices(
    companions: Sequence[Place], groups: Sequence[dict[Place, Mark]]
) -> Iterator[tuple[Sequence[Place], dict[Place, Mark]]]:
    """Yields the companions to try, the fewest first, each time with a new group and with each existing one."""
    for count in range(len(companions) + 1):
        for chosen in itertools.combinations(companions, count):
            yield from ((chosen, group) for group in ({}, *groups))
