"""Reads rocprofv3's records. A run's CSV files are read together, since they share one clock."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator

from agent_runtime.analysis.digest import Device, Digest, Kernel, Origin
from agent_runtime.analysis.readers.counters import Means, counters_in, meaning_of
from agent_runtime.analysis.readers.opening import Line, Source
from agent_runtime.analysis.readers.operators import Work, kernel_kind
from agent_runtime.analysis.readers.tables import Table, columns_of
from agent_runtime.analysis.readers.times import longest, times_of
from agent_runtime.analysis.readers.traces.events import LONGEST_US, EventLog, Label, bounded
from agent_runtime.analysis.readers.traces.timeline import summarised
from agent_runtime.units import show_bytes

TABLES = {
    "counters": {"kernel_name", "counter_name", "counter_value"},
    "kernel trace": {"kernel_name", "start_timestamp", "end_timestamp"},
    "API trace": {"domain", "function", "start_timestamp", "end_timestamp"},
    "copy trace": {"direction", "start_timestamp", "end_timestamp"},
    "agents": {"node_id", "agent_type", "name"},
    "statistics": {"name", "calls", "totaldurationns"},
    "event trace": {"kind", "operation", "start_timestamp", "end_timestamp"},
}
"""Each kind of file, by the columns that tell it."""
_RESOURCES = (
    *("VGPR_Count", "Arch_VGPR_Count", "Accum_VGPR_Count", "Scratch_Size", "Private_Segment_Size"),
    *("LDS_Block_Size", "Group_Segment_Size", "LDS_Size"),
)


def table_of(line: str) -> str | None:
    if "_" not in line and "Ns" not in line:
        return None
    columns = {name.lower() for name in columns_of(line)}
    return next((kind for kind, telling in TABLES.items() if telling <= columns), None)


class Record:
    """One row of a file or of the database, by the names of the CSV columns."""

    def __init__(self, text: Callable[..., str], number: Callable[..., float | None]) -> None:
        self.text, self.number = text, number

    def whole(self, *names: str) -> int | None:
        value = self.number(*names)
        return int(value) if value is not None and 0 <= value < 2**62 else None

    def size(self, name: str) -> int:
        return self.whole(name) or math.prod(self.whole(f"{name}_{axis}") or 1 for axis in "XYZ")


class Run:
    def __init__(self, heartbeat: Callable[[], None]) -> None:
        self.log, self.origins, self.device = EventLog(heartbeat), list[Origin](), Device(vendor="amd")
        self._origin_ns: int | None = None
        self._counters = defaultdict[int, Means](Means)
        self._counted: dict[int, dict[tuple[object, ...], float | None]] = defaultdict(dict)
        self._totals: list[Kernel] = []

    def close(self) -> None:
        self.log.close()

    def has(self, table: str) -> bool:
        return any(origin.format.endswith(table) for origin in self.origins)

    def read(self, source: Source, lines: Iterator[Line], kind: str) -> None:
        table = Table(source, lines)
        cells: list[str] = []

        def number(*names: str) -> float | None:
            text = table.cell(cells, *names)
            value = (
                int(text) if text.isdecimal() and len(text) < 30 else table.numbers.read(text, "Value" not in names[0])
            )
            if text and (value is None or (names[0].endswith("Timestamp") and "e" in text.lower())):
                raise ValueError(f"{names[0]} is {text[:40]!r}; has a spreadsheet rounded it?")
            return value

        record = Record(lambda *names: table.cell(cells, *names), number)
        self.origins.append(Origin(name=source.name, format=f"rocprofv3 {kind}"))
        for line, cells in table.rows():  # noqa: B007  The record reads them.
            try:
                self.take(kind, record)
            except ValueError as error:
                raise source.fault(str(error), line) from None

    def take(self, kind: str, record: Record) -> None:
        log = self.log
        if kind == "kernel trace":
            log.devices.add(agent := record.text("Agent_Id"))
            lane = (record.text("Queue_Id"), record.text("Stream_Id"))
            log.on_device(agent, lane, *self._interval(record), self._kernel(record), self._correlation(record))
        elif kind == "counters":
            self._count(record)
        elif kind == "API trace":
            self._call(record)
        elif kind == "copy trace" or (kind == "event trace" and "PAGE" in record.text("Kind").upper()):
            name, size = record.text("Direction", "Kind"), record.whole("Bytes", "Size")
            label = Label(bounded(name), shapes=show_bytes(size) if size else "", work=Work(bytes=size or None))
            key = log.label(name, size, lambda: label)
            log.on_device("copies", name, *self._interval(record), key, self._correlation(record))
        elif kind == "agents" and record.text("Agent_Type") == "GPU" and not self.device.architecture:
            name, architecture = record.text("Product_Name")[:100], record.text("Name")[:40]
            processors = record.whole("Cu_Count") or 0
            self.device = Device(vendor="amd", name=name, architecture=architecture, processors=processors)
        elif kind == "statistics":
            self._total(record)

    def _correlation(self, record: Record) -> int | None:
        return record.whole("Correlation_Id") or None

    def _interval(self, record: Record) -> tuple[float, float]:
        """Returns times since the first timestamp, as a float has too few digits for nanoseconds since 1970."""
        start, stop = record.whole("Start_Timestamp"), record.whole("End_Timestamp")
        if start is None or stop is None or not 0 <= stop - start < 1000 * LONGEST_US:
            raise ValueError(f"the row is cut off or damaged: it starts at {start} and ends at {stop}")
        self._origin_ns = start if self._origin_ns is None else self._origin_ns
        return (start - self._origin_ns) / 1000, (stop - self._origin_ns) / 1000

    def _kernel(self, record: Record) -> int:
        """Returns the kernel's label. ROCm counts a grid in threads, where CUDA counts blocks."""
        name, threads = record.text("Kernel_Name").removesuffix(".kd"), record.size("Workgroup_Size")
        blocks = -(-record.size("Grid_Size") // threads)

        def label() -> Label:
            counters = counters_in({column: record.number(column) for column in _RESOURCES})
            launch = {"threads": float(threads), "blocks": float(blocks)} if threads * blocks > 1 else {}
            return Label(bounded(name), shapes=f"grid {blocks}" if launch else "", counters=counters | launch)

        return self.log.label(name, (threads, blocks), label)

    def _count(self, record: Record) -> None:
        key = self._kernel(record)
        meaning = meaning_of(record.text("Counter_Name"))
        if meaning and (value := record.number("Counter_Value")) is not None:
            self._counters[key].add(meaning, value)
        start, stop = self._interval(record) if record.text("Start_Timestamp") else (0, None)
        dispatch = (len(self.origins), record.text("Process_Id"), record.text("Dispatch_Id", "Correlation_Id"))
        self._counted[key][dispatch] = None if stop is None else stop - start

    def _call(self, record: Record) -> None:
        domain, name = record.text("Domain").upper(), record.text("Function")
        if domain.startswith("HIP_RUNTIME"):
            self.log.call(record.text("Thread_Id"), *self._interval(record), name, self._correlation(record))
        elif domain.startswith("MARKER"):
            self.log.add("spans", (*self._interval(record), name[:200]))

    def _total(self, record: Record) -> None:
        """Reads a row of statistics. All domains have the same columns, so kernels are recognised by their names."""
        name, calls = record.text("Name"), record.whole("Calls")
        is_api = name.startswith(("hip", "__hip", "hsa_", "roctx")) and "(" not in name and "<" not in name
        if calls and not is_api and not (name.isupper() and not name.startswith("MEMORY_COPY_")):
            total_us = (record.whole("TotalDurationNs") or 0) / 1000
            self._totals.append(Kernel(name=bounded(name), kind=kernel_kind(name), calls=calls, total_us=total_us))

    def digest(self) -> Digest:
        """Times come from the trace if there is one, since collecting counters slows kernels and serialises them."""
        for key, means in self._counters.items():
            self.log.labels[key].counters.update(means.counters())
        known = {"origins": tuple(self.origins), "device": self.device}
        with contextlib.closing(self):
            if self.log.devices or (self.log.counts["device"] and not (self._counted or self._totals)):
                kernels, timeline, notes = summarised(self.log)
                return Digest(kernels=kernels, timeline=timeline, notes=tuple(notes), **known)  # type: ignore[arg-type]
        counted = [self._counted_kernel(key, dispatches) for key, dispatches in self._counted.items()]
        return Digest(kernels=longest(counted or self._totals), **known)  # type: ignore[arg-type]

    def _counted_kernel(self, key: int, dispatches: dict[tuple[object, ...], float | None]) -> Kernel:
        """Each pass runs the program again, so only the first one's calls count."""
        label, first = self.log.labels[key], next(iter(dispatches))[0]
        own = [time_us for (file, *_), time_us in dispatches.items() if file == first]
        durations = [time_us for time_us in own if time_us is not None]
        return Kernel(
            name=label.name,
            kind=kernel_kind(label.name),
            shapes=label.shapes,
            calls=len(own),
            total_us=sum(durations),
            times=times_of(durations, may_cycle=True) if durations else None,
            counters=label.counters,
        )
