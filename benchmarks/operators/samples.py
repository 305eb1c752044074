"""Samples from `op_db`, and variants of them with special values."""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_unflatten

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool)
VARIANTS = ("own", "nan", "inf", "-inf", "max", "min", "tiny", "zeros", "all min", "-1", "whole", "mixed")
"""Each variant is run on the kernel that was compiled for the sample. See `varied`."""
_UNINITIALISED = ("empty", "resize")
_WIDE = (7, 61)
"""This shape has whole vectors and a tail, and room for every pair of special values."""


@dataclass(frozen=True)
class Sample:
    operator: str
    label: str
    function: Callable[..., Any]
    leaves: list[Any]
    structure: TreeSpec
    is_elementwise: bool
    has_matmul: bool = False
    """Near the limits of float32, whether a matmul overflows depends on its order and its use of FMA."""

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]

    def with_tensors(self, tensors: Sequence[Tensor], note: str = "") -> "Sample":
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, Tensor) else leaf for leaf in self.leaves]
        return replace(self, leaves=leaves, label=self.label + note)

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        args, kwargs = tree_unflatten(self.with_tensors(tensors).leaves, self.structure)
        return [leaf for leaf in tree_leaves(self.function(*args, **kwargs)) if isinstance(leaf, Tensor)]

    def __str__(self) -> str:
        shown = [f"{str(x.dtype)[6:]}{list(x.shape)}" if isinstance(x, Tensor) else x for x in self.leaves]
        return f"{self.operator} {self.label} {tree_unflatten(shown, self.structure)}"


def operators() -> list[Any]:
    from torch.testing._internal.common_methods_invocations import op_db

    return [op for op in op_db if not any(word in op.name for word in _UNINITIALISED)]


def samples_of(op: Any, dtype: torch.dtype, most: int | None, seed: int, requires_grad: bool = False) -> list[Sample]:
    """Returns the first `most` of the operator's samples, shuffled."""
    from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo

    if dtype not in op.supported_dtypes("cpu"):
        return []
    torch.manual_seed(seed)
    is_elementwise, found = isinstance(op, UnaryUfuncInfo | BinaryUfuncInfo), []
    every = op.sample_inputs("cpu", dtype, requires_grad, set_seed=False)
    for k, given in enumerate(itertools.islice(every, most)):
        leaves, structure = tree_flatten(((given.input, *given.args), given.kwargs))
        found.append(Sample(op.full_name, f"{str(dtype)[6:]} #{k}", op.op, leaves, structure, is_elementwise))
    random.Random(f"{op.full_name} {dtype} {seed}").shuffle(found)
    return found


def is_repeatable(sample: Sample) -> bool:
    """Returns whether eager accepts the sample, returns tensors, and draws no random numbers."""
    before = torch.get_rng_state()
    try:
        results = sample([copy_of(tensor) for tensor in sample.tensors])
    except Exception:  # noqa: BLE001  Each operator refuses in its own way.
        return False
    is_dense = all(tensor.layout == torch.strided for tensor in (*results, *sample.tensors))
    return bool(results) and is_dense and torch.equal(before, torch.get_rng_state())


def widened(sample: Sample) -> Sample:
    """Lengthens a sample. PyTorch's are mostly shorter than a vector, and would run only a kernel's tail."""
    length = sample.tensors[0].shape[-1]

    def wide(tensor: Tensor) -> Tensor:
        if sample.is_elementwise and tensor.numel():
            return tensor.flatten()[torch.randint(tensor.numel(), _WIDE)]
        if tensor.dim() and tensor.shape[-1] == length and tensor.numel():
            columns = torch.randint(length, (*tensor.shape[:-1], max(length, 37)))
            return tensor.gather(-1, columns)
        return tensor

    return sample.with_tensors([wide(t) if t.layout == torch.strided else t for t in sample.tensors], ", wide")


def emptied(sample: Sample) -> Sample:
    length = len(sample.tensors[0])
    tensors = [t[:0] if t.layout == torch.strided and t.dim() and len(t) == length else t for t in sample.tensors]
    return sample.with_tensors(tensors, ", empty")


