"""Puts the counts of our kernels beside those of Inductor's, and says where ours lose."""

import multiprocessing
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from agent_runtime.errors import FusewrightError
from agent_runtime.units import show_bytes
from benchmarks.emulated import inductor, ours
from gpu_runner.measure.traffic.counts import Needs, Traffic
from gpu_runner.measure.traffic.footprint import Bytes
from gpu_runner.measure.traffic.ptx import TMA
from gpu_runner.service.runner import Runner

LEGEND = """\
These are predictions for an H100, counted from each kernel's compiled IR. Nothing ran, and none of them is a time.
A pair is ours / Inductor's. Bytes that several programs share count once a launch, and a program's second sweep over
its own bytes counts again; "if cached" is without those sweeps. A library call counts as one launch that touches each
operand once. An autotuned kernel is counted in its first config that fits, and its spills in every one that does."""


@dataclass(frozen=True)
class Row:
    problem: str
    needs: Needs
    ours: Traffic
    theirs: Traffic

    def losses(self) -> Iterator[str]:
        if (excess := self.ours.bytes.moved - self.theirs.bytes.moved) > 0:
            yield f"moves {show_bytes(excess)} more than Inductor"
        if len(self.ours.launches) > len(self.theirs.launches):
            yield f"makes {len(self.ours.launches)} launches to Inductor's {len(self.theirs.launches)}"
        if self.ours.spilled_bytes:
            yield f"spills {self.ours.spilled_bytes} bytes a thread"
        if self.needs.scores and self.ours.largest_scratch >= self.needs.scores:
            yield "stores attention's scores"
        if not all(launch.is_complete for launch in self.ours.launches):
            yield "may move more than was counted, since data decides how long a loop runs"

    def cells(self) -> list[str]:
        sides = self.ours, self.theirs

        def shown(side: Traffic, count: int) -> str:
            return ("" if all(launch.is_complete for launch in side.launches) else "at least ") + show_bytes(count)

        pairs = (
            [shown(side, side.bytes.moved) for side in sides],
            [shown(side, side.bytes.distinct) for side in sides],
            [str(len(side.launches)) for side in sides],
            [_show_width(side.load_width) for side in sides],
            ["+".join(sorted({k.tensor_cores for k in side.launches if k.tensor_cores})) or "-" for side in sides],
            [str(side.spilled_bytes) for side in sides],
        )
        return [self.problem, show_bytes(self.needs.least_bytes), *map(" / ".join, pairs)]

    def launches(self) -> Iterator[list[str]]:
        for side, traffic in (("ours", self.ours), ("Inductor", self.theirs)):
            for launch in traffic.launches:
                name = f"`{launch.name}` ({launch.config if launch.is_triton else 'library'})"
                extremes = show_bytes(launch.bytes.distinct), show_bytes(launch.bytes.requested)
                moved = _show_tensors(launch.reads), _show_tensors(launch.writes)
                yield [self.problem, side, name, *moved, *extremes, "; ".join(launch.assumptions)]


def _show_width(width: int | None) -> str:
    return {None: "-", TMA: "TMA"}.get(width, str(width))


def _show_tensors(tensors: dict[str, Bytes]) -> str:
    def shown(name: str, count: Bytes) -> str:
        times = round(count.moved / max(count.distinct, 1), 2)
        return f"{name} {show_bytes(count.moved)}" + (f" ({times:g} times)" if times > 1 else "")

    return ", ".join(shown(*item) for item in tensors.items())


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (headings, ["---"] * len(headings), *rows))


def report(rows: Sequence[Row], losses: Sequence[str]) -> str:
    headings = "problem, least, moved, if cached, launches, bytes a load, tensor cores, bytes spilled"
    verdict = "".join(f"- {loss}\n" for loss in losses) or "None of ours loses.\n"
    return f"{LEGEND}\n\n{table(headings.split(', '), [row.cells() for row in rows])}\n{verdict}"


def details(rows: Sequence[Row]) -> str:
    headings = "problem, whose, launch, reads, writes, if cached, with no cache at all, assumed"
    return table(headings.split(", "), [cells for row in rows for cells in row.launches()])


def score(runner: Runner, files: Sequence[Path]) -> tuple[list[Row], list[str]]:
    """Returns the rows, and a sentence for each loss. A problem that cannot be counted is a loss."""
    rows, losses = [], []
    cache, context = Path(runner.sandbox.settings.cache, "scorecard"), multiprocessing.get_context("spawn")
    # Each side patches torch and Triton for good, and so has a process of its own.
    with (
        ProcessPoolExecutor(1, context, ours.pretend, (cache,)) as for_ours,
        ProcessPoolExecutor(1, context, inductor.pretend, (cache,)) as for_theirs,
    ):
        for file in files:
            name = f"{file.parent.name}/{file.stem}"
            print(f"counting {name}", flush=True)
            try:
                found, source = ours.delivered(runner, file, ours.TARGET)
                problem = found.prepared.problem
                counting = for_ours.submit(ours.count, problem, source)
                theirs = inductor.cached(problem, cache, lambda p: for_theirs.submit(inductor.count, p).result())
                traffic, needs = counting.result()
            except Exception as error:  # noqa: BLE001  It comes from another process, and the other rows still count.
                if not isinstance(error, FusewrightError):
                    traceback.print_exc()
                losses.append(f"{name} was not counted: {error}")
                continue
            rows.append(Row(name, needs, traffic, theirs))
            losses += [f"{name} {loss}." for loss in rows[-1].losses()]
    return rows, losses
