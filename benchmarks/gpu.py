"""Everything that needs a GPU: its tests, then the suite at a GPU's sizes. Both are spread over the cores."""

import argparse
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

BATCH_FACTOR = 8
PYTEST = (sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "gpu")


def run_tests(jobs: int) -> bool:
    listed = subprocess.run([*PYTEST, "--collect-only"], capture_output=True, text=True)
    tests = [line for line in listed.stdout.splitlines() if "::" in line]
    if listed.returncode:
        print(listed.stdout, listed.stderr)
        return False

    def share(k: int) -> bool:
        done = subprocess.run([*PYTEST, "--tb=short", *tests[k::jobs]], capture_output=True, text=True)
        print(done.stdout if done.returncode else done.stdout.strip().rpartition("\n")[2], flush=True)
        return not done.returncode

    with ThreadPoolExecutor(jobs) as pool:
        return all(list(pool.map(share, range(min(jobs, len(tests))))))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/gpu"), help="gets results.md and the kernels")
    out, cores, start = parser.parse_args().out, len(os.sched_getaffinity(0)), time.monotonic()
    passed = run_tests(max(min(cores // 2, 8), 1))
    suite = ["--dsl", "triton", "--batch-factor", str(BATCH_FACTOR), "--jobs", str(max(min(cores // 4, 4), 1))]
    failed = subprocess.run([sys.executable, "-m", "benchmarks.suite", *suite, "--out", str(out)]).returncode
    print(f"The tests {'passed' if passed else 'FAILED'}, and it all took {time.monotonic() - start:.0f} s.")
    return 0 if passed and not failed else 1


if __name__ == "__main__":
    sys.exit(main())
