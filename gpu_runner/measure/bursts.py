"""Short runs of timed calls. Each call gets new values, and a sample of what it returns is kept for checking."""

import ctypes
import functools
import gc
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from gpu_runner.measure.breakdown import breakdown
from gpu_runner.measure.clock import Clock, Watcher, unwatched
from gpu_runner.measure.graphs import captured
from gpu_runner.measure.memory import MemoryMeter
from gpu_runner.problem.adapter import Adapter
from gpu_runner.problem.backward.step import TrainingStep
from gpu_runner.problem.dropout import seeded
from gpu_runner.problem.feed import Feed
from gpu_runner.problem.loading import describe
from gpu_runner.problem.results import outputs_of

SAMPLE = 512
WARMING_S, MOST_WARMING = 0.003, 12
"""After another process has run, a short call needs several repeats to get back to its usual time."""
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def sample_places(count: int, seed: int, device: torch.device) -> Tensor:
    if count <= SAMPLE:
        return torch.arange(count, device=device)
    return torch.randint(count, (SAMPLE,), device="cpu", generator=torch.Generator().manual_seed(seed)).to(device)


def warming_seeds(after: int) -> list[int]:
    return list(range(after + 1, after + 1 + MOST_WARMING))


class Bursts:
    def __init__(self, device: str, inputs: list[Any], ripple: float, restored: dict[str, Tensor], probe: str) -> None:
        """`restored` is the state that a call updates, as it must be before each."""
        (native := ctypes.CDLL(probe)).use_pool()
        self._meter = MemoryMeter(device, native)
        self.device, self.restored = device, restored
        self.clock, self.feed = Clock(device), Feed(inputs, ripple)
        self.last: Any = None
        """What the latest timed call returned."""
        self._replays: dict[int, Callable[[], Any]] = {}

    def use_graph(self, model: Any, wanted: bool, watch: Watcher = unwatched) -> str | None:
        """Has the model's later calls replay a CUDA graph, or no longer. Returns why it cannot be captured, if so."""
        self._replays.pop(id(model), None)
        if wanted:
            self._prepare(model, 0)
            try:
                self._replays[id(model)] = captured(lambda: model(*self.feed.inputs), watch)
            except Exception as error:  # noqa: BLE001  The model's own code may raise anything during a capture.
                return describe(error)
        return None

    def run(self, model: Any, seeds: list[int], watch: Watcher = unwatched) -> dict[str, Any]:
        """Times a call for each seed. `calls_ms` and `harness_ms` add up to the whole, which the supervisor checks."""
        calls_ms, harness_ms, samples, warming = list[float](), 0.0, [], []
        launches_ms = []
        gc.disable()
        try:
            for seed in seeds:
                start = perf_counter()
                self._prepare(model, seed)
                call = self._ready(model, watch)
                called = perf_counter()
                self.last, taken_ms = self.clock.time_ms(call, watch)
                returned = perf_counter()
                launches_ms.append(self.clock.launch_ms)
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
            "launches_ms": [time_ms for time_ms in launches_ms if time_ms is not None],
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
            self.last, _ = self.clock.time_ms(self._ready(model, watch), watch)
            samples.append(self._sample(model, seed))
        return samples

    def _ready(self, model: Any, watch: Watcher) -> Callable[[], Any]:
        """Returns the call to time. Another framework's tensors are made beforehand, while the probe is watching."""
        inputs = self.feed.inputs
        if not isinstance(model, Adapter):
            return self._replays.get(id(model), lambda: model(*inputs))
        watch(True)
        call = model.ready(inputs)
        watch(False)
        return call

    def _sample(self, model: Any, seed: int) -> list[Tensor]:
        self.last = model.as_tensors(self.last) if isinstance(model, Adapter) else self.last
        return [_sample_of(tensor, seed) for tensor in outputs_of(self.last).values()]

    def memory(self, model: Any, seed: int, is_kernel: bool = False) -> dict[str, int | None]:
        """Returns the memory figures of a `Timing`. The workspaces that a baseline's libraries keep are left out, since
        much of them is never touched."""
        self._prepare(model, seed)
        call = functools.partial(model, *self.feed.inputs)
        peak = self._meter.peak_bytes(call)
        if not isinstance(model, TrainingStep):
            return {"peak_bytes": peak, "saved_bytes": None}
        if is_kernel and peak is not None:
            peak += self._meter.scratch_bytes(call)
        return {"peak_bytes": peak, "saved_bytes": self._meter.saved_bytes(model, self.feed.inputs)}

    def breakdown(self, model: Any) -> list[dict[str, Any]]:
        """Returns where a call's time goes."""
        return breakdown(lambda: model(*self.feed.inputs), lambda: self._prepare(model, 0), self.clock)

    def _prepare(self, model: Any, seed: int) -> None:
        self.last = None
        if isinstance(model, Adapter):  # torch's threads would spin on afterwards, and slow the other framework's.
            threads = torch.get_num_threads()
            torch.set_num_threads(1)
            self.feed.fill(seed)
            torch.set_num_threads(threads)
        else:
            with seeded(seed):  # A model that samples then draws the same noise in every process.
                self.feed.fill(seed)
        if self.restored:
            getattr(model, "_orig_mod", model).load_state_dict(self.restored, strict=False)


def _stacked(samples: list[list[Tensor]]) -> list[Tensor]:
    return [torch.stack(output).cpu() for output in zip(*samples, strict=True)]


def _sample_of(tensor: Tensor, seed: int) -> Tensor:
    """`take` has no kernel for FP8 or the wide unsigned types, so their elements are taken as signed integers."""
    places = sample_places(tensor.numel(), seed, tensor.device)
    if tensor.is_complex() or (tensor.is_floating_point() and tensor.element_size() > 1):
        return tensor.take(places)
    return tensor.resolve_neg().view(_INTEGERS[tensor.element_size()]).take(places).view(tensor.dtype)
