"""The kernel is as good as an earlier receipt or verdict says that it was."""

from agent_runtime.contracts.jobs import VerifyJob
from agent_runtime.contracts.problem import sha256
from agent_runtime.contracts.verdict import Timing
from agent_runtime.errors import InputError, UndecidedError
from agent_runtime.units import show_time
from gpu_runner.gates.base import Bench, RejectedError

SLACK = 0.15


class Regression:
    name = "regression"

    def applies(self, bench: Bench) -> bool:
        return bench.job.against is not None

    def run(self, bench: Bench) -> str:
        earlier, machine = bench.job.against, bench.job.prepared.machine
        assert earlier
        for name, version in machine.toolchain.items():
            if earlier.machine.toolchain.get(name, version) != version:
                bench.notes.append(f"{name} was {earlier.machine.toolchain[name]}, and is {version}")
        if earlier.deterministic and bench.findings.get("deterministic") is False:
            raise RejectedError("it was deterministic, and now its last bits vary from call to call")
        if earlier.outcome == "kernel" and bench.findings["outcome"] == "partial":
            raise RejectedError("it did all its own work, and now leaves some to PyTorch")
        now: Timing | None = bench.findings.get("timing")
        if not (now and earlier.timing):
            return f"still right; speed was not compared, as {'the earlier' if now else 'this'} run was not timed"
        if not now.steady:
            raise UndecidedError(
                "cannot be decided: this run's times are too unsteady to compare; is the machine busy?"
            )
        # A timing with no solo time reused its inputs, and is not comparable in size either.
        is_alike = (earlier.machine.name, earlier.machine.threads) == (machine.name, machine.threads)
        is_alike &= earlier.timing.solo_ms is not None and earlier.timing.steady
        for name in [name for name in now.baselines if name in earlier.timing.baselines]:
            was, ratio = earlier.timing.baselines[name], now.baselines[name].speedup
            if (was.beaten and ratio.high < 1) or (is_alike and ratio.high < was.speedup.low * (1 - SLACK)):
                raise RejectedError(
                    f"it ran at {was.speedup} the speed of {name}, and now at {ratio}; its own time went from "
                    f"{show_time(earlier.timing.kernel_ms.median)} to {show_time(now.kernel_ms.median)}"
                )
        if not is_alike:
            bench.notes.append("the earlier timing was taken differently or elsewhere, so only a lost lead counts")
        return f"no regression: {now.speedup} the faster baseline's speed, and it was {earlier.timing.speedup}"


def require_comparable(job: VerifyJob) -> None:
    earlier, prepared = job.against, job.prepared
    if not earlier:
        return
    if not earlier.accepted:
        raise InputError("the earlier verdict is a rejection, so there is nothing to hold the kernel to")
    if earlier.input_shapes not in ((), prepared.input_shapes):
        then, now = ", ".join(earlier.input_shapes), ", ".join(prepared.input_shapes)
        raise InputError(f"the earlier result is for inputs {then}, and this problem's are {now}")
    # A receipt's hash is of the problem before it was resized or moved to the CPU, and that text is not here.
    is_other = earlier.problem_sha256 != sha256(prepared.problem.source) and not (prepared.sizes or prepared.notes)
    if is_other and earlier.kernel_sha256 != sha256(job.source):
        raise InputError("the earlier result is for another problem and another kernel")
