"""Decides whether a result agrees with eager's. Each element is judged alone, so one huge value excuses no other."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.operators.samples import Sample, copy_of
from gpu_runner.problem.precision import in_float64
from gpu_runner.verify.tolerance import compare, expect, first_place

TOLERANCES = {torch.float16: (1e-3, 1e-5), torch.bfloat16: (1.6e-2, 1e-5)}
SINGLE = (1.3e-6, 1e-5)
"""Tolerances are relative and absolute, as in `torch.testing.assert_close`."""
_EITHER_ZERO = re.compile(
    r"(?<!cum)(?<!soft)(max|min)(imum|_pool.d|\b)|clamp|softshrink|(interpolate|upsample).(bi|tri)linear"
)
"""In these, eager gives 0.0 in one place and -0.0 in another: in a vector loop and in its scalar tail, or, when it
interpolates, in two memory layouts."""
NUDGES = 6
NOISES = 4
"""An ill-conditioned element may be off by this many times what an ulp's change in the inputs does to it."""


def run_eagerly(sample: Sample, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns the results, and then the arguments as the call left them."""
    given = [copy_of(tensor) for tensor in tensors]
    return [*sample(given), *given]


def _in_float64(sample: Sample, tensors: Sequence[Tensor], is_nudged: bool) -> list[Tensor]:
    def widened(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        wide = copy_of(tensor, torch.float64)
        if is_nudged:
            wide *= 1 + (torch.rand(wide.shape, dtype=torch.float64) * 2 - 1) * torch.finfo(tensor.dtype).eps
        return wide

    with in_float64(False):
        return run_eagerly(sample, [widened(tensor) for tensor in tensors])


def _agrees(got: Tensor, want: Tensor, slack: Tensor | float = 0) -> Tensor:
    if not got.is_floating_point():
        return got == want.to(got.dtype)
    relative, absolute = TOLERANCES.get(got.dtype, SINGLE)
    rounded, got, want = want.to(got.dtype).double(), got.double(), want.double()
    is_close = ((got - want).abs() <= absolute + relative * want.abs() + slack) & want.isfinite() & got.isfinite()
    is_same = (got == rounded) | (got.isnan() & want.isnan())
    return (is_close | is_same) & ~((got == 0) & (want == 0) & (got.signbit() != want.signbit()))


class _StableRanking(TorchDispatchMode):
    """Sorts and takes a top-k stably. Unless asked to, PyTorch promises no order among equal values."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        aten, result = torch.ops.aten, func(*args, **(kwargs or {}))
        if func not in (aten.sort.default, aten.sort.stable, aten.topk.default) or not args[0].dim():
            return result
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | (kwargs or {})
        dim, descending = given.get("dim", -1), given.get("descending", given.get("largest", "k" in given))
        ranked = torch.sort(args[0], dim=dim, descending=bool(descending), stable=True)
        return tuple(part.narrow(dim, 0, result[0].shape[dim]) for part in ranked)


def disagreement(sample: Sample, tensors: Sequence[Tensor], got: Sequence[Tensor], eager: list[Tensor]) -> str | None:
    """Describes the first difference. Where eager overflows or rounds badly, float64's answer is accepted too."""
    if (fault := _difference(sample, tensors, got, eager)) and re.search("sort|topk|quantile", sample.operator):
        with _StableRanking():  # type: ignore[no-untyped-call]
            return _difference(sample, tensors, got, run_eagerly(sample, tensors))
    return fault


def passes_the_gates(sample: Sample, tensors: Sequence[Tensor], got: Sequence[Tensor], eager: list[Tensor]) -> bool:
    """Applies the gates' rule, which judges an element beside its row. A gradient's terms often cancel. Eager
    itself then misses the rule above, and the order of the terms decides a zero's sign."""
    try:
        exact, nudged = (_in_float64(sample, tensors, is_nudged) for is_nudged in (False, True))
    except (RuntimeError, TypeError):
        return False
    expected = (expect("", *references) for references in zip(eager, exact, nudged, strict=True))
    return not any(compare(own, wanted, stress=False).mismatch for own, wanted in zip(got, expected, strict=True))


def _difference(sample: Sample, tensors: Sequence[Tensor], got: Sequence[Tensor], eager: list[Tensor]) -> str | None:
    is_elementwise = torch.tensor(sample.is_elementwise)
    for k, (own, want) in enumerate(zip(got, eager, strict=True)):
        if (own.dtype, own.shape) != (want.dtype, want.shape):
            return f"result {k} is {own.dtype}{list(own.shape)}, and eager's is {want.dtype}{list(want.shape)}"
        if own.is_complex():
            own, want = (torch.view_as_real(t.resolve_conj()) for t in (own, want))
        right = _agrees(own, want)
        if _EITHER_ZERO.search(sample.operator):
            right |= own == want
        if sample.operator == "logit" and k:  # At -0.0, its slope is -inf in eager's vector loop and inf in the tail.
            right |= own.isinf() & want.isinf() & (tensors[0] == 0)
        if right.all():
            continue
        try:
            exact, *nudged = (_in_float64(sample, tensors, n > 0)[k] for n in range(NUDGES + 1))
        except (RuntimeError, TypeError):
            exact, nudged = want, [want]
        noise = torch.stack([(other.double() - exact.double()).abs() for other in nudged]).nan_to_num(0, 0, 0).amax(0)
        right |= _agrees(own, exact, NOISES * noise)
        # Once a sum has overflowed, its order decides between NaN and the infinities.
        right |= ~own.isfinite() & ~want.isfinite() & exact.isfinite() & ~is_elementwise
        if not right.all():
            at = first_place(~right, own.shape)
            seen = [t[at].item() for t in tensors if t.shape == own.shape]
            return (
                f"result {k}{list(at)} is {own[at].item()}; eager gives {want[at].item()} and float64 "
                f"{exact[at].item()}{f', from {seen}' if seen else ''}; {int((~right).sum())} of {own.numel()} differ"
            )
    return None
