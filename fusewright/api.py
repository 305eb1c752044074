"""The Python API."""

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import ValidationError

from agent_runtime.contracts.base import explain
from agent_runtime.contracts.conversation import SearchBudget
from agent_runtime.contracts.problem import GivenKernel, Problem
from agent_runtime.contracts.receipt import Receipt
from agent_runtime.contracts.steps import Review, VerifyRequest
from agent_runtime.core.loop.readiness import ready_llms
from agent_runtime.core.tool import runner_tools
from agent_runtime.errors import InputError
from fusewright.local import start_runner
from fusewright.own_code import with_own_files
from fusewright.pack.example import keep_example
from fusewright.terminal import Narrator, Progress, on_stderr
from fusewright.verification import prepared_for, read_earlier, review
from gpu_runner.problem.source import read_source
from orchestrator.settings import runs_folder
from orchestrator.storage.record import Run
from orchestrator.storage.run_folder import RunFolder
from orchestrator.workflow.drivers.files import check_destination
from orchestrator.workflow.drivers.in_process import drive

if TYPE_CHECKING:
    import torch


class Optimized(NamedTuple):
    module: Any
    """The replacement: a module for a module, and a function for a function."""
    receipt: Receipt


def optimize(
    module: "torch.nn.Module | Callable[..., Any]",
    example_inputs: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    out: str | os.PathLike[str] | None = None,
    budget: SearchBudget | None = None,
    freeze: bool = False,
    backward: bool = False,
    start_from: str | os.PathLike[str] | None = None,
    progress: Progress | None = on_stderr,
) -> Optimized:
    """Return a drop-in replacement for a module or a function, which runs a verified kernel, and its receipt.

    `example_inputs` is a tensor or a tuple of positional arguments, and `kwargs` holds any keyword arguments. For
    several examples, give a list of `Call`: each is verified, and the first is tuned and timed. The kernel serves calls
    like those, however their arguments are passed, when no gradient is needed; any other call runs the original code
    and warns once. If the outcome is `unchanged`, `module` itself is returned.

    The batch size may vary, and so may any size or integer that differs between the examples or that
    `torch._dynamo.mark_dynamic` has marked. `dynamic_shapes` says exactly which vary, as it does for `torch.export`.

    With `backward=True` the replacement trains: the kernel also gives the gradients of the float inputs and of the
    parameters that require them now. Both passes are checked, and timed together.

    The module is your own trusted code: it is exported in this process, and the replacement shares its
    parameters and runs here unsandboxed. The gates work on a copy, in child processes.

    The kernel follows any edit of the weights. `freeze=True` promises that they will not change, so that it may hold
    packed copies of them; it is then timed against torch.compile with freezing.

    Language models are used only when given a `budget`, since what they write then runs in this process too.

    `start_from` is your own kernel, as a file's path or its text. With a `budget` it is mended or sped up, and without
    one it is only compared with the generator's. Its `ModelNew` is mixed into the module's class and never constructed,
    so it must read the module's own attributes.

    `progress` gets each line of progress, from another thread during a long step. None turns that off.

    `kernel.py` and `receipt.json` are written to `out`, or else to the run's folder. Raises `InputError`,
    `NoKernelError` or `UndecidedError`.
    """
    given = None
    if start_from is not None:
        file = _file(start_from)
        given = GivenKernel.of(file["source"], file.get("filename", "kernel.py"))
    if out is not None:
        check_destination(Path(out))
    if isinstance(llms := ready_llms() if budget else None, str):
        raise InputError(f"a budget was given, but {llms}")
    with (
        Narrator(progress) as narrator,
        start_runner(narrator.doing, trusted=not (budget or given)) as runner,
        tempfile.TemporaryDirectory(prefix="fusewright-") as scratch,
    ):
        narrator.begin("tracing the code")
        from gpu_runner.live import drop_in, original_of, problem_from

        original = original_of(module)
        problem = problem_from(original, example_inputs, Path(scratch), bool(backward), kwargs, dynamic_shapes)
        problem = problem.model_copy(update={"freeze": bool(freeze), "start_from": given})
        limits = budget.model_dump(exclude_unset=True) if budget else {}
        folder = RunFolder.create(runs_folder(), Run(problem=problem, airgap=not budget, budget=limits, recalls=True))
        written = folder.path if out is None else Path(out)
        delivery = drive(folder, runner_tools(runner), written, narrator.observe, llms)
        if out is not None:
            keep_example(original, problem, delivery.receipt, written)
    if failure := delivery.failure:
        raise type(failure)(f"{failure}{'' if delivery.kernel else '; the receipt is'} in {written}")
    narrator.say(f"{delivery.receipt.outcome}: {delivery.receipt.summary}")
    unchanged = delivery.receipt.outcome == "unchanged"
    return Optimized(module if unchanged else drop_in(delivery.kernel, original), delivery.receipt)


def verify(
    problem: str | os.PathLike[str],
    kernel: str | os.PathLike[str],
    *,
    timing: bool = True,
    seed: int | None = None,
    allow_ops: Sequence[str] = (),
    against: os.PathLike[str] | Mapping[str, Any] | None = None,
    other_batches: Sequence[Mapping[int, int]] = (),
    dsl: str | None = None,
    target: str | None = None,
    eval: bool = False,
    tf32: bool = False,
    freeze: bool = False,
    backward: bool = False,
    strict: bool = False,
    timeout_s: float = 60,
    files: Mapping[str, str] | None = None,
    kernel_files: Mapping[str, str] | None = None,
) -> Review:
    """Judge a kernel, as `fusewright verify` does. A rejection is a result, not an exception.

    `problem` and `kernel` are each a file's path, or its text. `against` is a receipt's path or its JSON as
    a dictionary. Each of `other_batches` maps the positions of tensor inputs to another leading size to check.
    `strict` holds the kernel to the standard of Fusewright's own, so that what would be noted rejects it.
    `backward` judges its gradients too. Your own modules that a file imports are found beside it. For a text, give
    theirs by path, as `files={"pkg/ops.py": text}`, or as `kernel_files` if only the kernel imports them.
    Raises `InputError` or `UndecidedError`.
    """
    options = {"dsl": dsl, "target": target, "eval": eval, "tf32": tf32, "freeze": freeze, "timeout_s": timeout_s}
    options["backward"] = backward
    given: dict[str, Any] = {"timing": timing, "seed": seed, "allow_ops": allow_ops, "other_batches": other_batches}
    given["strict"] = strict
    given["against"] = read_earlier(Path(against)) if isinstance(against, os.PathLike) else against
    stated, judged = _file(problem), _file(kernel)
    paths = [Path(each) if "filename" in file else None for each, file in ((problem, stated), (kernel, judged))]
    try:
        read = Problem.model_validate(stated | options | {"files": files or {}, "kernel_files": kernel_files or {}})
        request = VerifyRequest.model_validate({"problem": with_own_files(read, *paths), **judged, **given})
    except ValidationError as error:
        raise InputError(explain(error)) from None
    with start_runner() as runner:
        assert isinstance(request.problem, Problem)
        prepared = prepared_for(runner, request.problem, request.source)
        return review(runner, request.model_copy(update={"problem": prepared}))


def _file(given: str | os.PathLike[str]) -> dict[str, Any]:
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"a problem or a kernel is a file's path or its text, not a {type(given).__name__}")
    if isinstance(given, str) and (not given.endswith(".py") or "\n" in given):
        return {"source": given}
    return {"source": read_source(Path(given)), "filename": Path(given).name}
