"""Continue an interrupted run from its last finished step."""

import argparse
from pathlib import Path

from agent_runtime.errors import InputError
from fusewright.commands.options import path
from fusewright.commands.running import finish
from fusewright.terminal import Terminal
from orchestrator.files import check_destination
from orchestrator.run_folder import find_run
from orchestrator.settings import runs_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "which", nargs="?", metavar="RUN", help="its id, folder or output folder (default: the newest interrupted)"
    )
    parser.add_argument("--out", type=path, metavar="DIR", help="write here instead of the run's own output folder")


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    folder = find_run(runs_folder(), args.which)
    if folder.run.problem.live:
        raise InputError(f"run {folder.run.id} was for a live module, which is gone; call fusewright.optimize again")
    out = args.out or Path(folder.run.out or folder.path)
    check_destination(out)
    return finish(folder, out, terminal)
