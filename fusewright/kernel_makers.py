"""Has the kernels for a whole model made: one after another here, or all at once on a running stack."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from agent_runtime.contracts.conversation import SearchBudget
from agent_runtime.contracts.messages import Optimized
from agent_runtime.contracts.problem import Problem
from agent_runtime.errors import FusewrightError, InputError, NoKernelError, UndecidedError
from agent_runtime.llm.readiness import ready_models
from agent_runtime.tools import Jobs, runner_tools
from fusewright.client import Client
from fusewright.transport import named_stack
from orchestrator.in_process import drive
from orchestrator.record import Run
from orchestrator.run_folder import RunFolder
from orchestrator.settings import runs_folder

Problems = Sequence[tuple[str, str]]
"""Each one's name and text."""


def find_fleet(fleet: Client | str | bool | None) -> Client | None:
    """One that is asked for must answer. With None, one is used if it is there."""
    if fleet is False or (fleet is None and not named_stack(None)):
        return None
    client = fleet if isinstance(fleet, Client) else Client(fleet if isinstance(fleet, str) else None)
    if fleet is None and not client.stack.is_listening():
        return None
    client.status()
    return client


@dataclass(frozen=True)
class Order:
    dsl: str
    budget: SearchBudget | None
    progress: Callable[[str], None]
    freeze: bool

    @property
    def limits(self) -> dict[str, object]:
        return self.budget.model_dump(exclude_unset=True) if self.budget else {}


class Here:
    def __init__(self, runner: Jobs, order: Order) -> None:
        models = ready_models() if order.budget else None
        if isinstance(models, str):
            raise InputError(f"a budget was given, but {models}")
        self.runner, self.order, self.models = runner, order, models

    def __call__(self, problems: Problems) -> list[Optimized | FusewrightError]:
        results: list[Optimized | FusewrightError] = []
        for k, (name, source) in enumerate(problems, 1):
            self.order.progress(f"making a kernel for {name} ({k} of {len(problems)})")
            problem = Problem(
                source=source, filename=f"{name}.py", eval=True, freeze=self.order.freeze, dsl=self.order.dsl
            )
            run = Run(problem=problem, airgap=not self.order.budget, budget=self.order.limits, recalls=True)
            folder = RunFolder.create(runs_folder(), run)
            try:
                delivery = drive(folder, runner_tools(self.runner), folder.path, models=self.models)
                results.append(delivery.failure or delivery.result)
            except (NoKernelError, InputError, UndecidedError) as error:
                results.append(error)
        return results


@dataclass(frozen=True)
class OnFleet:
    client: Client
    order: Order

    def __call__(self, problems: Problems) -> list[Optimized | FusewrightError]:
        """A stack that stops answering ends the work. What it says of one problem does not."""
        options = {"eval": True, "dsl": self.order.dsl, "airgap": not self.order.budget, "budget": self.order.limits}
        if self.order.freeze:  # A stack of an earlier release refuses an option that it does not know.
            options["freeze"] = True
        results: list[Optimized | FusewrightError] = []
        sent = []
        try:
            for name, source in problems:
                sent.append(self.client.optimize(source=source, filename=f"{name}.py", **options))
            for k, work in enumerate(sent):
                self.order.progress(
                    f"waiting for {problems[k][0]} from {self.client.stack.url} ({k + 1} of {len(sent)})"
                )
                reply = self.client.wait(work, check=False)
                try:
                    reply.raise_if_error()
                    results.append(Optimized.model_validate(reply.payload))
                except FusewrightError as error:
                    results.append(error)
        except KeyboardInterrupt:
            for work in sent[len(results) :]:
                self.client.cancel(work.id)
            raise
        return results
