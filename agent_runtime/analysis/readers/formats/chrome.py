"""Reads the Chrome traces that torch.profiler exports, for CPUs, CUDA and ROCm."""

import contextlib
import json
import math
import re
from decimal import Decimal
from typing import Any, TextIO

import ijson

from agent_runtime.analysis.digest import Allocations, Device, Digest, Origin
from agent_runtime.analysis.knowledge import threshold
from agent_runtime.analysis.readers.counters import counters_in
from agent_runtime.analysis.readers.opening import Source
from agent_runtime.analysis.readers.operators import Work, dtype_of, operator_kind, shapes_text, work_of
from agent_runtime.analysis.readers.traces.events import LONGEST_US, EventLog, Label, bounded
from agent_runtime.analysis.readers.traces.timeline import summarised
from agent_runtime.units import counted, show_bytes

FORMAT = "torch.profiler trace"
CHUNK, KEPT = 1 << 18, 1 << 20
_OPERATORS = frozenset({"cpu_op", "operator"})
_CALLS = frozenset({"cuda_runtime", "cuda_driver", "runtime"})
_KERNELS = frozenset({"kernel", "cuda_profiler_range"})
_COPIES = frozenset({"gpu_memcpy", "gpu_memset", "memcpy", "memset"})
_NOT_JSON = re.compile(r'(?<=": )-?(?:inf|nan|NaN|Infinity)\b')
"""What the profiler writes for the bandwidth of a copy that took no time."""


class _Feed:
    """Feeds the text to ijson, and keeps its two ends, since the devices are described outside the events."""

    def __init__(self, text: TextIO) -> None:
        self._text, self.head, self.tail, self.size, self.is_spent = text, "", "", 0, False

    def read(self, size: int) -> bytes:
        chunk = self._text.read(size) + self._text.readline(size)
        self.head, self.tail = self.head + chunk[: KEPT - len(self.head)], self.tail[-KEPT:] + chunk
        self.size += len(chunk)
        self.is_spent = bool(size) and not chunk
        is_suspect = any(word in chunk for word in ('": inf', '": nan', '": -nan', '": -inf', "NaN", "Infinity"))
        return (_NOT_JSON.sub("null", chunk) if is_suspect else chunk).encode()

    def value(self, key: str) -> Any:
        for text in (self.head, self.tail):
            if found := re.search(rf'"{key}"\s*:\s*', text):
                with contextlib.suppress(ValueError, RecursionError):
                    return json.JSONDecoder().raw_decode(text, found.end())[0]
        return None


def read(source: Source, is_a_list: bool) -> Digest:
    with contextlib.closing(EventLog(source.heartbeat)) as log, source.text() as text:
        feed, count = _Feed(text), 0
        events = _Events(log, feed)
        try:
            for event in ijson.items(feed, "item" if is_a_list else "traceEvents.item", buf_size=CHUNK):
                count += 1
                events.take(event)
        except ijson.JSONError as error:
            place = f"after {counted(count, 'event')} and {show_bytes(feed.size)}"
            if feed.is_spent:
                cause = f"the trace is cut off {place}: its JSON never closes. Was the export still being written?"
            else:
                cause = f"the JSON is damaged {place}: {str(error).splitlines()[0].strip()[:200]}"
            raise source.fault(cause) from None
        except (TypeError, ValueError, KeyError, AttributeError, ArithmeticError) as error:
            raise source.fault(f"event {count:,} is malformed ({type(error).__name__}: {str(error)[:100]})") from None
        if not (log.counts["device"] or events.operators):
            raise source.fault(
                f"none of its {counted(count, 'event')} is an operator or a kernel: it is not from torch.profiler, "
                "or nothing ran while the profiler was active"
            )
        kernels, timeline, notes = summarised(log)
    if not timeline.on_device and "launch" in timeline.runtime:
        notes.append("Kernels were launched and none was recorded, so these are the host's times. Did CUPTI start?")
    if events.unfinished:
        notes.append(f"{counted(events.unfinished, 'event')} with no valid duration had to be left out.")
    large, large_bytes = events.large
    allocations = Allocations(peak_bytes=events.peak_bytes, large=large, large_bytes=large_bytes)
    extra = {"allocations": allocations if events.peak_bytes else None, "has_stacks": events.has_stacks}
    return Digest(
        origins=(Origin(name=source.name, format=FORMAT),),
        device=_device(feed, log) if timeline.on_device else Device(vendor="cpu"),
        kernels=kernels,
        timeline=timeline.model_copy(update=extra),
        notes=tuple(notes),
    )


def _device(feed: _Feed, log: EventLog) -> Device:
    listed = feed.value("deviceProperties")
    known = [entry for entry in listed if isinstance(entry, dict)] if isinstance(listed, list) else []
    about = next((entry for entry in known if entry.get("id") in tuple(log.devices)), known[0] if known else {})
    name, version = str(about.get("name", ""))[:100], f"{about.get('computeMajor')}{about.get('computeMinor')}"
    is_amd = about.get("warpSize") == 64 or "AMD" in name or any(own.name.startswith("hip") for own in log.labels)
    processors = about.get("numSms")
    return Device(
        vendor="amd" if is_amd else "nvidia",
        name=name,
        architecture=f"sm_{version}" if version.isdecimal() and not is_amd else "",
        processors=processors if isinstance(processors, int) and 0 < processors < 10**6 else 0,
    )


