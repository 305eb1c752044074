"""Captures a call in a CUDA graph, whose replays launch the same kernels with next to no work on the host."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gpu_runner.measure.clock import Watcher

WARMING_CALLS = 2


def captured(call: Callable[[], Any], watch: Watcher) -> Callable[[], Any]:
    """Returns a function that replays the call on the same memory, and returns the same tensors, refilled."""

    def watched() -> Any:
        watch(True)
        try:
            return call()
        finally:
            watch(False)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    # After a failed capture, `torch.cuda.graph` does not put the stream back. This outer block does.
    with torch.cuda.stream(stream):
        for _ in range(WARMING_CALLS):  # Libraries set up a workspace for each stream that they meet.
            watched()
        with _refusing_to_synchronize():
            watched()
        with torch.cuda.graph(graph, stream=stream):
            returned = watched()

    def replay() -> Any:
        graph.replay()
        return returned

    return replay


@contextlib.contextmanager
def _refusing_to_synchronize() -> Iterator[None]:
    """Finds the usual obstacle beforehand. Met during a capture, it can spoil the process's allocator for good."""
    usual = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(usual)
