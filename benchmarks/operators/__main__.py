"""Runs the sweep, prints each disagreement and the counts, and exits with 1 if there is any disagreement."""

import argparse
import gc
import re
import sys

import torch

from benchmarks.operators.samples import operators
from benchmarks.operators.selection import chosen_samples
from benchmarks.operators.sweep import Report, sweep


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operators", description=__doc__)
    parser.add_argument("--only", default=".*", help="a regular expression for the operators' whole names")
    parser.add_argument("--most", type=int, help="samples of each operator in float32; by default all")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    chosen = [op for op in operators() if re.fullmatch(options.only, op.full_name)]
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


if __name__ == "__main__":
    sys.exit(main())
