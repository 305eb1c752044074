"""The memory specialist's tools."""

import re

from agent_runtime.analysis.contracts import Case, Finding
from agent_runtime.analysis.digest import Kernel
from agent_runtime.analysis.knowledge import threshold
from agent_runtime.analysis.rules.bounds import busy_pct, dram_bytes, standing
from agent_runtime.analysis.rules.hardware import Hardware, hardware_of
from agent_runtime.analysis.rules.wording import (
    Said,
    about,
    bandwidth,
    in_source,
    lack,
    marks,
    micros,
    notable,
    percent,
)
from agent_runtime.units import counted, show_bytes

WIDEST_SECTORS = 16
"""The sectors in a warp's coalesced request, at 16 bytes a thread."""
REFETCHED = 2
_LEVELS = {"L1": ("l1_pct", "l1_bytes"), "shared memory": ("shared_pct", ""), "L2": ("l2_pct", "l2_bytes")}


def level_bandwidth(case: Case) -> Said:
    """Reports the rate at each level of memory, and over the link to the host."""
    hardware, is_counted = hardware_of(case), False
    for kernel in notable(case, lambda kernel: kernel.kind not in ("collective", "transfer")):
        if (found := _levels(kernel, hardware)).figures:
            is_counted = True
            yield found
    streams = [k for k in case.run.kernels if k.bytes and k.total_us and standing(k, hardware).bound == "bandwidth"]
    if not is_counted and (time_us := sum(k.typical_us * k.calls for k in streams)):
        rate = sum((kernel.bytes or 0) * kernel.calls for kernel in streams) / time_us * 1e6
        peak = f", {percent(rate / hardware.bytes_per_s)} of the memory's peak" if hardware.bytes_per_s else ""
        text = f"By their shapes, the bandwidth-bound kernels move {bandwidth(rate)}{peak}."
        yield Finding(topic="bandwidth", text=text, figures={"bytes_per_s": rate})
    for kernel in notable(case, lambda kernel: kernel.kind == "transfer" and kernel.bytes and kernel.typical_us):
        rate = (kernel.bytes or 0) / kernel.typical_us * 1e6
        peak = f", {percent(rate / hardware.host_bytes_per_s)} of the host link" if hardware.host_bytes_per_s else ""
        yield about(kernel, "bandwidth", f"{bandwidth(rate)}{peak}", bytes_per_s=rate)
    if not is_counted:
        yield lack(case, "bandwidth", "each level's traffic", "counters")


def _levels(kernel: Kernel, hardware: Hardware) -> Finding:
    counters, seconds = kernel.counters, kernel.typical_us / 1e6
    levels = {name: (counters.get(pct), counters.get(moved)) for name, (pct, moved) in _LEVELS.items()}
    levels["DRAM"] = (counters.get("dram_pct"), dram_bytes(kernel))
    told, figures = [], dict[str, float | None]()
    for name, (pct, moved) in levels.items():
        rate = moved / seconds if moved is not None and seconds else None
        if name == "DRAM" and pct is None and rate is not None and hardware.bytes_per_s:
            pct = 100 * rate / hardware.bytes_per_s
        parts = [bandwidth(rate)] if rate is not None else [show_bytes(moved)] if moved else []
        parts += [f"{pct:.0f}% of peak"] if pct is not None else []
        if parts and (pct or moved or name == "DRAM"):
            told.append(f"{name} {' at '.join(parts)}")
            key = name.split()[0].lower()
            figures |= {f"{key}_pct": pct, f"{key}_bytes_per_s": rate, f"{key}_bytes": moved}
    return about(kernel, "bandwidth", "; ".join(told), None, None, **figures)


def misses(case: Case) -> Said:
    """Reports hit rates, operands that are fetched more than once, and sectors that are fetched for nothing."""
    hardware, has_rates = hardware_of(case), False
    for kernel in notable(case):
        counters, is_moving = kernel.counters, standing(kernel, hardware).bound in ("bandwidth", "latency")
        l1, l2 = counters.get("l1_hit_pct"), counters.get("l2_hit_pct")
        if l2 is None and (lookups := counters.get("l2_hits", 0) + counters.get("l2_misses", 0)):
            l2 = 100 * counters["l2_hits"] / lookups if counters.keys() >= {"l2_hits", "l2_misses"} else None
        if told := [f"{100 - pct:.0f}% miss {level}" for level, pct in (("L1", l1), ("L2", l2)) if pct is not None]:
            has_rates = True
            # A stream misses by nature, so only what could reuse its operands is blamed.
            is_poor = is_moving and kernel.kind in ("gemm", "convolution") and (l2 or 100) < threshold("low_hit_pct")
            change = "reuse" if is_poor else None
            yield about(
                kernel, "misses", f"of its accesses, {' and '.join(told)}", change, l1_hit_pct=l1, l2_hit_pct=l2
            )
        if kernel.bytes and (moved := dram_bytes(kernel)) and moved > REFETCHED * kernel.bytes and is_moving:
            text = f"it moves {moved / kernel.bytes:.1f} times its operands through DRAM"
            yield about(kernel, "misses", text, "reuse", 1 - kernel.bytes / moved)
        yield from _coalescing(kernel, hardware)
    told_of_source = "neighbouring threads are a whole stride apart"
    yield from in_source(marks(case, "strided_global", "cuda", "hip"), "misses", told_of_source, "coalesce")
    if not has_rates:
        yield lack(case, "misses", "cache hit rates", "counters")


