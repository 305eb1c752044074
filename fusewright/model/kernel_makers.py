"""Has the kernels for a whole model made: one after another here, or all at once on a running stack."""

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from agent_runtime.contracts.conversation import SearchBudget
from agent_runtime.contracts.envelope import Envelope
from agent_runtime.contracts.messages import Optimized
from agent_runtime.contracts.problem import Problem
from agent_runtime.contracts.search import unpriced_note
from agent_runtime.core.loop.readiness import ready_llms
from agent_runtime.core.tool import Jobs, runner_tools
from agent_runtime.errors import (
    CancelledError,
    FusewrightError,
    InputError,
    NoKernelError,
    NotFoundError,
    ProviderError,
    UndecidedError,
)
from agent_runtime.llm.prices import unpriced_llms
from agent_runtime.llm.settings import load_settings
from agent_runtime.units import counted
from fusewright.client import RETRY_FOR_S, Client
from fusewright.model.journal import Journal, Started
from fusewright.suite.budget import SuiteBudget
from fusewright.terminal import Narrator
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
    narrator: Narrator
    freeze: bool
    journal: Journal = field(default_factory=Journal)

    @property
    def problem_options(self) -> dict[str, Any]:
        """`freeze` is given only if it is set, since a stack of an earlier release refuses unknown options."""
        return {"eval": True, "dsl": self.dsl} | ({"freeze": True} if self.freeze else {})

    def suite(self) -> SuiteBudget:
        return SuiteBudget.of(self.budget, load_settings().budget) if self.budget else SuiteBudget()

    def limits(self, suite: SuiteBudget, ways: int = 1) -> dict[str, object]:
        """Returns the budget of each kernel, when `ways` of them are made at once."""
        return self.budget.model_dump(exclude_unset=True) | suite.share(ways) if self.budget else {}

    def report(self, name: str, result: Optimized | FusewrightError, suite: SuiteBudget) -> None:
        told = f"{result.outcome}. {result.receipt.summary}" if isinstance(result, Optimized) else f"failed: {result}"
        self.narrator.say(f"{name}: {told}")
        if self.budget:
            self.narrator.say(f"models have cost {suite}")


class LocalMaker:
    def __init__(self, runner: Jobs, order: KernelOptions) -> None:
        llms = ready_llms() if order.budget else None
        if isinstance(llms, str):
            raise InputError(f"a budget was given, but {llms}")
        self.runner, self.order, self.llms, self.suite = runner, order, llms, order.suite()
        if llms and (unpriced := unpriced_llms(llms)):
            order.narrator.say(unpriced_note(unpriced))

    def __call__(self, problems: Problems) -> list[Optimized | FusewrightError]:
        """Runs that an interrupted call started go first, since their shares of the budget are fixed already."""
        order, results = self.order, dict[tuple[str, str], Optimized | FusewrightError]()
        self._count_cost()
        for k, (name, source) in enumerate(sorted(problems, key=lambda each: not order.journal.run_for(each[1])), 1):
            earlier = _folder_of(order.journal.run_for(source))
            doing = f"going on with run {earlier.run.id}" if earlier else "making a kernel"
            order.narrator.begin(f"{doing} for {name} ({k} of {len(problems)})")
            folder = earlier or self._start(name, source)
            try:
                delivery = drive(folder, runner_tools(self.runner), folder.path, order.narrator.observe, self.llms)
                results[name, source] = delivery.failure or delivery.result
            except (NoKernelError, InputError, UndecidedError) as error:
                results[name, source] = error
            self._count_cost()
            order.report(name, results[name, source], self.suite)
        return [results[problem] for problem in problems]

    def _start(self, name: str, source: str) -> RunFolder:
        problem = Problem(source=source, filename=f"{name}.py", **self.order.problem_options)
        run = Run(problem=problem, airgap=not self.order.budget, budget=self.order.limits(self.suite), recalls=True)
        folder = RunFolder.create(runs_folder(), run)
        self.order.journal.add(Started(source=source, run_id=run.id))
        return folder

    def _count_cost(self) -> None:
        self.suite.spent_usd = self.suite.replayed_usd = 0
        for folder in filter(None, map(_folder_of, self.order.journal.runs)):
            self.suite.charge(folder)


