"""Why a process ended, in an operator's words, and the log file that keeps its last output."""

import contextlib
import os
import signal
import time
from pathlib import Path
from typing import BinaryIO

from agent_runtime.text import one_line

OUT_OF_MEMORY, STACK_STOPPED = "it ran out of memory", "the stack was stopped"
MOST_LOG_BYTES, KEPT_LOG_BYTES = 10_000_000, 1_000_000
TAIL_LINES, TAIL_BYTES = 40, 16_000
_STARTED = " INFO ---- started ----"


def exit_cause(status: int | None, output: str) -> str:
    """A negative `status` is a signal. So is one above 128, as a container's init passes it on."""
    if status is None:
        how = "ended"
    elif status < 0:
        how = f"was killed by {_signal_name(-status)}"
    elif 128 < status < 128 + signal.NSIG:
        how = f"exited with status {status}, killed by {_signal_name(status - 128)}"
    else:
        how = f"exited with status {status}"
    line = one_line(output.strip().rpartition("\n")[2].strip()[:300])
    return f"it {how}: {line}" if line and " INFO " not in line else f"it {how}"


def _signal_name(number: int) -> str:
    with contextlib.suppress(ValueError):
        return f"signal {number} ({signal.Signals(number).name})"
    return f"signal {number}"


class OomKills:
    """The kernel's out-of-memory killer looks like any SIGKILL to a parent, but it counts its kills."""

    def __init__(self) -> None:
        self._before = self._latest = _oom_kills()

    def look(self) -> None:
        """Call it each time that the processes are polled."""
        self._before, self._latest = self._latest, _oom_kills()

    def explains(self, status: int | None) -> bool:
        return status == -signal.SIGKILL and _oom_kills() > self._before


def _oom_kills() -> int:
    with contextlib.suppress(OSError, ValueError, IndexError):
        return int(Path("/proc/vmstat").read_text().partition("oom_kill ")[2].split()[0])
    return 0


class LogFile:
    """A log that a process shares with its replacements, so that a restart does not wipe out the cause of a crash."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def open(self) -> BinaryIO:
        """Opens the file for a new process to append to, and marks the start."""
        file = self.path.open("ab", buffering=0)
        with contextlib.suppress(OSError):  # A full disk.
            file.write(f"\n{time.strftime('%Y-%m-%d %H:%M:%S')}{_STARTED}\n".encode())
        return file

    def tail(self) -> str:
        """Returns the last lines that the latest process wrote."""
        with contextlib.suppress(OSError), self.path.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - TAIL_BYTES, 0))
            text = file.read().decode(errors="replace").rpartition(f"{_STARTED}\n")[2]
            return "\n".join(text.rstrip().split("\n")[-TAIL_LINES:])
        return ""

    def trim(self) -> None:
        """Shortens a long log in place, since the process has the file open and the disk may be full."""
        with contextlib.suppress(OSError):
            if self.path.stat().st_size > MOST_LOG_BYTES:
                with self.path.open("r+b") as file:
                    file.seek(-KEPT_LOG_BYTES, os.SEEK_END)
                    kept = file.read()
                    file.seek(0)
                    file.write(kept[kept.find(b"\n") + 1 :])
                    file.truncate()
