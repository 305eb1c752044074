"""This gate checks, without the hardware, that every launch config compiles at the real shapes and fits the target."""

from agent_runtime.contracts.problem import Prepared
from agent_runtime.contracts.verdict import Resources
from agent_runtime.units import counted, show_bytes
from gpu_runner.problem.source import as_if_on_gpu
from gpu_runner.sandbox.processes import ChildError, Sandbox
from gpu_runner.toolchains import DSLS
from gpu_runner.verify.context import (
    COMPILE_LIMIT_S,
    Gate,
    RejectedError,
    UncheckedError,
    VerificationContext,
    ask_reference,
    launches_of,
)


class Compile(Gate):
    name = "compile"

    def applies(self, context: VerificationContext) -> bool:
        return context.emulated

    def run(self, context: VerificationContext) -> str:
        job, target = context.job, context.job.prepared.machine.aim.target
        launches = compile_for_target(context.sandbox, job.prepared, job.source, job.filename)
        context.findings["resources"] = launches
        if not launches:
            return f"it launches nothing that is written in {job.prepared.dsl}"
        spilling = [launch for launch in launches if launch.spilled_bytes]
        context.notes += [f"{r.label} keeps {r.spilled_bytes} bytes a thread in memory" for r in spilling]
        registers, shared = (max(getattr(r, field) or 0 for r in launches) for field in ("registers", "shared_bytes"))
        spills = "some spills" if context.notes else "no spills"
        usage = f": up to {registers} registers and {show_bytes(shared)} of shared memory, {spills}"
        done = f"{counted(len(launches), 'launch config')} compiled for {target} at the real shapes"
        return done + usage if registers else done


def compile_for_target(sandbox: Sandbox, prepared: Prepared, source: str, filename: str) -> tuple[Resources, ...]:
    """Compiles each launch at the problem's own shapes. Raises `RejectedError` or `UncheckedError`."""
    problem, target = prepared.problem, prepared.machine.aim.target
    if not DSLS[prepared.dsl].emulator:
        raise UncheckedError(f"nothing can compile or run {prepared.dsl} without its own toolchain and an {target}")
    with sandbox.child("compiler", "cpu", problem.timeout_s) as child:
        ask_reference(child, "load", problem.model_dump_json(), target, at_least_s=4 * problem.timeout_s)
        child.decides = False
        try:
            limit_s = min(COMPILE_LIMIT_S, 5 * problem.timeout_s)
            child.call("compile", as_if_on_gpu(source, filename), filename, at_least_s=limit_s)
        except ChildError as error:
            launches_of(child)
            raise RejectedError(str(error)) from None
        return launches_of(child)
