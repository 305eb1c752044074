"""Turn a problem file, or a description in words, into a verified kernel.py and its receipt.json."""

import argparse
from pathlib import Path

from agent_runtime.errors import InputError
from fusewright.cli.kernels.describing import optimize_described
from fusewright.cli.kernels.running import finish, new_run
from fusewright.cli.llm_options import add_llm_options
from fusewright.cli.options import PROBLEM_HELP, add_from_option, add_problem_options, path
from fusewright.terminal import Terminal
from gpu_runner.problem.imports.naming import short_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("problem", nargs="?", type=path, metavar="PROBLEM.py", help=PROBLEM_HELP)
    add(
        "--describe",
        metavar="TEXT",
        help="have the planner write the problem file from these words, for you to confirm",
    )
    add("--yes", action="store_true", help="with --describe, go on without asking")
    add("--out", type=path, metavar="DIR", help="where to write (default: out/PROBLEM)")
    add_from_option(parser)
    add_problem_options(parser)
    add_llm_options(parser)


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    if (args.problem is None) == (args.describe is None):
        raise InputError("give either PROBLEM.py or --describe TEXT (see `fusewright optimize --help`)")
    if args.problem is None:
        return optimize_described(args, terminal)
    out = args.out or Path("out", short_name(args.problem))
    return finish(new_run(args.problem, out, args), out, terminal)
