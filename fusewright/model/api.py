"""The Python API for whole models."""

import contextlib
import os
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from agent_runtime.contracts.conversation import SearchBudget
from agent_runtime.contracts.whole_model import ModelPlan, ModelReceipt
from agent_runtime.errors import InputError
from agent_runtime.process import home
from agent_runtime.units import counted
from fusewright.client import Client
from fusewright.local import require_runner, start_runner
from fusewright.model.kernel_makers import FleetMaker, KernelOptions, LocalMaker, find_fleet
from fusewright.terminal import Narrator, Progress, on_stderr
from gpu_runner.settings import timing_conditions
from orchestrator.workflow.drivers.files import check_destination

if TYPE_CHECKING:
    import torch

    from fusewright.model.campaign import Campaign
    from fusewright.model.export.forwards import Counts

MIN_GAIN, MAX_KERNELS = 0.01, 24


class OptimizedModel(NamedTuple):
    model: "torch.nn.Module"
    receipt: ModelReceipt


def plan_model(
    model: "torch.nn.Module",
    example_inputs: Any,
    *,
    run: Callable[..., Any] | None = None,
    min_gain: float = MIN_GAIN,
    freeze: bool = False,
    allow_model_code: bool = False,
    progress: Progress | None = on_stderr,
) -> ModelPlan:
    """Compile the model, and report where its time then goes and how much faster it could be at best.

    No agent works on it, and nothing is exported. The arguments are those of `optimize_model`.
    """
    check_options(min_gain, MAX_KERNELS, None, allow_model_code)
    require_runner()
    with Narrator(progress) as narrator:
        from fusewright.model.campaign import Campaign

        campaign = Campaign(model, example_inputs, run, narrator.begin, freeze, allow_model_code)
        with campaign.sharing():
            return campaign.plan(min_gain)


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
    allow_model_code: bool = False,
    other_sizes: bool = True,
    progress: Progress | None = on_stderr,
    on_plan: Callable[[ModelPlan], None] | None = None,
) -> OptimizedModel:
    """Return a shallow copy of `model` that is compiled, and checked and timed end to end, with a receipt.

    The copy shares the model's tensors, and `model` is not changed. `example_inputs` is a tensor, a tuple of
    positional arguments or a mapping of keyword arguments. `run(model, *args, **kwargs)` is what gets compiled,
    checked and timed, if not a plain call: `lambda model, **inputs: model.generate(**inputs)`, for one.

    `out` gets a folder whose `apply(model)` does the same to a model without Fusewright. With `other_sizes=False` it
    holds only the graphs that the example needs, which takes less time. `freeze=True` promises that the weights will
    not change, so that the graphs may hold packed copies of them. `against_compile` also times the original under
    torch.compile's own back end.

    `allow_model_code=True` uses the kernels that language models won in earlier runs, wherever the model computes what
    one of them does. They then run in this process and in the export. No language model is called for that.

    With a `budget` or a `fleet`, the agents work on each kernel that could save `min_gain` of the run's time. Language
    models are used only with a `budget`, which is for each kernel, except that its `suite_usd` ($25) is for all.
    `fleet` is a stack's `Client` or address, or False for none; with a budget, a running one is used by default.
    `on_plan` is called before anything is spent, and may raise to stop. If the call is interrupted, repeating it goes
    on from what it had finished.

    `progress` gets each line of progress, from another thread during a long step. None turns that off.

    The model is your own trusted code and runs in this process. Raises `InputError` or `UndecidedError`.
    """
    folder = home() / "models" / f"model_{secrets.token_hex(6)}" if out is None else Path(out).expanduser()
    check_options(min_gain, max_kernels, folder, allow_model_code)
    require_runner()
    with Narrator(progress) as narrator, contextlib.ExitStack() as resources:
        client = find_fleet(fleet, narrator.say) if budget or fleet else None
        runner = resources.enter_context(start_runner(narrator.doing)) if budget and not client else None
        from fusewright.model.campaign import Campaign
        from fusewright.model.export.folder import earlier_files

        earlier_files(folder)
        campaign = Campaign(model, example_inputs, run, narrator.begin, freeze, allow_model_code)
        order = KernelOptions(campaign.workload.dsl, budget, narrator, freeze)
        make: FleetMaker | LocalMaker | None = FleetMaker(client, order) if client else None
        if runner:
            runner.machine(order.dsl)  # If it cannot work here, say so before compiling.
            make = LocalMaker(runner, order)
        try:
            with campaign.sharing():
                plan = campaign.plan(min_gain)
            narrator.doing("")  # `on_plan` may wait for a person.
            narrator.say(plan.outlook)
            if on_plan:
                on_plan(plan)
            with campaign.sharing():
                if make and plan.groups:
                    _open_journal(order, campaign, client)
                    campaign.pursue(make, max_kernels, order.journal)
                faster, receipt = campaign.conclude(plan, folder, against_compile, other_sizes)
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(_what_is_kept(order, campaign))
            raise
        order.journal.close()
        narrator.say(receipt.summary)
    return OptimizedModel(faster, receipt)


def kernel_counts(model: "torch.nn.Module") -> "dict[str, Counts]":
    """Return the `hits` and `fallbacks` of each layer whose `forward` is compiled, by its name in the model."""
    from fusewright.model.export.forwards import counts

    return counts(model)


def _open_journal(order: KernelOptions, campaign: "Campaign", client: Client | None) -> None:
    """Two calls are the same work if they have the same graphs, options and place. The cap on the total may differ."""
    limits = order.budget and order.budget.model_dump(exclude={"suite_usd"})
    place = client.stack.url if client else timing_conditions()
    order.journal.open(campaign.kit.identity, order.problem_options, limits, place)
    if runs := order.journal.runs:
        order.narrator.say(f"going on from an interrupted call, which had started {counted(len(runs), 'run')}")
    else:
        order.narrator.say("the agents' work is saved as it goes; if it is interrupted, repeat the command or the call")


def _what_is_kept(order: KernelOptions, campaign: "Campaign") -> str:
    kept = ["the graphs that were compiled stay in the cache"]
    if runs := order.journal.runs:
        kept.append(f"every finished step of the agents' {counted(len(runs), 'run')} is saved")
    if campaign.exported:
        kept.append(f"{campaign.exported} already serves the example's sizes")
    return f"{', and '.join(kept)}; repeat it with the same arguments to go on"


def check_options(min_gain: float, max_kernels: int, out: Path | None, allow_model_code: bool = False) -> None:
    if not isinstance(allow_model_code, bool):
        raise InputError(f"allow_model_code must be True or False, not {allow_model_code!r}")
    if out is not None:
        check_destination(out)
    if not (isinstance(min_gain, int | float) and 0 <= min_gain < 1):
        raise InputError(f"min_gain is a share of the run's time, from 0 to below 1, not {min_gain!r}")
    if not (isinstance(max_kernels, int) and max_kernels > 0):
        raise InputError(f"max_kernels must be a whole number from 1 up, not {max_kernels!r}")
