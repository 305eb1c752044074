"""Runs eager code with dropout masks that the caller supplies, so that it has one right answer."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch.utils._python_dispatch import TorchDispatchMode

Masks = Callable[[int, Tensor, float], Tensor]
"""It takes a dropout's number in the order of the calls, its input and its `p`, and returns which elements are kept."""
_SEEDING = threading.Lock()


@contextlib.contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Seeds torch's generators, and keeps other seeded threads from drawing until the block ends."""
    with _SEEDING:
        if seed is not None:  # `torch.manual_seed` takes longer than a small kernel does.
            torch.default_generator.manual_seed(seed)
            if torch.cuda.is_initialized():
                torch.cuda.manual_seed(seed)
        yield


def draws_a_mask(tensor: Tensor, p: Any, train: bool | None) -> bool:
    return train is not False and isinstance(p, float) and 0 < p < 1 and 0 not in tensor.shape


@contextlib.contextmanager
def with_masks(masks: Masks) -> Iterator[None]:
    # Without the Python dispatcher, a CPU's dropout would arrive as a `bernoulli_` like any other.
    with enable_python_dispatcher(), _Masking(masks):
        yield


class _Masking(TorchDispatchMode):
    def __init__(self, masks: Masks) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._masks, self._numbers = masks, itertools.count()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.native_dropout.default and draws_a_mask(*args):
            mask = self._masks(next(self._numbers), *args[:2])
            return args[0] * mask * (1 / (1 - args[1])), mask
        if is_random_composite(func):
            with self:
                return func.decompose(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def is_random_composite(func: Any) -> bool:
    """Under inference_mode a mode sees `dropout` and attention whole."""
    return torch.Tag.nondeterministic_seeded in func.tags and func._can_decompose()
