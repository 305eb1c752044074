"""Short runs of timed calls. Each call gets new values, and a sample of what it returns is kept for checking."""

import ctypes
import gc
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from gpu_runner.measure.clock import Clock, Watcher, unwatched
from gpu_runner.problem.adapter import Adapter
from gpu_runner.problem.feed import Feed
from gpu_runner.problem.memory import peak_bytes
from gpu_runner.problem.results import outputs_of

SAMPLE = 512
WARMING_S, MOST_WARMING = 0.003, 12
"""After another process has run, a short call needs several repeats to get back to its usual time."""


def sample_places(count: int, seed: int, device: torch.device) -> Tensor:
    if count <= SAMPLE:
        return torch.arange(count, device=device)
    return torch.randint(count, (SAMPLE,), device="cpu", generator=torch.Generator().manual_seed(seed)).to(device)


def warming_seeds(after: int) -> list[int]:
    return list(range(after + 1, after + 1 + MOST_WARMING))


class Bursts:
    def __init__(self, device: str, inputs: list[Any], ripple: float, restored: dict[str, Tensor], probe: str) -> None:
        """`restored` is the state that a call updates, as it must be before each."""
        self._native = ctypes.CDLL(probe)
        self._native.use_pool()
        self.device, self.restored = device, restored
        self.clock, self.feed = Clock(device), Feed(inputs, ripple)
        self.last: Any = None
        """What the latest timed call returned."""

    def run(self, model: Any, seeds: list[int], watch: Watcher = unwatched) -> dict[str, Any]:
        """Times a call for each seed. `calls_ms` and `harness_ms` add up to the whole, which the supervisor checks."""
        calls_ms, harness_ms, samples, warming = list[float](), 0.0, [], []
        inputs = self.feed.inputs
        gc.disable()
        try:
            for seed in seeds:
                start = perf_counter()
                self._prepare(model, seed)
                call = _ready(model, inputs, watch)
                called = perf_counter()
                self.last, taken_ms = self.clock.time_ms(call, watch)
                returned = perf_counter()
                samples.append(self._sample(model, seed))
                if not calls_ms and len(seeds) > 1:
                    warming = self._warm(model, seed, watch, start + WARMING_S)
                calls_ms.append(taken_ms)
                # A GPU's clock is not the host's, so there the harness is whatever that clock leaves over.
                inside_s = returned - called if self.device == "cpu" else taken_ms / 1000
                harness_ms += (perf_counter() - start - inside_s) * 1000
        finally:
            gc.enable()
        return {
            "calls_ms": calls_ms,
            "harness_ms": harness_ms,
            "samples": _stacked(samples),
            "warming": _stacked(warming),
        }

    def _warm(self, model: Any, after: int, watch: Watcher, until: float) -> list[list[Tensor]]:
        """Makes warm-up calls and returns their samples. They are like the timed calls, but their times are dropped."""
        samples = []
        for seed in warming_seeds(after):
            if perf_counter() > until:
                break
            self._prepare(model, seed)
            self.last, _ = self.clock.time_ms(_ready(model, self.feed.inputs, watch), watch)
            samples.append(self._sample(model, seed))
        return samples

    def _sample(self, model: Any, seed: int) -> list[Tensor]:
        self.last = model.as_tensors(self.last) if isinstance(model, Adapter) else self.last
        return [t.take(sample_places(t.numel(), seed, t.device)) for t in outputs_of(self.last).values()]

    def peak_bytes(self, model: Any, seed: int) -> int | None:
        self._prepare(model, seed)
        self._native.empty_pool()
        return peak_bytes(lambda: model(*self.feed.inputs), self.device)

    def _prepare(self, model: Any, seed: int) -> None:
        self.last = None
        if isinstance(model, Adapter):  # torch's threads would spin on afterwards, and slow the other framework's.
            threads = torch.get_num_threads()
            torch.set_num_threads(1)
            self.feed.fill(seed)
            torch.set_num_threads(threads)
        else:
            self.feed.fill(seed)
        if self.restored:
            getattr(model, "_orig_mod", model).load_state_dict(self.restored, strict=False)


def _stacked(samples: list[list[Tensor]]) -> list[Tensor]:
    return [torch.stack(output).cpu() for output in zip(*samples, strict=True)]


def _ready(model: Any, inputs: list[Any], watch: Watcher) -> Callable[[], Any]:
    """Returns the call to time. Another framework's tensors are made beforehand, while the probe is watching."""
    if not isinstance(model, Adapter):
        return lambda: model(*inputs)
    watch(True)
    call = model.ready(inputs)
    watch(False)
    return call
