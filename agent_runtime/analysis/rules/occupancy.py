"""Reports how many warps a kernel keeps resident on a multiprocessor, and its register pressure."""

import math
from collections.abc import Mapping

from agent_runtime.analysis.contracts import Case
from agent_runtime.analysis.digest import Kernel
from agent_runtime.analysis.knowledge import threshold
from agent_runtime.analysis.rules.bounds import busy_pct, standing
from agent_runtime.analysis.rules.hardware import Hardware, hardware_of
from agent_runtime.analysis.rules.wording import Said, about, in_source, lack, marks, notable
from agent_runtime.units import counted, show_bytes

REGISTER_FILES, REGISTER_GRAIN = 4, 8


def possible(counters: Mapping[str, float], limits: Mapping[str, int] | None) -> tuple[float, str] | None:
    """Returns the occupancy in percent that a launch allows, and what limits it."""
    if not (limits and counters.get("threads") and counters.get("registers")):
        return None
    warps = math.ceil(counters["threads"] / limits["warp"])
    registers = math.ceil((counters["registers"] + counters.get("accumulation_registers", 0)) / REGISTER_GRAIN)
    shared = counters.get("shared_bytes", 0) + counters.get("dynamic_shared_bytes", 0)
    blocks = {
        "its block size": min(limits["warps"] // warps, limits["blocks"]),
        "registers": limits["registers"] // (registers * REGISTER_GRAIN) * REGISTER_FILES // warps,
        "shared memory": limits["shared"] // (shared + limits["reserved"]) if shared else limits["blocks"],
    }
    limit = min(blocks, key=blocks.__getitem__)
    return min(100 * max(blocks[limit], 1) * warps / limits["warps"], 100), limit


def occupancy(case: Case) -> Said:
    """Reports occupancy, grids too small for the device, and register pressure."""
    hardware = hardware_of(case)
    if hardware.is_cpu:
        return
    kernels = notable(case, lambda kernel: kernel.kind not in ("collective", "transfer"))
    for kernel in kernels:
        yield from _occupancy(kernel, hardware)
        yield from _registers(kernel)
    told = "an array this large is likely to spill out of registers"
    yield from in_source(marks(case, "large_array"), "register pressure", told, "spills")
    yield from in_source(marks(case, "register_cap"), "register pressure", "its registers are capped")
    if not any("occupancy_pct" in kernel.counters for kernel in kernels):
        yield lack(case, "occupancy", "achieved occupancy", "counters")
    if not any("registers" in kernel.counters for kernel in kernels):
        yield lack(case, "register pressure", "register counts", "counters")


def _occupancy(kernel: Kernel, hardware: Hardware) -> Said:
    """Low occupancy is a fault only where nothing is saturated: a good matmul runs on a few warps."""
    counters, bound = kernel.counters, standing(kernel, hardware).bound
    most, limit = possible(counters, hardware.limits) or (None, "")
    most, achieved = counters.get("possible_occupancy_pct", most), counters.get("occupancy_pct")
    blocks, processors = counters.get("blocks"), hardware.processors or counters.get("processors")
    saves: float | None
    if blocks and processors and blocks < processors / 2 and bound != "launch":
        told = f"its {counted(int(blocks), 'block')} leave most of the {processors:.0f} multiprocessors idle"
        saves = 1 - max(blocks / processors, threshold("tiny_kernel_us") / (kernel.typical_us or 1))
        yield about(kernel, "occupancy", told, "more_blocks", saves, blocks=blocks, occupancy_pct=achieved)
    elif (level := most if achieved is None else achieved) is not None:
        parts = [f"{achieved:.0f}% achieved"] if achieved is not None else []
        if most:
            parts.append(f"{most:.0f}% possible" + (f", limited by {limit}" if limit and most < 100 else ""))
        is_low = level < threshold("low_occupancy_pct")
        busiest = max(pct or 0 for pct in busy_pct(kernel, hardware))
        saves = 1 - max(busiest / threshold("saturated_pct"), level / 100) if busiest else None
        change = "occupancy" if is_low and (bound in ("latency", "unknown") or not kernel.total_us) else None
        if is_low or achieved is not None or not kernel.total_us:
            figures = {"occupancy_pct": achieved, "possible_occupancy_pct": most}
            yield about(kernel, "occupancy", f"occupancy {', '.join(parts)}", change, saves, **figures)


def _registers(kernel: Kernel) -> Said:
    counters = kernel.counters
    registers = counters.get("registers", 0) + counters.get("accumulation_registers", 0)
    told = [f"{registers:.0f} registers a thread"] if registers else []
    spilled, local = counters.get("spilled_bytes"), counters.get("spill_requests") or counters.get("local_sectors")
    if spilled:
        told.append(f"{show_bytes(spilled)} a thread spilled")
    elif local:
        told.append(f"{local:,.0f} accesses to local memory, where spills go")
    is_spilling = bool(spilled or local)
    if is_spilling or registers > threshold("many_registers"):
        change = "spills" if is_spilling else None
        yield about(kernel, "register pressure", ", ".join(told), change, registers=registers, spilled_bytes=spilled)
