"""Times one call, in the same way for baselines and kernels."""

import functools
import statistics
from collections.abc import Callable
from time import perf_counter  # Bound now, before any kernel is loaded.
from typing import Any

import torch

_HOST_BUDGET_CYCLES = 1_000_000
HOST_BUDGET_MS = 0.5
"""How long those cycles take at 2 GHz. A call that takes longer to launch keeps the device waiting."""
_LARGEST_L2_BYTES = 192 << 20


Watcher = Callable[[bool], None]
"""A function that is called with True just before the kernel runs, and with False just after."""


def unwatched(_: bool) -> None:
    pass


class Clock:
    def __init__(self, device: str) -> None:
        self.device = device
        self.launch_ms: float | None = None
        """On an accelerator, how long the latest call took on the host, while the device was kept busy."""
        if device != "cpu":
            self._accelerator = torch.get_device_module(device)
            properties = self._accelerator.get_device_properties(self._accelerator.current_device())
            l2_bytes = getattr(properties, "L2_cache_size", _LARGEST_L2_BYTES)
            self._evictor = torch.zeros(l2_bytes, dtype=torch.float32, device=device)

    @functools.cached_property
    def _wake_ms(self) -> float:
        """How long the host takes to notice that the device is idle. It is measured with the first timed call, when
        nobody else has the device."""
        return 1.25 * statistics.median(self._events(lambda: None, unwatched)[2] for _ in range(15))

    def time_ms(self, call: Callable[[], Any], watch: Watcher = unwatched) -> tuple[Any, float]:
        """Returns the call's result and its time. `watch` is told just before and after, outside that time.

        On a GPU it is the time on the caller's stream; or, if others were still busy, until the device was idle.
        """
        if self.device != "cpu":
            wake_ms = self._wake_ms
            returned, on_stream, until_idle = self._events(call, watch)
            return returned, on_stream + max(until_idle - wake_ms, 0)
        watch(True)
        start = perf_counter()
        returned = call()
        taken = perf_counter() - start
        watch(False)
        return returned, taken * 1000

    def _events(self, call: Callable[[], Any], watch: Watcher) -> tuple[Any, float, float]:
        start, end, idle = (self._accelerator.Event(enable_timing=True) for _ in range(3))
        idle.record()  # An event is created when first recorded, which must not happen while timing.
        # Reading four times the L2's size evicts the operands and leaves no dirty lines to write back.
        self._evictor.sum()
        # The device stays busy while Python launches, so that guards and dispatch are not counted as
        # kernel time; they would count most against torch.compile.
        if self.device == "cuda":
            torch.cuda._sleep(_HOST_BUDGET_CYCLES)
        stream = self._accelerator.current_stream()
        watch(True)
        start.record(stream)
        called = perf_counter()
        returned = call()
        self.launch_ms = (perf_counter() - called) * 1000
        end.record(stream)
        self._accelerator.synchronize()
        idle.record(stream)
        watch(False)
        idle.synchronize()
        return returned, start.elapsed_time(end), end.elapsed_time(idle)
