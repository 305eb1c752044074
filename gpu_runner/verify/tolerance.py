"""Decides when a kernel's output counts as equal to the reference's. docs/tolerance.md gives the reasoning."""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple, NotRequired, TypedDict

import torch
from torch import Tensor

from gpu_runner.problem.fp8 import computable, is_fp8, unrounded
from gpu_runner.problem.memory import dtype_name
from gpu_runner.problem.results import as_real, equal_or_nan

SHORTEST_ROW = 16
BOUND_FACTOR = 2
CANCELLING_FACTORS = {"wide": 24, "half": 8}
"""How many times the simulated rounding error a gradient may be off by, if the problem is float32 or narrower."""
_BLOCK = {"cpu": 32000, "cuda": 1 << 22}
"""Elements handled at a time: on a CPU, few enough to stay in cache, and for torch to use one thread."""


class Rule(NamedTuple):
    relative: float
    noises: float
    under_stress: float
    absolute: float

    @staticmethod
    def of(dtype: torch.dtype) -> "Rule":
        info = torch.finfo(dtype)
        if info.bits >= 32:
            return Rule(2e-5 if info.bits == 32 else 1e-12, 8, 50, 1.2e-38)
        return Rule(info.eps, 2, 4, max(info.tiny * info.eps, 1.2e-38))


class Ranking(TypedDict):
    """What an output of indices was chosen from."""

    scores: "Expected"
    """The scores, with the ranked axis last."""
    exact_rows: Tensor
    """Rows whose scores involve no rounding, so that only equal ones are tied."""
    shape: list[int]
    dim: int
    """The output takes `shape`, and its axis `dim` then moves last, to index the scores."""
    first_wins: bool
    distinct: bool
    any_order: bool


class Expected(TypedDict):
    name: str
    dtype: torch.dtype
    exact: Tensor
    """What a float64 run gives. For a large result in a narrow dtype, that is kept in float32."""
    rule: tuple[float, ...]
    room: Tensor | None
    """For each row, the part of the tolerance that all its elements share."""
    alternatives: list[Tensor]
    """Results that are as valid: eager's where it overflows, and integers on the other side of a rounding."""
    ranking: Ranking | None
    sparing: NotRequired["Expected"]
    """The result when a matmul skips terms whose weight is zero. It is as valid where the other is NaN."""
    excused: NotRequired[Tensor]
    """Elements that are not judged."""
    is_gradient: NotRequired[bool]
    """A gradient is not judged where the reference's is not finite, since there the formula decides what comes out."""
    is_spoilt: NotRequired[bool]
    """Whether special values have ruined the step anyway, so that the kernel's gradient may be NaN anywhere."""


@dataclass(frozen=True)
class Comparison:
    used: float
    """The largest share of its tolerance that any element took."""
    mismatch: str | None = None
    is_comparable: bool = True
    """Whether the result has the right dtype and shape."""


def _rows(tensor: Tensor) -> Tensor:
    long_enough = tensor.dim() and tensor.shape[-1] >= SHORTEST_ROW
    return tensor.reshape(-1, tensor.shape[-1]) if long_enough else tensor.reshape(1, -1)


