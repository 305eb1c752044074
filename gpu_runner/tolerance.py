"""When a kernel's output counts as equal to the reference's. docs/verification.md gives the reasoning."""

from dataclasses import dataclass
from typing import TypedDict

import torch
from torch import Tensor

from gpu_runner.wire import dtype_name

STRESS_FACTOR = 50
SHORTEST_ROW = 16
_BLOCK = 1 << 22
"""Elements compared at a time, to bound the float64 temporaries."""


class Expected(TypedDict):
    name: str
    dtype: torch.dtype
    exact: Tensor
    """The result in float64, or the integers or booleans that a float64 run gives."""
    noise: Tensor | None
    """For each row, how far rounding alone moves the result."""
    alternatives: list[Tensor]
    """Results that are as valid: eager's where it overflows, and other winners of a near tie."""


@dataclass(frozen=True)
class Comparison:
    used: float
    """The largest share of its allowance that any element took."""
    mismatch: str | None = None


def _rows(tensor: Tensor) -> Tensor:
    long_enough = tensor.dim() and tensor.shape[-1] >= SHORTEST_ROW
    return tensor.reshape(-1, tensor.shape[-1]) if long_enough else tensor.reshape(1, -1)


def expect(name: str, eager: Tensor, exact: Tensor, nudged: Tensor) -> Expected:
    """`nudged` is the float64 result with every float input moved by one float32 ulp."""
    if eager.is_complex():
        eager, exact, nudged = (torch.view_as_real(t.resolve_conj()) for t in (eager, exact, nudged))
    if not eager.is_floating_point() or not eager.numel():
        return Expected(
            name=name, dtype=eager.dtype, exact=exact.to(eager.dtype), noise=None, alternatives=[eager, nudged]
        )
    exact = exact.double().contiguous()
    noise = torch.zeros(len(_rows(exact)), 1, dtype=torch.float64, device=exact.device)
    for other in (eager, nudged):
        error = _rows((exact - other).abs_().nan_to_num_(0, 0, 0))
        noise = torch.maximum(noise, error.amax(1, keepdim=True))
    overflows = not torch.equal(eager.isfinite(), exact.isfinite())
    return Expected(name=name, dtype=eager.dtype, exact=exact, noise=noise, alternatives=[eager] if overflows else [])


def compare(actual: Tensor, expected: Expected, stress: bool) -> Comparison:
    name, exact = expected["name"], expected["exact"]
    actual = torch.view_as_real(actual) if actual.is_complex() else actual
    if (actual.dtype, actual.shape) != (expected["dtype"], exact.shape):
        found, wanted = (
            f"{dtype_name(d)}{list(t.shape)}" for d, t in ((actual.dtype, actual), (expected["dtype"], exact))
        )
        return Comparison(float("inf"), f"{name} is {found}, and the reference's is {wanted}")
    if expected["noise"] is None:
        wrong = actual != exact
        for other in expected["alternatives"]:
            wrong &= actual != other
        return _mismatch(actual, expected, wrong, "") if wrong.any() else Comparison(0)

    got, want = _rows(actual), _rows(exact)
    eager = [_rows(t) for t in expected["alternatives"]]
    wrong, used = torch.empty_like(got, dtype=torch.bool), 0.0
    step = max(_BLOCK // want.shape[1], 1)
    for start in range(0, len(want), step):
        part = slice(start, start + step)
        share = _share(got[part], want[part], expected["noise"][part], STRESS_FACTOR if stress else 1)
        for other in eager:
            alike = got[part].isfinite() == other[part].isfinite()
            share[alike & (other[part].isfinite() != want[part].isfinite())] = 0
        wrong[part] = share > 1
        used = max(used, float(share.max()))
    if used <= 1:
        return Comparison(used)
    return _mismatch(
        actual, expected, wrong, f", the worst by {used:.3g} times its allowance" if used < float("inf") else ""
    )


def _share(got: Tensor, want: Tensor, noise: Tensor, factor: float) -> Tensor:
    """Each element's error over its allowance."""
    info = torch.finfo(got.dtype)
    relative, noises, floor = (
        (2e-5, 8, 1.2e-38) if info.bits >= 32 else (info.eps, 2, max(info.tiny * info.eps, 1.2e-38))
    )
    finite = want.isfinite()
    size = want.abs().nan_to_num_(0, 0, 0)
    # Scaled by the row's peak, so that squaring cannot overflow.
    peak = size.amax(1, keepdim=True).clamp_(min=1e-300)
    rms = (
        torch.linalg.vector_norm(size / peak, dim=1, keepdim=True)
        * peak
        / finite.sum(1, keepdim=True).clamp(min=1).sqrt()
    )
    allowance = size.add_(rms).mul_(relative).add_(noise * noises).mul_(factor).add_(floor)
    share = (want - got).abs_().div_(allowance).nan_to_num_(torch.inf, torch.inf)
    if not finite.all():
        share[(got == want) | (got.isnan() & want.isnan())] = 0
    return share


def _mismatch(actual: Tensor, expected: Expected, wrong: Tensor, how_far: str) -> Comparison:
    first = wrong.reshape(-1).to(torch.uint8).argmax()
    place = tuple(int(i) for i in torch.unravel_index(first, actual.shape)) if actual.dim() else ()
    return Comparison(
        float("inf"),
        f"{expected['name']}{list(place) or ''} is {actual[place].item():.8g}, and should be "
        f"{expected['exact'][place].item():.8g}; {int(wrong.sum())} of {wrong.numel()} elements are wrong{how_far}",
    )
