"""Words a search's measurements for its prompts. Every figure comes from the one timing, so that they all agree."""

from collections.abc import Iterator, Sequence

from agent_runtime.contracts.problem import Machine
from agent_runtime.contracts.tasks import Situation
from agent_runtime.contracts.verdict import Interval, TimeShare, Timing
from agent_runtime.core.replies import clipped
from agent_runtime.text import one_line
from agent_runtime.units import show_time

GENERATED = "the generator's kernel"
LEAST_SHARE, MOST_SHARES = 0.02, 10
LONGEST_SOURCE_LINE = 90


def times(situation: Situation) -> str:
    """Returns the table of times. Only a steady timing has ratios, and they are the quotients of its times."""
    timing = situation.timing
    assert timing
    sides = {name: baseline.time_ms for name, baseline in timing.baselines.items()}
    sides |= {GENERATED: timing.kernel_ms} if situation.generated else {}
    eager_ms = sides["eager"].median
    rows = [("", "median", "99% interval", "speed-up over eager" if timing.steady else "")]
    for name, time_ms in sides.items():
        ratio = f"{eager_ms / time_ms.median:.2f}x" if timing.steady and name != "eager" else ""
        rows.append((name, show_time(time_ms.median), _ends(time_ms), ratio))
    return "\n".join([*_aligned(rows), *_caveat(timing)])


def _ends(time_ms: Interval) -> str:
    return f"{show_time(time_ms.low)} to {show_time(time_ms.high)}"


def _caveat(timing: Timing) -> list[str]:
    if timing.contention:
        return ["The machine was busy, so these times are rough, and their ratios mean little."]
    return [] if timing.steady else ["The times did not hold steady, so trust their intervals and not their ratios."]


def shares(parts: Sequence[TimeShare], total_ms: float, source: str = "") -> str:
    """Divides a time among its parts. The lines that they name are quoted if they are those of `source`."""
    lines, quoted = source.split("\n"), set[int]()
    trains = any(part.is_backward for part in parts)
    shown = [part for part in parts if part.share >= LEAST_SHARE][:MOST_SHARES] or parts[:1]

    def row(share: float, what: str, *more: str) -> tuple[str, ...]:
        return f"{share:.0%}", show_time(share * total_ms), what, *more

    def place(line: int | None) -> str:
        if not (source and line and 0 < line <= len(lines)):
            return ""
        text = "" if line in quoted else f": {clipped(one_line(lines[line - 1].strip()), LONGEST_SOURCE_LINE)}"
        quoted.add(line)
        return f"line {line}{text}"

    rows = [row(part.share, _named(part, trains, bool(source)), place(part.line)) for part in shown]
    others = [part for part in parts if not any(part is each for each in shown)]
    if (small := sum(part.share for part in others)) >= 0.005:
        names = list(dict.fromkeys(one_line(part.name) for part in others))
        rows.append(row(small, f"smaller parts: {', '.join(names[:4])}{', ...' if names[4:] else ''}", ""))
    if (rest := 1 - sum(part.share for part in parts)) >= 0.01:
        rows.append(row(rest, f"the rest: Python, {'autograd' if trains else 'dispatch'}, views and allocation", ""))
    if trains:
        backward = sum(part.share for part in parts if part.is_backward)
        return "\n".join([*_aligned(rows), f"The backward pass's parts take {backward:.0%} in all."])
    return "\n".join(_aligned(rows))


def _named(part: TimeShare, trains: bool, is_eager: bool) -> str:
    words = ["backward:" if part.is_backward else "forward:"] if trains else []
    words += [] if is_eager else ["its own" if part.is_own else "PyTorch's"]
    words += [part.name, part.shapes, f"({part.calls} calls)" if part.calls > 1 else ""]
    return one_line(" ".join(filter(None, words)))


def _aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def caches(machine: Machine) -> list[str]:
    """Describes each level of cache, in the binary units that its makers use."""
    told = []
    for level, size in machine.cache_bytes.items():
        unit, scale = ("MiB", 1 << 20) if size >= 1 << 20 else ("KiB", 1 << 10)
        cpus = machine.cache_cpus.get(level)
        sharing = "" if not cpus else " for each CPU" if cpus == 1 else f" shared by {cpus} CPUs"
        told.append(f"{level} {size / scale:.4g} {unit}{sharing}")
    return told
