"""This gate checks that the kernel is as good as an earlier receipt or verdict says that it was."""

from agent_runtime.contracts.jobs import VerifyJob
from agent_runtime.contracts.problem import sha256
from agent_runtime.contracts.verdict import Timing
from agent_runtime.errors import InputError
from agent_runtime.units import show_time
from gpu_runner.verify.context import Gate, RejectedError, VerificationContext

SLACK = 0.15


class Regression(Gate):
    name = "regression"

    def applies(self, context: VerificationContext) -> bool:
        return context.job.against is not None

    def run(self, context: VerificationContext) -> str:
        earlier, machine = context.job.against, context.job.prepared.machine
        assert earlier
        for name, version in machine.toolchain.items():
            if earlier.machine.toolchain.get(name, version) != version:
                context.notes.append(f"{name} was {earlier.machine.toolchain[name]}, and is {version}")
        if earlier.deterministic and context.findings.get("deterministic") is False:
            raise RejectedError("it was deterministic, and now its last bits vary from call to call")
        if earlier.outcome == "kernel" and context.findings["outcome"] == "partial":
            raise RejectedError("it did all its own work, and now leaves some to PyTorch")
        now: Timing | None = context.findings.get("timing")
        if not (now and earlier.timing):
            return f"still right; speed was not compared, as {'the earlier' if now else 'this'} run was not timed"
        return _compare_speed(context, now, earlier.timing, (earlier.machine.name, earlier.machine.threads))


def _compare_speed(context: VerificationContext, now: Timing, before: Timing, hardware: tuple[str, int]) -> str:
    """Compares the timings by the bounds that hold for each, so that only a proven slowdown is rejected."""
    if contention := now.contention or before.contention:
        run = "this" if now.contention else "the earlier"
        return f"still right; speed was not compared, as in {run} run {contention}"
    machine = context.job.prepared.machine
    # A timing with no solo time reused its inputs, and is not comparable in size either.
    is_alike = hardware == (machine.name, machine.threads) and before.solo_ms is not None
    shared = [name for name in now.baselines if name in before.baselines]
    for name in shared:
        least_before, most = before.bounds(name)[0], now.bounds(name)[1]
        if most < 1 < least_before or (is_alike and most < least_before * (1 - SLACK)):
            raise RejectedError(
                f"it ran at {before.claim(name)} the speed of {name}, and now at {now.claim(name)}; its own time went "
                f"from {show_time(before.kernel_ms.median)} to {show_time(now.kernel_ms.median)}"
            )
    if not is_alike:
        context.notes.append("the earlier timing was taken differently or elsewhere, so only a lost lead counts")
    if now.is_inconclusive or before.is_inconclusive:
        run = "this" if now.is_inconclusive else "the earlier"
        return f"still right; no regression was shown or ruled out, as {run} run's timing decided nothing"
    name = now.best_baseline if now.best_baseline in shared else "eager"
    return f"no regression: against {name} it is {now.claim(name)}, and it was {before.claim(name)}"


def require_comparable(job: VerifyJob) -> None:
    earlier, prepared = job.against, job.prepared
    if not earlier:
        return
    if not earlier.accepted:
        raise InputError("the earlier verdict is a rejection, so there is nothing to hold the kernel to")
    if earlier.backward != prepared.problem.backward:
        raise InputError(
            f"the earlier result was taken {'with' if earlier.backward else 'without'} --backward, so it cannot be "
            f"compared with one {'without' if earlier.backward else 'with'} it"
        )
    if earlier.input_shapes not in ((), prepared.input_shapes):
        then, now = ", ".join(earlier.input_shapes), ", ".join(prepared.input_shapes)
        raise InputError(f"the earlier result is for inputs {then}, and this problem's are {now}")
    # A receipt's hash is of the problem before it was resized or moved to the CPU, and that text is not here.
    is_other = earlier.problem_sha256 != prepared.problem.digest and not (prepared.sizes or prepared.notes)
    if is_other and earlier.kernel_sha256 != sha256(job.source):
        raise InputError("the earlier result is for another problem and another kernel")
