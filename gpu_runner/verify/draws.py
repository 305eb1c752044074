"""Gives a forward pass that samples one right answer: the one that follows from a seed of PyTorch's generator.

A kernel leaves the drawing of noise to PyTorch and does the rest itself. So under one seed it gets eager's noise, and
it leaves the generator where eager does.
"""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from agent_runtime.errors import UndecidedError
from gpu_runner.problem.dropout import seeded

NOISE = ("exponential", "exponential_", "uniform", "uniform_", "rand", "rand_like")
"""The operators that a sampler draws from. What they give depends on no tensor's values."""


def is_sampling(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the gates can judge this draw. Several samples with replacement do not come from a race of noise."""
    if kwargs.get("generator") is not None:
        return False
    if func is torch.ops.aten.multinomial.default:
        return args[1] == 1 or not any(args[2:])
    return func.overloadpacket.__name__ in NOISE


def generator_of(device: str) -> torch.Generator:
    return torch.cuda.default_generators[torch.cuda.current_device()] if device == "cuda" else torch.default_generator


def generator_digest(device: str) -> int:
    return zlib.crc32(generator_of(device).get_state().numpy().tobytes())


def raced(probabilities: Tensor, noise: Tensor, count: int) -> Tensor:
    """Returns what `multinomial` does, given exponential noise."""
    scores = probabilities / noise
    return scores.argmax(-1, keepdim=True) if count == 1 else scores.topk(count).indices


class Drawing(TorchDispatchMode):
    """Makes a pass draw what it would after `manual_seed(seed)`, whatever other threads draw meanwhile.

    `multinomial` runs as its race, so that the modes around this one see a ranking, which a near tie may leave open.
    """

    def __init__(self, device: str, seed: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.noise: list[Tensor] = []
        self._generator = generator_of(device)
        self._state = torch.Generator(self._generator.device).manual_seed(seed).get_state()

    @property
    def digest(self) -> int:
        """What `generator_digest` would give after the pass."""
        return zlib.crc32(self._state.numpy().tobytes())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_sampling(func, args, kwargs := kwargs or {}):
            return func(*args, **kwargs)
        if func is not torch.ops.aten.multinomial.default:
            result, self._state = self._drawn(func, *args, **kwargs)
            self.noise.append(result.clone())
            return result
        own, after = self._drawn(func, *args, **kwargs)
        noise, self._state = self._drawn(torch.empty_like(args[0]).exponential_)
        self.noise.append(noise)
        result = raced(args[0], noise, args[1])
        if not (torch.equal(result, own) and torch.equal(self._state, after)):
            raise UndecidedError("cannot be decided: this PyTorch's multinomial is not a race of exponential noise")
        return result

    def _drawn(self, draw: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Returns the draw's result and the generator's state after it."""
        with seeded(None):
            usual = self._generator.get_state()
            self._generator.set_state(self._state)
            try:
                return draw(*args, **kwargs), self._generator.get_state()
            finally:
                self._generator.set_state(usual)


class Replaying(TorchDispatchMode):
    """Gives a float64 pass the noise that eager drew. Drawing in float64 would give other numbers."""

    def __init__(self, noise: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._noise = iter(noise)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_sampling(func, args, kwargs := kwargs or {}):
            return func(*args, **kwargs)
        if (drawn := next(self._noise, None)) is None:
            raise RuntimeError("it draws more often than in eager")
        noise = drawn.to(torch.float64, copy=True)
        if func is torch.ops.aten.multinomial.default:
            return raced(args[0], noise, args[1])
        return args[0].copy_(noise) if func._schema.is_mutable else noise
