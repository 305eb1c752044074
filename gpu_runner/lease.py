"""One timing at a time on each device, across all of this user's processes."""

import contextlib
import fcntl
import os
import tempfile
import time
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def device_lease(device: str, waiting: Callable[[], None]) -> Iterator[None]:
    path = os.path.join(tempfile.gettempdir(), f"fusewright-{os.getuid()}-{device}.lock")
    descriptor = os.open(path, os.O_CREAT | os.O_RDONLY | os.O_NOFOLLOW, 0o600)
    try:
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            waiting()
            time.sleep(0.1)
        yield
    finally:
        os.close(descriptor)
