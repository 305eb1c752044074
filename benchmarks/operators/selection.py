"""Chooses the samples that the generator may lower, without the cost of exporting each."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.operators.differentiating import Differentiated, differentiated
from benchmarks.operators.samples import DTYPES, Sample, copy_of, emptied, is_repeatable, samples_of, widened
from gpu_runner.compiler.frontend.capture import quiet
from gpu_runner.compiler.frontend.decompositions import decompositions
from gpu_runner.compiler.lowering.ops import LIBRARY, LOWERINGS

_REPLACED_BY_EXPORT = {
    "native_batch_norm",
    "lift_fresh",
    "take",
    "view_copy",
    "permute_copy",
    "narrow_copy",
    "unbind_copy",
}
_KNOWN = {*LOWERINGS, *LIBRARY, *_REPLACED_BY_EXPORT}


class _Decomposing(TorchDispatchMode):
    """Notes whether a call comes down to operators that the generator knows."""

    def __init__(self, table: Mapping[Any, Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.table, self.is_known = table, True
        self.has_matmul = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        self.has_matmul |= name in (*LIBRARY, "linalg_cross", "dot", "mv", "vdot")
        # Export turns an operator that works in place into the one that does not.
        plain = name if name.endswith("__") else name.removesuffix("_")
        if plain not in _KNOWN:
            pure = getattr(getattr(torch.ops.aten, plain, None), func._overloadname, func)
            with self:
                result = self.table.get(pure, pure.decompose)(*args, **kwargs or {})
            self.is_known &= result is not NotImplemented
        return func(*args, **kwargs or {})


def _screened(sample: Sample, table: Mapping[Any, Any]) -> Sample | None:
    """Returns the sample, or None if the compiler cannot lower it."""
    tensors = [copy_of(tensor) for tensor in sample.tensors]
    try:
        with _Decomposing(table) as mode:
            results = sample(tensors)
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError):
        return sample  # Some decompositions run only under export, which then decides.
    if not mode.is_known or any(tensor.dtype not in (*DTYPES, torch.int16) for tensor in (*tensors, *results)):
        return None
    # The hinge loss sums its inputs times 1 or -1.
    return replace(sample, has_matmul=mode.has_matmul or "hinge" in sample.operator)


def _chosen(op: Any, most: int | None, seed: int, table: Mapping[Any, Any]) -> list[Sample]:
    def usable(samples: Iterable[Sample], count: int | None) -> list[Sample]:
        return list(itertools.islice(filter(None, (_screened(s, table) for s in samples if is_repeatable(s))), count))

    def derived(make: Callable[[Sample], Sample], samples: list[Sample]) -> list[Sample]:
        shaped = [s for s in samples if s.tensors and s.tensors[0].dim() and s.tensors[0].numel()]
        return usable(map(make, shaped[:4]), 1)

    first, *others = [dtype for dtype in DTYPES if dtype in op.supported_dtypes("cpu")] or [DTYPES[0]]
    every = samples_of(op, first, None, seed)
    if not usable((s for s in every if all(tensor.numel() for tensor in s.tensors)), 1):
        return []
    chosen = usable(every, most)
    chosen += [*derived(widened, chosen), *derived(emptied, chosen)]
    if most is not None and (whole := [dtype for dtype in others if not dtype.is_floating_point]):
        others = [dtype for dtype in others if dtype.is_floating_point]
        others.append(random.Random(f"{op.full_name} {seed}").choice(whole))
    for dtype in others:
        few = usable(samples_of(op, dtype, 40, seed), 4)
        chosen += derived(widened, few) or few[:1]
    return chosen


def chosen_samples(ops: Iterable[Any], most: int | None, seed: int) -> Iterator[Sample]:
    """For each operator, up to `most` of its samples in its first dtype, one made longer and one made empty; and one
    in each other dtype. Under a limit, one integer or boolean dtype is drawn to stand for all."""
    table = decompositions().materialize()
    for op in ops:
        with quiet(), torch.no_grad():
            chosen = _chosen(op, most, seed, table)
        yield from chosen


def _with_gradients(op: Any, most: int | None, seed: int, table: Mapping[Any, Any]) -> list[Differentiated]:
    def usable(sample: Sample, wanted: list[bool]) -> Differentiated | None:
        with torch.no_grad():
            screened = _screened(sample, table) if is_repeatable(sample) else None
        return differentiated(screened, wanted) if screened else None

    every = samples_of(op, torch.float32, None, seed, requires_grad=True) if op.supports_autograd else []
    filled = (s for s in every if all(tensor.numel() for tensor in s.tensors))
    found = (usable(sample, [tensor.requires_grad for tensor in sample.tensors]) for sample in filled)
    chosen = list(itertools.islice(filter(None, found), most))
    wide = (usable(widened(s.forward), s.wanted) for s in chosen[:4] if s.tensors[0].dim())
    return [*chosen, *itertools.islice(filter(None, wide), 1)]


def samples_with_gradients(ops: Iterable[Any], most: int | None, seed: int) -> Iterator[Differentiated]:
    """For each operator that has a derivative, up to `most` of its float32 samples, and one made longer. Those with
    an empty tensor are left out, since PyTorch runs them."""
    table = decompositions().materialize()
    for op in ops:
        with quiet():
            chosen = _with_gradients(op, most, seed, table)
        yield from chosen
