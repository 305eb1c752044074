"""Summarises a monitor's samples for each GPU."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable

from agent_runtime.analysis.digest import Device, Digest, Monitored, Origin, Vendor
from agent_runtime.analysis.knowledge import sheet, threshold
from agent_runtime.analysis.readers.numbers import Numbers
from agent_runtime.analysis.readers.opening import Source

Sample = dict[str, str]
MOST_GPUS = 256
_STATES = {"active": 1.0, "throttled": 1.0, "true": 1.0, "not active": 0.0, "unthrottled": 0.0, "false": 0.0}


@functools.lru_cache(4096)
def key_of(column: str) -> str:
    return "_".join(re.findall(r"[a-z0-9]+", re.sub(r"\[.*?\]", "", column.lower()).replace("%", " pct")))


@functools.lru_cache(4096)
def _meaning(key: str) -> tuple[str, int] | None:
    """Returns the reading that a column holds and its rank, or a reason for throttling and -1."""
    known = sheet("counters")
    for table in ("readings", "reasons"):
        for name, patterns in known[table].items():
            for rank, pattern in enumerate(patterns):
                if re.fullmatch(pattern, key):
                    return name, rank if table == "readings" else -1
    return None


def is_known(key: str) -> bool:
    return (meaning := _meaning(key)) is not None and meaning[0] not in ("gpu", "name")


class _Gpu:
    def __init__(self) -> None:
        self.samples = self.busy = 0
        self.most: dict[str, float] = {}
        self._sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0])

    def add(self, readings: dict[str, float], reasons: dict[str, float]) -> None:
        """An idle GPU lowers its clock by itself, and some then report that as throttling.

        One that is partitioned gives no utilisation, but does give idleness as a reason.
        """
        self.samples += 1
        is_busy = readings.get("utilization", 0 if reasons.get("idle") else 100) >= threshold("busy_pct")
        self.busy += is_busy
        for name, value in readings.items():
            if is_busy or name != "clock":
                self.most[name] = max(self.most.get(name, 0), value)
        shares = reasons | {"clock": readings["clock"]} if "clock" in readings else dict(reasons)
        if "power" in readings and readings.get("limit"):
            shares["at_limit"] = readings["power"] >= threshold("at_limit") * readings["limit"]
        for name, value in shares.items():
            self._sums[name][0] += value if is_busy else 0
            self._sums[name][1] += is_busy

    def mean(self, name: str) -> float | None:
        return self._sums[name][0] / (self._sums[name][1] or 1) if name in self._sums else None


class Monitor:
    def __init__(self, source: Source, vendor: Vendor) -> None:
        self.source, self.vendor, self.numbers, self.notes = source, vendor, Numbers(), list[str]()

    def digest(self, samples: Iterable[Sample]) -> Digest:
        gpus, product = defaultdict[str, _Gpu](_Gpu), ""
        for sample in samples:
            texts, readings, reasons = self._understood(sample)
            product = product or texts.get("name", "")
            gpu = texts.get("gpu", "0")[:60]
            if (readings or reasons) and (gpu in gpus or len(gpus) < MOST_GPUS):
                gpus[gpu].add(readings, reasons)
        tool = "amd-smi" if self.vendor == "amd" else "nvidia-smi"
        if not gpus:
            cause = "no sample has a temperature, a power, a clock or a reason for throttling"
            raise self.source.fault(f"it starts like a log of {tool}, but {cause}. Is it cut off?")
        return Digest(
            origins=(Origin(name=self.source.name, format=f"{tool} log"),),
            device=Device(vendor=self.vendor, name=product[:100]),
            monitored=tuple(_summary(name, gpu) for name, gpu in gpus.items()),
            notes=tuple(self.notes),
        )

    def _understood(self, sample: Sample) -> tuple[Sample, dict[str, float], dict[str, float]]:
        texts: Sample = {}
        readings: dict[str, float] = {}
        reasons: dict[str, float] = {}
        known = [(meaning, key, text) for key, text in sample.items() if (meaning := _meaning(key))]
        for (name, rank), key, text in sorted(known):
            if name in ("gpu", "name"):
                texts.setdefault(name, text)
            elif name == "mask" and re.fullmatch(r"0x[\da-fA-F]+", text):
                for reason, bits in sheet("counters")["masks"].items():
                    reasons[reason] = max(reasons.get(reason, 0), bool(int(text, 16) & bits))
            elif rank < 0 and (share := self._share(key, text)) is not None:
                reasons[name] = max(reasons.get(name, 0), share)
            elif rank >= 0 and name != "mask" and (value := self._number(text)) is not None:
                readings.setdefault(name, value)
        if "unexplained" in reasons and (reasons.get("thermal") or reasons.get("power")):
            reasons["unexplained"] = 0
        return texts, readings, reasons

    def _number(self, text: str) -> float | None:
        found = re.match(r"\d[\d.,]*", text)
        value = self.numbers.read(found[0]) if found else None
        return value if value is not None and value < 65535 else None  # All ones stands for `not supported`.

    def _share(self, key: str, text: str) -> float | None:
        """Returns the share of the sample's time. `nvidia-smi dmon` gives power in percent, and heat as a flag."""
        if (state := _STATES.get(text.lower())) is not None or (value := self._number(text)) is None:
            return state
        return min(value, 1) if self.vendor == "nvidia" and key != "pviol" else min(value / 100, 1)


def _summary(name: str, gpu: _Gpu) -> Monitored:
    return Monitored(
        gpu=name,
        samples=gpu.samples,
        busy=gpu.busy,
        thermal_share=gpu.mean("thermal"),
        power_share=gpu.mean("power"),
        unexplained_share=gpu.mean("unexplained"),
        at_limit_share=gpu.mean("at_limit"),
        hottest_c=gpu.most.get("temperature"),
        most_w=gpu.most.get("power"),
        limit_w=gpu.most.get("limit"),
        mean_mhz=gpu.mean("clock") or None,
        top_mhz=gpu.most.get("top_clock") or gpu.most.get("clock"),
    )
