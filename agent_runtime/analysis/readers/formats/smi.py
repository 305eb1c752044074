"""Reads the layouts that nvidia-smi and amd-smi print, each as flat samples."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from agent_runtime.analysis.digest import Digest, Vendor
from agent_runtime.analysis.readers.opening import Line, Source
from agent_runtime.analysis.readers.tables import Table, columns_of
from agent_runtime.analysis.readers.throttling import Monitor, Sample, is_known, key_of

Layout = Callable[[Monitor, Iterator[Line]], Iterator[Sample]]
_GPU = re.compile(r'\s*(?:GPU:\s*(\d+)|GPU ([\dA-Fa-f]{4,8}:[\w:.]+)|<gpu id="([^"]*)">)\s*$')
_VALUE = re.compile(r"\[.*?\]|(?:[\d.,]+/\s*)?\S+(?: (?:W|.{0,2}C|MHz|%|[KMG]i?B|[MG]b/s|ns)(?!\S))?")
_BOXED = re.compile(r"\|\s*\S+\s+(?P<temp>\d+)C\s+\w+\s+(?P<pwr>\S+)\s*/\s*(?P<pwr_cap>\S+)\s*\|.*\|\s*(?P<sm>\S+)")
_JSON = re.compile(r'(?m)^\[?\s{0,40}\{[^{}]*(?:\{[^{}]*)?"gpu"\s*:\s*\d')
_OPENING = re.compile(r'\{\s*"')
MOST_FAULTS = 20


def layout_of(line: str) -> tuple[Vendor, Layout] | None:
    """Returns the log's vendor and its reader, if this line starts a log."""
    if "NVSMI LOG" in line[:40] or line.strip() == "<nvidia_smi_log>":
        return "nvidia", _nested
    if found := _GPU.match(line):
        return "amd" if found[1] else "nvidia", _nested
    if re.match(r"\| NVIDIA-SMI \d", line):
        return "nvidia", _boxed
    if re.match(r"#\s*(Date\s+)?(Time\s+)?gpu\s", line) and _tells(line.split()):
        return "nvidia", _aligned
    if re.match(r"\s*(TIMESTAMP\s+)?GPU\s+[A-Z_]+\b", line) and _tells(line.split()):
        return "amd", _aligned
    if re.fullmatch(r'[\w\s.,;|"\[\]%#/]+', line) and re.search("(?i)gpu|power|clocks", line):
        columns = [name.lower() for name in columns_of(line)]
        is_nvidia = any(re.match(r"(temperature|power|clocks\w*|utilization)\.", name) for name in columns)
        if _tells(columns) and (is_nvidia or {"gpu", "#gpu", "# gpu"} & set(columns)):
            return "nvidia" if is_nvidia or "#" in line else "amd", _separated
    return None


def _tells(columns: list[str]) -> bool:
    return any(is_known(key_of(column)) for column in columns)


def read(source: Source, lines: Iterator[Line], vendor: Vendor, layout: Layout) -> Digest:
    monitor = Monitor(source, vendor)
    return monitor.digest(layout(monitor, lines))


def holds_json(head: str) -> bool:
    """Returns whether the text holds amd-smi's JSON, which may follow a banner or a warning."""
    return bool(_JSON.search(head[:4096]))


def read_json(source: Source, text: str) -> Digest:
    """While amd-smi watches, it prints one document after another, or writes a file as one long list."""

    def samples(value: Any) -> Iterator[Sample]:
        if isinstance(value, dict) and "gpu" in value:
            yield dict(_flat(value))
        elif isinstance(value, dict | list):
            for part in value.values() if isinstance(value, dict) else value:
                yield from samples(part)

    def documents() -> Iterator[Sample]:
        """Yields the samples. If a document is cut off, its complete parts are still read."""
        place, faults, decoder = 0, 0, json.JSONDecoder()
        while found := _OPENING.search(text, place):
            try:
                document, place = decoder.raw_decode(text, found.start())
            except json.JSONDecodeError as error:
                if (faults := faults + 1) > MOST_FAULTS:
                    raise source.fault(f"the JSON is damaged: {error.msg}", error.lineno) from None
                note = f"{source.name}: line {error.lineno} is cut off, and its sample was left out."
                monitor.notes, place = monitor.notes or [note], found.start() + 1
            except ValueError as error:
                raise source.fault(f"the JSON is damaged: {error}") from None
            else:
                yield from samples(document)

    monitor = Monitor(source, "amd")
    return monitor.digest(documents())


def _flat(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) and "value" not in value:
        for key, part in value.items():
            yield from _flat(part, f"{path}_{key}")
    else:
        yield key_of(path), str(value["value"] if isinstance(value, dict) else value)


def _separated(monitor: Monitor, lines: Iterator[Line]) -> Iterator[Sample]:
    table = Table(monitor.source, lines)
    keys, rows = list(map(key_of, table.columns)), table.rows(is_a_log=True)
    monitor.numbers = table.numbers
    yield from (dict(zip(keys, cells, strict=False)) for _, cells in rows if not cells[0].startswith("#"))
    monitor.notes += [f"{note}." for note in table.notes]


def _aligned(monitor: Monitor, lines: Iterator[Line]) -> Iterator[Sample]:
    """Reads `nvidia-smi dmon` and `amd-smi monitor`, which repeat their headings, and print other tables in between."""
    keys: list[str] = []
    for number, line in lines:
        if layout_of(line) and "PID" not in line.upper().split():
            keys = list(map(key_of, line.lstrip("# ").split()))
        elif re.match(r"\s*GPU\s|PROCESS INFO", line):
            keys = []
        elif keys and re.match(r"\s*\d", line):
            if len(values := _VALUE.findall(line)) >= len(keys):
                yield dict(zip(keys, values, strict=False))
            elif not monitor.notes:
                monitor.notes.append(f"{monitor.source.name}: line {number} is cut off, and was left out.")


def _nested(monitor: Monitor, lines: Iterator[Line]) -> Iterator[Sample]:
    """Reads `nvidia-smi -q`, as text or XML, and `amd-smi metric`: indented keys under a line for each GPU."""
    sample: Sample | None = None
    path: list[tuple[int, str]] = []
    for _, line in lines:
        if found := _GPU.match(line):
            if sample:
                yield sample
            sample, path = {"gpu": found[1] or found[2] or found[3]}, []
        elif sample and (pair := re.match(r"(\s+)(?:<(\w+)>([^<]*)|([^:<\s][^:]*):?(.*))", line)):
            key, value = pair[2] or pair[4], (pair[3] or pair[5] or "").strip()
            path = [*(entry for entry in path if entry[0] < len(pair[1])), (len(pair[1]), key)]
            if value:
                sample.setdefault(key_of("_".join(name for _, name in path)), value)
    if sample:
        yield sample


def _boxed(monitor: Monitor, lines: Iterator[Line]) -> Iterator[Sample]:
    """Reads nvidia-smi with no options."""
    gpu: Sample = {}
    for _, line in lines:
        if found := _BOXED.match(line):
            yield gpu | found.groupdict()
        elif found := re.match(r"\|\s+(?P<gpu>\d+)\s+(?P<name>\S.*?)\s+(?:On|Off|WDDM|TCC|MCDM)\s*\|", line):
            gpu = found.groupdict()
