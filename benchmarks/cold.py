"""Runs `fusewright ARGS...` with empty caches, and reports its wall time and peak memory."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass

import psutil

from agent_runtime.units import show_bytes

CACHES = ("FUSEWRIGHT_CACHE", "FUSEWRIGHT_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR")


@dataclass(frozen=True)
class Cost:
    wall_s: float
    peak_bytes: int
    """Proportional set size summed over all its processes, compilers too; 0 unless watched."""


def run_cold(words: list[str], watch_memory: bool = False) -> tuple[str, Cost]:
    """Watching takes processor time, so it is off when the kernels' times are wanted."""
    with tempfile.TemporaryDirectory() as caches, tempfile.TemporaryFile("w+") as printed:
        started, peak = time.monotonic(), 0
        environment = os.environ | dict.fromkeys(CACHES, caches)
        process = subprocess.Popen([sys.executable, "-m", "fusewright", *words], stdout=printed, env=environment)
        while watch_memory and process.poll() is None:
            peak = max(peak, _memory(process.pid))
            time.sleep(0.05)
        if process.wait() > 1:
            sys.exit(process.returncode)
        printed.seek(0)
        return printed.read(), Cost(time.monotonic() - started, peak)


def _memory(pid: int) -> int:
    total, root = 0, psutil.Process(pid)
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


if __name__ == "__main__":
    cost = run_cold(sys.argv[1:], watch_memory=True)[1]
    print(f"{cost.wall_s:.0f} s, and at most {show_bytes(cost.peak_bytes)} of memory")
