"""Starts a runner on this machine."""

import importlib.util
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from agent_runtime.errors import UndecidedError
from gpu_runner.sandbox.processes import Sandbox
from gpu_runner.settings import Settings

if TYPE_CHECKING:
    from gpu_runner.service.runner import Runner

RUNNER_NEEDS = ("torch", "numpy", "cloudpickle")


def require_runner() -> None:
    if missing := [name for name in RUNNER_NEEDS if not importlib.util.find_spec(name)]:
        raise UndecidedError(f"not installed: {', '.join(missing)}; install Fusewright with its [runner] extra")


def start_runner(progress: Callable[[str], None] = lambda _: None, trusted: bool = False) -> "Runner":
    """Starts a runner, importing it only now, since torch takes seconds to load and is an extra.

    `trusted` promises that it will run only a live module and the generator's kernels, which may go unconfined.
    """
    require_runner()
    settings = replace(Settings.from_environment(), trusted=trusted)
    sandbox = Sandbox(settings)  # First, so that both processes import torch at once.
    try:
        from gpu_runner.service.runner import Runner
    except BaseException:
        sandbox.close()
        raise
    runner = Runner(progress, sandbox)
    runner.warm_up()
    return runner
