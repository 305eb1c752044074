"""Check what this machine can do, by building and verifying a small kernel in each DSL."""

import argparse
from collections.abc import Iterator
from typing import TYPE_CHECKING

from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.jobs import TuneJob, VerifyJob
from agent_runtime.contracts.problem import Problem
from agent_runtime.contracts.schedule import Schedule
from agent_runtime.errors import FusewrightError, UndecidedError
from agent_runtime.llm.readiness import ready_models
from agent_runtime.units import show_bytes
from agent_runtime.version import VERSION
from fusewright.local import start_runner
from fusewright.tables import hardware, mark, table
from fusewright.terminal import Terminal, plain
from orchestrator.files import check_destination
from orchestrator.settings import runs_folder

if TYPE_CHECKING:
    from gpu_runner.runner import Runner

PROBE = """import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return x.softmax(-1)

def get_inputs():
    return [torch.randn(8, 100)]
"""


class Check(Contract):
    name: str
    ok: bool
    detail: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes only `--json`."""


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    terminal.subject = "doctor"
    basics, dsls = [_runs()], []
    try:
        with start_runner(terminal.progress) as runner:
            memory = show_bytes(runner.sandbox.settings.memory_bytes)
            basics.append(Check(name="runner", ok=True, detail=f"{runner.isolation}; up to {memory} each"))
            dsls = list(_dsls(runner))
    except FusewrightError as error:
        basics.append(Check(name="runner", ok=False, detail=str(error)))
    ready = all(check.ok for check in basics) and any(check.ok for check in dsls)
    checks = [*basics, *dsls, _models()]
    terminal.result(
        {"fusewright": VERSION, "ready": ready, "checks": [check.model_dump() for check in checks]},
        table(("check", "", ""), ((check.name, mark(check.ok, "yes", "no"), check.detail) for check in checks)),
        plain(f"Fusewright {VERSION} {'is ready' if ready else 'cannot optimise on this machine yet'}.", "bold"),
    )
    return 0 if ready else UndecidedError.exit_code


def _runs() -> Check:
    try:
        check_destination(runs_folder())
    except FusewrightError as error:
        return Check(name="runs", ok=False, detail=f"{error}; set FUSEWRIGHT_HOME")
    return Check(name="runs", ok=True, detail=f"kept in {runs_folder()}")


def _models() -> Check:
    """None is called, as that would cost money."""
    try:
        found = ready_models()
    except FusewrightError as error:
        found = str(error)
    if isinstance(found, str):
        return Check(name="models", ok=False, detail=found)
    return Check(name="models", ok=True, detail=f"{', then '.join(found.ladder) or 'a recording'} (not called)")


def _dsls(runner: "Runner") -> Iterator[Check]:
    for dsl in runner.dsls:
        try:
            found = runner.inspect(Problem(source=PROBE, dsl=dsl))
            candidate = runner.tune(TuneJob(prepared=found.prepared, graph=found.graph, schedules=(Schedule(),)))
            verdict = runner.verify(VerifyJob(prepared=found.prepared, source=candidate.source, timing=False, seed=0))
        except FusewrightError as error:
            yield Check(name=dsl, ok=False, detail=str(error).removeprefix("cannot be decided: "))
            continue
        tools = ", ".join(f"{name} {version}" for name, version in verdict.machine.toolchain.items())
        detail = verdict.failure.detail if verdict.failure else f"{hardware(verdict.machine)}; {tools}"
        yield Check(name=dsl, ok=verdict.accepted, detail=detail)
