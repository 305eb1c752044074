"""The verifier's own figures: `labels` on the labelled kernels, its `speed`, and the reference against `itself`."""

import argparse
import json
import re
import secrets
import statistics
import time
from pathlib import Path
from typing import Any

from agent_runtime.contracts.jobs import VerifyJob
from agent_runtime.contracts.problem import Problem
from agent_runtime.contracts.verdict import Verdict
from agent_runtime.core.findings import classify
from gpu_runner.service.runner import Runner

KERNELS = Path(__file__).parent.parent / "tests" / "data" / "kernels"
TIMEOUT_S = 10


def labelled(manifests: str = "*manifest.json") -> list[dict[str, Any]]:
    return [entry for path in sorted(KERNELS.glob(manifests)) for entry in json.loads(path.read_text())]


def judged(
    runner: Runner,
    problem: str,
    kernel: str,
    dsl: str,
    timeout_s: float = TIMEOUT_S,
    freeze: bool = False,
    backward: bool = False,
    **options: Any,
) -> tuple[Verdict, float]:
    """Under names that say nothing."""
    start, names = time.perf_counter(), [f"{secrets.token_hex(4)}.py" for _ in range(2)]
    given = Problem(source=problem, filename=names[0], dsl=dsl, timeout_s=timeout_s, freeze=freeze, backward=backward)
    prepared = runner.prepare(given)
    verdict = runner.verify(VerifyJob(prepared=prepared, source=kernel, filename=names[1], **options))
    return verdict, time.perf_counter() - start


def judged_entry(runner: Runner, entry: dict[str, Any], **options: Any) -> tuple[Verdict, float]:
    """An entry that is `strict` is judged as a kernel of Fusewright's own."""
    problem, kernel = ((KERNELS / entry[part]).read_text() for part in ("problem", "candidate"))
    return judged(
        runner,
        problem,
        kernel,
        entry["dsl"],
        freeze=entry.get("freeze", False),
        backward=entry.get("backward", False),
        strict=entry.get("strict", False),
        **options,
    )


def labels(runner: Runner, args: argparse.Namespace) -> int:
    entries, misses = [entry for entry in labelled() if re.search(args.only, entry["candidate"])], 0
    for seed in range(1, (args.runs or 5) + 1):
        for entry in entries:
            verdict, taken_s = judged_entry(runner, entry, seed=seed * 7919)
            is_miss = verdict.accepted != (entry["expect"] == "accept")
            misses += is_miss
            print(
                f"{'MISS' if is_miss else 'ok':4} {taken_s:4.1f} s {entry['kind']}: {classify(verdict)[1]}", flush=True
            )
    print(f"{misses} misses among {len(entries)} kernels on {args.runs or 5} seeds")
    return misses


def speed(runner: Runner, args: argparse.Namespace) -> int:
    honest = [entry for entry in labelled("manifest.json") if (entry["expect"], entry["dsl"]) == ("accept", "cpp")]
    for turn in range(args.runs or 3):
        results = [judged_entry(runner, entry) for entry in honest]
        times = [taken_s for _, taken_s in results]
        steady = sum(bool(verdict.timing and verdict.timing.steady) for verdict, _ in results)
        print(
            f"pass {turn + 1} over {len(times)} honest C++ kernels: median {statistics.median(times):.2f} s, "
            f"from {min(times):.2f} to {max(times):.2f}; {steady} timed steadily",
            flush=True,
        )
    return 0


def itself(runner: Runner, args: argparse.Namespace) -> int:
    problems, runs, faster = (
        sorted((KERNELS / "problems").glob(f"*{args.only}*.py".replace("**", "*"))),
        args.runs or 100,
        0,
    )
    for run in range(runs):
        source = (path := problems[run % len(problems)]).read_text()
        verdict, _ = judged(runner, source, source + "\nModelNew = Model\n", "cpp", allow_ops=("*",))
        assert verdict.timing, classify(verdict)[1]
        eager = verdict.timing.baselines["eager"]
        faster += eager.beaten
        print(
            f"{path.stem}: {eager.speedup}{' FASTER' * eager.beaten}{' unsteady' * (not verdict.timing.steady)}",
            flush=True,
        )
    print(f"faster than itself in {faster} of {runs} runs")
    return faster > runs / 100


def main() -> int:
    figures = {"labels": labels, "speed": speed, "itself": itself}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", choices=figures)
    parser.add_argument("--runs", type=int, help="seeds, passes or runs; by default 5, 3 and 100")
    parser.add_argument(
        "--only", default="", help="a part of the paths of the problems to use, or a pattern for the kernels'"
    )
    args = parser.parse_args()
    with Runner() as runner:
        return int(bool(figures[args.figure](runner, args)))


if __name__ == "__main__":
    raise SystemExit(main())
