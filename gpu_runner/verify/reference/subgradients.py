"""Judges gradients against those that other valid sides of the kinks give. docs/tolerance.md gives the rule."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpu_runner.verify.reference.choices import KINKS, Choice, Decide
from gpu_runner.verify.reference.kinks import Shake
from gpu_runner.verify.reference.outcomes import Judgement
from gpu_runner.verify.reference.ties import Order, Ties, slack_of
from gpu_runner.verify.tolerance import Expected, compare, mismatch_at, tolerance_of, wrong_elements

RANDOM_DRAWS, SHAKES, PROBES = 48, 4, 16
_LEAST_SLACK = 2e-8
"""Relative to a score, this breaks an exact tie and cannot reorder two different float32 values."""
Gradients = dict[str, Tensor]
Run = Callable[[Decide, Shake | None], Gradients]
"""Runs the reference in float64 with these choices. It returns nothing if the reference raises."""


class OpenKinks:
    """The kinks at which rounding or a tie leaves the side open."""

    def __init__(self, runs: Sequence[Sequence[Choice]], expect: Callable[..., Expected], stress: bool) -> None:
        """`runs` hold the choices of eager, of float64 and of the other runs that `expect` takes."""
        self._open: dict[int, tuple[Choice, Tensor]] = {}
        self.are_undefined = any(_is_undefined(choice) for choice in runs[1] if choice.kind in KINKS)
        """Whether a kink has met a NaN or a tie between infinities, where no gradient is more right than another."""
        for number, same in enumerate(zip(*runs, strict=False)):
            if same[0].kind in KINKS and all(choice.is_like(same[0]) for choice in same):
                slack = _slack(same, expect, stress)
                ends = [_taken(same[1], slack, order) for order in ("first", "last")]
                if not torch.equal(*ends) or _may_tie_unseen(same[1], slack):
                    self._open[number] = same[1], slack

    def __bool__(self) -> bool:
        return bool(self._open)

    def deciding(self, sides: Order, winners: Order, others: Decide) -> Decide:
        """Returns a rule that takes `sides` at points and `winners` at ties. `shared` splits a tie evenly."""

        def decide(number: int, choice: Choice) -> Tensor | None:
            if choice.kind not in KINKS:
                return others(number, choice)
            order, slack = sides if choice.kind == "point" else winners, self._slack_at(number, choice)
            return None if slack is None or order == "own" else _taken(choice, slack, order)

        return decide

    def in_large_ties(self, number: int, choice: Choice) -> Tensor | None:
        """Marks the elements that tie with two others or more. Random draws might never let one of them win."""
        if choice.kind == "point" or (slack := self._slack_at(number, choice)) is None:
            return None
        if choice.kind == "shared":
            tied, first, last = (_taken(choice, slack, order) for order in ("shared", "first", "last"))
            return tied & choice.again(tied & ~first & ~last)
        drawn = torch.stack([_taken(choice, slack, "random") for _ in range(PROBES)])
        scores, values = choice.operands
        levels = values[((drawn > drawn.amin(0)) & (drawn < drawn.amax(0))).any(0)].sort().values
        low, high = ((scores + sign * slack).contiguous() for sign in (-1, 1))
        return torch.searchsorted(levels, high, right=True) > torch.searchsorted(levels, low)

    def _slack_at(self, number: int, choice: Choice) -> Tensor | None:
        found = self._open.get(number)
        return found[1] if found and choice.is_like(found[0]) else None


def _slack(runs: Sequence[Choice], expect: Callable[..., Expected], stress: bool) -> Tensor:
    """Returns how far rounding could move the operand. An input, or what is computed exactly, does not move."""
    eager, exact = runs[:2]
    slack = torch.zeros((), dtype=torch.float64, device=exact.own.device)
    for k in range(2 if exact.kind == "point" else 1):
        if not ((eager.operands[k] == exact.operands[k]) | exact.operands[k].isnan()).all():
            slack = slack + slack_of([run.operands[k] for run in runs], expect, stress)
    if exact.kind == "point":  # A kernel may round a constant such as 0.1 to its operand's type, or keep it wider.
        point = exact.operands[1].double()
        slack = slack + 2 * (point.to(eager.operands[0].dtype) - point).abs().nan_to_num(0, 0, 0)
    return slack


def _is_undefined(choice: Choice) -> bool:
    if choice.kind == "point":
        return bool((choice.operands[0] - choice.operands[1]).isnan().any())
    largest = choice.again(choice.operands[0]) if choice.kind == "shared" else choice.operands[1]
    return not largest.isfinite().all()


def _may_tie_unseen(choice: Choice, slack: Tensor) -> bool:
    """An order by position moves neighbours almost alike, so it breaks exact ties and misses near ones."""
    return choice.kind == "winner" and not torch.equal(choice.own, _taken(choice, 4 * slack, "random"))


def _taken(choice: Choice, slack: Tensor, order: Order) -> Tensor:
    """Takes the open sides in this order, and the others as they are. A NaN has no side, so it may take either."""
    scores = choice.operands[0].double()
    if choice.kind == "point":
        is_open = ((scores - choice.operands[1]).abs() <= slack) | scores.isnan()
        is_up = torch.rand_like(choice.own, dtype=torch.float32) < {"first": 0, "last": 1}.get(order, 0.5)
        return torch.where(is_open, is_up.to(torch.int8) * 2 - 1, choice.own)
    priorities = torch.linspace(0, 1, scores.numel(), dtype=torch.float64, device=scores.device).view(scores.shape)
    if order != "last":
        priorities = 1 - priorities if order == "first" else torch.rand_like(scores)
    if choice.kind == "shared":
        tied = scores + slack >= choice.again(scores)
        return tied if order == "shared" else tied & (priorities == choice.again(priorities.where(tied, -1)))
    step = slack + _LEAST_SLACK * scores.abs().nan_to_num(0, 0, 0) + 1e-100
    return choice.again(scores + step * priorities)


def judged_gradients(
    expected: list[Expected],
    results: Gradients,
    stress: bool,
    kinks: OpenKinks,
    ties: Ties,
    given: dict[int, Tensor],
    run: Run,
) -> Judgement:
    """Draws valid outcomes until the kernel's gradients are among them. More draws only widen what passes, so a right
    kernel usually needs few. `given` has the choices that the kernel returned."""
    is_moot = kinks.are_undefined and any("is_spoilt" in each for each in expected)  # Only special sets have that.
    if not (kinks or ties.any or is_moot):
        mismatches = (compare(results[each["name"]], each, stress).mismatch for each in expected)
        return Judgement(next(filter(None, mismatches), None), [])
    ranges = {each["name"]: _Range(results[each["name"]], each, stress) for each in expected if each["exact"].numel()}
    totals = list(_totals(ranges))
    for each in ranges.values() if is_moot else ():
        each.admit_any_finite()

    def outcome(sides: Order, winners: Order, large_only: bool = False, shake: Shake | None = None) -> Gradients:
        others = ties.deciding("random" if large_only else winners, given, large_only)
        found = run(kinks.deciding(sides, winners, others), shake)
        return found if all(name in found and found[name].shape == r.got.shape for name, r in ranges.items()) else {}

    def see(found: Gradients) -> None:
        for name in ranges if found else ():
            ranges[name].see(found[name])

    def mismatch() -> str | None:
        outside = (each.mismatch(each.outside()) for each in ranges.values())
        return next(filter(None, outside), None) or next(filter(None, (total.mismatch() for total in totals)), None)

    for sides, winners in _ORDERS:
        see(found := outcome(sides, winners))
        totals = [total for total in totals if not found or total.holds_in(found)]
        if not mismatch():
            return Judgement(None, [])
    for _ in range(SHAKES):
        see(outcome("own", "first", shake=kinks.in_large_ties))
    unjudged = []
    if ties.has_large and mismatch():
        own, other = outcome("own", "own"), outcome("own", "own", large_only=True)
        unjudged = [name for name, each in ranges.items() if own and other and each.differ(own[name], other[name])]
        for name in unjudged:
            ranges[name].admit_any_finite()
    return Judgement(mismatch(), unjudged)


_ORDERS: list[tuple[Order, Order]] = [("last", "last"), ("first", "first"), ("own", "own"), ("own", "shared")]
_ORDERS += [("last", "own"), ("first", "last"), ("last", "first"), ("last", "shared")]
_ORDERS += [("random", "random" if k % 4 else "own") for k in range(RANDOM_DRAWS)]
"""The sides and the winners of each draw. The usual conventions come first."""


class _Range:
    """One gradient of the kernel's, and the least and the most that the reference has given for each element."""

    def __init__(self, actual: Tensor, expected: Expected, stress: bool) -> None:
        self.actual, self.expected, self.got = actual, expected, actual.double()
        self.tolerance = tolerance_of(expected, stress).nan_to_num(0, 0, 0)
        self._wrong = wrong_elements(actual, expected, stress)
        self._low = self._high = expected["exact"].double()
        self._is_a_sum = torch.zeros_like(self._wrong)
        """Marks the elements that have had three values, so that several kinks act on them."""
        self._widening = 2 if stress else 1

    def see(self, values: Tensor) -> None:
        values = values.where(values.isfinite(), self._low)
        gaps = torch.minimum((values - self._low).abs_(), (values - self._high).abs_())
        self._is_a_sum |= torch.minimum(gaps, self._high - self._low) > self.tolerance / 8
        self._low, self._high = torch.minimum(self._low, values), torch.maximum(self._high, values)

    def differ(self, one: Tensor, other: Tensor) -> bool:
        return bool(((one - other).abs() > self.tolerance).any())

    def admit_any_finite(self) -> None:
        self._wrong &= ~self.got.isfinite()

    def outside(self) -> Tensor:
        """The draws cannot reach every combination of sides, so the range of a sum is widened."""
        margin = self.tolerance + self._widening * (self._high - self._low) * self._is_a_sum
        return ~((self.got >= self._low - margin) & (self.got <= self._high + margin))

    def mismatch(self, marks: Tensor, why: str = "whichever side of each kink or tie is taken") -> str | None:
        if not (wrong := self._wrong & marks).any():
            return None
        return f"{mismatch_at(self.actual, self.expected, wrong, math.inf).mismatch}, {why}"


