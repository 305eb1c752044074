"""Decides what bounds one kernel, and how far it is from the roofline."""

from typing import NamedTuple

from agent_runtime.analysis.contracts import Bound
from agent_runtime.analysis.digest import MATMULS, STREAMING, Kernel
from agent_runtime.analysis.knowledge import threshold
from agent_runtime.analysis.rules.hardware import Hardware


class Standing(NamedTuple):
    bound: Bound
    basis: str
    """What the bound was judged from: `counters`, `shapes`, `time` or `name`."""


def flops_of(kernel: Kernel) -> float | None:
    """Returns one call's FLOPs, from shapes or else from counters. Vector counters leave out the matrix units."""
    counters = kernel.counters
    counted = 2 * counters.get("fused_multiply_adds", 0) + counters.get("adds", 0) + counters.get("multiplies", 0)
    return kernel.flops or counters.get("matrix_flops") or (counted if not counters.get("matrix_pct") else 0) or None


def dram_bytes(kernel: Kernel) -> float | None:
    """Returns one call's DRAM traffic, if it was counted."""
    counters = kernel.counters
    if "dram_bytes" in counters or "dram_read_bytes" in counters or "dram_written_bytes" in counters:
        return counters.get("dram_bytes", counters.get("dram_read_bytes", 0) + counters.get("dram_written_bytes", 0))
    return counters["dram_bytes_per_s"] * kernel.typical_us / 1e6 if "dram_bytes_per_s" in counters else None


def busy_pct(kernel: Kernel, hardware: Hardware) -> tuple[float | None, float | None]:
    """Returns how busy the busiest compute unit and the busiest memory unit were, where that was counted."""
    counters = kernel.counters
    computing = [counters[name] for name in ("compute_pct", "matrix_pct") if name in counters]
    moving = [counters[name] for name in ("memory_pct", "dram_pct", "l2_pct") if name in counters]
    if not moving and hardware.bytes_per_s and kernel.typical_us and (moved := dram_bytes(kernel)):
        moving.append(100 * moved / (kernel.typical_us / 1e6) / hardware.bytes_per_s)
    return max(computing, default=None), max(moving, default=None)


def least_us(kernel: Kernel, hardware: Hardware) -> float | None:
    """Returns the roofline's time for one call."""
    flops, peak = flops_of(kernel), hardware.flops_per_s(kernel)
    if not ((moved := kernel.bytes or dram_bytes(kernel)) and hardware.bytes_per_s) or (flops and not peak):
        return None
    return 1e6 * max(moved / hardware.bytes_per_s, flops / peak if flops and peak else 0)


def ridge(kernel: Kernel, hardware: Hardware) -> float:
    if (peak := hardware.flops_per_s(kernel)) and hardware.bytes_per_s:
        return peak / hardware.bytes_per_s
    return threshold("cpu_ridge" if hardware.is_cpu else "gpu_ridge")


def standing(kernel: Kernel, hardware: Hardware) -> Standing:
    if kernel.kind in ("collective", "transfer"):
        return Standing("communication" if kernel.kind == "collective" else "transfer", "name")
    computing, moving = busy_pct(kernel, hardware)
    busiest, arithmetic = max(computing or 0, moving or 0), _arithmetic(kernel)
    if busiest >= threshold("saturated_pct"):
        return Standing("bandwidth" if (moving or 0) >= (computing or 0) else arithmetic, "counters")
    if kernel.total_us and _is_tiny(kernel, hardware):
        return Standing("launch", "time")
    if computing is not None and moving is not None and "compute_pct" in kernel.counters:
        return Standing("latency", "counters")
    if (flops := flops_of(kernel)) and (moved := kernel.bytes or dram_bytes(kernel)):
        return Standing(arithmetic if flops / moved >= ridge(kernel, hardware) else "bandwidth", "shapes")
    if kernel.kind in STREAMING or kernel.name.endswith("mv") or "gemv" in kernel.name.lower():
        return Standing("bandwidth", "shapes" if kernel.bytes else "name")
    if kernel.kind in MATMULS:
        return Standing("gemm", "name")
    return Standing("compute" if kernel.kind == "other" and kernel.name.startswith("aten::") else "unknown", "name")


def _arithmetic(kernel: Kernel) -> Bound:
    is_matmul = kernel.kind in MATMULS or kernel.counters.get("matrix_pct", 0) >= threshold("idle_matrix_pct")
    return "gemm" if is_matmul else "compute"


def _is_tiny(kernel: Kernel, hardware: Hardware) -> bool:
    time_us = kernel.typical_us
    if time_us < threshold("tiny_operator_us" if hardware.is_cpu else "tiny_kernel_us"):
        return True
    has_little = kernel.kind == "overhead" or (
        kernel.bytes is not None
        and kernel.bytes <= threshold("tiny_bytes")
        and (kernel.flops or 0) <= threshold("tiny_flops")
    )
    return has_little and time_us < threshold("slow_call_us")
