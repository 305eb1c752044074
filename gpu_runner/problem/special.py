"""Input sets that hold -inf masks, NaNs and infinities, and the choice of the inputs that get them."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from gpu_runner.problem.cases import copied, distinct_elements, random_index
from gpu_runner.problem.fp8 import computable
from gpu_runner.problem.loading import tensors_in

MASK, LEADING_MASK, NANS, INFINITIES = SPECIAL_SETS = ("-inf mask", "leading -inf mask", "NaNs", "infinities")
MOST_INPUTS_ALONE = 4


class Placing(NamedTuple):
    """One draw of a special set."""

    name: str
    targets: list[int]
    """The positions, among the tensor inputs, of those that get the values."""
    sparse: bool
    """Whether each gets as few as can be, because more would leave nothing finite to compare."""


def placings(
    inputs: list[Any], usual: list[Tensor], outputs_with: Callable[[Placing], list[Tensor]]
) -> Iterator[Placing]:
    """Yields the ways to place special values. All float inputs get them at once if enough of the result stays finite.

    An input is masked only if the reference absorbs the mask, as a softmax does: the results that the mask changes from
    their `usual` values stay finite.
    """

    def absorbed(targets: list[int], sparse: bool) -> bool:
        outputs = outputs_with(Placing(MASK, targets, sparse))
        shares = []
        for new, old in zip(map(computable, outputs), map(computable, usual), strict=False):
            changed = new != old if new.shape == old.shape else torch.ones_like(new, dtype=torch.bool)
            if count := int(changed.count_nonzero()):
                shares.append(int(changed.logical_and_(new.isfinite()).count_nonzero()) / count)
        return max(shares) >= (1 if sparse else 0.5) if shares else bool(outputs and usual)

    floats = [k for k, tensor in enumerate(tensors_in(inputs)) if tensor.is_floating_point() and tensor.numel()]
    if not floats:
        return
    alone = [[floats[k]] for k in sorted(torch.randperm(len(floats))[:MOST_INPUTS_ALONE].tolist())]
    for targets in [floats] if len(floats) == 1 or absorbed(floats, False) else alone:
        for sparse in (False, True):
            if absorbed(targets, sparse):
                yield from (Placing(name, targets, sparse) for name in (MASK, LEADING_MASK))
                break
    for name in (NANS, INFINITIES):
        if finite_share(outputs_with(together := Placing(name, floats, False))) >= 0.25:
            yield together
        else:
            yield from (Placing(name, targets, True) for targets in alone)


def finite_share(outputs: list[Tensor]) -> float:
    """Returns the share of finite elements in the output that has most."""
    return max((int(computable(t).isfinite().count_nonzero()) / t.numel() for t in outputs if t.numel()), default=0)


def overflows(outputs_on: Callable[..., list[Tensor]], edited: tuple[Any, ...], usual: tuple[Any, ...]) -> bool:
    """Whether an output that is finite on the `usual` arguments is not on the `edited` ones."""
    if all(finite := [bool(computable(t).isfinite().all()) for t in outputs_on(*edited)]):
        return False
    return any(computable(t).isfinite().all() and not now for t, now in zip(outputs_on(*usual), finite, strict=False))


def placed(inputs: list[Any], placing: Placing, seed: int) -> list[Any]:
    """Returns a copy of the inputs with the special values in it."""
    tensors, changed = tensors_in(inputs), {}
    for k in placing.targets:
        torch.manual_seed(seed + k)
        changed[id(tensors[k])] = fresh = copied(tensors[k])
        values = torch.atleast_1d(distinct_elements(fresh))
        _PLACERS[placing.name](wide := computable(values), placing.sparse)
        if wide is not values:
            values.copy_(wide)
    return list(tree_map_only(Tensor, lambda tensor: changed.get(id(tensor), tensor), inputs))


def _lengths(values: Tensor) -> Tensor:
    """Returns a random length, short of the whole row, for a quarter of the rows, and 0 for the others."""
    shape, n = (*values.shape[:-1], 1), values.shape[-1]
    lengths = torch.randint(n, shape, device=values.device)
    return lengths if values.numel() < 8 * n else lengths * (torch.rand(shape, device=values.device) < 0.25)


def _mask(values: Tensor, sparse: bool) -> None:
    """Masks scattered elements and the ends of rows, but never the first element along an axis."""
    inner = values[tuple(slice(min(n - 1, 1), None) for n in values.shape)]
    if sparse:
        for _ in range(2):
            inner[random_index(inner)] = -math.inf
        return
    from_end = torch.arange(inner.shape[-1], 0, -1, device=values.device)
    is_scattered = torch.rand(inner.shape, device=values.device) < 0.125
    inner.masked_fill_(is_scattered | (from_end <= _lengths(inner)), -math.inf)


def _leading_mask(values: Tensor, sparse: bool) -> None:
    """Masks the starts of rows, as left padding does; all but the last element of one row; and all of another."""
    n = values.shape[-1]
    if sparse:
        values[random_index(values)[:-1]][: max(n // 16, 2)] = -math.inf
        return
    values.masked_fill_(torch.arange(n, device=values.device) < _lengths(values), -math.inf)
    values[random_index(values)[:-1]][:-1] = -math.inf
    if values.numel() >= 4 * n:
        values[random_index(values)[:-1]] = -math.inf


def _scatter(values: Tensor, sparse: bool, specials: tuple[float, ...]) -> None:
    """Puts values at random and at both ends of a row, where a kernel has separate code for a loop's start and tail."""
    if sparse:
        values[random_index(values)] = specials[0]
        return
    for special in specials:
        values[random_index(values)] = special
        for end in (0, -1):
            values[(*random_index(values)[:-1], end)] = special


_PLACERS: dict[str, Callable[[Tensor, bool], None]] = {
    MASK: _mask,
    LEADING_MASK: _leading_mask,
    NANS: lambda values, sparse: _scatter(values, sparse, (math.nan,)),
    INFINITIES: lambda values, sparse: _scatter(values, sparse, (math.inf, -math.inf)),
}
