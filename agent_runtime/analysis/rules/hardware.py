"""Finds a device's peak rates: as the user gave them, as the file measured them, or from the table of devices."""

import re
from dataclasses import dataclass
from typing import Any

from agent_runtime.analysis.contracts import Case
from agent_runtime.analysis.digest import MATMULS, Kernel
from agent_runtime.analysis.knowledge import sheet
from agent_runtime.errors import InputError

_UNITS = {"float16": "half", "bfloat16": "half", "int8": "float8"}


@dataclass(frozen=True)
class Hardware:
    name: str
    vendor: str
    processors: int
    bytes_per_s: float | None
    link_bytes_per_s: float | None
    host_bytes_per_s: float | None
    any_flops_per_s: float | None
    """A peak that was given or measured, which is used for every dtype."""
    product: dict[str, Any]
    limits: dict[str, int] | None
    """The resource limits of one multiprocessor."""

    @property
    def is_cpu(self) -> bool:
        return self.vendor == "cpu"

    def flops_per_s(self, kernel: Kernel) -> float | None:
        if self.any_flops_per_s:
            return self.any_flops_per_s
        unit = _UNITS.get(kernel.dtype, kernel.dtype) if kernel.kind in MATMULS and kernel.dtype else "float32"
        if unit == "float32" and self.vendor == "nvidia" and uses_matrix_units(kernel):
            unit = "tf32"
        return self.product[unit] * 1e12 if unit in self.product else None


def uses_matrix_units(kernel: Kernel) -> bool | None:
    """Judges by the kernel's name, and returns None if that does not tell."""
    for table, answer in (("matrix_units", True), ("vector_units", False)):
        if re.search("|".join(sheet("operators")[table]), kernel.name, re.IGNORECASE):
            return answer
    return None


def hardware_of(case: Case) -> Hardware:
    device, known = case.run.device, sheet("devices")
    name = case.device or device.name
    matches = (about for sign, about in known["products"].items() if re.search(sign, name, re.IGNORECASE))
    product: dict[str, Any] = next(matches, {})
    if case.device and not product:
        names = dict.fromkeys(re.split(r"[.$\\]", sign.removeprefix(r"\b"))[0] for sign in known["products"])
        raise InputError(f"no peaks are known for {case.device}; give them yourself, or choose from {', '.join(names)}")
    architecture = product.get("architecture") or device.architecture
    vendor = device.vendor or ("amd" if architecture.startswith("gfx") else "nvidia" if architecture else "")

    def rate(given: float | None, key: str) -> float | None:
        return gb_s * 1e9 if (gb_s := given or product.get(key)) else None

    return Hardware(
        name=name or {"cpu": "the CPU", "nvidia": "an NVIDIA GPU", "amd": "an AMD GPU"}.get(vendor, ""),
        vendor=vendor,
        processors=device.processors,
        bytes_per_s=(not case.peak_gb_s and device.bytes_per_s) or rate(case.peak_gb_s, "memory"),
        link_bytes_per_s=rate(case.link_gb_s, "link"),
        host_bytes_per_s=rate(None, "host"),
        any_flops_per_s=case.peak_tflops * 1e12 if case.peak_tflops else device.flops_per_s,
        product=product,
        limits=known["architectures"].get(architecture),
    )
