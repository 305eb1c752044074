"""Check what this machine can do, and say how to get the rest."""

import argparse
from typing import TYPE_CHECKING

from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.jobs import TuneJob, VerifyJob
from agent_runtime.contracts.problem import Machine, Problem
from agent_runtime.contracts.schedule import Schedule
from agent_runtime.contracts.search import unpriced_note
from agent_runtime.core.findings import classify
from agent_runtime.core.loop.readiness import ready_llms, why_no_llm
from agent_runtime.errors import FusewrightError, UndecidedError
from agent_runtime.llm.checkup import check_provider
from agent_runtime.llm.prices import unpriced_llms
from agent_runtime.llm.settings import LlmSettings, load_settings
from agent_runtime.units import show_bytes
from agent_runtime.version import VERSION
from fusewright.cli.tables import hardware, mark, table
from fusewright.local import start_runner
from fusewright.terminal import Terminal, plain
from gpu_runner.problem.frameworks import FRAMEWORKS
from gpu_runner.toolchains import DSLS, GENERATED, ascendc
from orchestrator.settings import runs_folder
from orchestrator.workflow.drivers.files import check_destination

if TYPE_CHECKING:
    from gpu_runner.service.runner import Runner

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
    parser.add_argument(
        "--models", action="store_true", help="instead, make one tiny real call to each provider that you have named"
    )


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    terminal.subject = "doctor"
    if args.models:
        checks = _providers()
        return _report(terminal, checks, all(check.ok for check in checks), "is not ready to use models")
    basics, dsls, frameworks = [_runs()], [], []
    try:
        with start_runner(terminal.progress) as runner:
            memory = show_bytes(runner.sandbox.settings.memory_bytes)
            basics.append(Check(name="runner", ok=True, detail=f"{runner.isolation}; up to {memory} each"))
            dsls = [_dsl(runner, name) for name in runner.dsls]
            frameworks = [_framework(runner, name) for name in FRAMEWORKS]
    except FusewrightError as error:
        basics.append(Check(name="runner", ok=False, detail=str(error)))
    ready = all(check.ok for check in basics) and any(check.ok for check in dsls if check.name in GENERATED)
    return _report(terminal, [*basics, *dsls, *frameworks, _llms()], ready, "cannot optimise on this machine yet")


def _report(terminal: Terminal, checks: list[Check], ready: bool, otherwise: str) -> int:
    terminal.result(
        {"fusewright": VERSION, "ready": ready, "checks": [check.model_dump() for check in checks]},
        table(("check", "", ""), ((check.name, mark(check.ok, "yes", "no"), check.detail) for check in checks)),
        plain(f"Fusewright {VERSION} {'is ready' if ready else otherwise}.", "bold"),
    )
    return 0 if ready else UndecidedError.exit_code


def _runs() -> Check:
    try:
        check_destination(runs_folder())
    except FusewrightError as error:
        return Check(name="runs", ok=False, detail=f"{error}; set FUSEWRIGHT_HOME")
    return Check(name="runs", ok=True, detail=f"kept in {runs_folder()}")


def _llms() -> Check:
    """Checks the LLM settings without calling a provider, which would cost money."""
    try:
        found = ready_llms()
    except FusewrightError as error:
        found = str(error)
    if isinstance(found, str):
        return Check(name="models", ok=False, detail=found)
    named = ", then ".join(found.ladder) or "a recording"
    detail = f"{named} (not called without --models); up to {found.budget.for_one_run()}"
    if unpriced := unpriced_llms(found):
        detail += f"; {unpriced_note(unpriced)}"
    return Check(name="models", ok=True, detail=detail)


def _providers() -> list[Check]:
    try:
        settings = load_settings(to_diagnose=True)
    except FusewrightError as error:
        return [Check(name="models", ok=False, detail=str(error))]
    checks = [_provider(settings, name) for name in dict.fromkeys(settings.ladder)]
    return checks or [Check(name="models", ok=False, detail=why_no_llm())]


def _provider(settings: LlmSettings, name: str) -> Check:
    try:
        return Check(name=name, ok=True, detail=check_provider(settings, name))
    except FusewrightError as error:
        return Check(name=name, ok=False, detail=str(error))


def _dsl(runner: "Runner", dsl: str) -> Check:
    """Checks a DSL's toolchain. If the generator writes that DSL, a small kernel is made and verified."""
    try:
        machine = runner.machine(dsl, or_emulated=True)
        if dsl in GENERATED:
            found = runner.inspect(Problem(source=PROBE, dsl=dsl))
            candidate = runner.tune(TuneJob(prepared=found.prepared, graph=found.graph, schedules=(Schedule(),)))
            verdict = runner.verify(VerifyJob(prepared=found.prepared, source=candidate.source, timing=False, seed=0))
            if not verdict.accepted:
                return Check(name=dsl, ok=False, detail=classify(verdict)[1])
    except FusewrightError as error:
        return Check(name=dsl, ok=False, detail=str(error).removeprefix("cannot be decided: "))
    if machine.emulates and not machine.emulates.has_stand_in:
        return Check(name=dsl, ok=False, detail=f"kernels can be written, and are unchecked. {ascendc.ADVICE}")
    evidence = f"emulated, for {', '.join(DSLS[dsl].targets)}" if machine.emulates else hardware(machine)
    return Check(name=dsl, ok=True, detail=f"{evidence}; {_versions(machine)}")


def _framework(runner: "Runner", name: str) -> Check:
    try:
        return Check(name=name, ok=True, detail=_versions(runner.toolchains.machine("cpp", None, name)))
    except FusewrightError as error:
        return Check(name=name, ok=False, detail=str(error))


def _versions(machine: Machine) -> str:
    return ", ".join(f"{name} {version}" for name, version in machine.toolchain.items())
