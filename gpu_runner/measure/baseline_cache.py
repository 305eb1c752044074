"""Manages the folders where torch.compile keeps what it builds for the baselines.

A problem's code runs in the process that writes this cache, and the next one loads libraries from it. So each problem
has a folder of its own, named by its content: a tenant's name would not do, since anyone can give any. Problems share
only Inductor's precompiled header, and can only read it. The child that builds it loads no problem.
"""

import contextlib
import fcntl
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path

from agent_runtime.contracts.problem import Machine, Problem, sha256
from gpu_runner.sandbox.processes import ChildError, Sandbox
from gpu_runner.sandbox.workspace import bytes_in, remove

MOST_BYTES, MOST_FOLDERS = 800_000_000, 300
HEADERS_LIMIT_S = 300


class BaselineCache:
    def __init__(self, sandbox: Sandbox, job: contextlib.ExitStack) -> None:
        """The folders that this cache hands out are safe from eviction until `job` closes."""
        self._sandbox, self._job = sandbox, job
        # Where only the container confines files, an earlier job could have written to any folder in it.
        lasts = not sandbox.confinement.container or bool(sandbox.confinement.landlock_abi)
        self._root = Path(sandbox.lasting_folder("baselines") if lasts else job.enter_context(sandbox.folder()))
        job.callback(self._evict)

    def folder_for(self, problem: Problem) -> str:
        content = problem.model_dump_json(exclude={"filename", "timeout_s", "max_autotune", "live"})
        return str(self._open(sha256(repr((content, bool(problem.live))))))

    def headers_for(self, machine: Machine) -> str | None:
        """Returns the precompiled headers' folder. They cost what four kernels save, so the first problem has none."""
        if len(os.listdir(self._root)) < 2:
            return None
        built_with = (machine.target, machine.toolchain, self._sandbox.python, self._sandbox.settings.compiler)
        folder = self._open(f"headers-{sha256(repr(built_with))}")
        if not _is_whole(folder):
            # If another runner is building them, this job does without.
            with contextlib.suppress(OSError, ChildError), open(folder / "lock", "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._build_headers(folder)
        return str(folder / "headers") if _is_whole(folder) else None

    def _build_headers(self, folder: Path) -> None:
        for part in ("sizes", "headers", "inductor"):
            remove(folder / part)
        with self._sandbox.child("baselines", "cpu", HEADERS_LIMIT_S, cache=str(folder)) as child:
            child.call("build_headers")
        sizes = {path.name: path.stat().st_size for path in folder.glob("headers/*.*")}
        (folder / "sizes").write_text(json.dumps(sizes))

    def _open(self, name: str) -> Path:
        folder = self._root / name
        with _locked(self._root, fcntl.LOCK_SH):
            folder.mkdir(exist_ok=True)
            self._job.enter_context(_locked(folder, fcntl.LOCK_SH))
        self._job.callback(_touch, folder)
        return folder

    def _evict(self) -> None:
        """Removes the least recently used folders beyond the limits, but none that another runner is using."""
        with contextlib.suppress(OSError), _locked(self._root, fcntl.LOCK_EX | fcntl.LOCK_NB):
            kept, kept_bytes = 0, 0.0
            for folder in sorted(self._root.iterdir(), key=lambda path: path.lstat().st_mtime_ns, reverse=True):
                size = bytes_in(folder)
                if kept < MOST_FOLDERS and kept_bytes + size <= MOST_BYTES:
                    kept, kept_bytes = kept + 1, kept_bytes + size
                    continue
                with contextlib.suppress(OSError), _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    remove(folder)


def _is_whole(folder: Path) -> bool:
    try:
        sizes = json.loads((folder / "sizes").read_text())
        return all((folder / "headers" / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


def _touch(folder: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(folder, ns=(time.time_ns(),) * 2)


@contextlib.contextmanager
def _locked(folder: Path, kind: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, kind)
        yield
    finally:
        os.close(descriptor)
