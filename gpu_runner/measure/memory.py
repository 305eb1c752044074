"""Measures the memory that a call takes, and what a forward pass saves for its backward pass."""

import contextlib
import ctypes
import gc
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from gpu_runner.problem.backward.step import TrainingStep
from gpu_runner.problem.loading import tensors_in
from gpu_runner.problem.memory import LIBC, peak_bytes

_MALLINFO = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class MemoryMeter:
    def __init__(self, device: str, pool: ctypes.CDLL) -> None:
        """`pool` is the library whose allocator the process uses on a CPU."""
        self._device, self._pool = device, pool
        pool.counted_bytes.restype = ctypes.c_size_t

    def peak_bytes(self, call: Callable[[], Any]) -> int | None:
        with self._counting():
            return peak_bytes(call, self._device)

    def saved_bytes(self, step: TrainingStep, arguments: list[Any]) -> int:
        """Returns what only the autograd graph keeps alive after a forward pass, however the model put it there."""
        *inputs, request = arguments
        with self._counting():
            before = self._tensor_bytes()
            forward = step.forward_pass(inputs, request["updates_inputs"])
            graph = [output.grad_fn for output in tensors_in(forward.returned)]
            del forward
            gc.collect(1)
            saved = self._tensor_bytes() - before
            del graph
        return max(saved, 0)

    def scratch_bytes(self, call: Callable[[], Any]) -> int:
        """Returns the native memory that a kernel's threads keep between calls, which a warm call's peak leaves out.
        A new calling thread has a new OpenMP team, so its first call allocates all of that again."""
        if self._device != "cpu" or not hasattr(LIBC, "mallinfo2"):
            return 0

        @torch.no_grad()
        def first_call() -> int:
            before = _malloc_bytes()
            call()
            return max(_malloc_bytes() - before, 0)

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(first_call).result()

    def _tensor_bytes(self) -> int:
        on_cpu = self._device == "cpu"
        return int(self._pool.counted_bytes() if on_cpu else torch.get_device_module(self._device).memory_allocated())

    @contextlib.contextmanager
    def _counting(self) -> Iterator[None]:
        self._pool.empty_pool()
        self._pool.count_bytes(True)
        try:
            yield
        finally:
            self._pool.count_bytes(False)


class _MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = tuple((name, ctypes.c_size_t) for name in _MALLINFO.split())


def _malloc_bytes() -> int:
    LIBC.mallinfo2.restype = _MallocInfo
    info = LIBC.mallinfo2()
    return int(info.uordblks + info.hblkhd)
