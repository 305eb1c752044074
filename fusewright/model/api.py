"""The Python API for whole models."""

import os
import secrets
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from agent_runtime.contracts.conversation import SearchBudget
from agent_runtime.contracts.problem import Machine
from agent_runtime.contracts.whole_model import ModelPlan, ModelReceipt
from agent_runtime.errors import InputError
from agent_runtime.process import home
from agent_runtime.units import counted, show_time
from fusewright.client import Client
from fusewright.local import start_runner
from fusewright.model.kernel_makers import FleetMaker, KernelOptions, LocalMaker, find_fleet
from fusewright.terminal import plain
from orchestrator.workflow.drivers.files import check_destination

if TYPE_CHECKING:
    import torch

    from fusewright.model.campaign import Campaign
    from fusewright.model.swaps import Counts
    from gpu_runner.service.runner import Runner

MIN_GAIN, MAX_KERNELS = 0.01, 24
Progress = Callable[[str], None]


class OptimizedModel(NamedTuple):
    model: "torch.nn.Module"
    receipt: ModelReceipt


def _on_stderr(line: str) -> None:
    print(plain(f"fusewright: {line}").plain, file=sys.stderr, flush=True)


def plan_model(
    model: "torch.nn.Module", example_inputs: Any, *, run: Callable[..., Any] | None = None, min_gain: float = MIN_GAIN
) -> ModelPlan:
    """Report where the model's time goes, and how much faster kernels could make it at best. No kernel is made.

    The arguments are those of `optimize_model`.
    """
    check_options(min_gain, MAX_KERNELS, None)
    with start_runner(trusted=True) as runner:
        from fusewright.model.campaign import Campaign

        campaign = Campaign(model, example_inputs, run, lambda _: None)
        return campaign.plan(_machine(runner, campaign)[1], min_gain)


def optimize_model(
    model: "torch.nn.Module",
    example_inputs: Any,
    *,
    run: Callable[..., Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    fleet: Client | str | bool | None = None,
    budget: SearchBudget | None = None,
    min_gain: float = MIN_GAIN,
    max_kernels: int = MAX_KERNELS,
    against_compile: bool = False,
    freeze: bool = False,
    progress: Progress | None = _on_stderr,
    on_plan: Callable[[ModelPlan], None] | None = None,
) -> OptimizedModel:
    """Return a shallow copy of `model` with verified kernels in the layers that they speed up, and a receipt.

    The copy shares the model's tensors, and `model` is not changed. `example_inputs` is a tensor, a tuple of
    positional arguments or a mapping of keyword arguments. `run(model, *args, **kwargs)` is what gets profiled,
    checked and timed, if not a plain call: `lambda model, **inputs: model.generate(**inputs)`, for one.

    `out` gets a folder whose `apply(model)` does the same to a model without Fusewright. `fleet` is a stack's
    `Client` or address, or False for none; by default, a running one is used. Language models are used only with a
    `budget`, which is for each kernel, except that its `suite_usd` ($25) is for all. A group of layers is worth a
    kernel if that could save `min_gain` of the run's time. `against_compile` also times the original under
    torch.compile. `on_plan` is called before anything is spent, and may raise to stop. `freeze=True` promises that the
    weights will not change, so that kernels may hold packed copies of them, and torch.compile may freeze them.

    The model is your own trusted code and runs in this process. Raises `InputError` or `UndecidedError`.
    """
    folder = home() / "models" / f"model_{secrets.token_hex(6)}" if out is None else Path(out).expanduser()
    check_options(min_gain, max_kernels, folder)
    say, client = progress or (lambda _: None), find_fleet(fleet)
    with start_runner(trusted=not budget) as runner:
        from fusewright.model.campaign import Campaign
        from fusewright.model.folder import earlier_files

        earlier_files(folder)
        campaign = Campaign(model, example_inputs, run, say, freeze)
        dsl, machine = _machine(runner, campaign)
        order = KernelOptions(dsl, budget, say, freeze)
        make = FleetMaker(client, order) if client else LocalMaker(runner, order)
        with campaign.sharing():
            plan = campaign.plan(machine, min_gain)
        say(outlook(plan))
        if on_plan:
            on_plan(plan)
        with campaign.scratch(), campaign.sharing():
            campaign.pursue(make, max_kernels)
            faster, receipt = campaign.conclude(plan, folder, against_compile)
    say(receipt.summary)
    return OptimizedModel(faster, receipt)


def kernel_counts(model: "torch.nn.Module") -> "dict[str, Counts]":
    """Return the `hits` and `fallbacks` of each layer that has a kernel, by its name in the model."""
    from fusewright.model.swaps import counts

    return counts(model)


def outlook(plan: ModelPlan) -> str:
    rough = f"; these figures are only rough, since {plan.contention}" if plan.contention else ""
    took = f"one run takes {show_time(plan.time_ms)}"
    if not plan.groups:
        return f"{took}, and no layer is worth a kernel{rough}"
    share = sum(group.time_ms for group in plan.groups) / plan.time_ms
    return (
        f"{took}; {counted(len(plan.groups), 'kernel')} would cover {share:.0%} of it, "
        f"and could make it about {plan.attainable_speedup:.2f}x at best{rough}"
    )


def check_options(min_gain: float, max_kernels: int, out: Path | None) -> None:
    if out is not None:
        check_destination(out)
    if not (isinstance(min_gain, int | float) and 0 <= min_gain < 1):
        raise InputError(f"min_gain is a share of the run's time, from 0 to below 1, not {min_gain!r}")
    if not (isinstance(max_kernels, int) and max_kernels > 0):
        raise InputError(f"max_kernels must be a whole number from 1 up, not {max_kernels!r}")


def _machine(runner: "Runner", campaign: "Campaign") -> tuple[str, Machine]:
    """Returns the DSL and the machine. The thread count is this process's, which need not be the runner's."""
    from gpu_runner.toolchains import DSLS

    dsl = next(dsl.name for dsl in DSLS.values() if dsl.device == campaign.workload.device.type)
    return dsl, runner.machine(dsl).model_copy(update={"threads": campaign.workload.threads})
