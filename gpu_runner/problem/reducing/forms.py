"""Chooses the sizes to emulate: a small form for every input set, and longer ones for a few calls."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from agent_runtime.contracts.problem import Problem
from gpu_runner.problem import hints, sizing
from gpu_runner.problem.hollow import LARGEST_EMULATED_BYTES
from gpu_runner.problem.reducing.dimensions import LARGEST_STRUCTURAL, Dimension, Dimensions, smaller

QUICK_BYTES, SLOW_BYTES = 1_500_000, 6_000_000
"""A form is reduced to the first size. Above the second, it is too slow to emulate on every input set."""
ENOUGH_ROWS = 8
WORTHWHILE = 0.9
"""A size is reduced first if that shrinks the problem to this share. Otherwise it would mostly just check less."""
Sizes = dict[Dimension, int]


class Form(NamedTuple):
    source: str
    size_bytes: int
    shapes: list[list[int]]
    most_elements: int
    multiply_adds: int
    weights: list[list[int]]
    """The shapes of the parameters and buffers that differ from the problem's own."""
    sizes: list[int]
    """The size of each of the problem's dimensions."""
    constants: dict[str, str]
    """The globals that set its weights' sizes, if the constructor's arguments do not."""

    def growth(self, base: "Form") -> float:
        """Returns the factor by which a call does more work than at `base`."""
        return max(self.size_bytes / base.size_bytes, self.multiply_adds / max(base.multiply_adds, 1))


class Step(NamedTuple):
    """A form in which one dimension is longer than in the form that it was made from."""

    form: Form
    growth: float
    """The most by which a call's work has grown."""
    passes: int
    """The constant in the model's code, such as a window, that this is the first step to pass; or 0."""


