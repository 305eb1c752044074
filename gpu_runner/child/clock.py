"""Times calls, in the same way for baselines and kernels."""

import contextlib
import ctypes
import gc
import statistics
from collections.abc import Callable
from time import perf_counter  # Bound now, before any kernel is loaded.
from typing import Any

import torch

ROUND_S = 0.012
WARM_UP_S = 0.004
GPU_CALLS = 7
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_HOST_ALLOWANCE_CYCLES = 1_000_000


class Clock:
    def __init__(self, device: str) -> None:
        self.device = device
        self.last: Any = None
        """What the latest timed call returned."""
        self._wake_ms: float | None = None
        """How long the host takes to notice that the device is idle."""
        if device == "cuda":
            l2_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
            self._evictor = torch.zeros(l2_bytes, dtype=torch.float32, device=device)
        else:
            # Whether glibc hands a freed tensor back to the kernel depends on the process's history, and
            # faulting it in again can cost more than the operator. Every contender keeps its memory instead.
            with contextlib.suppress(AttributeError):
                ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
                ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)

    def round_ms(self, call: Callable[[], Any]) -> float:
        """The median time of a short burst of calls."""
        gc.disable()
        try:
            return statistics.median(self._on_gpu(call) if self.device == "cuda" else self._on_cpu(call))
        finally:
            gc.enable()

    def _on_cpu(self, call: Callable[[], Any]) -> list[float]:
        warm = perf_counter() + WARM_UP_S
        while perf_counter() < warm:
            self.last = call()
        times: list[float] = []
        stop = perf_counter() + ROUND_S
        while (start := perf_counter()) < stop or (len(times) < 3 and start < stop + 4 * ROUND_S) or not times:
            self.last = call()
            times.append((perf_counter() - start) * 1000)
        return times

    def _on_gpu(self, call: Callable[[], Any]) -> list[float]:
        """Time on the caller's stream; or, if other streams were still busy after it, until the device was idle."""
        if self._wake_ms is None:
            self._wake_ms = 1.25 * statistics.median(self._events(lambda: None)[1] for _ in range(2 * GPU_CALLS + 1))
        calls = [self._events(call) for _ in range(GPU_CALLS + 1)][1:]
        return [on_stream + max(until_idle - self._wake_ms, 0) for on_stream, until_idle in calls]

    def _events(self, call: Callable[[], Any]) -> tuple[float, float]:
        start, end, idle = (torch.cuda.Event(enable_timing=True) for _ in range(3))
        idle.record()  # An event is created when first recorded, which must not happen while timing.
        # Reading four times the L2's size evicts the operands and leaves no dirty lines to write back.
        self._evictor.sum()
        # The device stays busy while Python launches, so that guards and dispatch are not counted as
        # kernel time; they would count most against torch.compile.
        torch.cuda._sleep(_HOST_ALLOWANCE_CYCLES)
        stream = torch.cuda.current_stream()
        start.record(stream)
        self.last = call()
        end.record(stream)
        torch.cuda.synchronize()
        idle.record(stream)
        idle.synchronize()
        return start.elapsed_time(end), end.elapsed_time(idle)


def strict_float32() -> None:
    """TF32 is off on both sides; PyTorch's default has it on for convolutions."""
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
