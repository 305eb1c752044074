"""Finds what else differs between two runs: the counters of their kernels, and the machines that they ran on."""

import math

from agent_runtime.analysis.contracts import Case, Finding
from agent_runtime.analysis.knowledge import sheet, threshold
from agent_runtime.analysis.rules.diff import baseline_of
from agent_runtime.analysis.rules.pairing import pairs_of, scale_of
from agent_runtime.analysis.rules.throttling import is_throttled
from agent_runtime.analysis.rules.wording import Said, about, micros

MOST_KERNELS, LEAST_POINTS = 8, 5


def compare_counters(case: Case) -> Said:
    """Reports the counters that moved, in the longest kernels that both runs have."""
    before = baseline_of(case)
    both = [
        (p.before, p.after) for p in pairs_of(before, case.run, scale_of(before, case.run)[0]) if p.before and p.after
    ]
    for earlier, later in sorted(both, key=lambda pair: -pair[1].total_us)[:MOST_KERNELS]:
        told, figures = [], dict[str, float]()
        for name, label in sheet("counters")["compared"].items():
            if (old := earlier.counters.get(name)) is None or (new := later.counters.get(name)) is None:
                continue
            unit = "%" if name.endswith("_pct") else ""
            is_close = math.isclose(old, new, rel_tol=threshold("least_change"))
            if abs(new - old) >= LEAST_POINTS if unit else not is_close:
                told.append(f"{label} from {old:,.0f}{unit} to {new:,.0f}{unit}")
                figures |= {f"{name}_before": old, f"{name}_after": new}
        if told:
            yield about(later, "counters", "; ".join(told), None, None, **figures)


def compare_conditions(case: Case) -> Said:
    """Reports another device, another profiler or throttling, any of which can pass for a change in the program."""
    runs = before, after = baseline_of(case), case.run
    devices = [run.device.name if before.device.name and after.device.name else run.device.vendor for run in runs]
    if all(devices) and devices[0] != devices[1]:
        yield Finding(topic="conditions", text=f"The baseline ran on {devices[0]}, and the later run on {devices[1]}.")
    if bool(before.timeline) != bool(after.timeline) and before.kernels_us and after.kernels_us:
        yield Finding(topic="conditions", text="Only one of them is a trace, and profilers do not time alike.")
    for run, side in zip(runs, ("the baseline", "the later run"), strict=True):
        if throttled := [gpu.gpu for gpu in run.monitored if is_throttled(gpu, run.device.vendor)]:
            yield Finding(topic="conditions", text=f"GPU {', '.join(throttled)} was throttled during {side}.")
    if not (before.timeline and after.timeline):
        return
    if before.timeline.has_stacks != after.timeline.has_stacks:
        yield Finding(topic="conditions", text="Only one run was recorded `with_stack`, which slows the host.")
    if before.timeline.step_times and after.timeline.step_times:
        old, new = before.timeline.step_times.at(0.5), after.timeline.step_times.at(0.5)
        text = f"The median step takes {micros(new)}, from {micros(old)}."
    else:
        old, new = before.whole_us, after.whole_us
        text = f"From end to end, pauses included, the run takes {micros(new)}, from {micros(old)}."
    yield Finding(topic="wall time", text=text, figures={"before_us": old, "after_us": new})
