"""Optimize every problem in a folder. Failures count in the totals."""

import argparse
import re
import time
from pathlib import Path

from agent_runtime.contracts.problem import NOTHING_TO_DIFFERENTIATE, Machine, sha256
from agent_runtime.core.loop.readiness import ready_llms
from agent_runtime.core.tool import Jobs
from agent_runtime.errors import FusewrightError, InputError
from agent_runtime.text import one_line, shortened
from agent_runtime.units import counted
from agent_runtime.version import VERSION
from fusewright.cli.kernels.running import announce, carry_on, new_run
from fusewright.cli.llm_options import add_llm_options, add_suite_option, llm_flags
from fusewright.cli.options import add_problem_options, display_name, path, read_problem
from fusewright.cli.tables import hardware, table
from fusewright.local import start_runner
from fusewright.suite.budget import SuiteBudget
from fusewright.suite.plot import fast_p
from fusewright.suite.progress import Finished, save
from fusewright.suite.totals import SCORE_HEADINGS, Entry, Suite
from fusewright.terminal import Terminal, plain
from gpu_runner.problem.imports.finding import without_helpers
from gpu_runner.settings import timing_conditions
from orchestrator.storage.run_folder import RunFolder
from orchestrator.workflow.drivers.files import KERNEL, RECEIPT, check_destination

RESULTS, PLOT = "suite.json", "fast_p.svg"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=path, metavar="FOLDER", help="searched for .py files, subfolders too")
    about_out = "gets a folder for each problem (default: out/bench)"
    add("--out", type=path, default=Path("out/bench"), metavar="DIR", help=about_out)
    add("--resume", action="store_true", help="keep the results in DIR whose problem and options have not changed")
    add_problem_options(parser)
    add_llm_options(parser)
    add_suite_option(parser, "problems together")


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    files = _problems(args.folder)
    check_destination(args.out)
    budget = _budget(args, terminal)
    entries, left_out, machine = [], [], None
    try:
        with start_runner(terminal.progress) as runner:
            for number, file in enumerate(files, 1):
                name = file.relative_to(args.folder).with_suffix("")
                terminal.subject = f"[{number}/{len(files)}] {display_name(name)}"
                entry, used = _one(file, name, args, runner, terminal, budget)
                if _is_left_out(entry):
                    left_out.append(entry.problem)
                else:
                    entries.append(entry)
                machine = used or machine
    except KeyboardInterrupt as interrupt:
        interrupt.add_note("continue with the same command and --resume")
        raise
    suite = Suite.of(entries, machine, budget.spent_usd if budget else 0, left_out)
    written = {RESULTS: suite.model_dump_json(indent=2)} | ({PLOT: fast_p(suite)} if suite.scores else {})
    save(args.out, written)
    is_inconclusive = any(entry.is_inconclusive for entry in entries)
    again = display_name(args.command_line) + ("" if args.resume else " --resume")
    how = "For" if machine and machine.emulates else "Speed-ups with 99% intervals, measured on"
    terminal.result(
        suite.model_dump(mode="json"),
        table(*suite.table()),
        *([plain(f"{how} {hardware(machine)}.", "dim")] if machine else []),
        *(plain(shortened(f"{entry.problem}: {entry.detail}")) for entry in entries if entry.outcome == "failed"),
        *([table(SCORE_HEADINGS, suite.score_rows())] if suite.scores else []),
        plain(shortened(suite.totals()), "bold"),
        *([plain(_bill(budget, suite))] if budget else []),
        *([plain(f"To time those again on a quiet machine: {again}")] if is_inconclusive else []),
        plain(f"Wrote {' and '.join(display_name(args.out / name) for name in written)}"),
    )
    return 1 if suite.failed else 0


def _budget(args: argparse.Namespace, terminal: Terminal) -> SuiteBudget | None:
    """Returns None if no LLM is used. With --resume, what the suite has spent before counts."""
    if args.airgap:
        return None
    cap = {"budget.suite_usd": args.max_suite_usd} if args.max_suite_usd else {}
    if isinstance(llms := ready_llms(llm_flags(args) | cap), str):
        announce(llms, terminal)
        return None
    budget = SuiteBudget.of(llms.budget)
    if args.resume:
        budget.resume(args.out)
    announce(llms, terminal, f" for each problem, and ${budget.cap_usd:g} for the suite")
    return budget


def _bill(budget: SuiteBudget, suite: Suite) -> str:
    told = f"Models with a price cost {budget}."
    if short := sum(entry.capped for entry in suite.problems):
        told += f" That cap cut short {counted(short, 'problem')}; raise --max-suite-usd and add --resume to go on."
    return told


def _one(
    file: Path, name: Path, args: argparse.Namespace, runner: Jobs, terminal: Terminal, budget: SuiteBudget | None
) -> tuple[Entry, Machine | None]:
    """Optimises one problem. Resuming retries a failure, an inconclusive timing and a search that the cap cut."""
    label, out, started, machine = one_line(display_name(name)), args.out / name, time.monotonic(), None
    folder = None
    try:
        key = sha256(repr((read_problem(file, args), args.airgap or llm_flags(args), VERSION, timing_conditions())))
        if args.resume and (earlier := Finished.find(out, key)) and not earlier.entry.is_inconclusive:
            terminal.log("kept", f"{terminal.subject}: {earlier.entry.detail}")
            return earlier.entry, earlier.machine
        folder = new_run(file, out, args, budget=budget.share() if budget else None)
        delivery = carry_on(folder, runner, out, terminal)
        entry, machine = Entry.of(label, delivery.receipt, time.monotonic() - started), delivery.receipt.machine
        if delivery.failure:
            entry = entry.model_copy(update={"outcome": "failed", "detail": str(delivery.failure)})
        elif not _was_capped(folder):
            Finished(key=key, entry=entry, machine=machine).save(out)
    except FusewrightError as error:
        entry = Entry(problem=label, outcome="failed", detail=str(error), duration_s=time.monotonic() - started)
    finally:
        if budget and folder:
            budget.charge(folder)
            budget.save(args.out)
    terminal.log("left out" if _is_left_out(entry) else entry.outcome, f"{terminal.subject}: {entry.detail}")
    return entry.model_copy(update={"capped": bool(folder and _was_capped(folder))}), machine


def _is_left_out(entry: Entry) -> bool:
    return entry.outcome == "failed" and NOTHING_TO_DIFFERENTIATE in entry.detail


def _was_capped(folder: RunFolder) -> bool:
    """Whether the run was refused a call for money, and had less of that than a problem is allowed."""
    if not (left := folder.run.budget.get("suite_usd")):
        return False
    results = folder.record().results.values()
    allowed = next((result["budget"]["usd"] for result in results if result.get("budget")), 0)
    return left < allowed and any(result.get("out_of_budget") and "money" in result["fault"] for result in results)


def _problems(folder: Path) -> list[Path]:
    """Hidden files, package files and earlier output are not problems."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    found = [
        file
        for file in sorted(folder.rglob("*.py"), key=_numbers_in_order)
        if not any(part.startswith((".", "__")) for part in file.relative_to(folder).parts)
        and not (file.name.startswith(Path(KERNEL).stem) and (file.parent / RECEIPT).exists())
    ]
    if not found:
        raise InputError(f"{folder} holds no .py file")
    if not (problems := without_helpers(found)):
        raise InputError(f"{folder} holds no problem, since none of its files has `get_inputs()`")
    return problems


def _numbers_in_order(file: Path) -> list[str]:
    return [re.sub(r"[0-9]+", lambda digits: digits[0].zfill(12), part) for part in file.parts]
