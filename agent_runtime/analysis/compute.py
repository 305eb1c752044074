"""The compute specialist's tools."""

from agent_runtime.analysis.bounds import busy_pct, dram_bytes, flops_of, least_us, standing
from agent_runtime.analysis.hardware import Hardware, hardware_of, uses_matrix_units
from agent_runtime.analysis.wording import (
    Said,
    about,
    bandwidth,
    flop_rate,
    in_source,
    label_of,
    lack,
    marks,
    micros,
    notable,
    percent,
)
from agent_runtime.contracts.analysis import Case, Finding
from agent_runtime.contracts.digest import PRODUCTS, Chain, Digest, Kernel
from agent_runtime.knowledge import sheet, threshold
from agent_runtime.units import counted

MOST_CHAINS = 5
ON_A_GPU = ("cuda", "hip")


def roofline(case: Case) -> Said:
    """Each hot kernel's rates against the device's peaks."""
    hardware = hardware_of(case)
    kernels = notable(case, lambda kernel: kernel.kind not in ("collective", "transfer"))
    for kernel in kernels:
        computing, moving = busy_pct(kernel, hardware)
        if kernel.total_us and (flops_of(kernel) or kernel.bytes) and standing(kernel, hardware).bound != "launch":
            yield _against_the_roof(kernel, hardware)
        elif computing is not None or moving is not None:
            told = [
                f"{what} {pct:.0f}% busy"
                for what, pct in (("compute", computing), ("memory", moving))
                if pct is not None
            ]
            yield about(kernel, "roofline", ", ".join(told), compute_pct=computing, memory_pct=moving)
        if (doubles := kernel.counters.get("float64_pct", 0)) >= threshold("saturated_pct"):
            saves = 1 - moving / doubles if moving is not None else None
            yield about(kernel, "roofline", f"its float64 units are {doubles:.0f}% busy", "single_precision", saves)
    yield from in_source(marks(case, "float64", *ON_A_GPU), "roofline", "a float64 literal", "single_precision")
    if not any(flops_of(k) or k.bytes or busy_pct(k, hardware) != (None, None) for k in case.run.kernels):
        is_traced = any("torch" in origin.format for origin in case.run.origins) or not case.run.kernels
        yield lack(
            case,
            "roofline",
            "operand shapes" if is_traced else "throughput counters",
            "shapes" if is_traced else "counters",
        )
    elif any(flops_of(k) or k.bytes for k in kernels) and not hardware.bytes_per_s:
        yield lack(case, "roofline", f"the peaks of {hardware.name or 'the device'}", "peaks")


def _against_the_roof(kernel: Kernel, hardware: Hardware) -> Finding:
    seconds, flops, moved = kernel.typical_us / 1e6 or 1e-9, flops_of(kernel), kernel.bytes or dram_bytes(kernel)
    bound, floor_us = standing(kernel, hardware).bound, least_us(kernel, hardware)
    told = [flop_rate(flops / seconds)] if flops else []
    told += [bandwidth(moved / seconds)] if moved else []
    told += (
        [f"{flops / moved:,.3g} operations a byte" if flops < 999 * moved else "over 1,000 operations a byte"]
        if flops and moved
        else []
    )
    reached, change, saves = floor_us / 1e6 / seconds if floor_us else None, None, None
    if reached is not None:
        told.append(f"{percent(reached)} of the roofline" + (", so caches or algebra spare it work" * (reached > 1.05)))
    if reached is not None and reached < threshold("saturated_pct") / 100:
        change = "tune_product" if kernel.kind in PRODUCTS else "tune_streaming"
        saves = 1 - reached / threshold("attainable")
    elif bound == "bandwidth" and kernel.dtype == "float32":
        change, saves = "fewer_bytes", 0.5
    rates = {"flops_per_s": flops and flops / seconds, "bytes_per_s": moved and moved / seconds}
    return about(kernel, "roofline", ", ".join(told), change, saves, roofline_share=reached, **rates)


def matrix_units(case: Case) -> Said:
    """Whether the products run on tensor or matrix cores."""
    hardware, is_unknown = hardware_of(case), False
    for kernel in notable(case, lambda kernel: kernel.kind in PRODUCTS or kernel.counters.get("matrix_pct")):
        busy, instructions = kernel.counters.get("matrix_pct"), kernel.counters.get("matrix_instructions")
        if busy is not None:
            is_using, told = busy >= threshold("idle_matrix_pct"), f"its matrix units are {busy:.0f}% busy"
        elif instructions is not None:
            is_using, told = instructions > 0, f"it issues {instructions:,.0f} matrix instructions"
        elif hardware.is_cpu and kernel.dtype == "float32":
            is_using, told = False, "a float32 product, which a CPU's bfloat16 and matrix instructions do not serve"
        elif (named := None if hardware.is_cpu else uses_matrix_units(kernel)) is not None:
            is_using, told = named, f"by its name, it runs on {'matrix' if named else 'vector'} units"
        else:
            is_unknown = True
            continue
        can_gain = not is_using and standing(kernel, hardware).bound in ("gemm", "latency")
        saves = 1 - 1 / threshold("half_precision_gain")
        yield about(kernel, "matrix units", told, "lower_precision" if can_gain else None, saves, matrix_pct=busy)
    if used := marks(case, "matrix_unit"):
        yield from in_source(used, "matrix units", "it uses matrix units")
    else:
        told = "a product is summed one element at a time"
        yield from in_source(marks(case, "scalar_product", *ON_A_GPU), "matrix units", told, "lower_precision")
    if is_unknown:
        yield lack(
            case, "matrix units", *(("operand types", "shapes") if hardware.is_cpu else ("their use", "counters"))
        )


def fusion(case: Case) -> Said:
    """Kernels that could be one, and attention that is written out."""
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
    """Each launch that goes takes its share of the short gaps with it."""
    assert run.timeline
    launches = sum(kernel.calls for kernel in run.kernels if kernel.kind != "overhead")
    gaps_us = run.timeline.short_gaps_us * max(chain.launches - chain.runs, 0) / max(launches, chain.launches, 1)
    felt = sum(kernel.felt_us for kernel in run.kernels) / (run.kernels_us or 1)
    names = ", ".join(label_of(name).removeprefix("aten::") for name in chain.names[:8]) + ", ..." * (
        len(chain.names) > 8
    )
    extent = f"{counted(chain.launches, 'call')} in {counted(chain.runs, 'run')}, {micros(chain.total_us)}"
    return Finding(
        topic=topic,
        text=f"{wording.format(names)} ({extent}).",
        figures={"launches": chain.launches, "runs": chain.runs, "total_us": chain.total_us},
        change=change,
        saves_us=chain.removable_us * felt + gaps_us,
    )


def loop_pragmas(case: Case) -> Said:
    """Innermost loops that have no pragma, each with one from the allow-list. Only if `advanced` is set."""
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