def copy_of(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Copies a tensor with its strides, unless its elements share memory."""
    if 0 in tensor.stride() or not tensor.numel():
        return tensor.detach().to(dtype or tensor.dtype, copy=True).contiguous()
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype or tensor.dtype).copy_(tensor.detach())


def _specials(dtype: torch.dtype) -> dict[str, list[float]]:
    if dtype == torch.bool:
        return {"zeros": [0], "max": [1]}
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        minus_one = -1 if limits.min else limits.max
        return {"max": [limits.max], "min": [limits.min], "zeros": [0], "-1": [minus_one], "whole": [1, 2, 7, 64]}
    info = torch.finfo(dtype)
    return {
        **{name: [float(name)] for name in ("nan", "inf", "-inf", "-1")},
        "max": [info.max],
        "min": [info.min],
        "tiny": [info.tiny, -info.tiny, info.tiny * info.eps],
        "zeros": [0.0, -0.0],
        "whole": [1, 2, -2, 0.5, -0.5, 2.5, 8, 100],
    }


def varied(sample: Sample, variant: str, rng: random.Random) -> list[Tensor] | None:
    """Returns the sample's tensors with special values in them, or None if the variant does not apply."""
    tensors = _planted(sample, variant, rng)
    if tensors and sample.operator == "div.trunc_rounding" and tensors[0].dtype in (torch.int32, torch.int64):
        tensors[0].clamp_(min=-torch.iinfo(tensors[0].dtype).max)  # Eager dies of SIGFPE on the lowest over -1.
    if tensors and sample.operator.endswith("embedding_bag") and _has_undefined_bags(sample.with_tensors(tensors)):
        return None
    return tensors


def _has_undefined_bags(sample: Sample) -> bool:
    """Eager does not always refuse offsets that fall or that end early, and its own routines then disagree. A kernel
    hands such a call to the reference, which the sweep would take for an error."""
    (_, indices), options = tree_unflatten(sample.leaves, sample.structure)
    if (offsets := options.get("offsets")) is None:
        return False
    ends_early = options.get("include_last_offset") and offsets[-1] < len(indices)
    return bool(ends_early or (offsets[1:] < offsets[:-1]).any())


def _planted(sample: Sample, variant: str, rng: random.Random) -> list[Tensor] | None:
    """Most variants change one tensor. NaN, infinities and limits go in one place, since with more a sum would depend
    on its order. `mixed` is for elementwise operators, and draws every element from all the special values."""
    tensors = [copy_of(tensor) for tensor in sample.tensors]
    if variant == "own":
        return tensors
    filled = [t for t in tensors if t.numel() and not t.is_complex()]
    if variant == "mixed":
        for tensor in filled:
            _plant(tensor, [v for values in _specials(tensor.dtype).values() for v in values], tensor.numel(), rng)
        return tensors if filled and sample.is_elementwise else None
    name = variant.removeprefix("all ")
    if not (targets := [t for t in filled if name in _specials(t.dtype)]):
        return None
    target = targets[0] if variant == "all min" else rng.choice(targets)
    counts = {"all min": target.numel(), **dict.fromkeys(("tiny", "zeros", "whole"), math.ceil(target.numel() * 0.7))}
    values = _specials(target.dtype)[name]
    if sample.has_matmul and name in ("max", "min") and target.dtype in (torch.float32, torch.bfloat16):
        values = [value / 2**16 for value in values]
    _plant(target, values, counts.get(variant, 1), rng)
    return tensors


def _plant(tensor: Tensor, values: list[float], count: int, rng: random.Random) -> None:
    flat = tensor.flatten().clone()
    flat[rng.sample(range(len(flat)), count)] = torch.tensor(rng.choices(values, k=count), dtype=tensor.dtype)
    tensor.copy_(flat.view(tensor.shape))


def batches(samples: Sequence[Sample], size: int) -> Iterator[Sequence[Sample]]:
    for start in range(0, len(samples), size):
        yield samples[start : start + size]
