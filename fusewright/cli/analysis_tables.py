"""The analysis agents' answers for a terminal: the conclusion first, then its evidence, then what to do."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from agent_runtime.analysis.contracts import (
    Analysis,
    Change,
    Comparison,
    Explained,
    Finding,
    Findings,
    Lack,
    Narration,
    Recommendation,
    Report,
)
from agent_runtime.analysis.digest import Origin
from agent_runtime.analysis.rules.wording import micros, percent
from agent_runtime.core.replies import clipped
from fusewright.terminal import plain

Shown = Iterator[RenderableType]
BAR, MOST_OF_A_TOPIC, MOST_ROWS, LONGEST_SHAPES = 30, 4, 15, 32
_STYLES = {"regressed": "bold red", "rejected": "bold red", "improved": "bold green", "accepted": "bold green"}


@dataclass(frozen=True)
class _Block:
    """Indented text that wraps between words, with no spaces at the ends of its lines, so that it pastes well."""

    content: RenderableType
    indent: int = 0

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        narrower = options.update_width(options.max_width - self.indent)
        for line in console.render_lines(self.content, narrower, pad=False):
            text = Text.assemble(" " * self.indent, *((part.text, part.style or "") for part in line), end="")
            text.rstrip()
            yield from text.render(console)
            yield Segment.line()


def show_answer(told: Explained) -> Shown:
    if isinstance(told, Report):
        yield from _report(told)
    elif isinstance(told, Recommendation):
        yield from _analysis(told.analysis, told.changes)
    elif isinstance(told, Analysis):
        yield from _analysis(told)
    elif isinstance(told, Narration):
        yield from _narration(told)
    elif isinstance(told, Comparison):
        yield _headline(told.summary, told.verdict)
        yield from _comparison(told)
    elif isinstance(told, Findings):
        yield _Block(plain(told.summary, "bold"))
        yield from _findings(told.findings)
        yield from _lacks("Not in the input", told.missing)
    if told.explanation:
        yield from _section("A model's explanation", _Block(plain(told.explanation), 2))
    yield from _section("Notes", *(_Block(plain(note), 2) for note in told.notes))


def _report(report: Report) -> Shown:
    yield from _origins("Baseline", report.baseline)
    yield from _origins("Read", report.files)
    if report.files:
        yield ""
    if report.narration:
        yield from _narration(report.narration)
        if report.analysis:
            yield ""
    if analysis := report.analysis:
        yield from _analysis(analysis, report.changes, with_lacks=not report.collect)
    elif not report.narration:
        yield _Block(plain("Record any of these, and give the files to `fusewright analyze`.", "bold"))
    yield from _lacks("What to record", report.collect)


def _origins(verb: str, origins: Sequence[Origin]) -> Shown:
    if origins:
        yield _Block(plain(f"{verb}: {', '.join(f'{origin.name} ({origin.format})' for origin in origins)}", "dim"))


def _headline(summary: str, verdict: str) -> RenderableType:
    lead, colon, rest = summary.partition(": ")
    return _Block(plain(lead + colon, _STYLES.get(verdict, "bold yellow")) + plain(rest, "not bold default"))


def _section(title: str, *parts: RenderableType) -> Shown:
    if parts:
        yield Text(f"\n{title}", "bold")
        yield from parts


def _grid(
    rows: Iterable[Sequence[str | Text]], right: Sequence[int] = (), headings: Sequence[str] = ()
) -> RenderableType:
    """The columns in `right` hold figures, which are never broken."""
    cells = [[cell if isinstance(cell, Text) else plain(cell) for cell in row] for row in rows]
    kept = [k for k in range(len(cells[0])) if any(row[k].plain for row in cells)]
    made = Table(box=box.SIMPLE_HEAD if headings else None, show_header=bool(headings), pad_edge=False, show_edge=False)
    made.padding = (0, 1, 0, 0) if headings else (0, 2, 0, 0)
    for k in kept:
        heading = headings[k] if headings else ""
        made.add_column(heading, justify="right" if k in right else "left", no_wrap=k in right, overflow="fold")
    for row in cells:
        made.add_row(*(row[k] for k in kept))
    return _Block(made, 2)


def _analysis(analysis: Analysis, changes: Sequence[Change] = (), with_lacks: bool = True) -> Shown:
    yield _headline(analysis.summary, "")
    if shares := [(bound, share) for bound, share in analysis.shares.items() if share >= 0.005]:
        place = f" on {analysis.device}" if analysis.device else ""
        bars = (
            (bound, percent(share), Text("#" * round(BAR * share), "yellow" if k == 0 else "dim"))
            for k, (bound, share) in enumerate(shares)
        )
        yield from _section(f"Where {micros(analysis.time_us)}{plain(place).plain} goes", _grid(bars, right=[1]))
    if hot := [kernel for k, kernel in enumerate(analysis.hot) if not k or kernel.share >= 0.001]:
        rows = (
            (
                kernel.label,
                plain(clipped(kernel.shapes, LONGEST_SHAPES), "dim"),
                f"{kernel.calls:,}",
                micros(kernel.typical_us),
                micros(kernel.total_us),
                percent(kernel.share),
                kernel.bound,
            )
            for kernel in hot
        )
        headings = ("Kernel", "Shapes", "Calls", "Each", "Total", "Share", "Bound")
        yield from _section("Hot kernels", _grid(rows, range(2, 6), headings))
    yield from _findings(analysis.findings)
    yield from _section("What to change, by the most that it is predicted to gain", *_changes(changes))
    yield from _lacks("Not in the input", analysis.missing if with_lacks else ())


def _findings(findings: Sequence[Finding]) -> Shown:
    """Shows a few findings for each topic, those that call for a change first."""
    by_topic, rows = defaultdict(list), list[tuple[Text, str | Text]]()
    for finding in findings:
        by_topic[finding.topic].append(finding)
    for topic, some in by_topic.items():
        texts: list[str | Text] = [f.text for f in sorted(some, key=lambda f: not f.change)[:MOST_OF_A_TOPIC]]
        if len(some) > MOST_OF_A_TOPIC:
            texts.append(Text(f"and {len(some) - MOST_OF_A_TOPIC} more, in --json", "dim"))
        rows += [(plain(topic if k == 0 else "", "cyan"), text) for k, text in enumerate(texts)]
    if rows:
        yield from _section("Findings", _grid(rows))


def _changes(changes: Sequence[Change]) -> Shown:
    rows = []
    for k, change in enumerate(changes, 1):
        gain = Text(f"{change.speedup:.2f}x", "bold green") if change.speedup else Text("no figure", "dim")
        lines = [plain(change.title, "bold"), plain(change.how), plain(f"Assumes {change.assumes}.", "dim")]
        rows.append((f"{k}.", gain, Text("\n").join(lines)))
    if rows:
        yield _grid(rows, right=[0, 1])


def _lacks(title: str, lacks: Sequence[Lack]) -> Shown:
    """Shows what is missing, grouped by the command that records it. A command is left unbroken, to be copied."""
    by_remedy, parts = defaultdict(list), list[RenderableType]()
    for lack in lacks:
        by_remedy[lack.how].append(lack.what)
    for how, absent in by_remedy.items():
        parts.append(_Block(plain("; ".join(dict.fromkeys(absent)) + (":" if how else "")), 2))
        if how:
            parts.append(plain(f"    {how}", "dim"))
    yield from _section(title, *parts)


def _narration(narration: Narration) -> Shown:
    yield _headline(narration.summary, narration.verdict)
    yield from (_Block(plain(line), 2) for line in narration.story)
    if narration.comparison:
        yield from _comparison(narration.comparison)
        yield from _section("Notes", *(_Block(plain(note), 2) for note in narration.comparison.notes))


def _comparison(comparison: Comparison) -> Shown:
    rows = [
        (
            row.label,
            plain(clipped(row.shapes, LONGEST_SHAPES), "dim"),
            micros(row.before_us) if row.before_us else "-",
            micros(row.after_us) if row.after_us else "-",
            "" if row.change is None else f"{row.change:+.1%}",
            Text(row.verdict, _STYLES.get(row.verdict, "dim")),
            row.reason,
        )
        for row in comparison.kernels[:MOST_ROWS]
    ]
    headings = ("Kernel", "Shapes", "Before", "After", "Change", "Verdict", "")
    if rows:
        title = "Kernels' totals, by their typical calls (in a CPU's trace, the fastest quarter)"
        yield from _section(title, _grid(rows, range(2, 5), headings))
    if len(comparison.kernels) > MOST_ROWS:
        yield Text(f"  and {len(comparison.kernels) - MOST_ROWS} more, in --json", "dim")
    yield from _findings(comparison.findings)
    yield from _lacks("Not in the input", comparison.missing)
