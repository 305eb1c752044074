"""Stops code that names an instruction set from loading on a processor without it. It is copied into kernel.py."""

import contextlib

import torch


def _cpu_flags() -> set[str]:
    """Returns Linux's names for this processor's features. An emulator may show its host's, so torch has a veto."""
    capability = torch.backends.cpu.get_cpu_capability()
    flags = {"AVX2": {"avx", "avx2", "fma", "f16c", "bmi1", "bmi2"}}.get(capability.replace("AVX512", "AVX2"), set())
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
        listed = [line.partition(":")[2].split() for line in file if line.startswith(("flags", "Features"))]
        flags = set(listed[0]) if listed else flags
    vetoed = {"AVX512": (), "AVX2": ("avx512", "amx")}.get(capability, ("avx", "amx", "fma", "f16c"))
    return {flag.replace("_", "") for flag in flags if not flag.startswith(vetoed)}


def _require_cpu(*flags: str) -> None:
    if missing := sorted(set(flags) - _cpu_flags()):
        raise RuntimeError(f"it uses {', '.join(missing)}, which this processor lacks")
