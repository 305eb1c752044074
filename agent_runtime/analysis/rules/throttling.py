"""Decides whether heat or power held a GPU's clock down."""

from agent_runtime.analysis.contracts import Case, Finding
from agent_runtime.analysis.digest import Monitored
from agent_runtime.analysis.knowledge import sheet, threshold
from agent_runtime.analysis.rules.wording import Said, lack, percent
from agent_runtime.units import counted

MOST_GPUS = 8


def _causes(gpu: Monitored, vendor: str) -> list[tuple[str, str | None]]:
    """Returns each cause in words, with its remedy. A log that records no reasons can only suggest one."""
    least, found = threshold("throttled_share"), list[tuple[str, str | None]]()
    is_slowed = _clock_lost(gpu) > 1 - threshold("slowed_clock")
    is_hot = (gpu.hottest_c or 0) >= sheet("thresholds")["hot_c"].get(vendor, 83)
    if (gpu.thermal_share or 0) >= least:
        found.append((f"thermal throttling {percent(gpu.thermal_share or 0)} of the time", "cool"))
    elif gpu.thermal_share is None and is_hot and is_slowed:
        found.append(("probably thermal throttling, as it is hot and its clock fell", "cool"))
    if (gpu.power_share or 0) >= least:
        found.append((f"power throttling {percent(gpu.power_share or 0)} of the time", "power"))
    elif gpu.power_share is None and (gpu.at_limit_share or 0) >= least:
        found.append(
            (f"probably power throttling, at its limit {percent(gpu.at_limit_share or 0)} of the time", "power")
        )
    if (gpu.unexplained_share or 0) >= least:
        found.append((f"throttled, for a reason not given, {percent(gpu.unexplained_share or 0)} of the time", None))
    return found if gpu.busy else []


def _clock_lost(gpu: Monitored) -> float:
    return max(1 - gpu.mean_mhz / gpu.top_mhz, 0) if gpu.mean_mhz and gpu.top_mhz else 0


def is_throttled(gpu: Monitored, vendor: str) -> bool:
    return bool(_causes(gpu, vendor))


def throttling(case: Case) -> Said:
    """Reports throttling from a log of nvidia-smi or amd-smi."""
    run, vendor = case.run, case.run.device.vendor
    if not run.monitored and vendor != "cpu":
        yield lack(case, "throttling", "clocks, power and temperature", "monitor")
    ranked = sorted(run.monitored, key=lambda gpu: (not is_throttled(gpu, vendor), -_clock_lost(gpu)))
    for gpu in ranked[:MOST_GPUS]:
        causes = _causes(gpu, vendor)
        told = [f"up to {gpu.hottest_c:.0f} C"] if gpu.hottest_c is not None else []
        told += [f"up to {gpu.most_w:.0f} W" + (f" of {gpu.limit_w:.0f}" if gpu.limit_w else "")] if gpu.most_w else []
        told += [f"{gpu.mean_mhz:,.0f} MHz on average, of {gpu.top_mhz:,.0f}"] if gpu.mean_mhz and gpu.top_mhz else []
        state = " and ".join(text for text, _ in causes) or ("no sign of throttling" if gpu.busy else "idle throughout")
        extent = f"{counted(gpu.busy, 'busy sample')} of {gpu.samples:,}"
        figures = {name: value for name, value in gpu if isinstance(value, int | float)}
        change = next((change for _, change in causes if change), None)
        # With no kernels, the clock is all there is to go by. Of several GPUs, the slowest sets the pace.
        felt_us = sum(kernel.felt_us for kernel in run.kernels)
        is_counted = change and gpu is ranked[0] and _clock_lost(gpu)
        yield Finding(
            topic="throttling",
            text=f"GPU {gpu.gpu}: {state} ({'; '.join([extent, *told])}).",
            figures=figures | ({"time_share": _clock_lost(gpu)} if is_counted and not felt_us else {}),
            change=change,
            saves_us=_clock_lost(gpu) * felt_us if is_counted and felt_us else None,
        )
    if any(gpu.thermal_share is None or gpu.power_share is None for gpu in run.monitored):
        yield lack(case, "throttling", "the reasons for throttling", "monitor")
