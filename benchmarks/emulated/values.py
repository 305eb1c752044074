"""Checks a suite's values in emulation on the first target, and what every config needs on each."""

import time
from collections.abc import Sequence
from pathlib import Path

from agent_runtime.contracts.jobs import VerifyJob
from agent_runtime.core.findings import classify
from benchmarks.emulated.ours import delivered
from benchmarks.emulated.scorecard import table
from gpu_runner.service.runner import Runner
from gpu_runner.verify.gates.compile import compile_for_target

TARGETS = ("sm_90", "sm_80", "gfx942")


def row_for(runner: Runner, file: Path, with_values: bool) -> tuple[list[str], bool]:
    cells, is_sound, checked = [], True, set[str]()
    evidence, start = "not checked", time.monotonic()
    for target in TARGETS:
        found, source = delivered(runner, file, target)
        if with_values and source not in checked:  # A target that needs another schedule has it checked too.
            job = VerifyJob(prepared=found.prepared, source=source, other_batches=found.graph.other_batches())
            verdict = runner.verify(job)
            is_sound &= verdict.accepted
            evidence = verdict.evidence if verdict.accepted else classify(verdict)[1]
            launches = verdict.resources
            checked.add(source)
        else:
            launches = compile_for_target(runner.sandbox, found.prepared, source, "kernel.py")
        spilled = max(launch.spilled_bytes or 0 for launch in launches)
        is_sound &= not spilled
        registers = max(launch.registers or 0 for launch in launches)
        cells.append(f"{registers}, {spilled} spilled" if spilled else str(registers))
    return [file.stem, evidence, str(len(launches)), *cells, f"{time.monotonic() - start:.0f} s"], is_sound


def check(runner: Runner, files: Sequence[Path], with_values: bool) -> tuple[str, bool]:
    """Returns the report, and whether every kernel is right and spills nothing."""
    headings = ["problem", "evidence", "configs", *(f"registers on {target}" for target in TARGETS), "took"]
    rows, all_are_sound = [], True
    for file in files:
        cells, is_sound = row_for(runner, file, with_values)
        all_are_sound &= is_sound
        rows.append(cells)
        print(" | ".join(cells), flush=True)
    return table(headings, rows), all_are_sound