def _until_the_next_limit(kernel: Kernel, hardware: Hardware, saves: float) -> float:
    """Caps a saving, since the arithmetic and the DRAM traffic take as long as before."""
    floor_pct = max(busy_pct(kernel, hardware)[0] or 0, kernel.counters.get("dram_pct", 0))
    return min(saves, 1 - floor_pct / 100)


def _coalescing(kernel: Kernel, hardware: Hardware) -> Said:
    counters = kernel.counters
    if counters.get("sectors") and "ideal_sectors" in counters:
        wasted = 1 - counters["ideal_sectors"] / counters["sectors"]
        basis = "of the sectors that it asks for are excess"
    elif "uncoalesced_gain_pct" in counters:
        wasted, basis = counters["uncoalesced_gain_pct"] / 100, "of its time goes on excess sectors, by Nsight's rule"
    elif counters.get("load_sectors") and counters.get("load_requests"):
        wasted = 1 - WIDEST_SECTORS * counters["load_requests"] / counters["load_sectors"]
        basis = "or more of the sectors that it loads are excess"
    else:
        return
    if wasted >= threshold("wasted_sector_share"):
        saves = _until_the_next_limit(kernel, hardware, wasted)
        yield about(kernel, "misses", f"{percent(wasted)} {basis}", "coalesce", saves, wasted_share=wasted)


def bank_conflicts(case: Case) -> Said:
    """Reports accesses to shared memory that are replayed."""
    hardware, is_counted = hardware_of(case), False
    if hardware.is_cpu:
        return
    for kernel in notable(case):
        counters = kernel.counters
        conflicts, accesses = counters.get("bank_conflicts"), counters.get("shared_accesses")
        if conflicts is not None and accesses:
            share = min(conflicts / accesses, 1)
            told = f"{conflicts:,.0f} bank conflicts, {percent(share)} of its shared-memory cycles"
            saves = share * counters["shared_pct"] / 100 if "shared_pct" in counters else None
        elif "bank_stall_pct" in counters:
            saves = share = counters["bank_stall_pct"] / 100
            told = f"bank conflicts stall it for {percent(share)} of its time"
        elif (each := counters.get("conflicts_per_access")) is not None:
            saves, share, told = None, each / (1 + each), f"{each:.2g} bank conflicts for each access"
        elif conflicts is not None:
            saves, share, told = None, float(conflicts > 0), f"{conflicts:,.0f} bank conflicts, of an unknown total"
        else:
            continue
        is_counted = True
        if share or accesses:
            change = "pad_shared" if share >= threshold("conflicted_share") else None
            saves = saves and _until_the_next_limit(kernel, hardware, saves)
            yield about(kernel, "bank conflicts", told, change, saves, conflicted_share=share, conflicts=conflicts)
    told = "a warp walks down a column of a shared array whose rows are a multiple of 32 wide"
    yield from in_source(marks(case, "strided_shared"), "bank conflicts", told, "pad_shared")
    if not is_counted:
        yield lack(case, "bank conflicts", "bank conflicts", "counters")


def paging(case: Case) -> Said:
    """Reports migrated pages, pageable copies, translation misses, and memory that is mapped again and again."""
    run, line = case.run, case.run.timeline
    for sign, told, change, saves in (
        (r"unified|managed|page.?(fault|migrat)", "Pages migrate", "resident", 1.0),
        (r"pageable", "Pageable memory is copied", "pin", 1 - 1 / threshold("pinned_gain")),
    ):
        copies = [k for k in run.kernels if k.kind == "transfer" and re.search(sign, k.name, re.IGNORECASE)]
        if copies and (time_us := sum(k.total_us for k in copies)) >= threshold("worth_a_word") * run.whole_us:
            text = f"{told} {counted(sum(k.calls for k in copies), 'time')}, in {micros(time_us)}."
            saves_us = saves * sum(kernel.felt_us for kernel in copies)
            yield Finding(topic="paging", text=text, figures={"total_us": time_us}, change=change, saves_us=saves_us)
    for kernel in notable(case):
        yield from _translation(kernel)
    if line:
        spent, blocks = line.runtime.get("allocation"), line.allocations
        if spent and spent.total_us >= threshold("worth_a_word") * line.span_us:
            text = f"Allocating and freeing memory takes {micros(spent.total_us)}, in {counted(spent.calls, 'call')}."
            yield Finding(topic="paging", text=text, figures={"total_us": spent.total_us}, change="reuse_buffers")
        if blocks and blocks.large:
            text = (
                f"It allocates {show_bytes(blocks.large_bytes)} in {counted(blocks.large, 'large block')}; with "
                f"the default allocator every page of them faults. At most {show_bytes(blocks.peak_bytes)} is in use."
            )
            yield Finding(topic="paging", text=text, figures={"bytes": blocks.large_bytes}, change="reuse_buffers")
    yield from in_source(marks(case, "managed_memory"), "paging", "managed memory migrates on first touch", "resident")
    if line and not line.on_device and not line.allocations:
        yield lack(case, "paging", "allocations", "allocations")
    elif not line:
        yield lack(case, "paging", "copies and page migrations", "timeline")


def _translation(kernel: Kernel) -> Said:
    counters = kernel.counters
    if (missed := counters.get("tlb_misses")) and "tlb_hits" in counters:
        share = missed / (missed + counters["tlb_hits"])
        change = "coalesce" if share >= threshold("tlb_miss_share") else None
        yield about(
            kernel, "paging", f"{percent(share)} of its address translations miss", change, tlb_miss_share=share
        )
    if (moved := counters.get("host_bytes", 0)) > threshold("worth_a_word") * (dram_bytes(kernel) or 0) + 1e6:
        yield about(kernel, "paging", f"it reaches into the host's memory for {show_bytes(moved)}", "resident")