class Reducer:
    def __init__(self, problem: Problem, folder: str) -> None:
        self.problem = problem
        self.measure = functools.cache(lambda text: sizing.measure(problem.model_copy(update={"source": text}), folder))
        self.own: sizing.Footprint = self.measure(problem.source)

    @functools.cached_property
    def dimensions(self) -> Dimensions:
        return Dimensions(self.problem.source, self.measure, self._family.own)

    def forms(self) -> list[Form]:
        """Returns forms of the problem, each more like it than the one before, and the problem itself last. Reducing
        only the batch keeps every code path of a row, so other sizes are reduced only if that is not enough."""
        if self.own.size_bytes <= QUICK_BYTES:
            own = self.own
            return [
                Form(self.problem.source, own.size_bytes, own.shapes, own.most_elements, own.multiply_adds, [], [], {})
            ]
        chosen = [self._with_fewer_rows(QUICK_BYTES)]
        if self._rows_are_too_long:
            chosen.insert(0, self.reduced())
            if self._size_bytes(chosen[0]) > 2 * QUICK_BYTES:
                chosen.insert(0, self.reduced(keep_structure=False))
        if self.own.size_bytes > LARGEST_EMULATED_BYTES:  # For a kernel that counts on whole blocks.
            chosen += [self.reduced(most_bytes=LARGEST_EMULATED_BYTES // 4)] if self._rows_are_too_long else []
            chosen.append(self._with_fewer_rows(LARGEST_EMULATED_BYTES // 4))
        forms = {form.source: form for form in map(self._form, chosen) if form.source != self.problem.source}
        reduced = list(forms.values())
        larger = sorted(reduced[1:], key=lambda form: form.size_bytes)
        return [*reduced[:1], *larger, self._form(self._whole, self.problem.source)]

    @property
    def needs_pins(self) -> bool:
        """Whether a kernel that fixed every size but the batch would be too slow to emulate well."""
        if self.own.size_bytes > LARGEST_EMULATED_BYTES:
            return self._rows_are_too_long
        return self.own.size_bytes > SLOW_BYTES and self._size_bytes(self._with_fewer_rows(QUICK_BYTES)) > SLOW_BYTES

    def reduced(self, keep_structure: bool = True, most_bytes: int = QUICK_BYTES) -> Sizes:
        """Returns sizes at which the problem is small enough, or as small as it gets."""
        sizes = self._whole
        while (size_bytes := self._size_bytes(sizes)) > most_bytes:
            ranked = sorted((_rank(d, n), -n, k) for k, (d, n) in enumerate(sizes.items()) if n > 1)
            usable = [list(sizes)[k] for rank, _, k in ranked if rank < len(_ORDER) and size_bytes > _ORDER[rank][0]]
            trials = (
                self._step_down(sizes, d, share * size_bytes, keep_structure)
                for share in (WORTHWHILE, 1)
                for d in usable
            )
            if not (found := next(filter(None, trials), None)):
                break
            sizes = found
        return sizes

    def longer(self, given: list[int], most_bytes: int) -> list[list[Step]]:
        """Returns, for each dimension that `given` reduces, ever longer forms that leave the others as they are."""
        sizes = dict(zip(self.dimensions.found, given, strict=True))
        return [list(self._steps(sizes, d, most_bytes)) for d, size in sizes.items() if size < d.size]

    def doubled(self, given: list[int]) -> str:
        """Returns the problem with each dimension that `given` reduces at twice its real size."""
        pairs = zip(self.dimensions.found, given, strict=True)
        return self.dimensions.at({d: 2 * d.size for d, size in pairs if size < d.size})

    def _steps(self, sizes: Sizes, dimension: Dimension, most_bytes: int) -> Iterator[Step]:
        start, base = sizes[dimension], self._form(sizes)
        lengths = [dimension.size]
        while lengths[-1] > 3 and smaller(lengths[-1]) > start:
            lengths.append(smaller(lengths[-1]))
        constants = self.own.integers & self.measure(base.source).integers
        constant = (
            0
            if dimension.is_batch
            else max((n for n in constants if max(start, ENOUGH_ROWS) <= n < dimension.size), default=0)
        )
        # Far enough past the constant for whole blocks to lie beyond it, and with the same low bits.
        block = 1 << start.bit_length()
        past = min(start + -(-(constant + max(LARGEST_STRUCTURAL - start, 0)) // block) * block, dimension.size)
        for length in sorted({*lengths, *([past] if constant else [])}):
            form = self._form(sizes | {dimension: length})
            if form.size_bytes > most_bytes:
                return
            if self.measure(form.source).complete >= self.own.complete:
                growth = max(form.growth(base), length / start)
                yield Step(form, growth, constant if length == past else 0)

    @property
    def _whole(self) -> Sizes:
        return {dimension: dimension.size for dimension in self.dimensions.found}

    @functools.cached_property
    def _family(self) -> hints.Family:
        return hints.Family.of(self.problem.source, self.problem.filename)

    @functools.cached_property
    def _hinted(self) -> hints.Sizes:
        """The sizes with hints, which are halved before any other."""
        sizes = self._family.own
        with contextlib.suppress(ValueError):  # The file's own size need not be one that its hint lists.
            while self.measure(self._family.at(sizes)).size_bytes > QUICK_BYTES and (
                less := self._family.halved(sizes)
            ):
                sizes = less
        return sizes

    @functools.cached_property
    def _rows_are_too_long(self) -> bool:
        """Whether whole rows leave too few of them. A problem that is near its own size needs only one."""
        sizes = self._with_fewer_rows(QUICK_BYTES)
        is_short = any(d.is_batch and size < min(ENOUGH_ROWS, d.size) for d, size in sizes.items())
        return self._size_bytes(sizes) > QUICK_BYTES or (is_short and self.own.size_bytes > LARGEST_EMULATED_BYTES)

    def _with_fewer_rows(self, most_bytes: int) -> Sizes:
        sizes = self._whole
        for batch in (dimension for dimension in sizes if dimension.is_batch):
            while sizes[batch] > 1 and (size_bytes := self._size_bytes(sizes)) > most_bytes:
                if not (found := self._step_down(sizes, batch, 0.95 * size_bytes, keep_structure=False)):
                    break
                sizes = found
        return sizes

    def _step_down(self, sizes: Sizes, dimension: Dimension, below_bytes: float, keep_structure: bool) -> Sizes | None:
        size = sizes[dimension]
        for less in dict.fromkeys((smaller(size), size // 2) if size > 3 else (size - 1,)):
            found = self.measure(self._source(trial := sizes | {dimension: less}))
            is_alike = not keep_structure or found.operators == self.measure(self._source(self._whole)).operators
            if is_alike and found.complete >= self.own.complete and 0 < found.size_bytes < below_bytes:
                return trial
        return None

    def _source(self, sizes: Sizes) -> str:
        source = self.dimensions.at(sizes)
        is_halved = self._hinted != self._family.own
        return hints.Family.of(source, self.problem.filename).at(self._hinted) if is_halved else source

    def _size_bytes(self, sizes: Sizes) -> int:
        return int(self.measure(self._source(sizes)).size_bytes)

    def _form(self, sizes: Sizes, source: str | None = None) -> Form:
        found = self.measure(source := source or self._source(sizes))
        weights = [new for new, old in zip(found.state_shapes, self.own.state_shapes, strict=False) if new != old]
        constants = self.dimensions.constants(sizes)
        return Form(
            source,
            found.size_bytes,
            found.shapes,
            found.most_elements,
            found.multiply_adds,
            weights,
            list(sizes.values()),
            constants,
        )


def _is_structural(dimension: Dimension) -> bool:
    return dimension.is_innermost and dimension.size <= LARGEST_STRUCTURAL


def _is_outer(dimension: Dimension) -> bool:
    """Whether it is a count of heads, channels or samples, which programs share out and no loop goes through."""
    return not dimension.is_innermost and dimension.size <= LARGEST_STRUCTURAL // 2


_ORDER: tuple[tuple[int, Callable[[Dimension, int], bool]], ...] = (
    (0, lambda dimension, size: (dimension.is_batch or dimension.counts_rows) and size >= 2 * ENOUGH_ROWS),
    (0, lambda dimension, size: _is_outer(dimension) and size >= 4),
    (0, lambda dimension, size: size >= 2 * LARGEST_STRUCTURAL),
    (2 * QUICK_BYTES, lambda dimension, size: dimension.size > LARGEST_STRUCTURAL and size >= 128),
    (2 * QUICK_BYTES, lambda dimension, size: dimension.is_batch and size >= 4),
    (2 * QUICK_BYTES, lambda dimension, size: size >= 32 and not _is_structural(dimension)),
    (SLOW_BYTES, lambda dimension, size: not dimension.is_innermost),
    (SLOW_BYTES, lambda dimension, size: size >= 32),
)
"""Which sizes are reduced first. The later steps leave less to check, so each needs a problem of over so many bytes."""


def _rank(dimension: Dimension, size: int) -> int:
    return next((k for k, (_, applies) in enumerate(_ORDER) if applies(dimension, size)), len(_ORDER))
