"""Reads Nsight Compute's CSV: the details page, the raw page, and the summary of either."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from agent_runtime.analysis.digest import Device, Digest, Kernel, Origin
from agent_runtime.analysis.readers.counters import Means, meaning_of
from agent_runtime.analysis.readers.opening import Line, Source
from agent_runtime.analysis.readers.operators import kernel_kind
from agent_runtime.analysis.readers.tables import Table, columns_of
from agent_runtime.analysis.readers.times import longest, times_of
from agent_runtime.analysis.readers.traces.events import bounded
from agent_runtime.errors import InputError

FORMAT = "Nsight Compute CSV"
BRIEF = {
    "gpu__time_duration.sum": "{} ns",
    "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed": "DRAM at {}% of peak",
    "sm__throughput.avg.pct_of_peak_sustained_elapsed": "compute at {}%",
    "sm__warps_active.avg.pct_of_peak_sustained_active": "occupancy {}%",
    "launch__registers_per_thread": "{} registers",
    "launch__waves_per_multiprocessor": "{} waves",
    "lts__t_sector_hit_rate.pct": "L2 hits {}%",
    "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum": "{} bank conflicts",
}
"""The metrics that a verdict's `profile` has, and how it words them."""
_NAMES = ("Kernel Name", "Demangled Name", "Function Name")
_PREFIXES = {"n": 1e-9, "u": 1e-6, "\u00b5": 1e-6, "m": 1e-3, "": 1, "K": 1e3, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}
_UNIT = re.compile("([num\u00b5]?)(s)(?:econd)?|([KkMGT]?)(byte)")


class Metric(NamedTuple):
    line: int
    launch: str
    kernel: str
    name: str
    unit: str
    text: str
    cells: list[str]


def recognises(line: str) -> bool:
    if " name" not in (lower := line.lower()):
        return False
    columns = {name.lower() for name in columns_of(lower)}
    return any(name.lower() in columns for name in _NAMES) and bool({"id", "invocations", "metric name"} & columns)


def refusal(line: str) -> str | None:
    """Returns what Nsight Compute printed in place of results."""
    found = re.match(r"==(?:ERROR==|WARNING==(?= No kernels))\s*(.*)", line)
    return found[1].strip()[:200] if found else None


def metrics(table: Table) -> Iterator[Metric]:
    value = table.place("Metric Value", "Average")
    if table.place("Metric Name") is None:
        yield from _raw(table)
        return
    if value is None:
        raise table.source.fault("the header is cut off, or has no `Metric Value`", table.line)
    for line, cells in table.rows(value + 1, check=lambda cells: _misaligned(table, cells)):
        kernel, name = table.cell(cells, *_NAMES), table.cell(cells, "Metric Name")
        launch = "/".join(table.cell(cells, column) for column in ("Process ID", "ID", "Device", "Block Size"))
        if name:  # `--print-metric-name label-name` gives both.
            name = found[1] if (found := re.search(r"\((\w+__[\w.]+)\)$", name)) else name
            yield Metric(line, launch, kernel, name, table.cell(cells, "Metric Unit"), cells[value], cells)
        elif table.cell(cells, "Estimated Speedup Type") == "global":
            rule, gain = f"rule {table.cell(cells, 'Rule Name')}", table.cell(cells, "Estimated Speedup")
            yield Metric(line, launch, kernel, rule, "%", gain, cells)


def _misaligned(table: Table, cells: list[str]) -> str | None:
    """Nsight Compute 2026.1 breaks the rows of a raw page's summary for each GPU in the wrong places."""
    if table.place("Invocations") is None or table.cell(cells, "Invocations")[:1].isdecimal():
        return None
    return "its cells are out of line with the header; use `--print-summary per-kernel`, or no summary"


def _raw(table: Table) -> Iterator[Metric]:
    """Reads the raw page, which has a column for each metric. Units are in the second row, or in brackets."""
    split = [re.fullmatch(r"(.*?)(?: \[(.*)\])?", column, re.DOTALL) for column in table.columns]
    names, units = [found[1] for found in split if found], [found[2] or "" for found in split if found]
    wanted = [k for k, name in enumerate(names) if meaning_of(name) or name == "device__attribute_display_name"]
    for line, cells in table.rows():
        if not (kernel := table.cell(cells, *_NAMES)):
            units = cells
            continue
        for k in wanted:
            yield Metric(line, str(line), kernel, names[k], units[k], cells[k], cells)


def _in_base_units(unit: str) -> tuple[float, str]:
    """Converts a unit, so `Gbyte/second` gives 1e9 and `byte/s`."""
    scale, parts = 1.0, []
    for k, part in enumerate(unit.split("/")):
        if found := _UNIT.fullmatch(part):
            scale *= _PREFIXES[found[1] or found[3] or ""] ** (-1 if k else 1)
        parts.append(found[2] or found[4] if found else part)
    return scale, "/".join(parts)


@dataclass
class _Launches:
    calls: dict[str, int] = field(default_factory=dict)
    durations_us: dict[str, float] = field(default_factory=dict)
    means: Means = field(default_factory=Means)