def _blocks(rows: Tensor) -> list[slice]:
    step = max(_BLOCK[rows.device.type] // rows.shape[1], 1)
    return [slice(start, start + step) for start in range(0, len(rows), step)]


def expect(
    name: str,
    eager: Tensor,
    exact: Tensor,
    nudged: Tensor,
    *bounds: Tensor,
    in_double: bool = False,
    before_fp8: torch.dtype = torch.float32,
) -> Expected:
    """Derives a result's tolerance. `nudged` is the float64 result with every float input moved by one ulp at random,
    and `bounds` are float64 results under errors that all go one way. A float64 result must have float64's accuracy
    only if all is `in_double`. An FP8 result has the tolerance of the dtype that it was cast from, `before_fp8`."""
    if eager.is_complex():
        return expect(name, *map(as_real, (eager, exact, nudged, *bounds)), in_double=in_double)
    expected = Expected(name=name, dtype=eager.dtype, exact=exact, rule=(), room=None, alternatives=[], ranking=None)
    if not eager.is_floating_point() or not eager.numel():
        return expected | {"exact": exact.to(eager.dtype), "alternatives": [eager, nudged, *bounds]}
    dtype = before_fp8 if is_fp8(eager.dtype) else eager.dtype
    rule = Rule.of(torch.float32 if dtype == torch.float64 and not in_double else dtype)
    exact = (exact if exact.dtype == torch.float32 and eager.itemsize < 4 else exact.double()).contiguous()
    rows, rounded, moved = _rows(exact), _rows(eager), _rows(nudged)
    limits = [_rows(bound) for bound in bounds]
    rooms, noises, counts, overflows = [], [], [], False
    for part in _blocks(rows):
        want = rows[part].double()
        own = _widened(rounded[part], want)
        eager_error, is_finite = _largest_error(want, own)
        overflows |= not is_finite and not torch.equal(_kinds(own), _kinds(want))
        noise = torch.maximum(eager_error, _largest_error(want, moved[part])[0])
        rooms.append(rule.relative * _rms(want))
        noises.append(noise)
        counts.append(want.count_nonzero(1)[:, None])
        for limit in limits:
            rooms[-1] += BOUND_FACTOR * _largest_error(want, limit[part])[0]
    room = torch.cat(rooms) + rule.noises * _pooled(torch.cat(noises), torch.cat(counts))
    return expected | {"exact": exact, "rule": rule, "room": room, "alternatives": [eager] if overflows else []}


def as_gradient(expected: Expected, rounded: list[Tensor], in_half: bool) -> Expected:
    """Adds room for cancellation. `rounded` are float64 results with a rounding error put into every operator.

    A row's error may be small by luck, and another formula may put its own in other rows. So every row gets at least
    the median error of those that have any.
    """
    if (room := expected["room"]) is None:
        return expected
    rows, others = _rows(expected["exact"]), [_rows(other) for other in rounded]
    errors = [torch.cat([_largest_error(rows[part], other[part])[0] for part in _blocks(rows)]) for other in others]
    noise = torch.stack(errors).amax(0)
    if noise.any():
        noise = noise.clamp(min=noise[noise > 0].median())
    factor = CANCELLING_FACTORS["half" if in_half else "wide"]
    return expected | {"room": room + factor * noise, "is_gradient": True}


def _widened(values: Tensor, want: Tensor) -> Tensor:
    """Returns a copy in float64. An FP8 element stands for the value nearest to `want` that rounds to it."""
    return unrounded(values, want) if is_fp8(values.dtype) else values.to(torch.float64, copy=True)


def _kinds(values: Tensor) -> Tensor:
    """Returns 0 for a finite value, and a number of its own for NaN and for each infinity."""
    values = computable(values)
    return values.masked_fill(values.isfinite(), 0).nan_to_num_(1, 2, 3).to(torch.int8)


def _pooled(noise: Tensor, nonzero: Tensor) -> Tensor:
    """Raises the noise of a row that is nearly all zeros, as after a ReLU, to the median of the full rows'. Such a row
    has too few errors for the largest to mean anything."""
    is_full = nonzero >= SHORTEST_ROW
    if is_full.all() or not is_full.any():
        return noise
    return torch.where(is_full | (nonzero == 0), noise, noise.clamp(min=noise[is_full].median()))


def _largest_error(want: Tensor, other: Tensor) -> tuple[Tensor, bool]:
    """Returns each row's largest error over its finite elements, and whether all were finite."""
    error = other.to(torch.float64, copy=True).sub_(want).abs_()
    largest = error.amax(1, keepdim=True)
    if math.isfinite(largest.sum()):
        return largest, True
    return error.nan_to_num_(0, 0, 0).amax(1, keepdim=True), False


def _rms(want: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(want, dim=1, keepdim=True)
    if math.isfinite(norm.sum()):
        return norm / math.sqrt(want.shape[1])
    size = want.abs().nan_to_num_(0, 0, 0)
    largest = size.amax(1, keepdim=True).clamp_(min=1e-300)  # Scaled by this, squaring cannot overflow.
    count = want.isfinite().sum(1, keepdim=True).clamp(min=1)
    norm = torch.linalg.vector_norm(size / largest, dim=1, keepdim=True)
    return norm * largest / count.sqrt()


def _tolerance(expected: Expected, part: slice, stress: bool) -> Tensor:
    rule, room = Rule(*expected["rule"]), expected["room"]
    assert room is not None
    factor = rule.under_stress if stress else 1
    size = _rows(expected["exact"])[part].double().abs()
    return torch.add(room[part] * factor + rule.absolute, size, alpha=rule.relative * factor, out=size)


def compare(actual: Tensor, expected: Expected, stress: bool) -> Comparison:
    name, exact = expected["name"], expected["exact"]
    actual = as_real(actual)
    if (actual.dtype, actual.shape) != (expected["dtype"], exact.shape):
        found = f"{dtype_name(actual.dtype)}{list(actual.shape)}"
        wanted = f"{dtype_name(expected['dtype'])}{list(exact.shape)}"
        return Comparison(math.inf, f"{name} is {found}, and the reference's is {wanted}", is_comparable=False)
    used = math.inf
    if expected["room"] is not None:
        got = _rows(actual)
        if (used := max(_shares(got, expected, part, stress)[1] for part in _blocks(got))) <= 1:
            return Comparison(used)
    wrong = wrong_elements(actual, expected, stress)
    return mismatch_at(actual, expected, wrong, used) if wrong.any() else Comparison(0)


def wrong_elements(actual: Tensor, expected: Expected, stress: bool) -> Tensor:
    """Marks the elements that are out of tolerance. `actual` must be real, and have the expected shape."""
    if expected["room"] is not None:
        got = _rows(actual)
        return torch.cat([_shares(got, expected, part, stress)[0] > 1 for part in _blocks(got)]).view(actual.shape)
    ranking, wrong = expected["ranking"], actual != expected["exact"]
    if ranking and wrong.any():
        wrong = _misranked(actual, expected["exact"], ranking, stress)
    for other in () if ranking else expected["alternatives"]:
        wrong &= actual != other
    return wrong & ~expected["excused"] if "excused" in expected else wrong


def tolerance_of(expected: Expected, stress: bool = False) -> Tensor:
    """Returns each element's tolerance, which is 0 for integers."""
    if expected["room"] is None:
        return torch.zeros_like(expected["exact"], dtype=torch.float64)
    return _tolerance(expected, slice(None), stress).view(expected["exact"].shape)


def recentred(expected: Expected, exact: Tensor) -> Expected:
    """Returns the same rule and noise, centred on the float64 result of other choices."""
    exact = as_real(exact)
    other = expected | {"exact": exact.to(expected["exact"].dtype).contiguous(), "alternatives": []}
    if (room := expected["room"]) is not None and exact.shape == expected["exact"].shape:
        other["room"] = torch.maximum(room, Rule(*expected["rule"]).relative * _rms(_rows(other["exact"]).double()))
    return other


def zeros_pass(expected: Expected, stress: bool) -> bool:
    exact = expected["exact"]
    zeros = torch.zeros((), dtype=expected["dtype"], device=exact.device).expand(exact.shape)
    if expected["room"] is None:
        return bool(exact.numel()) and not compare(zeros, expected, stress).mismatch
    return all(_shares(_rows(zeros), expected, part, stress)[1] <= 1 for part in _blocks(_rows(exact)))


def _shares(rows: Tensor, expected: Expected, part: slice, stress: bool) -> tuple[Tensor, float]:
    """Returns each element's error over its tolerance, and the largest of those."""
    got, want = rows[part], _rows(expected["exact"])[part].double()
    share = _widened(got, want).sub_(want).abs_().div_(_tolerance(expected, part, stress))
    if (largest := float(share.amax())) <= 1:
        return share, largest
    share.nan_to_num_(math.inf, math.inf)
    if is_fp8(got.dtype):  # Overflow is one more rounding boundary.
        for sign in (0, 1, -1):
            moved = want + sign * _tolerance(expected, part, stress).nan_to_num_(0, 0, 0)
            share[equal_or_nan(got, moved.to(got.dtype))] = 0
        got = computable(got)
    share[equal_or_nan(got, want)] = 0
    for other in expected["alternatives"]:
        eager = computable(_rows(other)[part])
        overflows_too = ~got.isfinite() & ~eager.isfinite() & want.isfinite()
        share[overflows_too | ((_kinds(got) == _kinds(eager)) & (_kinds(eager) != _kinds(want)))] = 0
    if "sparing" in expected:
        spared = _shares(rows, expected["sparing"], part, stress)[0]
        share = torch.where(want.isnan(), torch.minimum(share, spared), share)
    if expected.get("is_gradient"):
        for other in (want, *(_rows(eager)[part] for eager in expected["alternatives"])):
            share[~other.isfinite()] = 0
    if expected.get("is_spoilt"):
        share[~got.isfinite()] = 0
    if "excused" in expected:
        share[_rows(expected["excused"])[part]] = 0
    return share, float(share.amax())


def _misranked(actual: Tensor, exact: Tensor, ranking: Ranking, stress: bool) -> Tensor:
    """Marks wrong indices. One is right if its score ties with the winner's, to within the scores' rounding."""
    expected, dim = ranking["scores"], ranking["dim"]
    scores = expected["exact"]
    given, winner = (t.reshape(ranking["shape"]).movedim(dim, -1).long() for t in (actual, exact))
    chosen = given.clamp(0, scores.shape[-1] - 1)
    if ranking["any_order"]:
        # Each index is held to the winner that has its rank; in a sample, whose ranks are unknown, to the nearest.
        own, (ordered, order) = scores.gather(-1, chosen), scores.gather(-1, winner).sort(-1)
        nearest = torch.searchsorted(ordered.contiguous(), own.contiguous()).clamp(max=own.shape[-1] - 1)
        winner = winner.gather(-1, order).gather(-1, own.argsort(-1).argsort(-1) if ranking["distinct"] else nearest)
    best, score = scores.gather(-1, winner), scores.gather(-1, chosen)
    tied = equal_or_nan(score, best)
    if expected["room"] is not None:
        slack = tolerance_of(expected, stress).gather(-1, winner)
        tied |= ((score - best).abs() <= slack) & best.isfinite() & ~ranking["exact_rows"]
    if ranking["first_wins"]:
        tied &= ~ranking["exact_rows"]
    wrong = (given != chosen) | ((given != winner) & ~tied)
    if ranking["distinct"]:
        times_chosen = torch.zeros_like(scores, dtype=torch.long).scatter_add_(-1, chosen, torch.ones_like(chosen))
        wrong |= times_chosen.gather(-1, chosen) > 1
    return wrong.movedim(-1, dim).reshape(actual.shape)


def first_place(marks: Tensor, shape: torch.Size) -> tuple[int, ...]:
    """Returns the index, in a tensor of this shape, of the first element that is marked."""
    first = marks.reshape(-1).to(torch.uint8).argmax()
    return tuple(int(i) for i in torch.unravel_index(first, shape)) if shape else ()


def mismatch_at(actual: Tensor, expected: Expected, wrong: Tensor, used: float) -> Comparison:
    place, count = first_place(wrong, actual.shape), int(wrong.count_nonzero())
    how_far = f", the worst by {used:.3g} times its allowance" if used < math.inf else ""
    return Comparison(
        used,
        f"{expected['name']}{list(place) or ''} is {actual[place].item():.8g}, and should be "
        f"{expected['exact'][place].item():.8g}; {count} of {wrong.numel()} elements are wrong{how_far}",
    )


def place_named(mismatch: str, name: str) -> tuple[int, ...] | None:
    """Returns the element of this result that a message of `mismatch_at` names, or None if it names none."""
    if not (found := re.match(rf"{re.escape(name)}(?:\[([\d, ]+)\])? is \S+, and should be ", mismatch)):
        return None
    return tuple(map(int, found[1].split(","))) if found[1] else ()
