"""What the command and the function that verify a kernel share."""

import contextlib
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from agent_runtime.builtin.verifier import VERIFIER
from agent_runtime.contracts.base import explain
from agent_runtime.contracts.envelope import new_id
from agent_runtime.contracts.problem import Prepared, Problem
from agent_runtime.contracts.steps import Review, VerifyRequest
from agent_runtime.contracts.verdict import Earlier
from agent_runtime.core.tool import VERIFY, runner_tools
from agent_runtime.errors import InputError, UndecidedError
from agent_runtime.files import write_whole
from agent_runtime.process import home
from agent_runtime.text import utf8_text
from gpu_runner.service.placement import recognised
from orchestrator.workflow.drivers.files import RECEIPT
from orchestrator.workflow.drivers.in_process import ask
from orchestrator.workflow.steps import Step

if TYPE_CHECKING:
    from gpu_runner.service.runner import Runner
    from gpu_runner.verify.context import Gate

MOST_RECEIPT_BYTES = 10_000_000
KEPT_REPRODUCERS = 200


def review(runner: "Runner", request: VerifyRequest, anchors: Sequence["Gate"] = ()) -> Review:
    """Anchors run commands, so they are given to the runner here and are no part of a request."""
    tools = runner_tools(runner) | {VERIFY.name: functools.partial(runner.verify, anchors=anchors)}
    return Review.model_validate(ask(Step(new_id(), VERIFIER.name, VERIFIER.accepts, request), tools))


def prepared_for(runner: "Runner", problem: Problem, kernel: str) -> Prepared:
    """Prepares the problem. One that is too large for this machine's own DSL may yet be emulated in the kernel's."""
    try:
        return runner.prepare(problem)
    except UndecidedError:
        if problem.dsl or not (dsl := recognised(kernel, "cpp")):
            raise
        return runner.prepare(problem.model_copy(update={"dsl": dsl.name}))


def read_earlier(path: Path) -> Earlier:
    """Reads a receipt, the folder that holds one, or what `verify --json` printed."""
    try:
        path = path / RECEIPT if path.is_dir() else path
        with path.open("rb") as file:
            data = file.read(MOST_RECEIPT_BYTES + 1)
        if len(data) > MOST_RECEIPT_BYTES:
            raise InputError(f"{path} is over 10 MB, so it is not a receipt")
        earlier = Earlier.model_validate_json(utf8_text(data, path))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None
    except ValidationError as error:
        raise InputError(f"{path} is not a receipt or the output of `verify --json`: {explain(error)}") from None
    if earlier.version > 1:
        raise InputError(f"{path} is in format {earlier.version}, from a later Fusewright; upgrade to read it")
    return earlier


def keep_reproducer(script: str, name: str) -> Path:
    folder = home() / "rejections"
    folder.mkdir(parents=True, exist_ok=True)
    write_whole(folder, {f"{name}.py": script})
    with contextlib.suppress(OSError):  # Another command may be tidying too.
        for old in sorted(folder.glob("*.py"), key=lambda file: file.stat().st_mtime)[:-KEPT_REPRODUCERS]:
            old.unlink()
    return folder / f"{name}.py"
