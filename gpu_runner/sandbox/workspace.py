"""The scratch space of a runner in a container. When it is nearly full, the container is replaced."""

import contextlib
import math
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from gpu_runner.settings import Settings

FULL_AT = 0.75


def is_spent(settings: Settings) -> bool:
    if not settings.disposable:
        return False
    if settings.workspace and settings.workspace_bytes:
        return bytes_in(Path(settings.workspace)) > FULL_AT * settings.workspace_bytes
    usage = shutil.disk_usage(tempfile.gettempdir())
    return usage.used > FULL_AT * usage.total


def empty_workspace(settings: Settings) -> None:
    """Deletes what an earlier container left, since Kubernetes keeps the volume across restarts."""
    if settings.disposable and settings.workspace:
        for path in Path(settings.workspace).iterdir():
            remove(path)


def bytes_in(folder: Path) -> float:
    """Counts the blocks in use, as a kubelet does, and follows no link. What cannot be measured is too large."""
    total, pending = 0, [str(folder)]
    while pending:
        try:
            for entry in list(os.scandir(pending.pop())):
                total += entry.stat(follow_symlinks=False).st_blocks * 512
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
        except FileNotFoundError:
            continue
        except OSError:
            return math.inf
    return total


def remove(path: Path) -> None:
    """Removes what it can of a file or a folder, and follows no link."""
    with contextlib.suppress(OSError):
        path.unlink()
    with contextlib.suppress(OSError, RecursionError):
        shutil.rmtree(path)
    if path.is_dir() and not path.is_symlink():  # A child can make folders that are unreadable, or too deep for Python.
        for command in (["chmod", "-R", "u+rwx"], ["rm", "-rf"]):
            subprocess.run([*command, path.absolute()], stderr=subprocess.DEVNULL)
