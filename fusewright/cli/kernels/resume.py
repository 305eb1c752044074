"""Continue an interrupted run from its last finished step."""

import argparse
from pathlib import Path

from agent_runtime.errors import InputError
from agent_runtime.telemetry.local import airgapped
from fusewright.cli.kernels.running import finish
from fusewright.cli.options import path
from fusewright.terminal import Terminal
from orchestrator.settings import runs_folder
from orchestrator.storage.run_folder import find_run
from orchestrator.workflow.drivers.files import check_destination


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("which", nargs="?", metavar="RUN", help="its id, folder or output folder (default: the newest interrupted)")
    add("--out", type=path, metavar="DIR", help="write here instead of the run's own output folder")


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    folder = find_run(runs_folder(), args.which)
    if folder.run.problem.live:
        raise InputError(f"run {folder.run.id} was for a live module, which is gone; call fusewright.optimize again")
    out = args.out or Path(folder.run.out or folder.path)
    check_destination(out)
    with airgapped(folder.run.airgap):
        return finish(folder, out, terminal)
