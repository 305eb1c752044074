"""Allows one timing at a time on each device, across all of this user's processes."""

import contextlib
import fcntl
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar

_held: ContextVar[frozenset[str]] = ContextVar("held", default=frozenset())


@contextlib.contextmanager
def device_lease(device: str, waiting: Callable[[], None], shared: bool = False) -> Iterator[None]:
    """Holds a device. Untimed work can be `shared`; all queue at one lock first, so it cannot starve a timing."""
    if device in _held.get():
        yield
        return
    with contextlib.ExitStack() as stack:
        with _locked(f"{device}-turnstile", fcntl.LOCK_EX, waiting):
            stack.enter_context(_locked(device, fcntl.LOCK_SH if shared else fcntl.LOCK_EX, waiting))
        stack.callback(_held.reset, _held.set(_held.get() | {device}))
        yield


@contextlib.contextmanager
def _locked(name: str, kind: int, waiting: Callable[[], None]) -> Iterator[None]:
    folder = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()  # TMPDIR may differ from job to job.
    path = os.path.join(folder, f"fusewright-{os.getuid()}-{name}.lock")
    descriptor = os.open(path, os.O_CREAT | os.O_RDONLY | os.O_NOFOLLOW, 0o600)
    try:
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
                break
            waiting()
            time.sleep(0.02)
        yield
    finally:
        os.close(descriptor)
