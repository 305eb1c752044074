"""Starts, continues and reports a run, for `optimize`, `resume` and `bench`."""

import argparse
from collections.abc import Mapping
from pathlib import Path

from agent_runtime.contracts.problem import Problem
from agent_runtime.contracts.search import Cost, Described, unpriced_note
from agent_runtime.core.loop.readiness import ready_llms
from agent_runtime.core.tool import Jobs, runner_tools
from agent_runtime.errors import FusewrightError, InputError
from agent_runtime.llm.prices import unpriced_llms
from agent_runtime.llm.settings import LlmSettings
from fusewright.cli.llm_options import llm_flags
from fusewright.cli.options import naming_words, read_problem
from fusewright.cli.tables import show_receipt
from fusewright.local import start_runner
from fusewright.terminal import Terminal
from gpu_runner.problem.source import read_source
from orchestrator.settings import runs_folder
from orchestrator.storage.record import Run
from orchestrator.storage.run_folder import RunFolder
from orchestrator.workflow.conclusion import Delivery
from orchestrator.workflow.drivers.files import KERNEL, RECEIPT, check_destination
from orchestrator.workflow.drivers.in_process import drive


def new_run(
    file: Path,
    out: Path,
    args: argparse.Namespace,
    described: Described | None = None,
    budget: Mapping[str, float] | None = None,
) -> RunFolder:
    problem = read_problem(file, args)
    check_destination(out)
    _refuse_overwriting(file, problem, out)
    run = Run(
        problem=problem,
        file=str(file.resolve()),
        named=naming_words(file, args),
        out=str(out.resolve()),
        airgap=args.airgap,
        model_flags={} if args.airgap else llm_flags(args),
        budget=dict(budget or {}),
        project=str(Path.cwd()),
        recalls=True,
        fresh=args.fresh,
        described=described,
    )
    llms_of(run)
    return RunFolder.create(runs_folder(), run)


def _refuse_overwriting(file: Path, problem: Problem, out: Path) -> None:
    for written in (out / name for name in (KERNEL, RECEIPT) if (out / name).exists()):
        if file.exists() and written.samefile(file):
            raise InputError(f"the output would overwrite {file}; choose another --out")
    namesakes = [text for path, text in problem.files.items() if Path(path).name == KERNEL]
    if namesakes and (out / KERNEL).is_file() and read_source(out / KERNEL) in namesakes:
        raise InputError(f"the output would overwrite {out / KERNEL}, which the problem imports; choose another --out")


def llms_of(run: Run) -> LlmSettings | str | None:
    """Returns the run's LLM settings, or why it has none. An air-gapped run does not even read the settings."""
    return None if run.airgap else ready_llms(run.model_flags, Path(run.project or "."))


def carry_on(folder: RunFolder, runner: Jobs, out: Path, terminal: Terminal) -> Delivery:
    llms = llms_of(folder.run)
    if llms and not terminal.subject:
        announce(llms, terminal)
    return drive(folder, runner_tools(runner), out, terminal.observe, None if isinstance(llms, str) else llms)


def announce(llms: LlmSettings | str, terminal: Terminal, scope: str = "") -> None:
    """Say where the code will be sent and what may be spent, or why no LLM is used."""
    if isinstance(llms, str):
        terminal.log("models", f"the generator works alone, since {llms}")
        return
    source = f"the recording in {llms.replay}" if llms.replay else ", then ".join(llms.ladder)
    terminal.log("models", f"{source}; up to {llms.budget.for_one_run()}{scope}")
    if unpriced := unpriced_llms(llms):
        terminal.log("models", unpriced_note(unpriced))


def finish(folder: RunFolder, out: Path, terminal: Terminal) -> int:
    """Take one run to its end and show the receipt."""
    terminal.log("run", folder.run.id)
    again = f"continue with `fusewright resume {folder.run.id}`"
    try:
        with start_runner(terminal.progress) as runner:
            delivery = carry_on(folder, runner, out, terminal)
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(again)
        raise
    except FusewrightError as error:
        if not (cost := Cost.of(use for uses in folder.record().uses.values() for use in uses)).calls:
            raise
        if folder.can_go_on:
            error.add_note(again)
        advice = "; ".join(getattr(error, "__notes__", ())) or f"it was run {folder.run.id}"
        spent = {"run_id": folder.run.id, "cost": cost.model_dump(mode="json")}
        terminal.fail(type(error).__name__, f"{error}; {advice}", spent)
        return error.exit_code
    document, shown = delivery.receipt.model_dump(mode="json"), show_receipt(delivery.receipt, out)
    if failure := delivery.failure:
        message = f"{failure}; {again}" if folder.can_go_on else str(failure)
        terminal.fail(type(failure).__name__, message, document, *shown)
        return failure.exit_code
    terminal.result(document, *shown)
    return 0
