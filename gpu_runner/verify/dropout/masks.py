"""The masks that the reference's dropouts use, and the ways of drawing them that are known in advance."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from agent_runtime.errors import UndecidedError
from gpu_runner.compiler.frontend.training.dropout import KEY_RANGE, keep_mask
from gpu_runner.problem.backward.step import TrainingStep, gradients_of, split_request
from gpu_runner.problem.cases import copied_all
from gpu_runner.problem.dropout import draws_a_mask, seeded, with_masks
from gpu_runner.problem.loading import tensors_in


class Draw(NamedTuple):
    """One call of dropout in the reference."""

    like: Tensor
    """A meta tensor with its input's shape, strides and dtype."""
    p: float


class Found(NamedTuple):
    kept: list[Tensor]
    unseen: list[Tensor] | None = None
    """The elements that nothing the kernel returned depended on, if there are any. They are taken as kept."""


def draws_of(step: TrainingStep, arguments: list[Any]) -> list[Draw]:
    """Runs a step of the reference, which may update its state, and lists its dropouts in order."""
    draws: list[Draw] = []

    def listed(_: int, tensor: Tensor, p: float) -> Tensor:
        draws.append(Draw(torch.empty_like(tensor, device="meta"), p))
        return torch.ones_like(tensor, dtype=torch.bool)

    *inputs, request = copied_all(arguments)
    with with_masks(listed):
        forward, count = step.forward_pass(inputs, request["updates_inputs"]), len(draws)
        if count:
            gradients_of(forward, request["upstream_gradients"])
    if len(draws) > count:
        raise UndecidedError(
            "cannot be decided: the reference draws its dropout again in the backward pass, as it does under "
            "torch.utils.checkpoint. Leave the checkpoint out of the problem"
        )
    return draws


def _by_keys(draws: list[Draw], device: str) -> list[Tensor]:
    keys = torch.randint(*KEY_RANGE, (len(draws), 2), dtype=torch.int32, device=device)
    return [keep_mask(keys, index, draw.like.shape, draw.p) for index, draw in enumerate(draws)]


def _as_eager(draws: list[Draw], device: str) -> list[Tensor]:
    return [torch.dropout(torch.ones_like(draw.like, device=device), draw.p, True) != 0 for draw in draws]


GENERATORS: dict[str, Callable[[list[Draw], str], list[Tensor]]] = {
    "Fusewright's counter-based generator": _by_keys,
    "eager's dropout": _as_eager,
}


def drawn_by(generator: str, draws: list[Draw], device: str, seed: int) -> list[Tensor]:
    with torch.random.fork_rng([0] if device != "cpu" else [], device_type=device), seeded(seed):
        return GENERATORS[generator](draws, device)


def placeholder(number: int, tensor: Tensor, p: float) -> Tensor:
    """Returns a mask that is the same in every run, and unrelated to any kernel's."""
    uniform = torch.rand(
        tensor.shape, dtype=torch.float32, device="cpu", generator=torch.Generator().manual_seed(number)
    )
    return (uniform >= p).to(tensor.device)


def applying(masks: list[Tensor]) -> contextlib.AbstractContextManager[None]:
    def mask_for(number: int, tensor: Tensor, _: float) -> Tensor:
        if number >= len(masks) or masks[number].shape != tensor.shape:
            raise UndecidedError(
                "cannot be decided: the sizes of the reference's dropouts depend on its inputs' values"
            )
        return masks[number]

    return with_masks(mask_for)


@contextlib.contextmanager
def relaxing(masks: list[Tensor], device: str) -> Iterator[None]:
    """Makes each dropout multiply by a mask of real numbers. That is done above autograd, unlike in `with_masks`, so
    the masks get gradients."""
    left = iter(masks)

    def dropout(tensor: Tensor, p: float, train: bool) -> Tensor:
        return tensor * next(left) / (1 - p) if draws_a_mask(tensor, p, train) else tensor * (not train or p < 1)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("dropout", dropout, f"Autograd{device.upper()}")
        yield


def shapes_of(arguments: list[Any]) -> str:
    """Under one seed, a kernel's masks depend only on this."""
    return repr([tuple(tensor.shape) for tensor in tensors_in(split_request(arguments)[0])])
