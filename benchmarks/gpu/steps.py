"""What is run on a GPU, the most valuable first, and how each step's output is read."""

import collections
import functools
import importlib.util
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

from agent_runtime.contracts.receipt import Receipt
from agent_runtime.contracts.verdict import Timing
from benchmarks.gpu.results import Folder, Result, Rival
from benchmarks.gpu.slices import STDOUT, Stage, Step
from benchmarks.gpu.wheels import ROOT
from benchmarks.suite import FUSED, with_scaled_batch

PROBLEMS = ROOT / "benchmarks" / "problems" / "gpu"
SMOKE, UNCONFINED, COLLECTION = "smoke/optimize", "smoke/unconfined", "smoke/collection"
IN_LIGER = ("add_rmsnorm", "cross_entropy", "gated_mlp", "vocabulary_softmax")
BATCH_FACTOR = 8
TESTS_PER_STEP = 5
"""Each step pays for importing torch, and a sticky CUDA error fails the rest of its tests."""
_PYTEST = (sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "gpu")
_NO_PLUGINS = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
_SMALL_PROBLEM = """import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return (x * x.sigmoid()).softmax(-1)


def get_inputs():
    return [torch.randn(4, 96, dtype=torch.bfloat16)]
"""


class Plan:
    def __init__(self, results: Mapping[str, Result], folder: Folder, is_rehearsal: bool) -> None:
        self._results, self._folder, self._is_rehearsal = results, folder, is_rehearsal

    def stages(self) -> list[Stage]:
        cores = len(os.sched_getaffinity(0))

        def stage(steps: Callable[[], list[Step]], lanes: int, usual_s: float, limit_s: float) -> Stage:
            return Stage(lambda: list(map(self._as_the_smoke_test_allows, steps())), max(lanes, 1), usual_s, limit_s)

        return [
            Stage(self._smoke, 2, 30, 240),
            Stage(self._smoke_unconfined, 1, 30, 240),
            stage(self._problems, min(cores // 5, 3), 150, 360),
            stage(self._liger, min(cores // 4, 2), 30, 120),
            stage(self._tests, min(cores // 2, 8), 45, 300),
            stage(self._fused, min(cores // 4, 4), 60, 240),
        ]

    def _state(self, name: str) -> str | None:
        return self._results[name].state if name in self._results else None

    def _as_the_smoke_test_allows(self, step: Step) -> Step:
        """If only the sandbox stands in the way, the rest goes without it. All that runs is this repository's code."""
        if (self._state(SMOKE), self._state(UNCONFINED)) == ("failed", "passed"):
            return replace(step, environment={**step.environment, "FUSEWRIGHT_CONFINE": "0"})
        return step

    def _smoke(self) -> list[Step]:
        """Only the files that hold GPU tests are collected, since others import what the machine does not have."""
        files = [file for file in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in file.read_text()]
        command = [*_PYTEST, "--collect-only", *(str(file.relative_to(ROOT)) for file in files)]
        return [self._optimize(SMOKE, _SMALL_PROBLEM), Step(COLLECTION, command, _collected, environment=_NO_PLUGINS)]

    def _smoke_unconfined(self) -> list[Step]:
        step = replace(self._optimize(UNCONFINED, _SMALL_PROBLEM), environment={"FUSEWRIGHT_CONFINE": "0"})
        return [step] if self._state(SMOKE) == "failed" else []

    def _problems(self) -> list[Step]:
        return [self._optimize(f"problems/{file.stem}", file.read_text()) for file in sorted(PROBLEMS.glob("*.py"))]

    def _liger(self) -> list[Step]:
        if self._is_rehearsal or not importlib.util.find_spec("liger_kernel"):
            return []
        steps = []
        for name in IN_LIGER:
            if kernel := self._folder.kept(f"problems/{name}", "out/kernel.py"):
                command = [sys.executable, "-m", "benchmarks.gpu.liger", str(PROBLEMS / f"{name}.py"), "{}/kernel.py"]
                steps.append(Step(f"liger/{name}", command, _rival, {"kernel.py": kernel}))
        return steps

    def _tests(self) -> list[Step]:
        by_file = collections.defaultdict(list)
        for test in self._results[COLLECTION].collected if COLLECTION in self._results else ():
            by_file[test.partition("::")[0].removesuffix(".py")].append(test)
        steps = []
        for file, tests in by_file.items():
            for first in range(0, len(tests), TESTS_PER_STEP):
                own = tests[first : first + TESTS_PER_STEP]
                command = [*_PYTEST, "-v", "--tb=short", "--junitxml={}/junit.xml", *own]
                steps.append(Step(f"{file}/{first + 1}-{first + len(own)}", command, _tested, environment=_NO_PLUGINS))
        return steps

    def _fused(self) -> list[Step]:
        sources = {file.stem: with_scaled_batch(file.read_text(), BATCH_FACTOR) for file in sorted(FUSED.glob("*.py"))}
        return [self._optimize(f"fused/{name}", source) for name, source in sources.items()]

    def _optimize(self, name: str, source: str) -> Step:
        target = "sm_90" if self._is_rehearsal else "cuda"
        command = [sys.executable, "-m", "fusewright", "optimize", "{}/problem.py", "--out", "{}/out", "--airgap"]
        read = functools.partial(optimized, needs_kernel=name.startswith("smoke/"))
        return Step(name, [*command, "--dsl", "triton", "--target", target, "--json"], read, {"problem.py": source})


def optimized(folder: Path, status: int, needs_kernel: bool = False) -> Result:
    document = json.loads((folder / STDOUT).read_text())
    if "outcome" not in document:
        return Result(state="failed", detail=document["error"]["message"])
    receipt = Receipt.model_validate(document)
    timing = receipt.timing or next((attempt.timing for attempt in reversed(receipt.attempts) if attempt.timing), None)
    fault = document["error"]["message"] if status else _fault(receipt, timing, needs_kernel)
    return Result(
        state="failed" if fault else "passed",
        detail=fault or receipt.summary,
        diagnosis="\n".join(_remarks(receipt)),
        retry="time" if timing and timing.contention else None,
        outcome=receipt.outcome,
        timing=timing,
    )


def _fault(receipt: Receipt, timing: Timing | None, needs_kernel: bool) -> str | None:
    """Returns why a run that ended well still gives no figure to quote."""
    if timing and timing.contention:
        return f"the timing decided nothing: {timing.contention}"
    if timing and "torch.compile" not in timing.baselines:
        return "torch.compile failed, so eager was the only baseline"
    if needs_kernel and not (timing or receipt.evidence == "emulated"):
        return f"no kernel was checked: {receipt.summary}"
    return None


def _remarks(receipt: Receipt) -> Iterator[str]:
    """Yields what went wrong on the way. A note may tell of an input set that was skipped for lack of memory."""
    for number, attempt in enumerate(receipt.attempts, 1):
        for failure in dict.fromkeys(trial.failure for trial in attempt.trials if trial.failure):
            yield f"Attempt {number} dropped a schedule: {failure}"
        for gate in attempt.gates:
            if not gate.passed:
                yield f"Attempt {number} failed the {gate.gate} gate: {gate.detail}"
            yield from (f"Attempt {number}, {gate.gate} gate: {note}" for note in gate.notes)


def _collected(folder: Path, status: int) -> Result:
    """One file that cannot be imported fails this step, and the other files' tests still run."""
    lines = (folder / STDOUT).read_text().splitlines()
    tests = tuple(line for line in lines if line.startswith("tests/") and "::" in line.split(" ")[0])
    detail = f"{len(tests)} GPU tests were collected" + (f", and pytest exited with status {status}" if status else "")
    return Result(state="failed" if status else "passed", detail=detail, collected=tests)


def _tested(folder: Path, status: int) -> Result:
    counts, failures = collections.Counter[str](), []
    for case in ElementTree.parse(folder / "junit.xml").iter("testcase"):
        faults = [*case.iter("failure"), *case.iter("error")]
        counts["failed" if faults else "passed" if case.find("skipped") is None else "skipped"] += 1
        failures += [f"{case.get('name')}:\n{fault.text}" for fault in faults]
    return Result(
        state="failed" if status else "passed",
        detail=", ".join(f"{count} {state}" for state, count in counts.items()) or "no test ran",
        diagnosis="\n\n".join(failures),
        tests=dict(counts),
    )


def _rival(folder: Path, status: int) -> Result:
    rival = Rival.model_validate_json((folder / STDOUT).read_text().strip().rpartition("\n")[2])
    return Result(state="passed", detail=f"Fusewright's speed-up over it is {rival.speedup}", rival=rival)
