"""Finds where a run's time goes: its hot kernels, and what bounds the most of it."""

from collections import defaultdict

from agent_runtime.analysis.contracts import Bottleneck, Bound, Case, Hot, HotKernels
from agent_runtime.analysis.digest import Digest, Kernel
from agent_runtime.analysis.rules.bounds import standing
from agent_runtime.analysis.rules.hardware import Hardware, hardware_of
from agent_runtime.analysis.rules.throttling import is_throttled
from agent_runtime.analysis.rules.wording import first_few, label_of, micros, percent
from agent_runtime.units import counted

MOST_HOT = 10
NAMES: dict[Bound, str] = {
    "launch": "launch-bound",
    "bandwidth": "bandwidth-bound",
    "gemm": "GEMM-bound",
    "compute": "compute-bound",
    "latency": "latency-bound",
    "communication": "communication-bound",
    "transfer": "transfer-bound",
    "host": "host-bound",
    "throttling": "throttled",
    "unknown": "no bottleneck named",
}
_SPENT: dict[Bound, str] = {
    "bandwidth": "kernels that are limited by moving data",
    "gemm": "matrix products, convolutions and attention",
    "compute": "kernels that are limited by arithmetic other than products",
    "latency": "kernels that keep neither compute nor memory busy",
    "communication": "collectives that no kernel overlaps",
    "transfer": "copies between host and device that no kernel overlaps",
    "unknown": "kernels whose names, shapes and counters do not say what bounds them",
}


def hot_kernels(case: Case) -> HotKernels:
    """Returns the kernels that take the most time, and what bounds each."""
    hardware, whole_us = hardware_of(case), case.run.whole_us
    hot = (
        Hot(
            name=kernel.name,
            label=label_of(kernel.name),
            shapes=kernel.shapes,
            calls=kernel.calls,
            total_us=kernel.total_us,
            typical_us=kernel.typical_us,
            share=kernel.total_us / whole_us,
            bound=standing(kernel, hardware).bound,
        )
        for kernel in case.run.kernels[:MOST_HOT]
        if kernel.total_us and whole_us
    )
    return HotKernels(kernels=tuple(hot))


def main_bottleneck(case: Case) -> Bottleneck:
    """Gives each moment of the run to one cause, and names the cause that has the most."""
    run, hardware = case.run, hardware_of(case)
    groups = defaultdict[Bound, list[Kernel]](list)
    for kernel in run.kernels:
        groups[standing(kernel, hardware).bound].append(kernel)
    times = {bound: time_us for bound, time_us in _times(run, groups).items() if time_us > 0}
    if not times:
        return _without_times(case, hardware)
    total_us = sum(times.values())
    shares = {bound: times[bound] / total_us for bound in sorted(times, key=lambda bound: -times[bound])}
    main = next(iter(shares))
    return Bottleneck(
        bottleneck=main, evidence=_evidence(run, hardware, main, shares[main], groups[main]), shares=shares
    )


def _times(run: Digest, groups: dict[Bound, list[Kernel]]) -> dict[Bound, float]:
    """Kernels that ran side by side share the time that they took together."""
    times = defaultdict[Bound, float](float, {b: sum(k.total_us for k in some) for b, some in groups.items()})
    if not (line := run.timeline):
        return times
    exposed: dict[Bound, float] = {"communication": line.exposed_collectives_us, "transfer": line.exposed_transfers_us}
    computing_us = sum(time_us for bound, time_us in times.items() if bound not in exposed)
    scale = max(line.busy_us - sum(exposed.values()), 0) / (computing_us or 1)
    times = defaultdict(float, {bound: time_us * scale for bound, time_us in times.items()} | exposed)
    times["launch"] += line.short_gaps_us
    times["host"] += line.long_gaps_us
    return times


def _evidence(run: Digest, hardware: Hardware, bound: Bound, share: float, kernels: list[Kernel]) -> str:
    start, line = f"{percent(share)} of the time", run.timeline
    if bound == "host" and line:
        during = next((f", the longest in {label_of(gap.during)}" for gap in line.longest_gaps[:1] if gap.during), "")
        return f"{start} is in long pauses in which no kernel runs{during}"
    if bound == "launch":
        calls, own_us = sum(k.calls for k in kernels), sum(k.total_us for k in kernels)
        small = f"{counted(calls, 'call')} of {micros(own_us / calls)} on average" if calls else ""
        if not line:
            return f"{start} is in {small}, too short to fill the device"
        gaps = f"{micros(line.short_gaps_us)} in short gaps between {'kernels' if line.on_device else 'operators'}"
        return f"{start} is overhead: {gaps}" + (f", and {micros(own_us)} in {small}" if calls else "")
    names = list(dict.fromkeys(label_of(kernel.name) for kernel in kernels))
    guessed_us = sum(kernel.total_us for kernel in kernels if standing(kernel, hardware).basis == "name")
    is_guessed = bound in ("bandwidth", "gemm", "compute") and guessed_us > sum(k.total_us for k in kernels) / 2
    listed = f" ({first_few(names, 3)})" if names else ""
    return f"{start} is in {_SPENT[bound]}{listed}" + (", going by their names" if is_guessed else "")


def _without_times(case: Case, hardware: Hardware) -> Bottleneck:
    if throttled := [gpu.gpu for gpu in case.run.monitored if is_throttled(gpu, hardware.vendor)]:
        return Bottleneck(bottleneck="throttling", evidence=f"heat or power held back GPU {', '.join(throttled)}")
    for kernel in case.run.kernels:
        if (found := standing(kernel, hardware)).basis == "counters":
            evidence = f"by the counters of {label_of(kernel.name)}; no kernel has a time to weigh it by"
            return Bottleneck(bottleneck=found.bound, evidence=evidence)
    calm = "the log shows no throttling, and " if case.run.monitored else ""
    return Bottleneck(bottleneck="unknown", evidence=f"{calm}the input holds no kernel's time")
