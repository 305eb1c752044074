"""Gives a timing its device to itself, across all of this user's processes.

Whatever uses an accelerator holds its lease shared, and a timing holds it exclusively. Two rules keep that live:

- Nobody waits while holding the lease. A thread that shares it and wants to time lets go first, so two such threads
  cannot deadlock.
- Everybody queues at a turnstile, which the first in line keeps until the device is theirs. Newcomers cannot pass a
  waiting timing, and those who share the device call `give_way` between their steps, so they do not starve it either.
"""

import contextlib
import fcntl
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator

Waiting = Callable[[], None]
"""This is called while a lease is waited for. It can end the wait by raising."""
_POLL_S = 0.02


class Hold:
    """One thread's hold on one device, which is the strongest of its open leases."""

    def __init__(self, device: str) -> None:
        self._device = device
        self.wanted: list[int] = []
        """The kind of lock that each open lease asks for."""
        self.workers: list[Callable[[], bool]] = []
        """Each tells whether a process is using the device on this thread's behalf right now."""
        self._kind: int | None = None
        self._lock = contextlib.ExitStack()
        self._descriptor = -1

    @property
    def _strongest(self) -> int | None:
        return fcntl.LOCK_EX if fcntl.LOCK_EX in self.wanted else fcntl.LOCK_SH if self.wanted else None

    @property
    def _is_working(self) -> bool:
        return any(is_working() for is_working in self.workers)

    def acquire(self, waiting: Waiting) -> None:
        if (kind := self._strongest) == self._kind:
            return
        while self._is_working:
            waiting()
            time.sleep(_POLL_S)
        self._release()
        if kind is not None:
            with _locked(f"{self._device}-turnstile", fcntl.LOCK_EX, waiting):
                self._descriptor = self._lock.enter_context(_locked(self._device, kind, waiting))
            self._kind = kind

    def relax(self) -> None:
        """Gives up what no open lease wants any more. It never waits, so that a cancelled job can unwind."""
        if self._strongest is None:
            self._release()
        elif self._kind == fcntl.LOCK_EX and self._strongest == fcntl.LOCK_SH:
            self._kind = fcntl.LOCK_SH
            if not _try_lock(self._descriptor, fcntl.LOCK_SH):  # Only Linux converts a lock in one step.
                self._release()

    def give_way(self, waiting: Waiting, finish_own_work: Callable[[], None]) -> None:
        """Lets a waiting timing go first, unless a process of ours is in the middle of a call."""
        if self._kind == fcntl.LOCK_SH and not self._is_working:
            with _opened(f"{self._device}-turnstile") as turnstile:
                is_wanted = not _try_lock(turnstile, fcntl.LOCK_SH)
            if is_wanted:
                finish_own_work()
                self._release()
        self.acquire(waiting)

    def _release(self) -> None:
        self._kind = None
        self._lock.close()


class _Holds(threading.local):
    def __init__(self) -> None:
        self.by_device: dict[str, Hold] = {}


_holds = _Holds()


def _hold_on(device: str) -> Hold:
    return _holds.by_device.setdefault(device, Hold(device))


@contextlib.contextmanager
def device_lease(device: str, waiting: Waiting, shared: bool = False) -> Iterator[Hold]:
    """Holds a device, for a timing or else `shared`. Leases of either kind nest, and may end in any order."""
    hold, kind = _hold_on(device), fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    hold.wanted.append(kind)
    try:
        hold.acquire(waiting)
        yield hold
    finally:
        hold.wanted.remove(kind)
        hold.relax()


@contextlib.contextmanager
def without_lease(device: str, waiting: Waiting) -> Iterator[None]:
    """Lets go of a device while waiting for another thread or process, which may want to time on it."""
    hold = _hold_on(device)
    wanted, hold.wanted = hold.wanted, []
    try:
        hold.acquire(waiting)
        yield
    finally:
        hold.wanted += wanted
    hold.acquire(waiting)


@contextlib.contextmanager
def _locked(name: str, kind: int, waiting: Waiting) -> Iterator[int]:
    with _opened(name) as descriptor:
        while not _try_lock(descriptor, kind):
            waiting()
            time.sleep(_POLL_S)
        yield descriptor


@contextlib.contextmanager
def _opened(name: str) -> Iterator[int]:
    folder = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()  # TMPDIR may differ from job to job.
    path = os.path.join(folder, f"fusewright-{os.getuid()}-{name}.lock")
    descriptor = os.open(path, os.O_CREAT | os.O_RDONLY | os.O_NOFOLLOW, 0o600)
    try:
        yield descriptor
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing is not enough if a model's code has forked since.
        os.close(descriptor)


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