class _Events:
    def __init__(self, log: EventLog, feed: _Feed) -> None:
        self.log, self.feed = log, feed
        self.operators = self.unfinished = self.peak_bytes = 0
        self.large, self.has_stacks = (0, 0), False
        self._fresh_bytes = threshold("fresh_pages_bytes")

    def take(self, event: dict[str, Any]) -> None:
        if event.get("ph") != "X":
            if event.get("name") == "[memory]":
                self._allocated(event["args"])
            return
        # The autograd profiler of old releases has no categories.
        category = str(event.get("cat") or ("operator" if event.get("pid") == "CPU functions" else "")).lower()
        if category == "python_function":
            self.has_stacks = True
            return
        name, args, start, length = str(event["name"]), event.get("args") or {}, float(event["ts"]), event.get("dur")
        if length is None or not 0 <= (length := float(length)) < LONGEST_US or not 0 <= abs(start) < 1e18:
            self.unfinished += 1
            return
        lane, stop, log = (event.get("pid"), event.get("tid")), start + length, self.log
        if name.startswith("ProfilerStep#"):
            if category in _OPERATORS or category == "user_annotation":
                log.steps.append((start, stop))
        elif category in _OPERATORS and not name.startswith(("enumerate(DataLoader)", "Optimizer.")):
            self.operators += 1
            log.on_host(lane, start, stop, self._operator(name, args))
        elif category in _CALLS:
            log.call(lane, start, stop, name, _correlation(args))
        elif category in _KERNELS or category in _COPIES:
            if category in _KERNELS:
                log.devices.add(args.get("device", lane[0]))
            label = self._kernel(name, args) if category in _KERNELS else self._copy(name, args)
            log.on_device(lane[0], args.get("stream", lane[1]), start, stop, label, _correlation(args))
        elif category == "user_annotation" and name.startswith("gloo:"):
            log.on_host(lane, start, stop, self._collective(name, args))
        elif category == "user_annotation" or category in _OPERATORS:
            log.add("spans", (start, stop, name[:200]))

    def _operator(self, name: str, args: dict[str, Any]) -> int:
        kind = operator_kind(name)
        if kind == "overhead" or not (dims := args.get("Input Dims") or args.get("Input dims")):
            return self.log.label(name, None, lambda: Label(bounded(name), kind))
        types = args.get("Input type") or ()
        values = args.get("Concrete Inputs") if kind in ("convolution", "attention") else None

        def label() -> Label:
            return Label(bounded(name), kind, shapes_text(dims)[:120], work_of(name, dims, types, values))

        return self.log.label(name, hash(repr((dims, types, values))), label)

    def _collective(self, name: str, args: dict[str, Any]) -> int:
        shape, (dtype, size) = (args.get("Input Dims") or [[]])[0], dtype_of((args.get("Input type") or [""])[0])
        moved = math.prod(shape) * size

        def label() -> Label:
            shapes, work = _size_text(moved), Work(dtype, None, moved or None)
            return Label(bounded(name), "collective", shapes, work, ranks=self._world_size())

        return self.log.label(name, moved, label)

    def _world_size(self) -> int:
        return int((self.feed.value("distributedInfo") or {}).get("world_size", 0))

    def _kernel(self, name: str, args: dict[str, Any]) -> int:
        grid, block = tuple(args.get("grid") or ()), tuple(args.get("block") or ())
        elements = max(args.get("In msg nelems", 0), args.get("Out msg nelems", 0))

        def label() -> Label:
            given = {"registers": args.get("registers per thread"), "shared_bytes": args.get("shared memory")}
            given |= {"blocks": math.prod(grid) if grid else None, "threads": math.prod(block) if block else None}
            counters = {key: float(value) for key, value in given.items() if value is not None and 0 <= value < 1e18}
            counters |= counters_in({k: float(v) for k, v in args.items() if "__" in k and type(v) in (int, Decimal)})
            if not elements:
                shapes = f"grid {shapes_text([list(grid)])}" if grid else ""
                return Label(bounded(name), shapes=shapes, counters=counters)
            dtype, size = dtype_of(args.get("dtype"))
            shapes = f"{str(args.get('Collective name', ''))[:40]} {_size_text(elements * size)}".strip()
            ranks, work = int(args.get("Group size") or self._world_size()), Work(dtype, None, elements * size or None)
            return Label(bounded(name), "collective", shapes, work, ranks=ranks)

        return self.log.label(name, (grid, block, elements, args.get("Collective name")), label)

    def _copy(self, name: str, args: dict[str, Any]) -> int:
        size = max(int(args.get("bytes") or 0), 0)
        moved = size * (2 if "DtoD" in name else 1)
        label = Label(bounded(name), shapes=_size_text(size), work=Work(bytes=moved or None))
        return self.log.label(name, size, lambda: label)

    def _allocated(self, args: dict[str, Any]) -> None:
        self.peak_bytes = max(self.peak_bytes, int(args.get("Total Allocated", 0)))
        if (size := int(args.get("Bytes", 0))) >= self._fresh_bytes and args.get("Device Type") == 0:
            self.large = (self.large[0] + 1, self.large[1] + size)


def _size_text(size: float) -> str:
    return show_bytes(size) if size else ""


def _correlation(args: dict[str, Any]) -> int | None:
    return found if type(found := args.get("correlation")) is int and 0 < found < 2**63 else None
