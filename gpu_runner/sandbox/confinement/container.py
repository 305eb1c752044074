"""Detects whether this process is restricted as the stack restricts its runners' containers."""

import os
import re
import sys
from pathlib import Path

from gpu_runner.sandbox.confinement.libc import prctl

_GET_NO_NEW_PRIVS = 39


def is_locked_down() -> bool:
    """Whether this process is not root, has no capabilities and can gain none, and has a read-only root."""
    if sys.platform != "linux" or os.geteuid() == 0:
        return False
    try:
        has_none = re.search(r"^CapPrm:\s*0+$", Path("/proc/self/status").read_text(), re.MULTILINE)
        return bool(has_none and prctl(_GET_NO_NEW_PRIVS) and os.statvfs("/").f_flag & os.ST_RDONLY)
    except OSError:
        return False
