"""What `explain` returns: each graph's kernels, with their times, as data, as a table and as a page."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from itertools import groupby
from typing import NamedTuple

from agent_runtime.text import UNPRINTABLE, shortened
from agent_runtime.units import counted, show_time

HEADINGS = ("kernel", "calls", "time", "share", "roofline", "computes", "source")
_LONGEST_CELL = 44
_LEGEND = (
    "Each row is one distinct kernel, with all its calls in the graph together. Its share of the roofline is the least "
    "time in which this machine could move its bytes or do its multiply-adds, over the time that it took."
)
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 78rem; margin: 2rem auto; padding: 0 1rem }
table { width: 100%; border-collapse: collapse; table-layout: fixed }
th, td { padding: .25rem .5rem; text-align: left; vertical-align: top; overflow-wrap: anywhere }
th:nth-child(2) { width: 3rem } th:nth-child(3) { width: 4.5rem } th:nth-child(4), th:nth-child(5) { width: 7rem }
tbody { border-top: 1px solid #8885 }
meter { width: 3.5rem }
summary { cursor: pointer; opacity: .75 }
pre { overflow-x: auto; padding: .6rem; background: #8882; font-size: 13px }
"""


class SourceLine(NamedTuple):
    file: str
    line: int
    text: str


@dataclass(frozen=True)
class KernelReport:
    """One distinct kernel, or one operator that PyTorch runs. Its figures are for all its calls in a graph together."""

    name: str
    calls: int
    time_ms: float
    bound_ms: float
    """The roofline bound: the longer of the times to move its bytes and to do its multiply-adds."""
    operators: tuple[str, ...]
    lines: tuple[SourceLine, ...]
    summary: str
    left_to_pytorch: str = ""
    """Why PyTorch runs it, if it does."""
    code: str = ""

    @property
    def roofline_share(self) -> float:
        return self.bound_ms / self.time_ms

    @property
    def source(self) -> str:
        """Lists the lines briefly, as in `model.py:12-14,20`."""
        parts = []
        for file, own in groupby(sorted(self.lines), lambda line: line.file):
            numbers = enumerate(line.line for line in own)
            runs = ([n for _, n in run] for _, run in groupby(numbers, lambda pair: pair[1] - pair[0]))
            parts.append(
                f"{os.path.basename(file)}:" + ",".join(f"{r[0]}-{r[-1]}" if r[1:] else f"{r[0]}" for r in runs)
            )
        return " ".join(parts)


@dataclass(frozen=True)
class GraphReport:
    place: str
    calls: int
    checks: int
    """How many of its calls were compared with eager and agreed."""
    tolerance_used: float
    kernels: tuple[KernelReport, ...]
    """The slowest comes first."""
    left_to_pytorch: str = ""
    """Why PyTorch runs the whole graph, if it does."""
    kept: tuple[str, ...] = ()
    """A sentence on each kept kernel that computes part of the graph, which says whether it is used, and if not why."""

    @property
    def time_ms(self) -> float:
        return sum(kernel.time_ms for kernel in self.kernels)

    @property
    def headline(self) -> str:
        start = f"{self.place}, {counted(self.calls, 'call')}"
        if self.left_to_pytorch:
            return f"{start}: runs in PyTorch, because {self.left_to_pytorch}"
        checked = f"{self.checks} checked against eager, using {self.tolerance_used:.0%} of the tolerance"
        if not self.kernels:
            return f"{start}; {checked}. It has nothing to compute"
        share = sum(kernel.bound_ms for kernel in self.kernels) / self.time_ms
        return f"{start}; {checked}. One call takes {show_time(self.time_ms)}, at {share:.0%} of the roofline"

    def cells(self, kernel: KernelReport) -> list[str]:
        shares = f"{kernel.time_ms / self.time_ms:.0%}", f"{kernel.roofline_share:.0%}"
        computes = ", ".join(kernel.operators)
        return [kernel.name, str(kernel.calls), show_time(kernel.time_ms), *shares, computes, kernel.source]

    def lines(self) -> Iterator[str]:
        yield self.headline
        rows = [list(HEADINGS), *([_cut(cell) for cell in self.cells(kernel)] for kernel in self.kernels)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        if self.kernels:
            yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
            left = dict.fromkeys(f"{k.name} ({k.left_to_pytorch})" for k in self.kernels if k.left_to_pytorch)
            yield f"Left to PyTorch: {'; '.join(left) or 'nothing'}"
        yield from (f"Note: {note}" for note in self.kept)


@dataclass(frozen=True, repr=False)
class Explanation:
    """Printing it gives a table for each graph, and `html()` gives a page with the source lines and the code too."""

    graphs: tuple[GraphReport, ...]

    def __repr__(self) -> str:
        tables = ("\n".join(UNPRINTABLE.sub("?", line) for line in graph.lines()) for graph in self.graphs)
        return shortened("\n\n".join(tables))

    def html(self) -> str:
        """Returns the report as one page, which loads nothing else."""
        sections = "".join(map(_section, self.graphs))
        title = "<title>Fusewright: what was compiled</title>"
        head = f'<!doctype html><html lang="en"><meta charset="utf-8">{title}<style>{_STYLE}</style>'
        return f"{head}<h1>What was compiled</h1><p>{_LEGEND}</p>{sections}</html>\n"


def _section(graph: GraphReport) -> str:
    head = "".join(f"<th>{heading}</th>" for heading in HEADINGS)
    rows = "".join(_rows(graph, kernel) for kernel in graph.kernels)
    table = f"<table><thead><tr>{head}</tr></thead>{rows}</table>" if rows else ""
    notes = "".join(f"<p>Note: {escape(note)}.</p>" for note in graph.kept)
    return f"<section><h2>{escape(graph.place)}</h2><p>{escape(graph.headline)}.</p>{table}{notes}</section>"


def _rows(graph: GraphReport, kernel: KernelReport) -> str:
    cells = [escape(cell) for cell in graph.cells(kernel)]
    for column, share in ((3, kernel.time_ms / graph.time_ms), (4, kernel.roofline_share)):
        cells[column] = f'<meter value="{share:.3f}"></meter> {cells[column]}'
    lines = "\n".join(f"{os.path.basename(file)}:{number}  {text}" for file, number, text in kernel.lines)
    listings = "".join(f"<pre>{escape(text)}</pre>" for text in (lines, kernel.code) if text)
    about = f"Left to PyTorch: {kernel.left_to_pytorch}." if kernel.left_to_pytorch else kernel.summary
    details = f"<details><summary>{escape(about)}</summary>{listings}</details>"
    figures = "".join(f"<td>{cell}</td>" for cell in cells)
    return f'<tbody><tr>{figures}</tr><tr><td colspan="{len(cells)}">{details}</td></tr></tbody>'


def _cut(cell: str) -> str:
    return cell if len(cell) <= _LONGEST_CELL else cell[: _LONGEST_CELL - 3] + "..."
