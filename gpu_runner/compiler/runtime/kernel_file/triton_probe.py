"""Finds out whether Triton can launch here. Everything below the imports is copied into a kernel.py that uses it."""

import functools
import importlib
import os

import torch

from gpu_runner.compiler.runtime.kernel_file.unbuilt import _Unbuilt


@functools.cache
def _can_launch() -> bool:
    """Triton's driver needs a C compiler and a writable cache. Asking at import would start CUDA before a fork."""
    if "1" in (os.environ.get("FUSEWRIGHT_STRICT"), os.environ.get("TRITON_INTERPRET")):
        return True
    try:
        if torch.cuda.is_available():
            importlib.import_module("triton.runtime").driver.active.get_current_device()
    except Exception:  # noqa: BLE001  Triton raises many kinds.
        _Unbuilt()
        return False
    return True