def read(source: Source, lines: Iterator[Line]) -> Digest:
    table, found, device = Table(source, lines), dict[tuple[str, str], _Launches](), dict[str, str]()
    for metric in metrics(table):
        grid = table.cell(metric.cells, "Grid Size")
        own = found.get((metric.kernel, grid)) or found.setdefault((metric.kernel, grid), _Launches())
        if metric.launch not in own.calls:
            invocations = table.numbers.read(table.cell(metric.cells, "Invocations"), True)
            own.calls[metric.launch] = max(int(invocations or 1), 1)
            _take_launch(table, metric.cells, own.means, device)
        if metric.name == "device__attribute_display_name":
            device["name"] = metric.text[:100]
        scale, unit = _in_base_units(metric.unit)
        if not (meaning := meaning_of(metric.name, unit)):
            continue
        is_whole = metric.unit in ("ns", "nsecond") or (scale == 1 and unit not in ("%", "s"))
        # A value can be followed by those of its instances, in brackets.
        if (value := table.numbers.read(re.split(r" [({]", metric.text)[0], is_whole)) is None:
            if re.match(r"\d", metric.text):
                raise source.fault(f"{metric.name} is {metric.text[:40]!r}, which is not a number", metric.line)
        elif meaning.counter != "duration_s":
            own.means.add(meaning, value * scale)
        elif unit != "s" or not 0 <= value * scale < 1e7:
            given = f"{metric.text[:40]} {metric.unit[:40] or 'with no unit'}"
            raise source.fault(f"the duration {given} is not a time; is the row of units missing?", metric.line)
        else:
            own.durations_us.setdefault(metric.launch, value * scale * 1e6)
    if not found:
        raise source.fault("it has Nsight Compute's header, and no launch with a metric that analysis uses")
    kernels = longest(_kernel(name, grid, own) for (name, grid), own in found.items())
    return Digest(
        origins=(Origin(name=source.name, format=FORMAT),),
        device=Device(vendor="nvidia", processors=int(kernels[0].counters.get("processors", 0)), **device),  # type: ignore[arg-type]
        kernels=kernels,
        notes=(f"{source.name}: {table.numbers.guess}.",) if table.numbers.guess else (),
    )


def _sizes(text: str) -> list[int]:
    return [int(size) for size in re.findall(r"\d{1,10}", text)[:3]]


def _take_launch(table: Table, cells: list[str], means: Means, device: dict[str, str]) -> None:
    for column in ("Block Size", "Grid Size"):
        if (sizes := _sizes(table.cell(cells, column))) and (meaning := meaning_of(column)):
            means.add(meaning, math.prod(sizes))
    if capability := re.fullmatch(r"(\d{1,2})(?:[.,](\d)0*)?", table.cell(cells, "CC")):
        device["architecture"] = f"sm_{capability[1]}{capability[2] or 0}"
    if name := table.cell(cells, "Device Name"):
        device["name"] = name[:100]


def _kernel(name: str, grid: str, launches: _Launches) -> Kernel:
    durations = launches.durations_us
    return Kernel(
        name=bounded(name),
        kind=kernel_kind(name),
        shapes=f"grid {'x'.join(map(str, _sizes(grid)))}" if grid else "",
        calls=sum(launches.calls.values()),
        total_us=sum(time_us * launches.calls[launch] for launch, time_us in durations.items()),
        times=times_of(list(durations.values()), may_cycle=True) if durations else None,
        counters=launches.means.counters(),
    )


def in_brief(printed: str) -> str:
    """Condenses the tool's output to a verdict's `profile`, with a line for each launch. Raises `InputError`."""
    source, lines = Source("its output", b""), list(enumerate(printed.splitlines(keepends=True), 1))
    start = next((k for k, (_, line) in enumerate(lines) if recognises(line)), None)
    launches: dict[tuple[str, str], dict[str, str]] = {}
    for metric in metrics(Table(source, iter(lines[start:]))) if start is not None else ():
        if metric.name in BRIEF and metric.text not in ("", "n/a"):
            launches.setdefault((metric.launch, metric.kernel[:60]), {})[metric.name] = metric.text
    if not launches:
        raise InputError(next(filter(None, (refusal(line) for _, line in lines)), "no kernel was profiled"))
    return "\n".join(
        f"{kernel}: " + ", ".join(told.format(found[name]) for name, told in BRIEF.items() if name in found)
        for (_, kernel), found in launches.items()
    )


def kernels_in_brief(profile: str) -> list[Kernel]:
    """Parses a verdict's `profile` back into kernels."""
    kernels = []
    for line in profile.splitlines():
        name, _, told = line.rpartition(": ")
        means = Means()
        for metric, wording in BRIEF.items():
            found = re.search(re.escape(wording).replace(r"\{\}", r"(\d[\d,]*(?:\.\d+)?)"), told)
            if found and (meaning := meaning_of(metric)):
                means.add(meaning, float(found[1].replace(",", "")))
        if counters := means.counters():
            time_us = counters.pop("duration_s", 0) / 1000
            kernels.append(Kernel(name=name, kind=kernel_kind(name), total_us=time_us, counters=counters))
    return kernels
