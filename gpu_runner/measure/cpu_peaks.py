"""Measures a CPU's peaks with loops of our own. PyTorch's operators fall short of both by a quarter or more."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gpu_runner.compiler.backends.cpp import helpers_for
from gpu_runner.compiler.runtime.build import _build
from gpu_runner.measure.roofline import DevicePeaks, Timer

_STEPS = 1_000_000
_LOOPS = """
constexpr int CHAINS = 12, STREAMS = 4;

extern "C" int operations_per_step() { return 2 * CHAINS * W; }

// Each loop returns a total, or the compiler would drop it.
extern "C" float multiply_add(int64_t steps, int64_t threads) {
    float total = 0;
#pragma omp parallel num_threads(threads) reduction(+ : total)
    {
        const vf factor = splat(1.0f / threads);
        vf sums[CHAINS];
#pragma GCC unroll 12
        for (int k = 0; k < CHAINS; ++k) sums[k] = factor + float(k);
        for (int64_t step = 0; step < steps; ++step)
#pragma GCC unroll 12
            for (int k = 0; k < CHAINS; ++k) sums[k] = vfma(sums[k], factor, factor);
#pragma GCC unroll 12
        for (int k = 0; k < CHAINS; ++k) total += sums[k][W - 1];
    }
    return total;
}

// One stream does not keep enough cache lines in flight.
extern "C" float read_all(const float* block, int64_t floats, int64_t threads) {
    const int64_t length = floats / threads / STREAMS / 16 * 16;
    float total = 0;
#pragma omp parallel for num_threads(threads) reduction(+ : total)
    for (int64_t part = 0; part < threads; ++part) {
        vf sums[STREAMS] = {};
        for (int64_t at = 0; at < length; at += 16)
#pragma GCC unroll 4
            for (int stream = 0; stream < STREAMS; ++stream) {
                const float* const from = block + (part * STREAMS + stream) * length + at;
                __builtin_prefetch(from + 256);
                sums[stream] += load(from, W);
            }
        total += (sums[0] + sums[1] + sums[2] + sums[3])[0];
    }
    return total;
}
"""


@functools.cache
def _library() -> ctypes.CDLL:
    library = _build(helpers_for(_LOOPS) + _LOOPS)
    library.multiply_add.argtypes = [ctypes.c_int64] * 2
    library.read_all.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64]
    return library


class CpuPeaks(DevicePeaks):
    def __init__(self, best_ms: Timer) -> None:
        super().__init__("cpu", best_ms, matmul_tries=3)

    def moving_ms(self, block: Tensor, *other_ways: Callable[[], Any]) -> float:
        given = block.data_ptr(), block.nbytes // 4, torch.get_num_threads()
        return super().moving_ms(block, lambda: _library().read_all(*given), *other_ways)

    def _matmul_rate(self, dtype: torch.dtype) -> float:
        library, threads = _library(), torch.get_num_threads()
        operations: int = _STEPS * threads * library.operations_per_step()
        return operations / self._best_ms(lambda: library.multiply_add(_STEPS, threads))
