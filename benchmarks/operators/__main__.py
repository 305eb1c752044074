"""Runs the sweep, prints each disagreement and the counts, and exits with 1 if there is any disagreement."""

import argparse
import gc
import re
import sys
from pathlib import Path
from typing import Any

import torch

from benchmarks.operators.backward import summary, sweep_backward
from benchmarks.operators.samples import operators
from benchmarks.operators.selection import chosen_samples, samples_with_gradients
from benchmarks.operators.sweep import Report, sweep


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operators", description=__doc__)
    parser.add_argument("--only", default=".*", help="a regular expression for the operators' whole names")
    parser.add_argument("--most", type=int, help="samples of each operator in float32; by default all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backward", action="store_true", help="compare gradients too, in float32")
    parser.add_argument("--record", type=Path, help="with --backward: a file of outcomes, from which a run resumes")
    options = parser.parse_args()
    if options.record and not options.backward:
        parser.error("--record needs --backward")
    torch.set_num_threads(1)
    chosen = [op for op in operators() if re.fullmatch(options.only, op.full_name)]
    if options.backward:
        return _backward(chosen, options)
    samples = list(chosen_samples(chosen, options.most, options.seed))
    found = {sample.operator for sample in samples}
    print(f"{len(samples)} samples, from the {len(found)} of {len(chosen)} operators that may lower", flush=True)
    gc.freeze()  # Collections would otherwise walk all of op_db, again and again.
    shown = 0

    def show(report: Report) -> None:
        nonlocal shown
        for failure in report.failures[shown:]:
            print(failure, flush=True)
        shown = len(report.failures)

    report = sweep(samples, options.seed, show)
    gc.unfreeze()
    print(report)
    return int(bool(report.failures))


def _backward(chosen: list[Any], options: argparse.Namespace) -> int:
    gc.freeze()
    outcomes = []
    samples = samples_with_gradients(chosen, options.most, options.seed)
    for outcome in sweep_backward(samples, options.seed, options.record):
        outcomes.append(outcome)
        for failure in outcome.failures:
            print(failure, flush=True)
    gc.unfreeze()
    print(summary(outcomes))
    return int(any(outcome.failures for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