def _folder_of(run: Started | None) -> RunFolder | None:
    """The user may have deleted the run since."""
    return RunFolder.open(path) if run and (path := runs_folder() / run.run_id).is_dir() else None


class FleetMaker:
    def __init__(self, client: Client, order: KernelOptions) -> None:
        self.client, self.order, self.suite = client, order, order.suite()
        self._charged: set[str] = set()

    def __call__(self, problems: Problems) -> list[Optimized | FusewrightError]:
        """Sends all the problems, then waits. One problem's error is its result; losing the stack ends the work."""
        order, results = self.order, dict[str, Optimized | FusewrightError]()
        names: dict[str, str] = {}
        try:
            self._send(problems, names)
            while waiting := [run_id for run_id in names if run_id not in results]:
                order.narrator.begin(f"waiting for {counted(len(waiting), 'kernel')} from {self.client.stack.url}")
                run_id, reply = self._first_answer(waiting)
                results[run_id] = reply.failure() if reply.payload_type == "error" else reply.read(Optimized)
                self._charge(run_id, reply)
                order.report(names[run_id], results[run_id], self.suite)
        except KeyboardInterrupt as interrupt:  # Cancelling the runs would lose what has been paid for.
            if going := [run_id for run_id in names if run_id not in results]:
                interrupt.add_note(
                    f"the stack goes on with {counted(len(going), 'run')} within the budget, "
                    f"and `fusewright cancel ID` stops one:\n{' '.join(going)}"
                )
            raise
        return [results[run_id] for run_id in names]

    def _send(self, problems: Problems, names: dict[str, str]) -> None:
        """Adds each problem's run to `names`, in order. Only a problem that has no run yet is sent."""
        journal, usable, reserved_usd = self.order.journal, dict[str, str](), 0.0
        for run in journal.runs:
            with contextlib.suppress(NotFoundError):  # A stack keeps results for a limited time.
                reply = self.client.get_result(run.run_id)
                if isinstance(reply, Envelope):
                    self._charge(run.run_id, reply)
                    if reply.payload.get("kind") in (CancelledError.__name__, ProviderError.__name__):
                        continue
                else:
                    reserved_usd += run.share_usd
                usable[run.source] = run.run_id
        left = SuiteBudget(self.suite.cap_usd, self.suite.spent_usd + reserved_usd, self.suite.replayed_usd)
        ways = sum(source not in usable for _, source in problems) or 1
        options = self.order.problem_options | {
            "airgap": not self.order.budget,
            "budget": self.order.limits(left, ways),
        }
        for name, source in problems:
            if not (run_id := usable.get(source)):
                run_id = self.client.optimize(source=source, filename=f"{name}.py", **options).id
                journal.add(Started(source=source, run_id=run_id, share_usd=left.share(ways)["suite_usd"]))
            names[run_id] = name

    def _first_answer(self, run_ids: Sequence[str]) -> tuple[str, Envelope]:
        """Waits, through restarts of the stack, for whichever run ends first."""
        answered = time.monotonic()
        while True:
            try:
                for run_id in run_ids:
                    reply = self.client.get_result(run_id, wait_s=2 if run_id == run_ids[-1] else 0)
                    answered = time.monotonic()
                    if isinstance(reply, Envelope):
                        return run_id, reply
            except UndecidedError:
                if time.monotonic() > answered + RETRY_FOR_S:
                    raise
                time.sleep(1)

    def _charge(self, run_id: str, reply: Envelope) -> None:
        """Adds a run's cost to the total. A failed run has no receipt, so the stack is asked; a refused one is free."""
        if self.order.budget and run_id not in self._charged:
            self._charged.add(run_id)
            with contextlib.suppress(NotFoundError):
                has_failed = reply.payload_type == "error"
                cost = self.client.view_run(run_id).cost if has_failed else reply.read(Optimized).receipt.cost
                self.suite.add(cost)
