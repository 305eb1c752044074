"""The latency specialist's tools. That for throttling has a file of its own."""

import re
from collections import defaultdict

from agent_runtime.analysis.contracts import Case, Finding
from agent_runtime.analysis.digest import Digest, Kernel, Spent, Timeline
from agent_runtime.analysis.knowledge import sheet, threshold
from agent_runtime.analysis.rules.hardware import hardware_of
from agent_runtime.analysis.rules.wording import (
    Said,
    about,
    bandwidth,
    in_source,
    label_of,
    lack,
    marks,
    micros,
    percent,
)
from agent_runtime.units import counted

MOST_COLLECTIVES = 4


def launch_overhead(case: Case) -> Said:
    """Reports what starting the kernels costs, beside what they do."""
    run, line = case.run, case.run.timeline
    yield from in_source(marks(case, "host_sync"), "launch overhead", "the host waits for the device", "avoid_syncs")
    if not line:
        yield lack(case, "launch overhead", "the times of launches", "timeline")
    elif run.whole_us and line.on_device:
        yield from _launches(case, line)
    elif run.whole_us:
        yield _dispatch(run, line)


def _dispatch(run: Digest, line: Timeline) -> Finding:
    light = [k for k in run.kernels if k.kind == "overhead" and k.typical_us < threshold("slow_call_us")]
    lost_us, calls = line.short_gaps_us + sum(k.total_us for k in light), sum(k.calls for k in run.kernels)
    share, stacks = lost_us / run.whole_us, ", and with_stack adds much" if line.has_stacks else ""
    text = (
        f"Python, dispatch, views and allocation take {micros(lost_us)} around {counted(calls, 'operator')}: "
        f"{percent(share)} of the run. The profiler adds to this{stacks}."
    )
    change = "fewer_calls" if share >= 5 * threshold("worth_a_word") else None
    saves_us = lost_us if change else None
    return Finding(topic="launch overhead", text=text, figures={"share": share}, change=change, saves_us=saves_us)


def _launches(case: Case, line: Timeline) -> Said:
    run, launches, graphs = case.run, line.runtime.get("launch", Spent()), line.runtime.get("graph", Spent())
    kernels = sum(kernel.calls for kernel in run.kernels)
    waiting_us, is_known = max(line.short_gaps_us - line.queued_gaps_us, 0), bool(launches.calls or graphs.calls)
    told = [f"{counted(kernels, 'kernel')} of {micros(run.kernels_us / (kernels or 1))} on average"]
    told += [f"a launch takes the host {micros(launches.total_us / launches.calls)}"] if launches.calls else []
    told += [f"{counted(graphs.calls, 'graph')} launched"] if graphs.calls else []
    what = "waits for launches" if is_known else "is idle between them"
    told.append(f"the GPU {what} for {micros(waiting_us)}, {percent(waiting_us / run.whole_us)} of the run")
    change = "graphs" if waiting_us >= 2 * threshold("worth_a_word") * run.whole_us else None
    yield Finding(
        topic="launch overhead",
        text=f"{'; '.join(told)}." + (" The profiler's with_stack adds to that." if line.has_stacks and change else ""),
        figures={"kernels": kernels, "waiting_us": waiting_us, "share": waiting_us / run.whole_us},
        change=change,
        saves_us=waiting_us if change else None,
    )
    syncs = line.runtime.get("sync", Spent())
    if change and syncs.calls > 2 * max(line.steps, 1) + 2:
        text = f"The host waits for the device {counted(syncs.calls, 'time')}, for {micros(syncs.total_us)} in all."
        yield Finding(topic="launch overhead", text=text, figures={"syncs": syncs.calls}, change="avoid_syncs")
    if not is_known:
        yield lack(case, "launch overhead", "the host's launch calls", "timeline")


def gaps(case: Case) -> Said:
    """Reports the time in which nothing ran, and what the host did in the longest of it."""
    if not (line := case.run.timeline):
        yield lack(case, "gaps", "when each kernel started", "timeline")
        return
    idle_us, whole_us = line.short_gaps_us + line.long_gaps_us, case.run.whole_us or 1
    text = f"{'The GPU is idle' if line.on_device else 'No operator runs'} for {percent(idle_us / whole_us)} of the run"
    text += f", {micros(line.long_gaps_us)} of it in long pauses" if line.long_gaps_us else ""
    for gap in line.longest_gaps[:1]:
        during = f" in {label_of(gap.during)}" if gap.during else ""
        before = f" before {label_of(gap.before)}" if gap.before else ""
        text += f"; the longest is {micros(gap.length_us)}{during}{before}"
    change = "feed" if line.long_gaps_us >= 5 * threshold("worth_a_word") * whole_us else None
    yield Finding(
        topic="gaps",
        text=f"{text}.",
        figures={"idle_share": idle_us / whole_us, "short_us": line.short_gaps_us, "long_us": line.long_gaps_us},
        change=change,
        saves_us=line.long_gaps_us if change else None,
    )


