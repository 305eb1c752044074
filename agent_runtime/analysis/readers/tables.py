"""Reads CSV amid a tool's other output, with whatever delimiter a spreadsheet has left it."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator

from agent_runtime.analysis.readers.numbers import Numbers
from agent_runtime.analysis.readers.opening import Line, Source

Row = tuple[int, list[str]]
Check = Callable[[list[str]], str | None]
"""Returns what is wrong with a row's cells, if anything."""
MOST_LINES_IN_A_ROW, SAMPLED_CELLS = 50, 200_000
_LIKE_A_ROW = re.compile(r'\s*(?:"|[\w./:+ -]+[,;\t]["\d])|\d+[,;\t]')
_HEADING = re.compile(r'(?:"[A-Z][A-Za-z ()/-]*"[,;\t]?)+\n')


def _split(line: str, delimiter: str) -> list[str]:
    line = line.rstrip("\n")
    if '"' not in line:
        return [cell.strip() for cell in line.split(delimiter)]
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter[0], skipinitialspace=True))]
    except csv.Error:
        return [line]


def _delimiter(header: str) -> str:
    """Returns the header's delimiter. That of nvidia-smi ends in a space, unlike a decimal comma."""
    found = max((",", ";", "\t", "|"), key=header.count)
    return ", " if found == "," and header.count(", ") == header.count(",") else found


def columns_of(line: str) -> list[str]:
    return _split(line, _delimiter(line))


class Table:
    def __init__(self, source: Source, lines: Iterator[Line]) -> None:
        self.source, self._lines = source, lines
        self.line, header = next(lines)
        self._delimiter, self.columns = _delimiter(header), columns_of(header)
        while self.columns and not self.columns[-1]:
            self.columns.pop()
        self.numbers, self.notes = Numbers(), list[str]()
        self._places = {name.lower(): k for k, name in reversed(list(enumerate(self.columns)))}

    def place(self, *names: str) -> int | None:
        return next((self._places[name.lower()] for name in names if name.lower() in self._places), None)

    def cell(self, cells: list[str], *names: str) -> str:
        place = self.place(*names)
        return cells[place] if place is not None and place < len(cells) else ""

    def rows(self, least: int | None = None, is_a_log: bool = False, check: Check = lambda _: None) -> Iterator[Row]:
        """Yields the rows that have at least `least` cells, by default all. A log's last row may be cut off."""
        rows = self._rows(least or len(self.columns), is_a_log, check)
        first = list(itertools.islice(rows, SAMPLED_CELLS // len(self.columns) + 2))
        cells = (cell for _, row in first for cell in row if len(cell) < 40 and ("," in cell or "." in cell))
        # A compute capability and a driver's version have a dot under every locale.
        versions = {row[k] for _, row in first for k in map(self.place, ("CC", "driver_version")) if k is not None}
        self.numbers = Numbers(cell for cell in set(cells) if cell not in versions)
        return itertools.chain(first, rows)

    def _rows(self, least: int, is_a_log: bool, check: Check) -> Iterator[Row]:
        is_in_another_table = False
        for number, line in self._lines:
            if line.startswith("==") or not line.strip(' \n,;\t"'):
                continue
            is_row = bool(_LIKE_A_ROW.match(line))
            for _ in range(MOST_LINES_IN_A_ROW if is_row else 0):
                if not line.count('"') % 2 or not (more := next(self._lines, None)):
                    break
                line = f"{line.rstrip()} {more[1]}"
            cells, is_open = _split(line, self._delimiter), line.count('"') % 2
            if cells[: len(self.columns)] == self.columns:
                continue
            if any(cells[len(self.columns) :]) and is_row:
                cause = f"it has {len(cells)} cells under {len(self.columns)} columns; is a comma in a value unquoted?"
                raise self.source.fault(cause, number)
            if len(cells) >= least and not is_open:
                if fault := check(cells):
                    raise self.source.fault(fault, number)
                is_in_another_table = False
                yield number, cells
            elif is_row and line.endswith('"\n') and not is_open and (is_in_another_table or _HEADING.fullmatch(line)):
                is_in_another_table = True  # Nsight Compute prints the NUMA and NVLink tables amid its own.
            elif is_a_log:
                self.notes[:] = self.notes or [f"{self.source.name}: line {number} is cut off, and was left out"]
            elif is_row:
                cause = "a quote is never closed" if is_open else f"it has {len(cells)} of {least} cells"
                raise self.source.fault(f"the file is cut off or damaged: {cause}", number)
