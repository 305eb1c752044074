"""How often analysis is right about programs with planted faults, and what a very large trace costs it."""

import argparse
import gzip
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import fusewright
from agent_runtime.units import show_bytes

VARIANTS = ("plain", "planted")
COLUMNS = ("Bottleneck named", "Regression found", "In the planted operator", "Identical runs neutral")


def record(folder: Path, *flags: str) -> None:
    """In a process of its own, as two runs of a program differ by more than two recordings within one."""
    command = [sys.executable, "-m", "benchmarks.planted", str(folder), *flags]
    if (done := subprocess.run(command, capture_output=True, text=True, check=False)).returncode:
        sys.exit(done.stderr)


def score(folders: list[Path]) -> None:
    """Each run is compared with the next. Every miss is printed."""
    from benchmarks.planted import PROGRAMS  # Late, since a child's peak memory starts from its parent's.

    tally = defaultdict[tuple[str, str], list[bool]](list)
    for name, program in PROGRAMS.items():
        runs = [[fusewright.read_profile(f / f"{name}.{variant}.json.gz") for variant in VARIANTS] for f in folders]
        outcomes: list[tuple[str, bool, str]] = []
        for digest in itertools.chain(*runs):
            found = fusewright.analysts.analysis(digest)
            outcomes.append((COLUMNS[0], found.bottleneck == program.bottleneck, found.summary))
        for earlier, later in itertools.pairwise(runs):
            slower = fusewright.compare(earlier[0], later[1])
            is_placed = any((row.name, row.verdict) == (program.planted, "regressed") for row in slower.kernels)
            outcomes.append((COLUMNS[1], slower.verdict == "regressed", slower.summary))
            outcomes.append((COLUMNS[2], is_placed, slower.summary))
            same = map(fusewright.compare, earlier, later)
            outcomes += [(COLUMNS[3], one.verdict == "neutral", one.summary) for one in same]
        for column, is_right, summary in outcomes:
            tally[program.bottleneck, column].append(is_right)
            tally["all", column].append(is_right)
            if not is_right:
                print(f"{name}, not {column.lower()}: {summary}", file=sys.stderr)
    print(f"| Programs | {' | '.join(COLUMNS)} |\n{'|---' * (1 + len(COLUMNS))}|")
    for kind in (*dict.fromkeys(program.bottleneck for program in PROGRAMS.values()), "all"):
        print(f"| {kind} | {' | '.join(f'{sum(tally[kind, c])} of {len(tally[kind, c])}' for c in COLUMNS)} |")


def repeat(trace: Path, long: Path, least_bytes: int) -> tuple[int, int]:
    """Writes a trace's events again and again, each time later. Returns the copies and the events in all."""
    data = trace.read_bytes()
    header = json.loads(gzip.decompress(data) if trace.suffix == ".gz" else data)
    events: list[dict[str, Any]] = [event for event in header.pop("traceEvents") if event["ph"] == "X"]
    span_us = max(event["ts"] + event["dur"] for event in events) - min(event["ts"] for event in events) + 10
    ids = 1 + max(event.get("args", {}).get("correlation", 0) for event in events)
    with long.open("w") as file:
        file.write(json.dumps(header | {"traceEvents": []}).removesuffix("]}"))
        copies = 0
        while file.tell() < least_bytes:
            for k, event in enumerate(events):
                moved = event | {"ts": round(event["ts"] + copies * span_us, 3)}
                if "correlation" in (args := event.get("args", {})):
                    moved["args"] = args | {"correlation": args["correlation"] + copies * ids}
                file.write(f",\n{json.dumps(moved)}" if copies or k else json.dumps(moved))
            copies += 1
        file.write("]}\n")
    return copies, copies * len(events)


def read_large(trace: Path, folder: Path, least_bytes: int) -> None:
    copies, events = repeat(trace, long := folder / "long.json", least_bytes)
    command = [sys.executable, "-m", "fusewright", "analyze", str(long), "--save-digest", str(folder / "digest.json")]
    started = time.monotonic()
    child = os.posix_spawn(sys.executable, command, os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, 2, 1)])
    _, status, usage = os.wait4(child, 0)
    wall_s = time.monotonic() - started
    if status:
        sys.exit("the command failed")
    one, whole = (sum(k.calls for k in fusewright.read_profile(f).kernels) for f in (trace, folder / "digest.json"))
    print(
        f"{show_bytes(long.stat().st_size)} and {events:,} events in {wall_s:.0f} s, with at most "
        f"{show_bytes(1024 * usage.ru_maxrss)} resident; {whole:,} of {one * copies:,} calls counted"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("planted", "large"))
    parser.add_argument("--runs", type=int, default=11, help="of every program")
    parser.add_argument("--no-shapes", action="store_true", help="record without operands' shapes")
    parser.add_argument("--keep", type=Path, help="a folder for the runs; those already in it are used again")
    parser.add_argument("--trace", type=Path, help="the one to repeat, in place of a small network's")
    parser.add_argument("--gigabytes", type=float, default=1)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if args.what == "large":
            if not args.trace:
                record(scratch, "--only", "small_network")
            read_large(args.trace or scratch / "small_network.plain.json.gz", scratch, round(args.gigabytes * 1e9))
            return
        folders = [(args.keep or scratch) / f"{'no-' * args.no_shapes}shapes-{k}" for k in range(args.runs)]
        for folder in folders:
            if not folder.exists():
                record(partial := folder.with_suffix(".partial"), *["--no-shapes"] * args.no_shapes)
                partial.rename(folder)
        score(folders)


if __name__ == "__main__":
    main()
