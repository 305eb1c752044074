"""Writes the results so far as Markdown: the speed-ups against their aims, the tests, and every failure in full."""

import collections
import statistics
from collections.abc import Iterator, Sequence

from agent_runtime.contracts.verdict import Timing
from agent_runtime.units import counted, show_time
from benchmarks.gpu.results import DETAILS, Result, Results
from benchmarks.gpu.steps import SMOKE, UNCONFINED
from benchmarks.suite import table

AIM_GEOMEAN, AIM_LOWEST = 1.3, 0.97
_TIMES = ("kernel", "eager", "torch.compile")
_HEADINGS = ("problem", "outcome", *_TIMES, "speed-up", "in CUDA graphs", "launch: kernel, eager, compiled", "took")
_LEGEND = (
    "Times are the device's, with a cold L2 cache. The speed-up is over the faster of eager and torch.compile, with "
    "its 99% interval. It is given again with all three replayed from CUDA graphs. Launch times are the host's."
)


def credit(result: Result | None) -> float | None:
    """Returns the speed-up of what was delivered over the faster baseline, or None if there is no figure.

    An `unchanged` problem gets eager's own speed, which is below 1 where torch.compile is faster. If no kernel was
    worth writing, nothing was timed, and it counts as 1.
    """
    if not result or result.state != "passed":
        return None
    if not (timing := result.timing):
        return 1.0 if result.outcome == "unchanged" else None
    if result.outcome == "unchanged":
        return timing.speedup.median / timing.baselines["eager"].speedup.median
    return timing.credit(timing.best_baseline)


def unfinished(results: Results, planned: Sequence[str]) -> list[str]:
    return [name for name in planned if not (got := results.steps.get(name)) or got.state == "cut" or got.retry]


def failed(results: Results, planned: Sequence[str]) -> list[str]:
    return [name for name in planned if name in results.steps and results.steps[name].state == "failed"]


def summary(results: Results, planned: Sequence[str], code: str) -> str:
    steps = {name: results.steps.get(name) for name in planned}
    lines = list(results.machines.values())
    if results.is_rehearsal:
        lines.append("This is a rehearsal: kernels were emulated on the CPU, and nothing was timed.")
    if (unconfined := steps.get(UNCONFINED)) and unconfined.state == "passed":
        lines.append("**The sandbox fails on this machine, so the steps after the smoke test ran unconfined.**")
    if older := sum(bool(result and result.code != code) for result in steps.values()):
        lines.append(f"The code has changed since {older} of these results; `--again` repeats them.")
    lines += [f"{name}: {result.detail}" for name in planned if name.startswith("smoke/") and (result := steps[name])]
    for title, prefix in (("Problems at real sizes", "problems/"), ("The fused suite", "fused/")):
        group = {name: result for name, result in steps.items() if name.startswith(prefix)}
        if any(group.values()):
            lines += [f"## {title}", _table(group, results), _totals(group, has_aims=prefix == "problems/")]
    if any(result and result.timing for name, result in steps.items() if name not in (SMOKE, UNCONFINED)):
        lines.append(_LEGEND)
    counts = sum((collections.Counter(result.tests) for result in steps.values() if result), collections.Counter[str]())
    if counts:
        lines += ["## GPU tests", ", ".join(f"{count} {state}" for state, count in counts.items()) + "."]
    left, bad = unfinished(results, planned), failed(results, planned)
    ending = f"{len(planned) - len(left)} of {counted(len(planned), 'step')} finished, and {len(bad)} failed."
    if left:
        ending += f" Run it again to go on, from {left[0]}."
    return "\n\n".join([*lines, "## Progress", *(f"- {name}: {results.steps[name].detail}" for name in bad), ending])


def report(results: Results, planned: Sequence[str], code: str) -> str:
    return "\n\n".join(["# Results on a GPU", summary(results, planned, code), *_diagnoses(results, planned)]) + "\n"


def _table(group: dict[str, Result | None], results: Results) -> str:
    headings = [*_HEADINGS, "Liger", "speed-up over Liger", "GPU"]
    rows = []
    for name, result in group.items():
        problem = name.partition("/")[2]
        liger = results.steps.get(f"liger/{problem}") if name.startswith("problems/") else None
        machine = result.machine if result and len(results.machines) > 1 else ""
        rows.append([problem, *_cells(result), *_liger_cells(liger), machine])
    shown = [k for k in range(len(headings)) if any(row[k] for row in rows)]
    return "\n".join(table([headings[k] for k in shown], [[row[k] for k in shown] for row in rows]))


def _cells(result: Result | None) -> list[str]:
    if not result or result.state == "cut":
        return ["not run yet", *[""] * 7]
    took = f"{result.duration_s:.0f} s"
    if result.state == "failed":
        return ["FAILED", *[""] * 6, took]
    if not (timing := result.timing):
        return [result.outcome, "", "", "", "not timed", "", "", took]
    sides = [(timing.kernel_ms, timing.launch_ms)]
    sides += [(timing.baselines[name].time_ms, timing.baselines[name].launch_ms) for name in _TIMES[1:]]
    claim = timing.claim(timing.best_baseline)
    if result.outcome == "unchanged":
        claim = f"{credit(result):.2f}x, as eager; the discarded kernel: {claim}"
    launches = ", ".join(show_time(launch_ms) for _, launch_ms in sides if launch_ms)
    return [result.outcome, *(show_time(ms.median) for ms, _ in sides), claim, _in_graphs(timing), launches, took]


def _in_graphs(timing: Timing) -> str:
    if not (graphs := timing.graphs):
        return "none"
    uncaptured = f"; not captured: {', '.join(graphs.uncaptured)}" if graphs.uncaptured else ""
    return graphs.claim(graphs.best_baseline) + uncaptured


def _liger_cells(result: Result | None) -> list[str]:
    if not (result and result.rival):
        return ["FAILED" if result and result.state == "failed" else "", ""]
    return [f"{show_time(result.rival.time_ms.median)}, error {result.rival.error:.0e}", str(result.rival.speedup)]


def _totals(group: dict[str, Result | None], has_aims: bool) -> str:
    figures = [figure for result in group.values() if (figure := credit(result))]
    if not any(result and result.state == "passed" and result.timing for result in group.values()):
        return "There is no speed-up to report."
    geomean, lowest = statistics.geometric_mean(figures), min(figures)
    told = (
        f"Over {len(figures)} of {counted(len(group), 'problem')}: geometric mean {geomean:.2f}x, "
        f"median {statistics.median(figures):.2f}x, lowest {lowest:.2f}x. One that was not timed counts as 1x."
    )
    if not has_aims:
        return told
    is_whole = len(figures) == len(group)
    mean = "undecided" if not is_whole else "met" if geomean >= AIM_GEOMEAN else "missed"
    floor = "missed" if lowest < AIM_LOWEST else "met" if is_whole else "undecided"
    return f"{told}\n\nThe aims: a geometric mean of {AIM_GEOMEAN}x is {mean}; none below {AIM_LOWEST}x is {floor}."


def _diagnoses(results: Results, planned: Sequence[str]) -> Iterator[str]:
    for title, states in (("Failures", ("failed",)), ("Remarks", ("cut", "passed"))):
        found = {name: got for name in planned if (got := results.steps.get(name)) and got.state in states}
        if told := {name: result for name, result in found.items() if result.diagnosis or result.state == "failed"}:
            yield f"## {title}\n\n{DETAILS} has each step's whole logs, its kernel, its receipt and its trace."
        for name, result in told.items():
            yield f"### {name}\n\n{result.detail}\n\n````\n{result.diagnosis}\n````"
