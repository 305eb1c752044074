"""The whole suite as Triton with no GPU: values on the first target, and what every config needs on each."""

import argparse
import sys
import time
from pathlib import Path

from agent_runtime.contracts.jobs import DesignRequest, TuneJob, VerifyJob
from agent_runtime.contracts.problem import Problem
from agent_runtime.core.findings import classify
from gpu_runner.compiler.tuning.space import schedules_for
from gpu_runner.problem.source import read_source
from gpu_runner.service.runner import Runner
from gpu_runner.verify.gates.compile import compile_for_target

PROBLEMS = Path(__file__).parent / "problems"
TARGETS = ("sm_90", "sm_80", "gfx942")


def row_for(runner: Runner, file: Path, with_values: bool) -> tuple[list[str], bool]:
    cells, is_sound, checked = [], True, set[str]()
    evidence, start = "not checked", time.monotonic()
    for target in TARGETS:
        found = runner.inspect(Problem(source=read_source(file), dsl="triton", target=target))
        schedules = schedules_for(DesignRequest(partition=found.partition, machine=found.prepared.machine))
        source = runner.tune(TuneJob(prepared=found.prepared, graph=found.graph, schedules=schedules)).source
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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="problems' names")
    parser.add_argument("--no-values", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("out/emulated"), help="gets results.md")
    args = parser.parse_args()
    headings = ["problem", "evidence", "configs", *(f"registers on {target}" for target in TARGETS), "took"]
    lines, failures = [f"| {' | '.join(cells)} |" for cells in (headings, ["---"] * len(headings))], 0
    with Runner() as runner:
        for file in (file for part in ("fused", "contraction") for file in sorted((PROBLEMS / part).glob("*.py"))):
            if file.stem in (args.only or [file.stem]):
                cells, is_sound = row_for(runner, file, not args.no_values)
                failures += not is_sound
                lines.append(f"| {' | '.join(cells)} |")
                print(lines[-1], flush=True)
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "results.md").write_text("\n".join([*lines, ""]))
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
