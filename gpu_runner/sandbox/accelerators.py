"""What a process must do about an accelerator before it is confined, and before it lets go of the lease."""

import ctypes
import os
import sys


def finish_queued_work() -> None:
    """Waits for what this process has launched. It opens no device that is not open yet."""
    for name in ("cuda", "npu"):
        accelerator = getattr(sys.modules.get("torch"), name, None)
        if accelerator and getattr(accelerator, "is_initialized", bool)():
            accelerator.synchronize()


def create_device_nodes() -> None:
    """Starts CUDA once in a process that runs nobody's code and is not confined.

    After a boot, the first program to start CUDA loads a kernel module and creates /dev/nvidia-uvm. A confined child
    can do neither, and would find no GPU.
    """
    if not os.path.isdir("/proc/driver/nvidia") or os.path.exists("/dev/nvidia-uvm"):
        return
    if pid := os.fork():
        os.waitpid(pid, 0)
        return
    try:
        ctypes.CDLL("libcuda.so.1").cuInit(0)
    finally:
        os._exit(0)
