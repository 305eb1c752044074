"""Reads the sizes of a CPU's caches."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

CPUS = Path("/sys/devices/system/cpu")
_SYSCONF_CACHES = {"L1": 188, "L2": 191}
"""These are glibc's `sysconf` keys, for which Python has no names. L3 is left out because on AMD's processors it is
the sum over the whole package, of which a core can use only its own die's part."""
_UNITS = {"K": 1 << 10, "M": 1 << 20}


class Cache(NamedTuple):
    size_bytes: int
    cpus: int | None
    """How many logical CPUs share it, if that is known."""


def data_caches() -> dict[str, Cache]:
    """Returns the caches that one of this process's CPUs reads data through, by level."""
    caches = {}
    with contextlib.suppress(OSError, ValueError, KeyError):
        for folder in sorted(CPUS.glob(f"cpu{min(os.sched_getaffinity(0))}/cache/index*")):
            kind, level, size, sharers = (
                (folder / name).read_text().strip() for name in ("type", "level", "size", "shared_cpu_list")
            )
            if kind != "Instruction":
                caches[f"L{level}"] = Cache(int(size[:-1]) * _UNITS[size[-1:]], _count(sharers))
    if caches:
        return caches
    with contextlib.suppress(OSError, ValueError):
        return {level: Cache(count, None) for level, key in _SYSCONF_CACHES.items() if (count := os.sysconf(key)) > 0}
    return {}


def _count(cpus: str) -> int:
    """Counts a list such as `0-7,64-71`."""
    ranges = [part.partition("-") for part in cpus.split(",")]
    return sum(int(last or first) - int(first) + 1 for first, _, last in ranges)
