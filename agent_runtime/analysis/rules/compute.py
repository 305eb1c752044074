"""The compute specialist's tools."""

from collections import defaultdict

from agent_runtime.analysis.contracts import Case, Finding
from agent_runtime.analysis.digest import MATMULS, Chain, Digest, Kernel
from agent_runtime.analysis.knowledge import sheet, threshold
from agent_runtime.analysis.rules.bounds import busy_pct, dram_bytes, flops_of, least_us, standing
from agent_runtime.analysis.rules.hardware import Hardware, hardware_of, uses_matrix_units
from agent_runtime.analysis.rules.wording import (
    MOST_KERNELS,
    Said,
    about,
    bandwidth,
    first_few,
    flop_rate,
    in_source,
    label_of,
    lack,
    marks,
    micros,
    notable,
    percent,
)
from agent_runtime.units import counted

MOST_CHAINS = 5
ON_A_GPU = ("cuda", "hip")


def roofline(case: Case) -> Said:
    """Reports each hot kernel's rates against the device's peaks."""
    hardware = hardware_of(case)
    kernels = notable(case, lambda kernel: kernel.kind not in ("collective", "transfer"))
    for kernel in kernels:
        computing, moving = busy_pct(kernel, hardware)
        if kernel.total_us and (flops_of(kernel) or kernel.bytes) and standing(kernel, hardware).bound != "launch":
            yield _against_the_roof(kernel, hardware)
        elif computing is not None or moving is not None:
            units = {"compute": computing, "memory": moving}
            shares = [f"{what} {pct:.0f}% busy" for what, pct in units.items() if pct is not None]
            yield about(kernel, "roofline", ", ".join(shares), compute_pct=computing, memory_pct=moving)
        if (doubles := kernel.counters.get("float64_pct", 0)) >= threshold("saturated_pct"):
            saves = 1 - moving / doubles if moving is not None else None
            yield about(kernel, "roofline", f"its float64 units are {doubles:.0f}% busy", "single_precision", saves)
        elif (gain := kernel.counters.get("float64_gain_pct", 0) / 100) >= threshold("worth_a_word"):
            told = f"{percent(gain)} of its time goes on float64, by Nsight's rule"
            yield about(kernel, "roofline", told, "single_precision", gain)
    yield from in_source(marks(case, "float64", *ON_A_GPU), "roofline", "a float64 literal", "single_precision")
    if not any(flops_of(k) or k.bytes or busy_pct(k, hardware) != (None, None) for k in case.run.kernels):
        is_traced = any("torch" in origin.format for origin in case.run.origins) or not case.run.kernels
        what, remedy = ("operand shapes", "shapes") if is_traced else ("throughput counters", "counters")
        yield lack(case, "roofline", what, remedy)
    elif any(flops_of(k) or k.bytes for k in kernels) and not hardware.bytes_per_s:
        yield lack(case, "roofline", f"the peaks of {hardware.name or 'the device'}", "peaks")


def _against_the_roof(kernel: Kernel, hardware: Hardware) -> Finding:
    seconds, flops, moved = kernel.typical_us / 1e6 or 1e-9, flops_of(kernel), kernel.bytes or dram_bytes(kernel)
    bound, floor_us = standing(kernel, hardware).bound, least_us(kernel, hardware)
    told = [flop_rate(flops / seconds)] if flops else []
    told += [bandwidth(moved / seconds)] if moved else []
    if flops and moved:
        told.append(
            f"{flops / moved:,.3g} operations a byte" if flops < 999 * moved else "over 1,000 operations a byte"
        )
    reached, change, saves = floor_us / 1e6 / seconds if floor_us else None, None, None
    if reached is not None:
        spared = ", so caches or algebra spare it work" if reached > 1.05 else ""
        told.append(f"{percent(reached)} of the roofline{spared}")
    if reached is not None and reached < threshold("saturated_pct") / 100:
        change = "tune_product" if kernel.kind in MATMULS else "tune_streaming"
        saves = 1 - reached / threshold("attainable")
    elif bound == "bandwidth" and kernel.dtype == "float32":
        change, saves = "fewer_bytes", 0.5
    rates = {"flops_per_s": flops and flops / seconds, "bytes_per_s": moved and moved / seconds}
    return about(kernel, "roofline", ", ".join(told), change, saves, roofline_share=reached, **rates)


def _use_of_matrix_units(kernel: Kernel, hardware: Hardware) -> tuple[bool, str] | None:
    if (busy := kernel.counters.get("matrix_pct")) is not None:
        return busy >= threshold("idle_matrix_pct"), f"matrix units are {busy:.0f}% busy"
    if (instructions := kernel.counters.get("matrix_instructions")) is not None:
        return instructions > 0, f"{instructions:,.0f} matrix instructions a call"
    if hardware.is_cpu and kernel.dtype in ("float32", "float64"):
        return False, f"{kernel.dtype}, which a CPU's bfloat16 and matrix instructions do not serve"
    if not hardware.is_cpu and (named := uses_matrix_units(kernel)) is not None:
        return named, f"on {'matrix' if named else 'vector'} units, going by name"
    return None


