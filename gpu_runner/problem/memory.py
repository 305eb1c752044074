"""Views tensors as runs of bytes, and controls the C allocator behind them."""

import contextlib
import ctypes
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

LARGE_BYTES = 64_000_000
"""From this size up, a problem is checked in slices, and with as few copies of its tensors as the gates allow."""
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_PERTURB = -1, -4, -6
LIBC = ctypes.CDLL(None, use_errno=True)
LIBC.memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]
LIBC.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def size_bytes(tensor: Tensor) -> int:
    """Returns the bytes from the tensor's first element to its last, gaps included."""
    return span(list(tensor.shape), list(tensor.stride())) * tensor.element_size()


def is_large(tensors: Iterable[Tensor]) -> bool:
    return sum(map(size_bytes, tensors)) >= LARGE_BYTES


def bytes_of(tensor: Tensor) -> Tensor:
    """Views a tensor as bytes. Like a write from C, a write through the view leaves the version counter alone."""
    start = int(tensor.storage_offset()) * tensor.element_size()
    blank = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return blank.set_(tensor.untyped_storage(), start, [size_bytes(tensor)], [1])


def overlap(a: Tensor, b: Tensor) -> bool:
    return max(a.data_ptr(), b.data_ptr()) < min(a.data_ptr() + size_bytes(a), b.data_ptr() + size_bytes(b))


def same_bits(a: Tensor, b: Tensor) -> bool:
    if (a.dtype, a.shape, a.device) != (b.dtype, b.shape, b.device):
        return False
    if a.stride() != b.stride() or size_bytes(a) > a.nbytes:  # Whatever lies in the gaps does not count.
        a, b = a.contiguous(), b.contiguous()
    if a.is_cpu:
        return not LIBC.memcmp(a.data_ptr(), b.data_ptr(), size_bytes(a))
    return all(map(torch.equal, bytes_of(a).split(LARGE_BYTES), bytes_of(b).split(LARGE_BYTES)))


def keep_freed_memory() -> None:
    """Stops glibc from returning freed memory to the system. Whether it does depends on the process's history, and
    faulting the pages in again can cost more than the operator."""
    with contextlib.suppress(AttributeError):
        LIBC.mallopt(_M_MMAP_MAX, 0)
        LIBC.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def release_if_above(resident_bytes: int) -> None:
    """Returns freed memory to the system if this process has grown large, since children share the machine."""
    with contextlib.suppress(AttributeError, OSError, IndexError):
        if _status_bytes("VmRSS") > resident_bytes:
            LIBC.malloc_trim(0)


@contextlib.contextmanager
def releasing_device_memory() -> Iterator[None]:
    """Empties PyTorch's cache afterwards. Otherwise each process would keep the most that it ever needed of the GPU."""
    try:
        yield
    finally:
        if (
            torch.cuda.is_initialized()
            and torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > 4 * LARGE_BYTES
        ):
            torch.cuda.empty_cache()


def poison_allocations(on: bool) -> None:
    """Makes glibc fill new memory with NaN (the complement of the low byte) and freed memory with zeros."""
    with contextlib.suppress(AttributeError):
        LIBC.mallopt(_M_PERTURB, 0x100 if on else 0)


def peak_bytes(call: Callable[[], Any], device: str) -> int | None:
    """Returns the most that `call` adds to the memory in use, its result included, or None if that is unknown."""
    if device != "cpu":
        (accelerator := torch.get_device_module(device)).reset_peak_memory_stats()
        before = accelerator.memory_allocated()
        call()
        return int(accelerator.max_memory_allocated() - before)
    try:
        LIBC.malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
        before = _status_bytes("VmRSS")
    except (AttributeError, OSError, IndexError):
        return None
    call()
    return max(_status_bytes("VmHWM") - before, 0)


def _status_bytes(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def span(shape: list[int], strides: list[int]) -> int:
    return 1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True)) if math.prod(shape) else 0


def memory_of(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the flat run of elements from the tensor's first to its last."""
    return tensor.detach().as_strided([span(list(tensor.shape), list(tensor.stride()))], [1])
