"""The Python API."""

import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from agent_runtime.contracts.receipt import Receipt
from agent_runtime.tools import runner_tools
from fusewright.local import start_runner
from orchestrator.files import check_destination
from orchestrator.in_process import drive
from orchestrator.record import Run
from orchestrator.run_folder import RunFolder
from orchestrator.settings import runs_folder

if TYPE_CHECKING:
    import torch


class Optimized(NamedTuple):
    module: "torch.nn.Module"
    receipt: Receipt


def optimize(module: "torch.nn.Module", example_inputs: Any, *, out: str | os.PathLike[str] | None = None) -> Optimized:
    """Return a drop-in replacement for `module` whose forward pass is a verified kernel, and its receipt.

    `example_inputs` is a tensor, or a tuple of forward's positional arguments. The kernel serves calls like
    those, at any batch size, when no gradient is needed; any other call runs the original code and warns once.
    If the outcome is `unchanged`, `module` itself is returned.

    The module is your own trusted code: it is exported in this process, and the replacement shares its
    parameters and runs here unsandboxed. The gates work on a copy, in child processes.

    `kernel.py` and `receipt.json` are written to `out`, or else to the run's folder. Raises `InputError`,
    `NoKernelError` or `UndecidedError`.
    """
    if out is not None:
        check_destination(Path(out))
    with start_runner() as runner, tempfile.TemporaryDirectory(prefix="fusewright-") as scratch:
        from gpu_runner.live import drop_in, original_of, problem_from

        original = original_of(module)
        folder = RunFolder.create(runs_folder(), Run(problem=problem_from(original, example_inputs, Path(scratch))))
        delivery = drive(folder, runner_tools(runner), folder.path if out is None else Path(out))
    unchanged = delivery.receipt.outcome == "unchanged"
    return Optimized(module if unchanged else drop_in(delivery.kernel, original), delivery.receipt)
