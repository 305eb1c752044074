"""One call of `make test-gpu`: it picks up the results so far, runs a slice, and says what is left."""

import glob
import hashlib
import importlib.metadata
import os
import platform
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from agent_runtime.errors import InputError, UndecidedError
from benchmarks.gpu import report
from benchmarks.gpu.results import REPORT, Folder, Result
from benchmarks.gpu.slices import Slice, Step
from benchmarks.gpu.steps import COLLECTION, Plan
from benchmarks.gpu.wheels import LIGER, ROOT

_SOURCES = ("fusewright", "orchestrator", "gpu_runner", "agent_runtime", "benchmarks", "tests")
_ASK_FOR_THE_GPU = "import torch; print(torch.cuda.get_device_name())"


def run(folder: Folder, length_s: float, only: Sequence[str], again: bool, is_rehearsal: bool) -> int:
    started = time.monotonic()
    results, code = folder.load(is_rehearsal), _digest_of_the_code()
    plan = Plan(results.steps, folder, is_rehearsal)
    stages = plan.stages()

    def planned() -> list[str]:
        return [step.name for stage in stages for step in stage.steps()]

    def is_chosen(name: str) -> bool:
        return not only or any(word in name for word in only)

    # The tests' steps have no names until they have been collected.
    if not any(map(is_chosen, [*planned(), "tests/"])) and COLLECTION in results.steps:
        raise InputError(f"no step has {' or '.join(only)} in its name; they are {', '.join(planned())}")
    machine = "no GPU" if is_rehearsal else _gpu_name()
    results.machines[machine] = _description(machine)
    for name, earlier in list(results.steps.items()):
        is_older = earlier.code != code
        is_repeated = is_chosen(name) and (again or (is_older and earlier.state == "failed"))
        if is_repeated or (is_older and name == COLLECTION):
            _forget(results.steps, name)

    def is_due(step: Step) -> bool:
        earlier = results.steps.get(step.name)
        return (is_chosen(step.name) or step.name == COLLECTION) and (not earlier or earlier.state == "cut")

    def record(name: str, result: Result, files: Path) -> None:
        _forget(results.steps, name)
        results.steps[name] = result.model_copy(update={"code": code, "machine": machine})
        folder.keep(name, files)
        folder.save(results, report.report(results, planned(), code))
        print(f"{result.duration_s:4.0f} s  {result.state:<6}  {name}: {result.detail}", flush=True)

    folder.save(results, report.report(results, planned(), code))
    Slice(length_s - (time.monotonic() - started), results.steps, record).run(stages, is_due)
    print(f"\n{report.summary(results, planned(), code)}\n\nWrote {folder.path / REPORT}")
    chosen = list(filter(is_chosen, planned()))
    if report.failed(results, chosen):
        return 1
    return UndecidedError.exit_code if report.unfinished(results, chosen) or not chosen else 0


def _forget(steps: dict[str, Result], name: str) -> None:
    """Drops a result, and for a problem the comparison of its kernel with Liger too."""
    steps.pop(name, None)
    steps.pop(name.replace("problems/", "liger/"), None)


def _digest_of_the_code() -> str:
    digest = hashlib.sha256()
    for file in sorted(file for name in _SOURCES for file in (ROOT / name).rglob("*")):
        if file.suffix in (".py", ".h", ".cpp"):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:12]


def _gpu_name() -> str:
    try:
        asked = subprocess.run([sys.executable, "-c", _ASK_FOR_THE_GPU], capture_output=True, text=True, timeout=90)
    except subprocess.TimeoutExpired:
        raise UndecidedError("torch did not open the GPU within 90 s") from None
    if asked.returncode:
        cause = asked.stderr.strip().rpartition("\n")[2]
        raise UndecidedError(f"torch finds no GPU ({cause}); --rehearse lets the CPU stand in")
    return asked.stdout.strip().rpartition("\n")[2]


def _description(machine: str) -> str:
    versions = [
        f"{name} {found.version}"
        for name in ("torch", "triton", LIGER)
        for found in list(importlib.metadata.distributions(name=name))[:1]
    ]
    host = f"{len(os.sched_getaffinity(0))} cores, Linux {platform.release()}, Python {platform.python_version()}"
    nodes = " ".join(sorted(glob.glob("/dev/nvidia*"))) or "no /dev/nvidia*"
    return f"Machine: {machine} ({nodes}); {host}, {', '.join(versions)}."
