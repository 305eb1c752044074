"""Turn a problem file into a verified kernel.py and its receipt.json."""

import argparse
from pathlib import Path

from fusewright.commands.options import add_airgap, add_problem_options, path
from fusewright.commands.running import finish, new_run
from fusewright.terminal import Terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("problem", type=path, metavar="PROBLEM.py", help="a file with Model and get_inputs()")
    parser.add_argument("--out", type=path, metavar="DIR", help="where to write (default: out/PROBLEM)")
    add_airgap(parser)
    add_problem_options(parser)


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    out = args.out or Path("out", args.problem.stem)
    return finish(new_run(args.problem, out, args), out, terminal)
