"""Starting and carrying on a run, for the commands that do."""

import argparse
from pathlib import Path

from agent_runtime.contracts.receipt import Receipt
from agent_runtime.errors import InputError
from agent_runtime.tools import Jobs, runner_tools
from fusewright.commands.options import read_problem
from fusewright.local import start_runner
from fusewright.tables import show_receipt
from fusewright.terminal import Terminal
from orchestrator.files import KERNEL, RECEIPT, check_destination
from orchestrator.in_process import drive
from orchestrator.record import Run
from orchestrator.run_folder import RunFolder
from orchestrator.settings import runs_folder


def new_run(file: Path, out: Path, args: argparse.Namespace) -> RunFolder:
    problem = read_problem(file, args)
    check_destination(out)
    if any((out / name).exists() and (out / name).samefile(file) for name in (KERNEL, RECEIPT)):
        raise InputError(f"the output would overwrite {file}; choose another --out")
    return RunFolder.create(runs_folder(), Run(problem=problem, out=str(out.resolve())))


def carry_on(folder: RunFolder, runner: Jobs, out: Path, terminal: Terminal) -> Receipt:
    return drive(folder, runner_tools(runner), out, terminal.observe).receipt


def finish(folder: RunFolder, out: Path, terminal: Terminal) -> int:
    """Take one run to its end and show the receipt."""
    terminal.log("run", folder.run.id)
    try:
        with start_runner(terminal.progress) as runner:
            receipt = carry_on(folder, runner, out, terminal)
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(f"continue with `fusewright resume {folder.run.id}`")
        raise
    terminal.result(receipt.model_dump(mode="json"), *show_receipt(receipt, out))
    return 0
