"""Finds a problem's dimensions: the numbers in its text that set a size, grouped by which must change together."""

import ast
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpu_runner.problem.sizing import Footprint, Knob, knobs
from gpu_runner.problem.source import Edit, apply_edits

LARGEST_STRUCTURAL = 256
"""A last axis up to this long, such as a head size or a number of experts, shapes a kernel's tiles."""
MOST_KNOBS, MOST_APART = 48, 4
_MAKES_INDICES = re.compile(r"randint(_like)?|randrange|random_|randperm|integers|arange|tensor|full|fill_")


def smaller(size: int) -> int:
    """Returns about half the size with the same low bits, so that a power-of-two block leaves the same tail, if any."""
    quarter = 1 << size.bit_length() - 2
    kept = quarter + size % quarter
    return size // 2 if kept == quarter and size > 3 else max(kept, size % 2 + 1)


class Place(NamedTuple):
    tensor: int
    """A position among the inputs, followed by the parameters and buffers."""
    axis: int


@dataclass(frozen=True)
class Dimension:
    size: int
    knobs: tuple[Knob, ...]
    """Each is a multiple of `size`, as 32 query heads are of 8 key heads, or lies within a few of it."""
    places: tuple[Place, ...] = ()
    """The axes whose length it changes."""
    is_batch: bool = False
    is_innermost: bool = False
    counts_rows: bool = False
    """Whether it only says how many rows there are, in a problem that reduces along another axis."""

    def value_of(self, knob: Knob, size: int) -> int:
        times, plus = divmod(knob.value, self.size)
        return times * size + plus

    def edits(self, size: int) -> list[Edit]:
        return [(knob.node, str(self.value_of(knob, size))) for knob in self.knobs]


