"""Judges a kernel's result against the outcomes of valid choices. docs/tolerance.md gives the rule."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gpu_runner.problem.results import as_real
from gpu_runner.verify.reference.choices import Decide
from gpu_runner.verify.reference.ties import Order, Ties
from gpu_runner.verify.tolerance import Expected, compare, mismatch_at, tolerance_of, wrong_elements

_FIXED: list[Order] = ["own", "stable", "first", "last", "up"]
_RANDOM: list[Order] = ["random", "shared"]
LARGE_TIE_DRAWS, FEWEST_DRAWS, DRAWS_FOR_EACH_TIED = 6, 24, 5
"""How many outcomes are drawn in each of the random orders."""
FEW_OUTCOMES, OFTEN = 4, 4
"""A row that has had so few outcomes, each at least so often, is taken to have no other."""


class Judgement(NamedTuple):
    mismatch: str | None
    unjudged: list[str]
    """Results that differ from every outcome tried, where a tie has too many outcomes to say that they are wrong."""


def judged(
    expected: list[Expected],
    results: dict[str, Tensor],
    stress: bool,
    ties: Ties,
    behind: dict[str, int],
    outcome: Callable[[Decide], dict[str, Expected]],
) -> Judgement:
    """Judges `results`. `outcome` reruns the reference with other choices; `behind` has each index output's choice."""
    expected = [each for each in expected if each["name"] in results and each["exact"].numel()]
    if not ties.any:
        mismatches = (compare(results[each["name"]], each, stress).mismatch for each in expected)
        return Judgement(next(filter(None, mismatches), None), [])
    seen = {each["name"]: _Outcomes(as_real(results[each["name"]]), each, stress) for each in expected}
    given = returned_choices(expected, results, behind)

    def is_found(orders: list[Order], large_only: bool = False) -> bool:
        for order in orders:
            found = outcome(ties.deciding(order, given, large_only))
            is_same = [seen[name].see(other, order in _RANDOM) for name, other in found.items() if name in seen]
            if (is_same and all(is_same)) or (order in _RANDOM and all(each.has_passed for each in seen.values())):
                return True
        return False

    if is_found(_FIXED) or (ties.has_large and is_found(_RANDOM * LARGE_TIE_DRAWS, large_only=True)):
        return Judgement(None, [])
    for each in seen.values():
        each.free_what_moved()
    if is_found(_RANDOM * max(FEWEST_DRAWS, DRAWS_FOR_EACH_TIED * ties.largest_small)):
        return Judgement(None, [])
    mismatch = next(filter(None, (each.mismatch() for each in seen.values())), None)
    return Judgement(mismatch, [name for name, each in seen.items() if each.is_unjudged])


def returned_choices(expected: list[Expected], results: dict[str, Tensor], behind: dict[str, int]) -> dict[int, Tensor]:
    """Returns the indices that the kernel returned, by the number of the choice that makes them."""
    whole = [each["name"] for each in expected if each["name"] in results and _is_whole(each)]
    return {number: results[name] for name, number in behind.items() if name in whole}


def _is_whole(expected: Expected) -> bool:
    return "excused" not in expected or not expected["excused"].any()


