"""Verdicts and receipts as short tables."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from agent_runtime.contracts.problem import FRAMEWORK_LABELS, Machine
from agent_runtime.contracts.receipt import Receipt
from agent_runtime.contracts.scorecard import Scorecard
from agent_runtime.contracts.search import Search
from agent_runtime.contracts.steps import Review
from agent_runtime.contracts.verdict import Baseline, GateResult, Interval, Resources, Strength, Times, Timing
from agent_runtime.core.findings import why_slow
from agent_runtime.core.replies import clipped
from agent_runtime.text import shortened
from agent_runtime.units import counted, show_bytes, show_time
from fusewright.terminal import plain, plain_line
from orchestrator.workflow.drivers.files import KERNEL, RECEIPT, REPORT, receipt_name


def table(headings: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> RenderableType:
    made = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 1, 0, 0))
    for heading in headings:
        made.add_column(heading, overflow="fold")
    for row in rows:
        made.add_row(*(cell if isinstance(cell, Text) else plain_line(cell) for cell in row))
    return Group("", made, "")


def mark(passed: bool, good: str = "passed", bad: str = "FAILED") -> Text:
    return Text(good, "green") if passed else Text(bad, "bold red")


def hardware(machine: Machine) -> str:
    if absent := machine.emulates:
        return f"{absent.name} ({absent.target}), emulated on {machine.name}"
    threads = f", {counted(machine.threads, 'thread')}" if machine.device == "cpu" else ""
    return f"{machine.name} ({machine.target}{threads})"


def show_receipt(receipt: Receipt, out: Path) -> Iterator[RenderableType]:
    if receipt.search and receipt.search.attempts:
        yield _tree(receipt.search)
        for idea in receipt.search.ideas:
            if idea.predicted_ms and idea.measured_ms:
                predicted, measured = show_time(idea.predicted_ms), show_time(idea.measured_ms)
                yield plain(f"Idea {idea.number}: the designer predicted {predicted}, and it took {measured}.")
    if receipt.gates:
        yield from _evidence(receipt.gates, receipt.timing, receipt.machine)
        yield from _resources(receipt.resources, receipt.scorecard)
    elif receipt.attempts and receipt.outcome != "failed":
        yield from _evidence(receipt.attempts[-1].gates, receipt.attempts[-1].timing, receipt.machine)
    yield from _notes(receipt.sizes, receipt.notes)
    for op in receipt.left_to_pytorch if receipt.outcome != "unchanged" else ():
        why = op.reason or ("a library call" if op.library else "unsupported")
        yield plain(f"Left to {FRAMEWORK_LABELS[receipt.framework]}: {op}, {why}")
    yield from (plain(f"Algebra: {rewrite}") for rewrite in receipt.rewrites)
    if receipt.cost.calls:
        yield plain(f"Cost: {receipt.cost}.")
    if receipt.outcome == "failed":
        yield plain(f"Wrote {out / receipt_name(out, receipt)}, and no kernel")
        return
    won = receipt.timing and receipt.timing.is_faster
    yield Text(f"{receipt.outcome}: ", "bold green" if won else "bold yellow") + plain(shortened(receipt.summary))
    remark = " (the reference)" if receipt.outcome == "unchanged" else ""
    yield plain(f"Wrote {out / KERNEL}{remark}, {RECEIPT} and {REPORT}")


def _tree(search: Search) -> RenderableType:
    titles = {idea.number: idea.title for idea in search.ideas}
    rows = [
        (
            attempt.id,
            clipped(titles.pop(attempt.idea, ""), 50),
            f"{attempt.move} {attempt.parent}" if attempt.parent else attempt.move,
            mark(attempt.is_correct, "kept" if attempt.id == search.winner else "correct", attempt.finding),
            show_interval(own.kernel_ms) if (own := attempt.quiet_timing) else clipped(attempt.diagnosis, 70),
        )
        for attempt in search.attempts
    ]
    return table(("attempt", "idea", "move", "result", ""), rows)


def show_review(review: Review) -> Iterator[RenderableType]:
    verdict = review.verdict
    yield from _evidence(verdict.gates, verdict.timing, verdict.machine)
    yield from _resources(verdict.resources, verdict.scorecard)
    yield from _notes(verdict.sizes, verdict.notes)
    if review.finding == "no faster" and verdict.timing:
        yield plain(f"{why_slow(verdict.timing, verdict.breakdown)}.")
    good = "accepted, partial: " if verdict.outcome == "partial" else "accepted: "
    bad = "undecided: " if verdict.undecided else "rejected: "
    yield mark(verdict.accepted, good, bad) + plain(shortened(review.diagnosis))


def show_strength(strength: Strength) -> Iterator[RenderableType]:
    if not strength.built:
        why = "the kernel's text holds no C, CUDA or Triton that could be changed and built"
        yield plain(f"Strength: unknown, as {why}.")
        return
    survivors = [m for m in strength.mutants if m.fate in ("survived", "same results")]
    if survivors:
        results = {"survived": "within tolerance", "same results": "the same bits"}
        rows = ((str(m.line), m.change, results[m.fate]) for m in survivors)
        yield table(("line", "surviving mutant", "results"), rows)
    unbuilt = len(strength.mutants) - strength.built
    ending = f"; {unbuilt} more did not build." if unbuilt else "."
    yield plain(f"Strength: the gates killed {strength.killed} of {counted(strength.built, 'mutant')}{ending}", "bold")


def _evidence(gates: Sequence[GateResult], timing: Timing | None, machine: Machine) -> Iterator[RenderableType]:
    if gates:
        results = ((g.gate, mark(g.passed), plain("\n".join([g.detail, *g.notes]))) for g in gates)
        yield table(("gate", "result", "detail"), results)
        yield from (plain(f"{gate.excerpt}\n") for gate in gates if gate.excerpt)
    if timing and not timing.contention:
        yield _times(timing, str)
        if timing.graphs and not timing.graphs.contention:
            yield _times(timing.graphs, timing.graphs.label)
        yield plain(f"Medians with 99% intervals, measured on {hardware(machine)}.", "dim")


def _times(times: Times, label: Callable[[str], str]) -> RenderableType:
    """A column that nobody has a figure for is left out, as the launch time is on a CPU."""
    rivals = times.baselines | times.others
    sides: list[tuple[str, Interval, Baseline | Times, str]]
    sides = [(name, rival.time_ms, rival, times.claim(name)) for name, rival in rivals.items()]
    sides.append(("kernel", times.kernel_ms, times, ""))
    rows = []
    for name, time_ms, side, claim in sides:
        launch, memory = show_time(side.launch_ms) if side.launch_ms else "", (side.peak_bytes, side.saved_bytes)
        rows.append((label(name), show_interval(time_ms), launch, *map(_memory, memory), claim))
    time = "time" if times.saved_bytes is None else "forward and backward"
    headings = ("", time, "launch", "peak memory", "saved memory", "kernel's speed-up")
    shown = [k for k in range(len(headings)) if any(row[k] for row in rows)]
    return table([headings[k] for k in shown], ([row[k] for k in shown] for row in rows))


def _resources(launches: Sequence[Resources], scorecard: Scorecard | None) -> Iterator[RenderableType]:
    if any(launch.registers for launch in launches):
        rows = []
        for launch in launches:
            grid, memory = " x ".join(map(str, launch.grid)), map(_memory, (launch.spilled_bytes, launch.shared_bytes))
            rows.append((launch.label, grid, str(launch.threads), str(launch.registers), *memory))
        yield table(("launch", "grid", "threads", "registers", "spilled", "shared memory"), rows)
    if scorecard:
        yield plain(f"Scorecard of one call: {scorecard}.")


def show_interval(time_ms: Interval) -> str:
    return f"{show_time(time_ms.median)} ({show_time(time_ms.low)} to {show_time(time_ms.high)})"


def _memory(count: int | None) -> str:
    return "" if count is None else show_bytes(count)


def _notes(sizes: dict[str, str], notes: Sequence[str]) -> Iterator[Text]:
    if sizes:
        yield plain("Sizes changed: " + ", ".join(f"{name} = {value}" for name, value in sizes.items()))
    yield from (plain(shortened(f"Note: {note}")) for note in notes)