class Dimensions:
    """A problem's dimensions, the batch first. Sizes with a hint are left out, since the hint says how they vary."""

    def __init__(self, source: str, measure: Callable[[str], Footprint], hinted: Collection[str]) -> None:
        self.source, self.measure, self.own = source, measure, measure(source)
        self._tree = ast.parse(source)
        self._bounds: list[Knob] = []
        self.builds_from_globals = False
        """Whether the constructor takes a weight's size from a global, and not from its arguments."""
        sizing, settings = self._sorted([k for k in knobs(self._tree) if k.value > 1 and k.label not in hinted])
        batch = self._batch(sizing)
        self.found = [batch] if batch else []
        groups = _by_value([knob for knob in sizing if not (batch and knob in batch.knobs)])
        while groups:
            first, *groups = groups
            if dimension := self._dimension(first, groups, _by_value(settings)):
                self.found.append(dimension)
                groups = [group for group in groups if group[0] not in dimension.knobs]
                settings = [knob for knob in settings if knob not in dimension.knobs]

    def at(self, sizes: Mapping[Dimension, int]) -> str:
        """Returns the problem's text at these sizes. A bound on indices shrinks with the next size above it."""
        changed = {dimension: size for dimension, size in sizes.items() if size != dimension.size}
        edits = [edit for dimension, size in changed.items() for edit in dimension.edits(size)]
        lengths = {knob.value: d.value_of(knob, size) for d, size in changed.items() for knob in d.knobs}
        for bound in self._bounds:
            if above := min((length for length in lengths if length >= bound.value), default=0):
                edits.append((bound.node, str(max(bound.value * lengths[above] // above, 1))))
        return apply_edits(self.source, edits)

    def constants(self, sizes: Mapping[Dimension, int]) -> dict[str, str]:
        """Returns the globals that a kernel's file must be given, for it to build its weights at these sizes."""
        changed = [(d, knob) for d, size in sizes.items() if size != d.size for knob in d.knobs]
        named = {knob.label: str(d.value_of(knob, sizes[d])) for d, knob in changed if knob.label.isidentifier()}
        return named if self.builds_from_globals else {}

    def _sorted(self, candidates: list[Knob]) -> tuple[list[Knob], list[Knob]]:
        """Returns the numbers that change a shape, and those that change only an argument that is no tensor."""
        sizing, settings = [], []
        for knob in sorted(candidates, key=lambda knob: -knob.value)[:MOST_KNOBS]:
            found = self._with({knob: 2 * knob.value})
            if list(map(len, found.shapes + found.state_shapes)) != list(map(len, self._shapes)):
                continue
            if found.state_shapes != self.own.state_shapes and found.init_args == self.own.init_args:
                if not knob.label.isidentifier():
                    continue  # The kernel's file has its own copy of this number, which could not be made to follow.
                self.builds_from_globals = True
            if found.shapes + found.state_shapes != self._shapes:
                sizing.append(knob)
            elif (found.init_args, found.scalars) != (self.own.init_args, self.own.scalars):
                settings.append(knob)
            elif _bounds_indices(knob, self._tree):
                self._bounds.append(knob)
        return sorted(sizing, key=lambda knob: (knob.node.lineno, knob.node.col_offset)), settings

    def _batch(self, sizing: list[Knob]) -> Dimension | None:
        """Finds the numbers that set the inputs' leading size and nothing else."""
        batch = next((shape[0] for shape in self.own.shapes if shape), 0)

        def is_leading(knob: Knob) -> bool:
            found = self._with({knob: 2 * knob.value})
            is_only_rows = [shape[1:] for shape in found.shapes] == [shape[1:] for shape in self.own.shapes]
            return is_only_rows and (found.init_args, found.scalars) == (self.own.init_args, self.own.scalars)

        leading = [knob for knob in sizing if knob.value == batch and is_leading(knob)]
        trials = (self._tried(leading[:count], is_batch=True) for count in range(len(leading), 0, -1))
        return next(filter(None, trials), None)

    def _dimension(self, first: list[Knob], others: list[list[Knob]], settings: list[list[Knob]]) -> Dimension | None:
        """Returns `first` with the fewest other numbers that let it shrink and leave the problem's structure alone."""
        value = first[0].value
        heads = [group for group in others if self._share_an_axis(first, group)]
        related = [g for g in (*others, *settings) if g not in heads and _are_related(value, g[0].value)]
        extras = [(), *itertools.combinations(related, 1), *itertools.combinations(related, 2), tuple(related)]
        fallback = None
        for extra in extras[:MOST_KNOBS]:
            if found := self._tried([*first, *itertools.chain(*heads, *extra)]):
                if self._keeps_structure(found):
                    return found
                fallback = fallback or found
        if fallback or len(first) == 1:
            return fallback
        return next(filter(None, (self._tried([knob]) for knob in first)), None)

    def _share_an_axis(self, first: list[Knob], second: list[Knob]) -> bool:
        """Whether two small sizes are heads and groups of them: one divides the other, on the same axis of inputs."""
        values = first[0].value, second[0].value
        if max(values) > LARGEST_STRUCTURAL or max(values) % min(values):
            return False
        axes = [
            {
                (len(self._shapes[k]), axis)
                for k, axis in self._places(self._with({n: 2 * n.value for n in group}))
                if k < len(self.own.shapes) and axis < len(self._shapes[k]) - 1
            }
            for group in (first, second)
        ]
        return bool(axes[0] & axes[1])

    def _tried(self, group: Sequence[Knob], is_batch: bool = False) -> Dimension | None:
        values = [knob.value for knob in group]
        size = min(values) if max(values) - min(values) <= MOST_APART < min(values) // 2 else math.gcd(*values)
        if size < 2 or not (found := self._shrunk(Dimension(size, tuple(group)))):
            return None
        places = self._places(found)
        is_innermost = any(self._shapes[k][axis] == size and 0 < axis == len(self._shapes[k]) - 1 for k, axis in places)
        largest = max(range(len(self._shapes)), key=lambda k: math.prod(self._shapes[k]), default=0)
        is_width = any(k == largest and axis == len(self._shapes[k]) - 1 for k, axis in places)
        counts_rows = bool(found.loops) and found.loops == self.own.loops and not (is_width or found.multiply_adds)
        return Dimension(size, tuple(group), places, is_batch, is_innermost, counts_rows)

    def _shrunk(self, dimension: Dimension) -> Footprint | None:
        for size in dict.fromkeys((smaller(dimension.size) if dimension.size > 3 else 1, dimension.size // 2)):
            found = self.measure(apply_edits(self.source, dimension.edits(size)))
            if found.complete >= self.own.complete and 0 < found.size_bytes < self.own.size_bytes:
                return found
        return None

    def _keeps_structure(self, dimension: Dimension) -> bool:
        """Whether the operators, their float constants and small widths such as `hidden // heads` stay as they are."""
        found, own = self._shrunk(dimension), {knob.value for knob in dimension.knobs}
        if not found or found.operators != self.own.operators:
            return False
        pairs = zip(self.own.widths, found.widths, strict=False)
        return all(old == new or old > LARGEST_STRUCTURAL or old in own for old, new in pairs)

    @property
    def _shapes(self) -> list[list[int]]:
        return self.own.shapes + self.own.state_shapes

    def _places(self, found: Footprint) -> tuple[Place, ...]:
        pairs = enumerate(zip(self._shapes, found.shapes + found.state_shapes, strict=False))
        return tuple(
            Place(k, axis) for k, (old, new) in pairs for axis, n in enumerate(old) if [n] != new[axis : axis + 1]
        )

    def _with(self, values: Mapping[Knob, int]) -> Footprint:
        return self.measure(apply_edits(self.source, [(knob.node, str(value)) for knob, value in values.items()]))


def _by_value(numbers: list[Knob]) -> list[list[Knob]]:
    """Groups equal numbers, which usually have to stay equal, the largest first."""
    groups: defaultdict[int, list[Knob]] = defaultdict(list)
    for knob in numbers:
        groups[knob.value].append(knob)
    return [groups[value] for value in sorted(groups, reverse=True)]


def _are_related(a: int, b: int) -> bool:
    return not max(a, b) % min(a, b) or abs(a - b) <= MOST_APART or 8 * math.gcd(a, b) >= min(a, b)


def _bounds_indices(knob: Knob, tree: ast.Module) -> bool:
    """Whether the number goes into a call that makes indices, as in `randint(0, 50257, ...)`, and not to the model."""
    name = knob.label.partition("[")[0]

    def mentions(node: ast.AST) -> bool:
        return any(part is knob.node or getattr(part, "id", None) == name for part in ast.walk(node))

    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute))
    is_bound = any(_MAKES_INDICES.fullmatch(getattr(call.func, "attr", "")) and mentions(call) for call in calls)
    return is_bound and not any(isinstance(node, ast.ClassDef) and mentions(node) for node in tree.body)
