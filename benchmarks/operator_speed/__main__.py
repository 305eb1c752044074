"""Times each lowered operator, like for like: our generated code against eager's operator, and torch.compile with our
back end against torch.compile with Inductor. The smaller of the two gains is the case's.

Results are added to one file as they come, and a later run goes on from there. The exit code is 1 if a case loses.
"""

import argparse
import itertools
import os
import random
import re
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.operator_speed.cases import CASES
from benchmarks.operator_speed.inputs import LAYOUTS, SIZES
from benchmarks.operator_speed.race import Result, keep_freed_memory, race

LEAST_SPEEDUP = 0.95


def chosen(only: str, seed: int, is_full: bool) -> list[tuple[str, str, str]]:
    """Returns the cases with their layouts and sizes. An operator's draw does not depend on the other operators."""
    every, keys = list(itertools.product(LAYOUTS, SIZES)), []
    for name in CASES:
        if re.fullmatch(only, name):
            drawn = every if is_full else [random.Random(f"{name} {seed}").choice(every)]
            keys += [(name, layout, size) for layout, size in drawn]
    return keys


def stored(path: Path) -> dict[tuple[str, str, str], Result]:
    """Reads the results so far. A case's latest one counts, and a line that an interruption cut off does not."""
    lines = path.read_text().splitlines() if path.exists() else []
    results = (Result.model_validate_json(line) for line in lines if line.endswith('"}'))
    return {result.key: result for result in results}


def row(result: Result) -> str:
    subject = f"{result.case:37} {result.layout:10} {'x'.join(map(str, result.shape)):18}"
    if result.failure:
        return f"{subject} failed: {result.failure}"
    times = "  ".join(f"{side} {us:6.0f} us" for side, us in result.median_us.items())
    left = f"  (left to PyTorch: {', '.join(result.left_to_pytorch)})" if result.left_to_pytorch else ""
    return f"{subject} {result.speedup:6.2f}x  {times}{left}"


def _spread(speedups: Sequence[float]) -> str:
    mean, median = statistics.geometric_mean(speedups), statistics.median(speedups)
    below = sum(speedup < LEAST_SPEEDUP for speedup in speedups)
    return (
        f"geometric mean {mean:.2f}x, median {median:.2f}x, least {min(speedups):.2f}x, {below} below {LEAST_SPEEDUP}x"
    )


def summary(results: Sequence[Result]) -> str:
    losers = sorted((r for r in results if r.speedup < LEAST_SPEEDUP), key=lambda r: r.speedup)
    lines = [f"{len(losers)} of {len(results)} cases failed or are below {LEAST_SPEEDUP}x.", *map(row, losers)]
    if timed := [result for result in results if not result.failure]:
        peer = "the faster of eager and Inductor" if all("inductor" in r.median_us for r in timed) else "eager"
        lines.append(f"Against {peer}, like for like: {_spread([r.speedup for r in timed])}.")
        lines.append(
            f"With Dynamo's time counted against eager too: {_spread([r.speedup_with_dynamo for r in timed])}."
        )
    return "\n".join(lines)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operator_speed", description=__doc__)
    parser.add_argument("--only", default=".*", help="a regular expression for the cases' whole names")
    parser.add_argument("--seed", type=int, default=0, help="chooses each operator's layout and size")
    parser.add_argument("--full", action="store_true", help="every layout at every size: 12 times as many cases")
    parser.add_argument("--eager-only", action="store_true", help="leave Inductor out, which saves its compile time")
    parser.add_argument("--again", choices=("all", "losers"), help="time cases that already have a result")
    parser.add_argument("--seconds", type=float, default=0.15, help="the time for which each case is raced")
    parser.add_argument("--out", type=Path, default=Path("out/operators.jsonl"))
    options = parser.parse_args(arguments)
    if not (keys := chosen(options.only, options.seed, options.full)):
        parser.error(f"no case's name matches {options.only}")
    # Inductor's pool of workers takes longer to start than one small kernel does to build.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    keep_freed_memory()
    results = stored(options.out)

    def is_done(result: Result | None) -> bool:
        if not result or options.again == "all" or not (options.eager_only or "inductor" in result.median_us):
            return False
        return not options.again or result.speedup >= LEAST_SPEEDUP

    options.out.parent.mkdir(parents=True, exist_ok=True)
    for key in keys:
        if not is_done(results.get(key)):
            results[key] = race(*key, not options.eager_only, options.seconds)
            with options.out.open("a") as file:
                file.write(f"\n{results[key].model_dump_json()}")
            print(row(results[key]), flush=True)
    print(f"\n{summary([results[key] for key in keys])}")
    return int(any(results[key].speedup < LEAST_SPEEDUP for key in keys))


if __name__ == "__main__":
    sys.exit(main())