class _Total(NamedTuple):
    """A sum of gradients that may be the same in every outcome, as that over the elements of a tie is."""

    parts: dict[str, _Range]
    axes: tuple[int, ...]
    exact: Tensor
    room: Tensor

    def holds_in(self, found: Gradients) -> bool:
        error = (_summed([found[name] for name in self.parts], self.axes) - self.exact).abs()
        return bool((error <= self.room / 8).all())

    def mismatch(self) -> str | None:
        is_off = (_summed([part.got for part in self.parts.values()], self.axes) - self.exact).abs() > self.room
        why = "and that is no way to share a gradient among tied elements, since the shares have another sum"
        return next(filter(None, (part.mismatch(is_off, why) for part in self.parts.values())), None)


def _totals(ranges: dict[str, _Range]) -> Iterator[_Total]:
    """Yields each gradient itself, its sums along one axis and along its last axes, and the sum of like gradients."""
    alike: defaultdict[torch.Size, dict[str, _Range]] = defaultdict(dict)
    sums: list[tuple[dict[str, _Range], tuple[int, ...]]] = []
    for name, each in ranges.items():
        if "excused" not in each.expected and each.expected["exact"].isfinite().all():
            alike[each.got.shape][name], rank = each, each.got.dim()
            choices = [(), *((axis,) for axis in range(rank)), *(tuple(range(k, rank)) for k in range(rank - 1))]
            sums += [({name: each}, axes) for axes in choices]
    for parts, axes in [*sums, *((parts, ()) for parts in alike.values() if len(parts) > 1)]:
        exact = _summed([part.expected["exact"] for part in parts.values()], axes)
        yield _Total(parts, axes, exact, _summed([part.tolerance for part in parts.values()], axes))


def _summed(tensors: list[Tensor], axes: tuple[int, ...]) -> Tensor:
    total = sum(tensors[1:], tensors[0])
    return total.sum(axes, keepdim=True) if axes else total