def critical_path(case: Case) -> Said:
    """Reports the chain of work that sets the run's length. Speeding up anything else gains nothing."""
    run, line = case.run, case.run.timeline
    if not line:
        yield lack(case, "critical path", "when each kernel started", "timeline")
        return
    on_path, whole_us = defaultdict[str, float](float), run.whole_us or 1
    for kernel in run.kernels:
        on_path[label_of(kernel.name)] += kernel.felt_us
    kernels_us, hidden_us = sum(on_path.values()), max(run.kernels_us - sum(on_path.values()), 0)
    longest = [(name, on_path[name]) for name in sorted(on_path, key=lambda name: -on_path[name])[:3]]
    listed = ", ".join(f"{name} {percent(t / whole_us)}" for name, t in longest if t >= 0.005 * whole_us)
    host, own = (percent(min(time_us / whole_us, 1)) for time_us in (line.critical_host_us, kernels_us))
    text = f"{host} of it is the host, and {own}"
    text += f" {'kernels' if line.on_device else 'operators'}" + (f" ({listed})." if listed else ".")
    if hidden_us >= threshold("worth_a_word") * whole_us:
        text += f" Another {micros(hidden_us)} of work is off it, so making that faster gains nothing."
    figures = {"host_us": line.critical_host_us, "kernels_us": kernels_us, "hidden_us": hidden_us}
    yield Finding(topic="critical path", text=text, figures=figures)


def bus_bytes(kernel: Kernel) -> float | None:
    """Returns what one rank's links carry in one call, so that every collective can be held to the same peak."""
    rules = sheet("operators")["collectives"].items()
    rule = next(rule for sign, rule in rules if re.search(sign, f"{kernel.shapes} {kernel.name}", re.IGNORECASE))
    if not kernel.bytes or (rule["spread"] and kernel.ranks < 2):
        return None
    return float(kernel.bytes * rule["passes"] * ((kernel.ranks - 1) / kernel.ranks if rule["spread"] else 1))


def collectives(case: Case) -> Said:
    """Reports bus bandwidth against the links' peak, and how much communication is not hidden."""
    run, line, peak = case.run, case.run.timeline, hardware_of(case).link_bytes_per_s
    if not (found := [kernel for kernel in run.kernels if kernel.kind == "collective" and kernel.total_us]):
        return
    total_us = sum(kernel.total_us for kernel in found)
    exposed_us = line.exposed_collectives_us if line else total_us
    if line:
        text = f"They take {micros(total_us)}, of which {micros(exposed_us)} overlaps no kernel."
        change = "overlap" if exposed_us >= threshold("worth_a_word") * run.whole_us else None
        figures = {"total_us": total_us, "exposed_us": exposed_us}
        yield Finding(
            topic="collectives", text=text, figures=figures, change=change, saves_us=exposed_us if change else None
        )
    sized = [(kernel, carried) for kernel in found if (carried := bus_bytes(kernel)) and kernel.typical_us]
    for kernel, carried in sized[:MOST_COLLECTIVES]:
        # A call includes the wait for the slowest rank, so the fastest call says the most about the links.
        rate, best = (carried / time_us * 1e6 for time_us in (kernel.typical_us, _fastest_us(kernel)))
        told = f"bus bandwidth {bandwidth(rate)} over {counted(kernel.ranks, 'rank')}, at best {bandwidth(best)}"
        told += f", which is {percent(best / peak)} of the links' {bandwidth(peak)}" if peak else ""
        is_slow = bool(peak) and best < threshold("saturated_pct") / 100 * (peak or 0)
        saves = (1 - best / (threshold("attainable") * peak)) * exposed_us / total_us if peak else None
        link_share = best / peak if peak else None
        change = "larger_messages" if is_slow else None
        yield about(kernel, "collectives", told, change, saves, bus_bytes_per_s=rate, link_share=link_share)
    if not sized:
        yield lack(case, "collectives", "the messages' sizes and ranks", "shapes")
    elif not peak:
        yield lack(case, "collectives", "the links' peak", "link")


def _fastest_us(kernel: Kernel) -> float:
    return (kernel.times and kernel.times.at(0)) or kernel.typical_us
