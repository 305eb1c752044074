"""Runs code at sizes that this machine has no memory for, to learn its shapes, strides and launches.

A *hollow* tensor is a plain CPU tensor over read-only pages of zeros, which take no memory. Unlike a fake tensor, it
has an address and passes a kernel's checks of its type and device.
"""

import contextlib
import mmap
import warnings
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_map_only

from agent_runtime.contracts.problem import Problem
from gpu_runner.problem.loading import tensors_in
from gpu_runner.problem.memory import size_bytes
from gpu_runner.problem.sizing import measure

LARGEST_EMULATED_BYTES = 100_000_000
"""A larger problem is never run at its own size unless its hardware is present."""
LARGEST_FILLED_BYTES = 4_000_000
"""Smaller tensors keep their values, since positions, lengths and offsets may steer the code."""


def is_too_large(problem: Problem, folder: str) -> bool:
    is_traceable = problem.framework == "torch" and not problem.live
    return is_traceable and measure(problem, folder).size_bytes > LARGEST_EMULATED_BYTES


def hollow_if_large(problem: Problem, folder: str) -> contextlib.AbstractContextManager[Any]:
    """Returns the context in which to load and call a problem whose hardware is absent. It can be entered again."""
    return Hollow() if is_too_large(problem, folder) else contextlib.nullcontext()


def is_hollow() -> bool:
    """Whether results may now be zeros in place of their values."""
    return any(isinstance(mode, Hollow) for mode in _get_current_dispatch_mode_stack())


class Hollow(TorchDispatchMode):
    """Skips every operator that reads or makes a large tensor. Its results are zeros, and large ones are hollow."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._faking = FakeTensorMode(allow_fallback_kernels=False)
        self.most_elements = 0
        """The number of elements in the largest tensor that was made."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = tensors_in([args, kwargs])
        is_traced = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
        if is_traced or func.is_view or torch.Tag.inplace_view in func.tags or not all(map(_is_plain, given)):
            return func(*args, **kwargs)
        reads_large = any(tensor.untyped_storage().nbytes() > LARGEST_FILLED_BYTES for tensor in given)
        try:
            with self._faking:
                fakes = {id(t): torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="cpu") for t in given}
                fake_args, fake_kwargs = tree_map_only(Tensor, lambda t: fakes[id(t)], (args, kwargs))
                results = func(*fake_args, **fake_kwargs)
        except Exception:
            if reads_large and func._schema.is_mutable:
                raise
            return func(*args, **kwargs)
        made = tensors_in(results)
        if not all(t.device.type == "cpu" and t.layout is torch.strided for t in made):
            return func(*args, **kwargs)
        if not reads_large and all(size_bytes(t) <= LARGEST_FILLED_BYTES for t in made):
            return func(*args, **kwargs)
        self.most_elements = max([self.most_elements, *(t.numel() for t in made)])
        originals = {id(fakes[id(t)]): t for t in given}
        return tree_map_only(Tensor, lambda t: originals[id(t)] if id(t) in originals else _zeros_like(t), results)


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.layout is torch.strided


def _zeros_like(fake: Tensor) -> Tensor:
    if (size := size_bytes(fake)) <= LARGEST_FILLED_BYTES:
        storage = torch.zeros(size, dtype=torch.uint8, device="cpu").untyped_storage()
    else:
        with warnings.catch_warnings(action="ignore"):  # Torch warns that the pages cannot be written.
            pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ)
            storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    return torch.empty(0, dtype=fake.dtype, device="cpu").set_(storage, 0, fake.shape, fake.stride())
