"""Runs the next slice of what needs a GPU: a smoke test, the problems at real sizes, the tests, the fused suite.

It exits with 0 if all of that has passed, with 1 if something has failed, and with 3 if it needs another slice.
"""

import argparse
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu import wheels

SLICE_S, SHORTEST_SLICE_S = 450, 60


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, help="keeps the results from one slice to the next (default: out/gpu, or out/rehearsal)")
    add("--copy-to", type=Path, metavar="DIR", help="gets a copy of that folder inside it, after every step")
    add("--wheels", type=Path, default=wheels.WHEELS, metavar="DIR", help="what `make gpu-wheels` gathered")
    add("--seconds", type=float, default=SLICE_S, help=f"the length of a slice (default: {SLICE_S})")
    add("--only", nargs="+", default=[], metavar="WORD", help="run only the steps with one of these in their name")
    add("--again", action="store_true", help="repeat steps that have a result")
    add("--rehearse", action="store_true", help="with no GPU, emulate the kernels instead")
    args = parser.parse_args()
    if not args.seconds >= SHORTEST_SLICE_S:
        parser.error(f"--seconds must be at least {SHORTEST_SLICE_S}")
    return args


def main() -> int:
    started, args = time.monotonic(), parse()
    out = (args.out or wheels.ROOT / "out" / ("rehearsal" if args.rehearse else "gpu")).absolute()
    copy = args.copy_to and args.copy_to.absolute() / out.name
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # So that the steps are ended too.
    with tempfile.TemporaryDirectory(prefix="fusewright-wheels-") as site:
        try:
            wheels.unpack(args.wheels, Path(site))
        except ValueError as error:
            print(f"error: {error}", file=sys.stderr)
            return 2
        sys.path.insert(0, site)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [site, str(wheels.ROOT), os.environ.get("PYTHONPATH")]))
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Every step starts several Pythons.
        os.chdir(wheels.ROOT)
        try:
            from agent_runtime.errors import FusewrightError
            from benchmarks.gpu.driver import run
            from benchmarks.gpu.results import Folder
        except ModuleNotFoundError as error:
            advice = f"run `make gpu-wheels` on a machine with a network, and bring {args.wheels}"
            print(f"error: {error.name} is not installed; {advice}", file=sys.stderr)
            return 2
        try:
            left_s = args.seconds - (time.monotonic() - started)
            return run(Folder(out, copy), left_s, args.only, args.again, args.rehearse)
        except FusewrightError as error:
            print(f"error: {error}", file=sys.stderr)
            return error.exit_code


if __name__ == "__main__":
    sys.exit(main())
