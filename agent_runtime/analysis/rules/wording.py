"""Helps the tools to state findings: it picks the kernels that deserve one, and formats figures."""

from collections.abc import Callable, Iterable, Iterator

from agent_runtime.analysis.contracts import Case, Finding, Findings, Lack
from agent_runtime.analysis.digest import Code, Kernel, Mark
from agent_runtime.analysis.knowledge import sheet, threshold
from agent_runtime.analysis.readers.operators import short_name
from agent_runtime.units import show_bytes, show_time

MOST_KERNELS, LONGEST_LABEL = 8, 48
Said = Iterator[Finding | Lack]


def percent(share: float) -> str:
    return f"{share:.1%}" if 0 < abs(share) < 0.095 else f"{share:.0%}"


def micros(time_us: float) -> str:
    return show_time(time_us / 1000)


def bandwidth(bytes_per_s: float) -> str:
    return f"{show_bytes(bytes_per_s)}/s"


def flop_rate(flops_per_s: float) -> str:
    return f"{flops_per_s / 1e12:,.3g} TFLOP/s" if flops_per_s >= 9.995e11 else f"{flops_per_s / 1e9:.3g} GFLOP/s"


def first_few(names: list[str], most: int) -> str:
    return ", ".join(names if len(names) <= most else [*names[:most], "..."])


def label_of(name: str) -> str:
    short = short_name(name)
    return short if len(short) <= LONGEST_LABEL else f"{short[: LONGEST_LABEL - 3]}..."


def notable(case: Case, wanted: Callable[[Kernel], object] = lambda _: True) -> list[Kernel]:
    """Returns the longest kernels that do work. The bar is lower if none stands out, and untimed ones all count."""
    longest_us = max((kernel.total_us for kernel in case.run.kernels), default=0)
    least_us = min(threshold("worth_a_word") * case.run.kernels_us, longest_us / 4)
    working = (kernel for kernel in case.run.kernels if kernel.kind != "overhead" and wanted(kernel))
    return [k for k in working if k.total_us >= least_us or (not k.total_us and k.counters)][:MOST_KERNELS]


def about(
    kernel: Kernel,
    topic: str,
    text: str,
    change: str | None = None,
    saves: float | None = None,
    **figures: float | None,
) -> Finding:
    """Makes a finding about a kernel. `saves` is a share of its time on the critical path."""
    subject = label_of(kernel.name) + (f" [{kernel.shapes}]" if kernel.shapes else "")
    return Finding(
        topic=topic,
        kernel=kernel.name,
        text=f"{subject}: {text}.",
        figures={name: value for name, value in figures.items() if value is not None},
        change=change,
        saves_us=min(max(saves, 0), 1) * kernel.felt_us if change and saves is not None and kernel.total_us else None,
    )


def marks(case: Case, what: str, *languages: str) -> list[tuple[Code, Mark]]:
    found = (
        (code, mark) for code in case.run.code if not languages or code.language in languages for mark in code.marks
    )
    return [(code, mark) for code, mark in found if mark.what == what]


def in_source(found: list[tuple[Code, Mark]], topic: str, text: str, change: str | None = None) -> Said:
    """Yields one finding for all the source lines that show the same thing."""
    if found:
        (code, mark), more = found[0], ", ".join(str(mark.line) for code, mark in found[1:6] if code is found[0][0])
        place = f"{code.name}, line {mark.line}" + (f" (also {more})" if more else "")
        yield Finding(topic=topic, text=f"{place}: {text}: `{mark.text}`", change=change, figures={"line": mark.line})


def lack(case: Case, topic: str, what: str, remedy: str) -> Lack:
    ways = sheet("collecting")[remedy]
    vendor = case.run.device.vendor or ("amd" if any(code.language == "hip" for code in case.run.code) else "")
    return Lack(topic=topic, what=what, how=ways.get(vendor, ways["any"]))


def gathered(said: Iterable[Finding | Lack]) -> Findings:
    everything = list(said)
    return Findings(
        findings=tuple(part for part in everything if isinstance(part, Finding)),
        missing=tuple(dict.fromkeys(part for part in everything if isinstance(part, Lack))),
    )
