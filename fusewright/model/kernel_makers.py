"""Has the kernels for a whole model made: one after another here, or all at once on a running stack."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from agent_runtime.contracts.conversation import SearchBudget
from agent_runtime.contracts.messages import Optimized
from agent_runtime.contracts.problem import Problem
from agent_runtime.contracts.search import unpriced_note
from agent_runtime.core.loop.readiness import ready_llms
from agent_runtime.core.tool import Jobs, runner_tools
from agent_runtime.errors import FusewrightError, InputError, NoKernelError, NotFoundError, UndecidedError
from agent_runtime.llm.prices import unpriced_llms
from agent_runtime.llm.settings import load_settings
from fusewright.client import Client
from fusewright.suite.budget import SuiteBudget
from fusewright.transport import named_stack
from orchestrator.settings import runs_folder
from orchestrator.storage.record import Run
from orchestrator.storage.run_folder import RunFolder
from orchestrator.workflow.drivers.in_process import drive

Problems = Sequence[tuple[str, str]]
"""The name and the source of each problem."""


def find_fleet(fleet: Client | str | bool | None, progress: Callable[[str], None]) -> Client | None:
    """Returns a client for the stack, or None. One that is named must answer; by default, a running one is used."""
    if fleet is False or (fleet is None and not named_stack(None)):
        return None
    client = fleet if isinstance(fleet, Client) else Client(fleet if isinstance(fleet, str) else None)
    if fleet is None and not client.stack.is_listening():
        progress(f"no stack answers at {client.stack.url}, so the kernels are made here, one after another")
        return None
    client.status()
    return client


@dataclass(frozen=True)
class KernelOptions:
    dsl: str
    budget: SearchBudget | None
    progress: Callable[[str], None]
    freeze: bool

    @property
    def problem_options(self) -> dict[str, Any]:
        """`freeze` is given only if it is set, since a stack of an earlier release refuses unknown options."""
        return {"eval": True, "dsl": self.dsl} | ({"freeze": True} if self.freeze else {})

    def suite(self) -> SuiteBudget:
        return SuiteBudget.of(self.budget, load_settings().budget) if self.budget else SuiteBudget()

    def limits(self, suite: SuiteBudget, ways: int = 1) -> dict[str, object]:
        """Returns the budget of each kernel, when `ways` of them are made at once."""
        return self.budget.model_dump(exclude_unset=True) | suite.share(ways) if self.budget else {}


class LocalMaker:
    def __init__(self, runner: Jobs, order: KernelOptions) -> None:
        llms = ready_llms() if order.budget else None
        if isinstance(llms, str):
            raise InputError(f"a budget was given, but {llms}")
        self.runner, self.order, self.llms, self.suite = runner, order, llms, order.suite()
        if llms and (unpriced := unpriced_llms(llms)):
            order.progress(unpriced_note(unpriced))

    def __call__(self, problems: Problems) -> list[Optimized | FusewrightError]:
        results: list[Optimized | FusewrightError] = []
        for k, (name, source) in enumerate(problems, 1):
            self.order.progress(f"making a kernel for {name} ({k} of {len(problems)})")
            problem = Problem(source=source, filename=f"{name}.py", **self.order.problem_options)
            run = Run(problem=problem, airgap=not self.order.budget, budget=self.order.limits(self.suite), recalls=True)
            folder = RunFolder.create(runs_folder(), run)
            try:
                delivery = drive(folder, runner_tools(self.runner), folder.path, llms=self.llms)
                results.append(delivery.failure or delivery.result)
            except (NoKernelError, InputError, UndecidedError) as error:
                results.append(error)
            if self.llms:
                self.suite.charge(folder)
                self.order.progress(f"models have cost {self.suite}")
        return results


class FleetMaker:
    def __init__(self, client: Client, order: KernelOptions) -> None:
        self.client, self.order, self.suite = client, order, order.suite()

    def __call__(self, problems: Problems) -> list[Optimized | FusewrightError]:
        """Sends all the problems, then waits. One problem's error is its result; losing the stack ends the work."""
        limits = self.order.limits(self.suite, len(problems) or 1)
        options = self.order.problem_options | {"airgap": not self.order.budget, "budget": limits}
        results: list[Optimized | FusewrightError] = []
        sent = []
        try:
            for name, source in problems:
                sent.append(self.client.optimize(source=source, filename=f"{name}.py", **options))
            for k, work in enumerate(sent):
                place = f"{k + 1} of {len(sent)}"
                self.order.progress(f"waiting for {problems[k][0]} from {self.client.stack.url} ({place})")
                reply = self.client.wait(work, check=False)
                try:
                    reply.raise_if_error()
                    results.append(Optimized.model_validate(reply.payload))
                except FusewrightError as error:
                    results.append(error)
                if self.order.budget:
                    self._charge(work.id, results[-1])
        except KeyboardInterrupt:
            for work in sent[len(results) :]:
                self.client.cancel(work.id)
            raise
        return results

    def _charge(self, run_id: str, result: Optimized | FusewrightError) -> None:
        """Adds a run's cost to the total. A failed run has no receipt, so the stack is asked; a refused one is free."""
        with contextlib.suppress(NotFoundError):
            cost = result.receipt.cost if isinstance(result, Optimized) else self.client.view_run(run_id).cost
            self.suite.spent_usd += cost.priced_usd
        self.order.progress(f"models have cost {self.suite}")
