"""Runs each engine in a process of its own, which is stopped while another is timed, since idle threads spin."""

import contextlib
import ctypes
import functools
import gc
import multiprocessing
import os
import re
import signal
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.whole_models.cases import NEW_TOKENS, workload
from benchmarks.whole_models.engines import ENGINES
from gpu_runner.measure.cpu_peaks import CpuPeaks

_PRELOADED = ["benchmarks.whole_models.workers", "torch._dynamo", "transformers.modeling_utils"]


class Measured:
    """What a worker does, by the name of the method. It is made from a case, an engine and a folder."""

    call: Callable[..., Any]
    warms_up = False

    def burst(self, seconds: float) -> list[float]:
        """Returns the time of each call in ms, after any that refills the caches."""
        if self.warms_up:
            self.call()
        times = [_time_ms(self.call)]
        while sum(times) < 1000 * seconds:
            times.append(_time_ms(self.call))
        return times

    def memory(self) -> tuple[int, int]:
        """Returns the resident bytes between calls, and how many more a call needs at its peak."""
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
        before = _status("RssAnon"), _status("VmRSS")
        self.call()
        return before[0], _status("VmHWM") - before[1]


class _Engine(Measured):
    def __init__(self, case: str, engine: str, folder: Path) -> None:
        self.work = workload(case)
        self.warms_up = not self.work.generates
        self._make: Callable[[], Callable[[], Any]] = lambda: ENGINES[engine](self.work, folder / case)

    def prepare(self) -> float:
        """Returns the seconds to the first result."""
        start = time.perf_counter()
        self.call = self._make()
        self.call()
        return time.perf_counter() - start

    def result(self) -> Any:
        return np.array([self.call() for _ in range(2)][-1])

    def roofline_ms(self) -> float:
        """Returns the longer of the times to do the matmuls and convolutions, and to read their weights."""
        flops, weight_bytes = self._least_work
        passes = NEW_TOKENS if self.work.generates else 1
        peaks = CpuPeaks(lambda call: min(_time_ms(call) for _ in range(3)))
        block = torch.ones(weight_bytes // passes // 8 * 2)
        return peaks.bound_ms(passes * peaks.moving_ms(block), flops, [block])

    @functools.cached_property
    def _least_work(self) -> tuple[int, int]:
        used: list[int] = []
        layers = [m for m in self.work.model.modules() if getattr(getattr(m, "weight", None), "ndim", 0) > 1]
        with contextlib.ExitStack() as hooks, sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            for layer in (layer for layer in layers if "Embedding" not in type(layer).__name__):
                hooks.enter_context(layer.register_forward_hook(lambda own, *_: used.append(own.weight.nbytes)))
            self.work.run()
        return counter.get_total_flops(), sum(used)


Kind = Callable[[str, str, Path], Measured]


def _time_ms(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return 1000 * (time.perf_counter() - start)


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _serve(pipe: Connection, case: str, engine: str, folder: Path, kind: Kind, variables: Mapping[str, str]) -> None:
    os.environ.update(variables, FUSEWRIGHT_STRICT="1")
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        own = kind(case, engine, folder)
        while True:
            method, arguments = pipe.recv()
            pipe.send(getattr(own, method)(*arguments))


class Worker:
    def __init__(self, case: str, engine: str, folder: Path, kind: Kind, variables: Mapping[str, str]) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        self.name, (self._pipe, theirs) = f"{engine} on {case}", context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, case, engine, folder, kind, variables))
        self._process.start()
        self.pid = self._process.pid or 0
        theirs.close()

    def ask(self, method: str, *arguments: Any) -> Any:
        os.kill(self.pid, signal.SIGCONT)
        self._pipe.send((method, arguments))
        try:
            answer = self._pipe.recv()
        except EOFError:
            raise SystemExit(f"{self.name} failed") from None
        os.kill(self.pid, signal.SIGSTOP)
        return answer

    def close(self) -> None:
        self._process.kill()
        self._process.join()


@contextlib.contextmanager
def started(case: str, engine: str, folder: Path, kind: Kind = _Engine, /, **variables: str) -> Iterator[Worker]:
    with contextlib.closing(Worker(case, engine, folder, kind, variables)) as worker:
        yield worker
