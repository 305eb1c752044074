"""Without the hardware: every launch, in every config, compiles for the target at the real shapes and fits it."""

from collections.abc import Sequence

from agent_runtime.contracts.problem import Prepared
from agent_runtime.contracts.verdict import Resources
from agent_runtime.units import counted, show_bytes
from gpu_runner.problem.source import as_if_on_gpu
from gpu_runner.sandbox.processes import ChildError, Sandbox
from gpu_runner.toolchains import DSLS
from gpu_runner.verify.context import COMPILE_LIMIT_S, Bench, RejectedError, UncheckedError, ask_reference, launches_of


class Compile:
    name = "compile"

    def applies(self, bench: Bench) -> bool:
        return bench.emulated

    def run(self, bench: Bench) -> str:
        job, target = bench.job, bench.job.prepared.machine.aim.target
        launches = bench.findings["resources"] = compile_for_target(
            bench.sandbox, job.prepared, job.source, job.filename
        )
        if not launches:
            return f"it launches nothing that is written in {job.prepared.dsl}"
        bench.notes += [
            f"{r.label} keeps {r.spilled_bytes} bytes a thread in memory" for r in launches if r.spilled_bytes
        ]
        registers, shared = (max(getattr(r, field) or 0 for r in launches) for field in ("registers", "shared_bytes"))
        spills = "some spills" if bench.notes else "no spills"
        usage = f": up to {registers} registers and {show_bytes(shared)} of shared memory, {spills}" * bool(registers)
        return f"{counted(len(launches), 'launch config')} compiled for {target} at the real shapes{usage}"


def compile_for_target(
    sandbox: Sandbox, prepared: Prepared, source: str, filename: str, doubled: Sequence[int] = ()
) -> tuple[Resources, ...]:
    """`doubled` are inputs to make twice as long. Raises `RejectedError` or `UncheckedError`."""
    problem, target = prepared.problem, prepared.machine.aim.target
    if not DSLS[prepared.dsl].emulator:
        raise UncheckedError(f"nothing can compile or run {prepared.dsl} without its own toolchain and an {target}")
    with sandbox.child("compiler", "cpu", problem.timeout_s) as child:
        ask_reference(child, "load", problem.model_dump_json(), target, at_least_s=4 * problem.timeout_s)
        child.call("double", list(doubled))
        child.decides = False
        try:
            limit_s = min(COMPILE_LIMIT_S, 5 * problem.timeout_s)
            child.call("compile", as_if_on_gpu(source, filename), filename, at_least_s=limit_s)
        except ChildError as error:
            launches_of(child)
            raise RejectedError(str(error)) from None
        return launches_of(child)
