"""Finds the choices of a forward pass that a tie or rounding leaves open, and the other ways to make them."""

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from gpu_runner.problem.precision import FLOAT32_ULP
from gpu_runner.verify.reference.choices import Choice, Decide, exact_rows
from gpu_runner.verify.tolerance import Expected, Rule, tolerance_of

LARGEST_SMALL_TIE = 12
"""A larger tie has too many outcomes to be sampled."""
_FILL_SIZE = 1e4
"""Scores from this size up are taken for a mask's fill value, which says nothing about how the others round."""

Order = Literal["own", "first", "last", "stable", "up", "shared", "random"]
"""How ties break: as in float64, by position, by one random order for all rows, or by one for each row. `stable` and
`up` rank as `first` does, with float64's own thresholds or those of `last`, since a top-p may end in a tie."""


class _Openness(NamedTuple):
    slack: Tensor
    """How far rounding could move each score, each difference that is compared with zero, or each rounded value."""
    ties: Tensor
    """For each row of a ranking, the most scores that tie with a chosen one. Otherwise, 2 where an element is open."""
    is_selection: bool = False
    """Whether it compares values with one that was selected from them, such as their k-th largest."""


class Ties:
    def __init__(self, runs: Sequence[Sequence[Choice]], expect: Callable[..., Expected]) -> None:
        """`runs` hold the choices of eager, of float64 and of the other runs that `expect` takes."""
        self._exact = runs[1]
        self._open: dict[int, _Openness] = {}
        for number, same in enumerate(zip(*runs, strict=False)):
            if same[0].kind in _OPENNESS and all(choice.is_like(same[0]) for choice in same):
                slacks = [
                    slack_of([choice.operands[k] for choice in same], expect) for k in range(len(same[0].operands))
                ]
                self._open[number] = _OPENNESS[same[0].kind](same, slacks)
        sizes = torch.cat([torch.ones(1).long(), *(found.ties.unique().cpu() for found in self._open.values())])
        self.any = int(sizes.max()) > 1
        self.has_large = int(sizes.max()) > LARGEST_SMALL_TIE
        self.largest_small = int(sizes[sizes <= LARGEST_SMALL_TIE].max())

    def deciding(self, order: Order, given: dict[int, Tensor], large_only: bool = False) -> Decide:
        """Returns a rule that breaks ties in this order. The choices that the kernel returned, `given`, stand."""

        def decide(number: int, choice: Choice) -> Tensor | None:
            found = self._open.get(number)
            if number in given and given[number].numel() == choice.own.numel():
                return given[number].reshape(choice.own.shape).long().clamp(0, choice.operands[0].shape[-1] - 1)
            if order == "own" or found is None or not choice.is_like(self._exact[number]):
                return None
            if choice.kind == "ranking":
                return _ranked(choice, found, "first" if order in ("stable", "up") else order, large_only)
            return None if large_only or order == "stable" else _flipped(choice, found, order)

        return decide


def slack_of(runs: list[Tensor], expect: Callable[..., Expected], stress: bool = False) -> Tensor:
    """Returns the tolerance that this operand would have as an output."""
    eager, exact = runs[:2]
    if not eager.is_floating_point():
        return torch.zeros(exact.shape, dtype=torch.float64, device=exact.device)
    is_fill = ~(exact.abs() < _FILL_SIZE)
    slack = tolerance_of(expect("operand", *(run.masked_fill(is_fill, 0) for run in runs)), stress)
    return slack + (2 * Rule.of(eager.dtype).relative * exact.abs() * is_fill).nan_to_num(0, 0, 0)


def _is_unrounded(runs: Sequence[Choice], operand: int) -> Tensor:
    """Marks the elements that no rounding touched: zeros that stay zero, or all of a constant or an input."""
    eager, exact, nudged = (run.operands[operand].double() for run in runs[:3])
    moved = (nudged - exact).abs()
    is_copied = (eager == exact) & torch.isclose(moved, FLOAT32_ULP * exact.abs(), rtol=1e-3, atol=0)
    is_constant = (eager == exact) & (moved == 0)
    is_whole = (is_copied | ~exact.isfinite()).all() | (is_constant | ~exact.isfinite()).all()
    return is_whole | (is_constant & (exact == 0))


