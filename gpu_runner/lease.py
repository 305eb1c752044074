"""One timing at a time on each device, across all of this user's processes."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Iterator


@contextlib.contextmanager
def device_lease(device: str) -> Iterator[None]:
    path = os.path.join(tempfile.gettempdir(), f"fusewright-{os.getuid()}-{device}.lock")
    descriptor = os.open(path, os.O_CREAT | os.O_RDONLY | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
