"""Optimize every problem in a folder. Failures count in the totals."""

import argparse
import time
from pathlib import Path

from agent_runtime.errors import FusewrightError, InputError
from agent_runtime.llm.readiness import ready_models
from fusewright.commands.model_options import add_model_options, model_flags
from fusewright.commands.options import add_problem_options, display_name, path
from fusewright.commands.running import carry_on, new_run
from fusewright.local import start_runner
from fusewright.suite import HEADINGS, Entry, Suite
from fusewright.tables import hardware, table
from fusewright.terminal import Terminal, plain
from orchestrator.files import KERNEL, RECEIPT, check_destination


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=path, metavar="FOLDER", help="searched for .py files, subfolders too")
    parser.add_argument(
        "--out",
        type=path,
        default=Path("out/bench"),
        metavar="DIR",
        help="gets a folder for each problem (default: out/bench)",
    )
    add_problem_options(parser)
    add_model_options(parser)


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    files = _problems(args.folder)
    check_destination(args.out)
    if not args.airgap and not isinstance(models := ready_models(model_flags(args)), str):
        terminal.log("models", f"up to {models.budget} for each of {len(files)} problems")
    entries, machine = [], None
    with start_runner(terminal.progress) as runner:
        for number, file in enumerate(files, 1):
            name = file.relative_to(args.folder).with_suffix("")
            label, started = display_name(name), time.monotonic()
            terminal.subject = f"[{number}/{len(files)}] {label}"
            try:
                delivery = carry_on(new_run(file, args.out / name, args), runner, args.out / name, terminal)
                entry, machine = Entry.of(label, delivery.receipt, time.monotonic() - started), delivery.receipt.machine
                if delivery.failure:
                    entry = entry.model_copy(update={"outcome": "failed", "detail": str(delivery.failure)})
            except FusewrightError as error:
                entry = Entry(problem=label, outcome="failed", detail=str(error), duration_s=time.monotonic() - started)
            entries.append(entry)
            terminal.log(entry.outcome, f"{terminal.subject}: {entry.detail}")
    suite = Suite.of(entries, machine)
    how = "For" if machine and machine.emulates else "Speed-ups with 99% intervals, measured on"
    where = [plain(f"{how} {hardware(machine)}.", "dim")] if machine else []
    failures = [plain(f"{entry.problem}: {entry.detail}") for entry in entries if entry.outcome == "failed"]
    terminal.result(
        suite.model_dump(mode="json"), table(HEADINGS, suite.rows()), *where, *failures, plain(suite.totals(), "bold")
    )
    return 1 if suite.failed else 0


def _problems(folder: Path) -> list[Path]:
    """Hidden files, package files and earlier output are not problems."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    found = [
        file
        for file in sorted(folder.rglob("*.py"))
        if not any(part.startswith((".", "__")) for part in file.relative_to(folder).parts)
        and not (file.name.startswith(Path(KERNEL).stem) and (file.parent / RECEIPT).exists())
    ]
    if not found:
        raise InputError(f"{folder} holds no .py file")
    return found