def _open_rankings(runs: Sequence[Choice], slacks: list[Tensor]) -> _Openness:
    scores, layout = _ordered(runs[1].operands[0]), runs[1].layout
    assert layout
    is_exact = exact_rows(runs[0].operands[0], runs[1].operands[0])
    slack, chosen = slacks[0] * ~is_exact, layout.last(runs[1].own)
    ordered, best, near = scores.sort(-1).values.contiguous(), scores.gather(-1, chosen), slack.gather(-1, chosen)
    above = torch.searchsorted(ordered, (best + near).contiguous(), right=True)
    ties = (above - torch.searchsorted(ordered, (best - near).contiguous())).amax(-1, keepdim=True)
    ties = ties.clamp(min=2) if layout.any_order else ties
    return _Openness(slack, ties.masked_fill(is_exact, 1) if layout.first_wins else ties)


def _open_comparisons(runs: Sequence[Choice], slacks: list[Tensor]) -> _Openness:
    differences = [run.operands[0].double() - run.operands[1].double() for run in runs[:3]]
    is_settled = _is_unrounded(runs, 0) & _is_unrounded(runs, 1) & (runs[0].own == runs[1].own)
    slack = (slacks[0] + slacks[1]) * ~is_settled
    is_selection = bool(((differences[1] == 0) & (differences[2] == 0)).any())
    is_open = _near_zero(differences[1], slack, is_selection) | (runs[0].own != runs[1].own)
    return _Openness(slack, is_open + 1, is_selection)


def _open_roundings(runs: Sequence[Choice], slacks: list[Tensor]) -> _Openness:
    exact, slack = runs[1], slacks[0] * ~(_is_unrounded(runs, 0) & (runs[0].own == runs[1].own))
    low, high = (exact.again(exact.operands[0] + sign * slack) for sign in (-1, 1))
    return _Openness(slack, ((low != high) & ~low.isnan()) + 1)


_OPENNESS = {"ranking": _open_rankings, "comparison": _open_comparisons, "rounding": _open_roundings}


def _near_zero(difference: Tensor, slack: Tensor, is_selection: bool) -> Tensor:
    """Marks open comparisons. A selected value always equals itself, unless a neighbour could have been selected."""
    is_near = (difference.abs() <= slack) & (slack > 0)
    if is_selection:
        is_near &= (is_near & (difference != 0)).any(-1, keepdim=True)
    return is_near


def _ordered(scores: Tensor) -> Tensor:
    """Returns the scores in float64, with NaN above infinity as PyTorch ranks it."""
    largest = torch.finfo(torch.float64).max
    return scores.double().nan_to_num(math.inf, largest, -largest)


def _priorities(like: Tensor, order: Order) -> Tensor:
    """Returns a number from 0 to 1 for each element, by which ties break."""
    n, options = like.shape[-1] if like.dim() else 1, {"dtype": torch.float64, "device": like.device}
    if order == "random":
        return torch.rand_like(like, dtype=torch.float64)
    row = torch.rand(n, **options) if order == "shared" else torch.linspace(0, 1, n, **options)  # type: ignore[call-overload]
    return (1 - row if order == "first" else row).reshape(like.shape[-1:]).expand(like.shape)  # type: ignore[no-any-return]


def _ranked(choice: Choice, found: _Openness, order: Order, large_only: bool) -> Tensor:
    """Ranks again, giving the operator each score's place in another valid order, in which no two are equal."""
    scores, layout = choice.operands[0], choice.layout
    assert layout
    priorities, keys = _priorities(scores, order), _ordered(scores)
    if order in ("shared", "random"):
        keys = keys + found.slack * (priorities > 0.5)
    shuffle = priorities.argsort(-1)
    places = shuffle.gather(-1, keys.gather(-1, shuffle).argsort(dim=-1, stable=True)).argsort(-1).double()
    if layout.first_wins:  # A minimum is NaN if any is, so NaN cannot be given a place.
        places = places.masked_fill(scores.isnan(), math.nan)
    is_varied = found.ties > (LARGEST_SMALL_TIE if large_only else 1)
    varied = torch.where(is_varied, layout.last(choice.again(places)), layout.last(choice.own))
    return varied.movedim(-1, layout.dim).reshape(choice.own.shape)


def _flipped(choice: Choice, found: _Openness, order: Order) -> Tensor:
    """Compares or rounds again. The orders that are not random move every open element the same way."""
    first = choice.operands[0]
    if order in ("first", "last", "up"):
        is_up = torch.full_like(found.slack, order in ("last", "up"), dtype=torch.bool)
    else:
        is_up = _priorities(found.slack, order) > 0.5
    if choice.kind == "rounding":
        return choice.again(first + torch.where(is_up, found.slack, -found.slack))
    is_open = _near_zero(first.double() - choice.operands[1].double(), found.slack, found.is_selection)
    return torch.where(is_open, is_up, choice.own.bool())
