"""Calls into the C library that raise when they fail."""

import ctypes
import os
from typing import Any


def system_call(function: str, *args: Any) -> int:
    widened = [ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args]
    result = int(getattr(ctypes.CDLL(None, use_errno=True), function)(*widened))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")
    return result


def prctl(option: int, *args: Any) -> int:
    return system_call("prctl", option, *args, *[0] * (4 - len(args)))
