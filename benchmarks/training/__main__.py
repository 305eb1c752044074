"""Times whole training steps in turn, and with --curves compares the losses of longer runs."""

import argparse
import contextlib
import json
import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from agent_runtime.units import show_bytes, show_time
from benchmarks.suite import table
from benchmarks.training.cases import CASES, UNSEEN
from benchmarks.training.trainer import EAGER, INDUCTOR, NUDGED, OURS, Trainer
from benchmarks.whole_models.workers import started

ROUNDS = 7


def timed(case: str, folder: Path) -> list[str]:
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        workers = {name: stack.enter_context(started(case, name, folder, Trainer)) for name in (INDUCTOR, OURS, EAGER)}
        list(pool.map(lambda worker: worker.ask("prepare"), workers.values()))
        rounds = [{name: min(worker.ask("burst", 0)) for name, worker in workers.items()} for _ in range(ROUNDS)]
        memory = {name: worker.ask("memory") for name, worker in workers.items()}
    (folder / f"{case}.json").write_text(json.dumps({"rounds_ms": rounds, "memory_bytes": memory}, indent=2))
    times = {name: statistics.median(each[name] for each in rounds) for name in workers}
    speedup = min(times[EAGER], times[INDUCTOR]) / times[OURS]
    peaks = (" + ".join(map(show_bytes, memory[name])) for name in (EAGER, INDUCTOR, OURS))
    return [case, *(show_time(times[name]) for name in (EAGER, INDUCTOR, OURS)), f"{speedup:.2f}x", *peaks]


def compared(case: str, folder: Path, steps: int, rows: int) -> list[str]:
    """The two nudged runs move each weight in opposite directions."""
    curves = {}
    for name in (EAGER, OURS, f"{NUDGED} 1", f"{NUDGED} 2"):
        with started(case, name, folder, Trainer) as worker:
            curves[name] = worker.ask("losses", steps, rows)
    (folder / f"{case}-losses.json").write_text(json.dumps(curves))
    own = curves.pop(EAGER)
    gaps = ([abs(a - b) for a, b in zip(curve, own, strict=True)] for curve in curves.values())
    return [case, f"{own[0]:.3g} to {own[-1]:.3g}", *(f"{max(g):.1e}, {statistics.median(g):.1e}" for g in gaps)]


def report(args: argparse.Namespace) -> Iterator[str]:
    yield f"float32, {torch.get_num_threads()} threads, torch {torch.__version__}\n"
    if args.curves:
        yield f"The largest and the median distance from eager's loss, over {args.steps} steps:\n"
        rows = [compared(case, args.out, args.steps, args.rows) for case in args.cases]
        yield from table(["case", "eager's loss", OURS, "eager, nudged one way", "and the other"], rows)
        return
    yield "Memory is what the process holds between steps, besides mapped files, plus what a step adds at its peak.\n"
    headings = ["case", EAGER, INDUCTOR, OURS, "speed-up", *(f"memory, {name}" for name in (EAGER, INDUCTOR, OURS))]
    yield from table(headings, [timed(case, args.out) for case in args.cases])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE", help=", ".join(CASES | UNSEEN))
    parser.add_argument("--out", type=Path, default=Path("out/steps"))
    parser.add_argument("--curves", action="store_true", help="compare losses, with dropout off, and time nothing")
    parser.add_argument("--steps", type=int, default=100, help="for --curves")
    parser.add_argument("--rows", type=int, default=0, help="for --curves, cut each batch to this many examples")
    args = parser.parse_args()
    if unknown := [case for case in args.cases if case not in CASES | UNSEEN]:
        parser.error(f"there is no case {unknown[0]}")
    args.out.mkdir(parents=True, exist_ok=True)
    print(*report(args), sep="\n")


if __name__ == "__main__":
    main()
