"""What a child gives up before it runs anyone's code: files, the network, other processes and privileges."""

import contextlib
import ctypes
import os
import resource
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from gpu_runner.confinement import landlock, seccomp
from gpu_runner.confinement.libc import prctl, system_call

LARGEST_FILE_BYTES = 2 << 30
MOST_NEW_TASKS = 4096
_SET_CHILD_SUBREAPER, _SET_NO_NEW_PRIVS = 36, 38
_CAPABILITY_VERSION = 0x20080522
_CAP_DAC_OVERRIDE = 1 << 1


@dataclass(frozen=True)
class Confinement:
    """The means that this system offers."""

    landlock_abi: int = 0
    has_seccomp: bool = False

    @staticmethod
    def available() -> "Confinement":
        return Confinement(landlock.abi(), seccomp.works()) if sys.platform == "linux" else Confinement()

    @property
    def gaps(self) -> list[str]:
        files = [] if self.landlock_abi else ["files (no Landlock)"]
        return files + ([] if self.has_seccomp else ["the network and other processes (no seccomp)"])

    def __str__(self) -> str:
        means = [f"Landlock {self.landlock_abi}"] * bool(self.landlock_abi) + ["seccomp"] * self.has_seccomp
        held = f"separate processes under {', '.join([*means, 'time and memory limits'])}"
        return held + (f"; not confined: {', '.join(self.gaps)}" if self.gaps else "")

    def enter(self, readable: Sequence[str], writable: Sequence[str]) -> None:
        """For good. The process must have one thread, since neither Landlock nor seccomp binds the others."""
        _lower(resource.RLIMIT_CORE, 0)
        _lower(resource.RLIMIT_FSIZE, LARGEST_FILE_BYTES)
        if sys.platform != "linux":
            return
        # The limit counts all of the user's threads, so it is set above the number that the system has now.
        with contextlib.suppress(OSError, ValueError, IndexError), open("/proc/loadavg") as load:
            _lower(resource.RLIMIT_NPROC, int(load.read().split()[3].split("/")[1]) + MOST_NEW_TASKS)
        prctl(_SET_CHILD_SUBREAPER, 1)  # Orphans stay its descendants, so their memory and work are counted.
        prctl(_SET_NO_NEW_PRIVS, 1)
        if os.geteuid() == 0:
            _drop_capabilities()
        if self.landlock_abi:
            landlock.restrict(self.landlock_abi, readable, writable)
        if self.has_seccomp:
            seccomp.restrict(self.landlock_abi)


def _lower(limit: int, value: int) -> None:
    soft = resource.getrlimit(limit)[0]
    value = value if soft == resource.RLIM_INFINITY else min(value, soft)
    resource.setrlimit(limit, (value, value))


def _drop_capabilities() -> None:
    """Root keeps only the right to open another user's files, as its toolchain may be; Landlock still limits which."""
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
    system_call("capget", header, sets)
    kept = sets[1] & _CAP_DAC_OVERRIDE
    system_call("capset", header, (ctypes.c_uint32 * 6)(kept, kept))
