"""Prints the scorecard, and exits with 1 if any of our kernels loses. It can check their values instead."""

import argparse
import sys
from pathlib import Path

from benchmarks.emulated import scorecard, values
from gpu_runner.service.runner import Runner

PROBLEMS = Path(__file__).parent.parent / "problems"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="problems, such as rmsnorm, gpu/cross_entropy or FILE.py; or a suite")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--values", action="store_true", help="check values, and registers on three targets")
    instead.add_argument("--registers", action="store_true", help="check only the registers")
    parser.add_argument("--out", type=Path, default=Path("out/emulated"), help="gets scorecard.md or values.md")
    args = parser.parse_args()
    checks = args.values or args.registers
    files = []
    for name in args.only or (("fused", "contraction") if checks else ("gpu", "fused")):
        known = sorted(PROBLEMS.glob("*/*.py"))
        found = [file for file in known if name in (file.parent.name, file.stem, f"{file.parent.name}/{file.stem}")]
        if not (found or Path(name).is_file()):
            parser.error(f"{name} is neither a file, nor a problem or a suite in {PROBLEMS}")
        files += found or [Path(name).absolute()]
    args.out.mkdir(parents=True, exist_ok=True)
    with Runner() as runner:
        if checks:
            report, is_sound = values.check(runner, files, args.values)
            (args.out / "values.md").write_text(report)
            return 0 if is_sound else 1
        rows, losses = scorecard.score(runner, files)
    report, path = scorecard.report(rows, losses), args.out / "scorecard.md"
    path.write_text(f"{report}\n{scorecard.details(rows)}")
    print(f"\n{report}\n{path} also has each launch.")
    return 1 if losses else 0


if __name__ == "__main__":
    sys.exit(main())