class _Outcomes:
    """One result of the kernel's, and what the reference has given for it so far. A row is the last axis."""

    def __init__(self, actual: Tensor, expected: Expected, stress: bool) -> None:
        self.actual, self.expected, self.stress = actual, expected, stress
        self._got, self._base = self._rows(actual).double(), self._rows(expected["exact"]).double()
        self._wrong = self._rows(wrong_elements(actual, expected, stress))
        self._matched = ~self._wrong.any(1)
        self._tolerance = self._rows(tolerance_of(expected, stress))
        self._low = self._high = self._base
        self._least = self._most = _totals(self._base)
        self._mixture = torch.rand(self._base.shape[1], dtype=torch.float64, device=actual.device) + 1
        self._prints: list[Tensor] = []
        self._moves: list[Tensor] = []
        self._is_free = torch.zeros_like(self._matched)

    def _rows(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(-1, self.actual.shape[-1] if self.actual.dim() > 1 else 1)

    def see(self, other: Expected, is_random: bool) -> bool:
        """Takes in one more outcome, and says whether the kernel's result is that one."""
        if other["exact"].shape != self.actual.shape:
            return False
        wrong, values = self._rows(wrong_elements(self.actual, other, self.stress)), self._rows(other["exact"]).double()
        self._matched |= ~wrong.any(1)
        self._wrong &= wrong
        self._tolerance = torch.fmax(self._tolerance, self._rows(tolerance_of(other, self.stress)))
        self._low, self._high = torch.minimum(self._low, values), torch.maximum(self._high, values)
        totals = _totals(values)
        self._least, self._most = torch.minimum(self._least, totals), torch.maximum(self._most, totals)
        if is_random:
            self._prints.append((values.nan_to_num(0.3, 0.5, 0.7) @ self._mixture).float())
            self._moves.append(self._rows(wrong_elements(other["exact"], self._plain(), False)).any(1))
        return not wrong.any()

    def _plain(self) -> Expected:
        plain = self.expected | {"ranking": None, "alternatives": []}
        plain.pop("excused", None)
        return plain

    def free_what_moved(self) -> None:
        """Stops judging the rows that large ties moved; or all rows, if the ties reach other rows each time."""
        if self._moves:
            moves = torch.stack(self._moves).sum(0)
            is_erratic = ((moves > 0) & (2 * moves < len(self._moves))).any()
            self._is_free = (moves > 0) | is_erratic
        self._prints.clear()

    @property
    def has_passed(self) -> bool:
        """Whether no further outcome could show it wrong."""
        is_decided = self._matched.all() or (self._matched | (self._counts()[0] > FEW_OUTCOMES)).all()
        return bool(is_decided) and not self.mismatch()

    @property
    def is_unjudged(self) -> bool:
        return bool((self._is_free & ~self._matched).any())

    def mismatch(self) -> str | None:
        spread = self._high - self._low
        margin = spread + self._tolerance
        is_outside = (self._got < self._low - margin) | (self._got > self._high + margin)
        is_fixed = (self._low == self._high) | (self._low.isnan() & self._base.isnan())
        wrong = self._wrong & (is_outside | is_fixed) & ~self._is_free[:, None]
        wrong |= self._wrong & ~self._got.isfinite() & spread.isfinite()
        outcomes, rarest = self._counts()
        wrong |= ((outcomes <= FEW_OUTCOMES) & (rarest >= OFTEN) & ~self._is_free)[:, None]
        wrong = (wrong & ~self._matched[:, None]) | self._breaks_a_total()[:, None]
        differing = self._rows(wrong_elements(self.actual, self.expected, self.stress))
        if not (wrong := wrong & differing).any():
            return None
        found = mismatch_at(self.actual, self.expected, wrong.reshape(self.actual.shape), math.inf).mismatch
        return f"{found}, however the reference's ties and near ties are broken"

    def _counts(self) -> tuple[Tensor, Tensor]:
        """Returns, for each row, how many outcomes it has had and how often it had the rarest."""
        if not self._prints:
            once = torch.ones_like(self._matched, dtype=torch.long)
            return once, once * OFTEN
        prints = torch.stack(self._prints, 1).sort(1).values.contiguous()
        times = torch.searchsorted(prints, prints, right=True) - torch.searchsorted(prints, prints)
        return 1 + (prints.diff(dim=1) != 0).sum(1), times.amin(1)

    def _breaks_a_total(self) -> Tensor:
        """Marks rows that lack a sum or sum of squares that every outcome shares; or all rows, if the whole does.

        That is how choosing too many, too few, or one twice shows in a scatter or a count.
        """
        if self.expected["ranking"] or not _is_whole(self.expected):
            return torch.zeros_like(self._matched)
        room = _totals(self._base.abs() + self._tolerance) - _totals(self._base.abs())
        totals, varies = _totals(self._got), (self._high - self._low > self._tolerance).any(1)
        is_shared = self._most - self._least <= 1e-9 * self._most.abs()
        is_broken = (is_shared & ((totals - self._most).abs() > 2 * room + 1e-9 * self._most.abs())).T
        return (is_broken[:-1].any(1) & varies & ~self._matched) | (is_broken[-1, 0] & varies.any())


def _totals(rows: Tensor) -> Tensor:
    """Returns the sums and sums of squares of each row, and then of all rows."""
    each = torch.stack([rows.sum(1), rows.square().sum(1)])
    return torch.cat([each, each.sum(1, keepdim=True)], 1)
