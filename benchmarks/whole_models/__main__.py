"""Races the cases, and prints the tables. Each case's figures are also kept in a file of their own."""

import argparse
import statistics
from collections.abc import Iterator
from pathlib import Path

import torch

from agent_runtime.units import show_bytes, show_time
from benchmarks.suite import table
from benchmarks.whole_models import llama_cpp
from benchmarks.whole_models.cases import FORWARD, GENERATION, NEW_TOKENS, SMOLLM, UNSEEN
from benchmarks.whole_models.compiling import compile_times
from benchmarks.whole_models.engines import DEFAULT, EAGER, FROZEN, INDUCTOR, OPENVINO, ORT
from benchmarks.whole_models.racing import Result, race

OURS, COMPILING = (FROZEN, DEFAULT), "compiling"


def peers_of(case: str) -> tuple[str, ...]:
    return (EAGER, INDUCTOR) if case in GENERATION else (EAGER, INDUCTOR, ORT, OPENVINO)


def speed_table(results: dict[str, Result]) -> Iterator[str]:
    peers, rows, speedups = peers_of(next(iter(results))), [], {name: list[float]() for name in OURS}
    for case, result in results.items():
        times, best = result.times_ms, min(result.times_ms[peer] for peer in peers)
        for name in OURS:
            speedups[name].append(best / times[name])
        ours = [f"{show_time(times[name])}, {best / times[name]:.2f}x" for name in OURS]
        shares = " and ".join(f"{result.roofline_ms / times[name]:.0%}" for name in OURS)
        rows.append([case, *(show_time(times[peer]) for peer in peers), *ours, shares])
    yield from table(["case", *peers, *OURS, "share of the roofline"], rows)
    yield ""
    for name, each in speedups.items():
        means = f"geometric mean {statistics.geometric_mean(each):.2f}x, median {statistics.median(each):.2f}x"
        yield f"Over the fastest peer, {name}: {means}, least {min(each):.2f}x."
    yield ""


def memory_table(results: dict[str, Result]) -> Iterator[str]:
    engines = (EAGER, INDUCTOR, *OURS)
    rows = [
        [case, *(f"{show_bytes(r.held_bytes[name])} + {show_bytes(r.peak_bytes[name])}" for name in engines)]
        for case, r in results.items()
    ]
    yield "Memory: what the process holds between calls, besides mapped files, plus what a call adds at its peak.\n"
    yield from table(["case", *engines], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*FORWARD, *GENERATION, COMPILING]
    parser.add_argument("cases", nargs="*", default=names, metavar="CASE", help=", ".join([*names, *UNSEEN]))
    parser.add_argument("--out", type=Path, default=Path("out/models"))
    parser.add_argument("--layers", type=int, nargs="+", default=[6, 12, 24, 48], help=f"the depths for {COMPILING}")
    parser.add_argument("--resume", action="store_true", help="keep the figures of the cases that have run")
    args = parser.parse_args()
    if unknown := [case for case in args.cases if case not in (*names, *UNSEEN)]:
        parser.error(f"there is no case {unknown[0]}")
    args.out.mkdir(parents=True, exist_ok=True)
    results = {}
    for case in (case for case in args.cases if case != COMPILING):
        if not (args.resume and (args.out / f"{case}.json").exists()):
            result = race(case, (*peers_of(case), *OURS), args.out)
            (args.out / f"{case}.json").write_text(result.model_dump_json(indent=2))
        results[case] = Result.model_validate_json((args.out / f"{case}.json").read_text())
        print(f"{case}: {', '.join(f'{k} {show_time(t)}' for k, t in results[case].times_ms.items())}", flush=True)
    print(f"\nfloat32, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    for group in (FORWARD, UNSEEN, GENERATION):
        if own := {case: result for case, result in results.items() if case in group}:
            print(*speed_table(own), sep="\n")
    if smollm := results.get("smollm2-generate"):
        theirs = {f"llama.cpp in {k}": t for k, t in llama_cpp.ms_per_token(SMOLLM, NEW_TOKENS, args.out).items()}
        times = {name: time_ms / NEW_TOKENS for name, time_ms in smollm.times_ms.items()} | theirs
        print(f"SmolLM2, a token: {', '.join(f'{name} {show_time(t)}' for name, t in times.items())}.\n")
    if results:
        print(*memory_table(results), "", sep="\n")
    for line in compile_times(args.layers, args.out) if COMPILING in args.cases else ():
        print(line, flush=True)


if __name__ == "__main__":
    main()
