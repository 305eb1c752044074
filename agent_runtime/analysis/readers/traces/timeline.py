"""Turns a log of events into kernels and a timeline."""

from agent_runtime.analysis.digest import Kernel, Timeline
from agent_runtime.analysis.readers.times import longest
from agent_runtime.analysis.readers.traces.device import Device
from agent_runtime.analysis.readers.traces.events import EventLog
from agent_runtime.analysis.readers.traces.host import Host

_ENDS = "SELECT min(start), max(stop) FROM host UNION ALL SELECT min(start), max(stop) FROM device"


def summarised(log: EventLog) -> tuple[tuple[Kernel, ...], Timeline, list[str]]:
    """Returns the kernels, the timeline and notes. If no device ran anything, the host's operators are the kernels."""
    ends = [pair for pair in log.select(_ENDS) if pair[0] is not None]
    start, stop = min(first for first, _ in ends), max(last for _, last in ends)
    host = Host(log, start)
    if log.counts["device"]:
        device = Device(log, start)
        fields = device.fields(stop, host.syncs) | device.gaps.fields(log, stop, lambda _: bool(log.counts["host"]))
        fields["critical_host_us"] = max(fields["critical_host_us"] - fields["warm_up_us"], 0)
        kernels, (chains, attention) = device.kernels(), device.chains.found()
    else:
        fields = host.gaps.fields(log, stop, lambda _: True)
        (kernels, cold_us), (chains, attention) = host.operators(), host.chains.found()
        cold_us = min(cold_us, fields["busy_us"])
        fields |= {"warm_up_us": fields["warm_up_us"] + cold_us, "busy_us": fields["busy_us"] - cold_us}
        on_path_us = sum(kernel.felt_us for kernel in kernels)
        fields["critical_host_us"] = max(stop - start - fields["warm_up_us"] - on_path_us, 0)
        local_us = sum(kernel.total_us for kernel in kernels if kernel.kind != "collective")
        if any(kernel.kind == "collective" for kernel in kernels):
            fields["exposed_collectives_us"] = max(fields["busy_us"] - local_us, 0)
    notes = ["There are so many different shapes that the later ones are pooled by name."] if log.is_crowded else []
    if len(log.devices) > 1:
        notes.append(f"Kernels ran on {len(log.devices)} GPUs; a gap is a time in which all of them were idle.")
    timeline = Timeline(
        on_device=bool(log.counts["device"]), chains=chains, attention=attention, **host.fields(), **fields
    )
    return longest(kernels), timeline, notes
