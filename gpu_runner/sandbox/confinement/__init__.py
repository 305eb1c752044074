"""Takes files, the network, other processes and privileges from a child before it runs anyone's code."""

import contextlib
import ctypes
import os
import resource
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

from agent_runtime.errors import UndecidedError
from gpu_runner.sandbox.confinement import container, landlock, seccomp
from gpu_runner.sandbox.confinement.libc import prctl, system_call
from gpu_runner.settings import Settings

LARGEST_FILE_BYTES = 2 << 30
MOST_NEW_TASKS = 4096
_SET_CHILD_SUBREAPER, _SET_NO_NEW_PRIVS = 36, 38
_CAPABILITY_VERSION = 0x20080522
_CAP_DAC_OVERRIDE = 1 << 1


@dataclass(frozen=True)
class Confinement:
    """The means of confinement that are in force."""

    landlock_abi: int = 0
    has_seccomp: bool = False
    container: bool = False
    """Whether the runner is in a locked-down container of the stack's, which holds nothing of the user's."""
    turned_off: bool = False

    @staticmethod
    def required_by(settings: Settings) -> "Confinement":
        """Chooses the means. Raises `UndecidedError` if untrusted code would run unconfined without permission."""
        # Nothing inside a container shows whose files it was given, so only the stack's own word for it counts.
        is_contained = settings.disposable and container.is_locked_down()
        if not settings.confine:
            return Confinement(container=is_contained, turned_off=True)
        found = replace(Confinement.available(), container=is_contained)
        if found.gaps and not (is_contained or settings.trusted):
            means = {"Landlock": found.landlock_abi, "seccomp": found.has_seccomp}
            lacking = " or ".join(name for name, works in means.items() if not works)
            raise UndecidedError(
                f"this system has no {lacking} to confine problems and kernels, so none was run. Use Linux 5.13 or "
                "later with Landlock and seccomp enabled, or the stack's containers (`docker compose up`); or, if you "
                "trust the code with your files and network, set FUSEWRIGHT_CONFINE=0"
            )
        return found

    @staticmethod
    def available() -> "Confinement":
        return Confinement(landlock.abi(), seccomp.works()) if sys.platform == "linux" else Confinement()

    @property
    def gaps(self) -> list[str]:
        whose = "the container's " if self.container else ""
        if self.turned_off:
            return [f"{whose}files, network and other processes (FUSEWRIGHT_CONFINE=0)"]
        files = [] if self.landlock_abi else [f"{whose}files (no Landlock)"]
        return files + ([] if self.has_seccomp else [f"{whose or 'the '}network and other processes (no seccomp)"])

    def __str__(self) -> str:
        means = [f"Landlock {self.landlock_abi}"] if self.landlock_abi else []
        if self.has_seccomp:
            means.append("seccomp")
        held = f"separate processes under {', '.join([*means, 'time and memory limits'])}"
        if self.container:
            held += ", in a read-only container without privileges"
        return held + (f"; not confined: {', '.join(self.gaps)}" if self.gaps else "")

    def enter(self, readable: Sequence[str], writable: Sequence[str]) -> None:
        """Confines this process for good. It must have one thread, since Landlock and seccomp bind no others."""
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
    """Leaves root only the right to open other users' files, such as a toolchain. Landlock still limits which."""
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
    system_call("capget", header, sets)
    kept = sets[1] & _CAP_DAC_OVERRIDE
    system_call("capset", header, (ctypes.c_uint32 * 6)(kept, kept))
