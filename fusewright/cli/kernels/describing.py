"""`optimize --describe`: the planner writes the problem file, and the user confirms it."""

import argparse
import re
import shlex
from pathlib import Path

from agent_runtime.builtin.describing import DESCRIBE
from agent_runtime.builtin.planner import PLANNER
from agent_runtime.contracts.envelope import new_id
from agent_runtime.contracts.messages import Drafted
from agent_runtime.contracts.problem import sha256
from agent_runtime.contracts.search import Cost
from agent_runtime.core.loop.readiness import ready_llms
from agent_runtime.core.tool import runner_tools
from agent_runtime.errors import InputError, UndecidedError
from agent_runtime.files import write_whole
from fusewright.cli.kernels.running import finish, new_run
from fusewright.cli.llm_options import llm_flags
from fusewright.cli.options import display_name, problem_with
from fusewright.local import start_runner
from fusewright.terminal import Terminal
from orchestrator.workflow.drivers.files import check_destination
from orchestrator.workflow.drivers.in_process import ask
from orchestrator.workflow.steps import Step


def optimize_described(args: argparse.Namespace, terminal: Terminal) -> int:
    if not (words := display_name(args.describe).strip()):
        raise InputError("--describe takes the operator in words, and was given none")
    llms = "--airgap rules one out" if args.airgap else ready_llms(llm_flags(args))
    if isinstance(llms, str):
        raise InputError(f"--describe needs a model, and {llms}")
    out = args.out or Path("out", "_".join(re.findall(r"[a-z0-9]+", words.lower())[:4])[:40] or "described")
    check_destination(out)
    with start_runner(terminal.progress) as runner:
        step = Step(new_id(), PLANNER.name, DESCRIBE.name, problem_with(words, "problem.py", args))
        draft = Drafted.model_validate(ask(step, runner_tools(runner), terminal.observe, llms))
    if not (draft.reference and draft.described):
        raise InputError(f"the planner wrote no reference: {draft.message}")
    file = _save(draft.reference, out)
    terminal.show("\n\n".join(filter(None, [draft.reference.strip(), draft.message])))
    terminal.log("planner", f"wrote {file}; that took {Cost.of(draft.described.calls)}")
    if not (args.yes or terminal.confirm("Is this the operator that you meant?")):
        raise UndecidedError(
            "the reference was not confirmed, so nothing more was spent. Check or edit it, then run "
            f"`fusewright optimize {shlex.quote(str(file))} --out {shlex.quote(str(out))}`; --yes skips the question"
        )
    return finish(new_run(file, out, args, draft.described), out, terminal)


def _save(source: str, out: Path) -> Path:
    """Writes problem.py, under another name if a different one is already there."""
    file = out / "problem.py"
    try:
        if file.exists() and file.read_bytes() != source.encode():
            file = out / f"problem_{sha256(source)[:8]}.py"
        out.mkdir(parents=True, exist_ok=True)
        write_whole(out, {file.name: source})
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}") from None
    return file
