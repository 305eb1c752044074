"""Pairs the kernels of two runs, and estimates how much of their difference the machine caused."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from agent_runtime.analysis.digest import MATMULS, Digest, Kernel
from agent_runtime.analysis.knowledge import threshold
from agent_runtime.analysis.readers.times import pooled

WAITS = "(time between kernels)"
SAME_COUNT, LEAST_CONTROLS = 0.02, 3
UNDISTURBED = (0, 0.1, 0.25)
"""The quantiles of a CPU's calls that other work has disturbed least, since it only ever adds time."""


def time_at(kernel: Kernel, quantile: float) -> float:
    return kernel.times.at(quantile) if kernel.times else kernel.typical_us


@dataclass(frozen=True)
class Pair:
    before: Kernel | None
    after: Kernel | None
    scale: float
    """The factor that scales the later run's calls to as many steps as the baseline has."""

    @property
    def either(self) -> Kernel:
        found = self.after or self.before
        assert found
        return found

    def totals_us(self, quantile: float) -> tuple[float, float]:
        return (
            self.before.calls * time_at(self.before, quantile) if self.before else 0,
            self.after.calls * time_at(self.after, quantile) * self.scale if self.after else 0,
        )

    def ratio(self, quantile: float) -> float:
        before_us, after_us = self.totals_us(quantile)
        return after_us / before_us if before_us else 1

    @property
    def unsteadiness(self) -> float:
        """Returns how far the ratios of its faster and its slower calls disagree. Slower code slows them all alike."""
        ratios = [self.ratio(quantile) or 1 for quantile in (*UNDISTURBED, 0.5, 0.75)]
        return max(ratios) / min(ratios)

    @property
    def calls_ratio(self) -> float:
        return self.after.calls * self.scale / self.before.calls if self.before and self.after else 1

    @property
    def size_ratio(self) -> float:
        """Returns the ratio of one call's work in the two runs, where shapes give it."""
        sizes = [kernel and _size(kernel) for kernel in (self.before, self.after)]
        return sizes[1] / sizes[0] if sizes[0] and sizes[1] else 1


def _size(kernel: Kernel) -> float | None:
    return kernel.flops if kernel.kind in MATMULS and kernel.flops else kernel.bytes


def scale_of(before: Digest, after: Digest) -> tuple[float, str]:
    """Returns `Pair.scale` and a note. If the runs mark no steps, their counts of calls decide."""
    steps = [run.timeline.steps if run.timeline else 0 for run in (before, after)]
    if all(steps):
        return steps[0] / steps[1], f"The runs have {steps[0]} and {steps[1]} steps." if steps[0] != steps[1] else ""
    earlier, later = _calls_by_name(before), _calls_by_name(after)
    least_us = threshold("least_share") * after.kernels_us
    names = {kernel.name for kernel in after.kernels if kernel.total_us >= least_us} & earlier.keys()
    ratios = sorted(later[name] / earlier[name] for name in names)
    if not ratios or math.isclose(middle := statistics.median_low(ratios), 1, rel_tol=SAME_COUNT):
        return 1, ""
    if 3 * sum(math.isclose(ratio, middle, rel_tol=SAME_COUNT) for ratio in ratios) < 2 * len(ratios):
        return 1, ""
    is_longer = max(middle, 1 / middle) >= threshold("other_length")
    taken = "a recording of another length" if is_longer else "a change in the work"
    note = f"Kernels are called {middle:.3g} times as often, which is taken as {taken}; `profiler.step()` would tell."
    return 1 / middle if is_longer else 1, note


def _calls_by_name(run: Digest) -> dict[str, int]:
    calls = defaultdict[str, int](int)
    for kernel in run.kernels:
        calls[kernel.name] += kernel.calls
    return dict(calls)


def pairs_of(before: Digest, after: Digest, scale: float) -> list[Pair]:
    """Pairs the kernels. If one has gone and one of its kind has come, it was rewritten or replaced."""
    pairs = list(_by_name(before, after, scale))
    for kind in dict.fromkeys(pair.either.kind for pair in pairs):
        gone = [pair for pair in pairs if not pair.after and pair.either.kind == kind]
        new = [pair for pair in pairs if not pair.before and pair.either.kind == kind]
        if len(gone) == len(new) == 1 and kind != "overhead":
            pairs = [pair for pair in pairs if pair is not gone[0] and pair is not new[0]]
            pairs.append(Pair(gone[0].before, new[0].after, scale))
    return pairs


def _by_name(before: Digest, after: Digest, scale: float) -> Iterator[Pair]:
    """Pairs by name and shapes. Shapes whose calls differ are pooled, as one may have replaced another."""
    by_name = defaultdict[str, dict[str, tuple[list[Kernel], list[Kernel]]]](dict)
    for side, run in enumerate((before, after)):
        for kernel in run.kernels:
            if kernel.total_us:
                by_name[kernel.name].setdefault(kernel.shapes, ([], []))[side].append(kernel)
    for by_shapes in by_name.values():
        left: tuple[list[Kernel], list[Kernel]] = ([], [])
        for earlier, later in by_shapes.values():
            pair = Pair(_together(earlier), _together(later), scale)
            if earlier and later and math.isclose(pair.calls_ratio, 1, rel_tol=SAME_COUNT):
                yield pair
            else:
                left[0].extend(earlier)
                left[1].extend(later)
        if any(left):
            yield Pair(_together(left[0]), _together(left[1]), scale)


def waits_of(before: Digest, after: Digest, scale: float) -> Pair | None:
    """Returns the gaps, as if they were one more kernel."""
    sides = [
        Kernel(name=WAITS, calls=line.waits, total_us=line.short_gaps_us + line.long_gaps_us, times=line.wait_times)
        for line in (before.timeline, after.timeline)
        if line and line.waits and line.wait_times
    ]
    return Pair(sides[0], sides[1], scale) if len(sides) == 2 else None


def _together(kernels: Sequence[Kernel]) -> Kernel | None:
    if len(kernels) <= 1:
        return kernels[0] if kernels else None
    whole, shapes = pooled(kernels), {kernel.shapes for kernel in kernels}
    work = {
        name: sum(getattr(kernel, name) * kernel.calls for kernel in kernels) / whole.calls
        for name in ("flops", "bytes")
        if all(getattr(kernel, name) for kernel in kernels)
    }
    return whole.model_copy(update=work | {"shapes": shapes.pop() if len(shapes) == 1 else f"{len(shapes)} shapes"})


@dataclass(frozen=True)
class Drift:
    """How the operators whose work is the same have moved. A busy CPU slows them all, each by its own factor."""

    factor: float = 1
    scatter: float | None = None
    """The median distance of their ratios from `factor`, or None if there are too few to tell."""

    @property
    def is_in_step(self) -> bool:
        return self.scatter is not None and self.scatter < threshold("in_step")


def drift_of(pairs: Sequence[Pair], but: Pair | None = None) -> Drift:
    logs = [
        math.log(ratio / pair.calls_ratio)
        for pair in pairs
        if pair is not but
        and pair.before
        and pair.after
        and (pair.before.name, pair.before.shapes) == (pair.after.name, pair.after.shapes)
        if (ratio := pair.ratio(UNDISTURBED[-1])) > 0
    ]
    if not logs:
        return Drift()
    middle = statistics.median(logs)
    scatter = statistics.median(abs(log - middle) for log in logs) if len(logs) >= LEAST_CONTROLS else None
    return Drift(math.exp(middle), scatter)
