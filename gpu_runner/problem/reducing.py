"""Makes smaller forms of a problem, for an emulator that is far slower than the hardware."""

import contextlib
from typing import NamedTuple

from torch._subclasses.fake_tensor import FakeTensorMode

from agent_runtime.contracts.problem import Problem
from gpu_runner.problem import sizing
from gpu_runner.problem.hints import Family
from gpu_runner.problem.loading import load_problem, tensors_in
from gpu_runner.problem.source import apply_edits, parse

QUICK_BYTES, LARGEST_BYTES = 1_500_000, 100_000_000
WORTHWHILE = 0.95
"""Rows are dropped only while that shrinks the problem to this share. After that, it would only check less."""


class Form(NamedTuple):
    source: str
    size_bytes: int
    shapes: list[list[int]]
    most_elements: int


def forms(problem: Problem, folder: str) -> list[Form]:
    """Returns forms of the problem, each more like it than the one before, and the problem itself last. Reducing only
    the batch keeps every code path of a row, so other sizes are reduced only if that is not enough."""
    reducer = _Reducer(problem, folder)
    own = reducer.form(problem.source)
    if own.size_bytes <= QUICK_BYTES:
        return [own]
    sources = [reducer.with_fewer_rows(reducer.with_hints_halved(problem.source), QUICK_BYTES)]
    if reducer.form(sources[0]).size_bytes > QUICK_BYTES:
        sources.insert(0, reducer.with_all_reduced(problem.source))
    if own.size_bytes > LARGEST_BYTES:  # For a kernel that counts on a batch of whole blocks.
        sources.append(reducer.with_fewer_rows(problem.source, LARGEST_BYTES // 4))
    return [*(reducer.form(source) for source in dict.fromkeys(sources) if source != problem.source), own]


def smaller(size: int) -> int:
    """Returns about half the size with the same low bits, so that a power-of-two block leaves the same tail, if any."""
    quarter = 1 << size.bit_length() - 2
    kept = quarter + size % quarter
    return size // 2 if kept == quarter and size > 3 else max(kept, size % 2 + 1)


class _Reducer:
    def __init__(self, problem: Problem, folder: str) -> None:
        self.problem, self.folder = problem, folder
        self.is_traceable = self._measure(problem.source).complete

    def form(self, source: str) -> Form:
        found = self._measure(source)
        return Form(source, found.size_bytes, self._given(source)[0], found.most_elements)

    def with_hints_halved(self, source: str) -> str:
        family = Family.of(source, self.problem.filename)
        sizes = family.own
        with contextlib.suppress(ValueError):  # The file's own size need not be one that its hint lists.
            while self._measure(source).size_bytes > QUICK_BYTES and (sizes := family.halved(sizes) or {}):
                source = family.at(sizes)
        return source

    def with_fewer_rows(self, source: str, most_bytes: int) -> str:
        """Shrinks the batch, by changing only numbers that set the inputs' leading size and nothing else."""
        hinted, (shapes, rest) = Family.of(source, self.problem.filename).own, self._given(source)
        if not (batch := next((shape[0] for shape in shapes if shape), 0)):
            return source

        def is_leading(knob: sizing.Knob) -> bool:
            new, others = self._given(apply_edits(source, [(knob.node, str(batch + 1))]))
            return new != shapes and others == rest and [s[1:] for s in new] == [s[1:] for s in shapes]

        tree = parse(source, self.problem.filename)
        leading = [k for k in sizing.knobs(tree) if k.value == batch and k.label not in hinted and is_leading(k)]
        for chosen in (leading, *(leading[:count] for count in range(len(leading) - 1, 0, -1))):
            best, size = source, batch
            while chosen and size > 1 and (size_bytes := self._measure(best).size_bytes) > most_bytes:
                size = smaller(size) if size > 3 else size - 1
                trial = apply_edits(source, [(knob.node, str(size)) for knob in chosen])
                if not self._works(trial, below_bytes=WORTHWHILE * size_bytes):
                    break
                best = trial
            if best != source:
                return best
        return source

    def with_all_reduced(self, source: str) -> str:
        while (size_bytes := self._measure(source).size_bytes) > QUICK_BYTES:
            for group in sizing.choices(self.problem.model_copy(update={"source": source})):
                value = group[0].value
                trials = (apply_edits(source, [(k.node, str(n)) for k in group]) for n in (smaller(value), value // 2))
                if found := next((t for t in trials if self._works(t, below_bytes=size_bytes)), None):
                    source = found
                    break
            else:
                break
        return source

    def _works(self, source: str, below_bytes: float = float("inf")) -> bool:
        found = self._measure(source)
        return found.complete >= self.is_traceable and 0 < found.size_bytes < below_bytes

    def _measure(self, source: str) -> sizing.Footprint:
        return sizing.measure(self.problem.model_copy(update={"source": source}), self.folder)

    def _given(self, source: str) -> tuple[list[list[int]], str]:
        """Returns the inputs' shapes and the constructor's arguments, both empty if the problem fails."""
        with contextlib.suppress(Exception), FakeTensorMode(allow_non_fake_inputs=True):
            loaded = load_problem(self.problem.model_copy(update={"source": source}), "cpu", self.folder)
            return [list(map(int, tensor.shape)) for tensor in tensors_in(loaded.inputs(0))], repr(loaded.init_args())
        return [], ""