def matrix_units(case: Case) -> Said:
    """Reports whether matmuls run on tensor or matrix cores. Similar ones are reported together."""
    hardware, alike = hardware_of(case), defaultdict[tuple[bool, str] | None, list[Kernel]](list)
    for kernel in case.run.kernels:
        if kernel.kind in MATMULS or kernel.counters.get("matrix_pct"):
            alike[_use_of_matrix_units(kernel, hardware)].append(kernel)
    least_us = threshold("worth_a_word") * case.run.kernels_us
    worthy = {use: some for use, some in alike.items() if sum(kernel.total_us for kernel in some) >= least_us}
    for use, kernels in list(worthy.items())[:MOST_KERNELS]:
        if use:
            yield _matmuls(kernels, hardware, *use)
    if used := marks(case, "matrix_unit"):
        yield from in_source(used, "matrix units", "it uses matrix units")
    else:
        told = "a product is summed one element at a time"
        yield from in_source(marks(case, "scalar_product", *ON_A_GPU), "matrix units", told, "lower_precision")
    if None in worthy:
        what, remedy = ("operand types", "shapes") if hardware.is_cpu else ("the use of matrix units", "counters")
        yield lack(case, "matrix units", what, remedy)


def _matmuls(kernels: list[Kernel], hardware: Hardware, is_using: bool, told: str) -> Finding:
    gaining = [k for k in kernels if not is_using and standing(k, hardware).bound in ("gemm", "latency")]
    found = about(kernels[0], "matrix units", told, matrix_pct=kernels[0].counters.get("matrix_pct"))
    time_us = sum(kernel.total_us for kernel in kernels)
    many = f"{label_of(kernels[0].name)} and {counted(len(kernels) - 1, 'other')}, {micros(time_us)} in all: {told}."
    saves_us = (1 - 1 / threshold("half_precision_gain")) * sum(kernel.felt_us for kernel in gaining)
    change = "lower_precision" if gaining else None
    text = many if len(kernels) > 1 else found.text
    return found.model_copy(update={"text": text, "change": change, "saves_us": saves_us or None})


def fusion(case: Case) -> Said:
    """Reports kernels that could be one, and attention that is written out."""
    run, line = case.run, case.run.timeline
    least_us = threshold("worth_a_word") * run.kernels_us
    for chain in [chain for chain in line.attention if chain.total_us >= least_us][:MOST_CHAINS] if line else ():
        yield _chain(run, chain, "attention", "Attention is written out as {}", "fused_attention")
    for chain in [chain for chain in line.chains if chain.total_us >= least_us][:MOST_CHAINS] if line else ():
        yield _chain(run, chain, "fusion", "{} run back to back", "fuse")
    for kernel in notable(case, lambda kernel: kernel.kind == "attention")[:1]:
        yield about(kernel, "attention", "attention is already fused")
    products = [mark.line for _, mark in marks(case, "product")]
    between = [(c, m) for c, m in marks(case, "softmax") if products and min(products) <= m.line <= max(products)]
    if len(products) > 1 or any(mark.text.count("@") > 1 for _, mark in between):
        yield from in_source(between, "attention", "a softmax between two products", "fused_attention")
    yield from in_source(marks(case, "fused_attention"), "attention", "attention is already fused")
    if not line:
        yield lack(case, "fusion", "the order of the kernels", "timeline")


def _chain(run: Digest, chain: Chain, topic: str, wording: str, change: str) -> Finding:
    """Describes a chain. Each launch that fusion removes also removes its share of the short gaps."""
    assert run.timeline
    launches = sum(kernel.calls for kernel in run.kernels if kernel.kind != "overhead")
    gaps_us = run.timeline.short_gaps_us * max(chain.launches - chain.runs, 0) / max(launches, chain.launches, 1)
    felt = sum(kernel.felt_us for kernel in run.kernels) / (run.kernels_us or 1)
    names = first_few([label_of(name).removeprefix("aten::") for name in chain.names], 8)
    extent = f"{counted(chain.launches, 'call')} in {counted(chain.runs, 'run')}, {micros(chain.total_us)}"
    return Finding(
        topic=topic,
        text=f"{wording.format(names)} ({extent}).",
        figures={"launches": chain.launches, "runs": chain.runs, "total_us": chain.total_us},
        change=change,
        saves_us=chain.removable_us * felt + gaps_us,
    )


def loop_pragmas(case: Case) -> Said:
    """Suggests a pragma from the allow-list for each innermost loop that has none, if `advanced` is set."""
    if not case.advanced:
        return
    allowed = sheet("source")["pragmas"]
    spilling = next((kernel for kernel in case.run.kernels if kernel.counters.get("spilled_bytes")), None)
    if not any(code.language in allowed for code in case.run.code):
        yield lack(case, "loop pragmas", "CUDA, HIP, C++ or Triton source", "source")
    elif spilling:
        yield about(spilling, "loop pragmas", "it spills already, and unrolling would take more registers")
    else:
        for language, pragmas in allowed.items():
            for what, pragma in pragmas.items():
                told = f"try `{pragma}` on this innermost loop"
                yield from in_source(marks(case, what, language), "loop pragmas", told, "pragma")
