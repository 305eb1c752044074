"""Does what kernel-gen asks of its workbench, and words the answer for an LLM."""

from collections.abc import Sequence

from agent_runtime.contracts.jobs import VerifyJob
from agent_runtime.contracts.verdict import Resources, Verdict
from agent_runtime.contracts.workbench import Action, TryResult
from agent_runtime.units import show_bytes
from gpu_runner.sandbox.processes import ChildError, Sandbox
from gpu_runner.service.workbench.quick import QuickTiming, QuickValues, WarmBuilds
from gpu_runner.service.workbench.warm import Warm
from gpu_runner.verify.cascade import GATES, judge
from gpu_runner.verify.context import Gate, RejectedError, VerificationContext, options_of, probe_of
from gpu_runner.verify.gates.build import Build
from gpu_runner.verify.gates.compile import Compile
from gpu_runner.verify.gates.own_work import OwnWork
from gpu_runner.verify.gates.reduced import Shapes

MOST_CHARACTERS = 8000


def try_out(sandbox: Sandbox, warm: Warm, job: VerifyJob, action: Action, rival: str | None) -> TryResult:
    """Runs the gates that the action needs. Their verdict goes no further than the words that are returned."""

    def judged(*gates: Gate) -> Verdict:
        seeded = job.model_copy(update={"seed": warm.seed})
        try:
            return judge(sandbox, seeded, lambda _: None, (WarmBuilds(warm), *gates))
        finally:
            warm.trim_builds()

    machine = job.prepared.machine
    if action == "build":
        return _told(judged(Compile() if machine.emulates else Build()))
    if action == "check":
        return _told(judged(Compile(), Shapes(), Build(), QuickValues(warm), OwnWork()), ("values",))
    if action == "check all":
        return _told(judged(*GATES), ("values", "behaviour"))
    if action == "assembly":
        return _told(judged(_HotLoops() if machine.aim.device == "cpu" else _ResourceReport()))
    if machine.emulates:
        verdict = judged(_Scorecard())
        return _told(verdict).model_copy(update={"charge": verdict.scorecard and verdict.scorecard.charge})
    result = _told(judged(Build(), timing := QuickTiming(warm, rival)))
    if timing.rival_fault:
        return TryResult(passed=False, text=timing.rival_fault[:MOST_CHARACTERS], rival_failed=True)
    return result.model_copy(update=dict(zip(("time_ms", "rival_ms"), timing.times_ms or (), strict=False)))


def _told(verdict: Verdict, gates: Sequence[str] = ()) -> TryResult:
    """On a pass, it gives what the named gates found, or else the last one."""
    if verdict.undecided:
        return TryResult(passed=False, text=f"It cannot be checked here: {verdict.undecided}")
    if failure := verdict.failure:
        return TryResult(passed=False, text=f"It failed ({failure.gate}): {failure.report}"[:MOST_CHARACTERS])
    shown = [gate for gate in verdict.gates if gate.gate in gates] or verdict.gates[-1:]
    lines = [line for gate in shown for line in (gate.detail, *gate.notes)]
    return TryResult(passed=True, text="\n".join(lines)[:MOST_CHARACTERS])


class _HotLoops(Gate):
    name = "profile"

    def run(self, context: VerificationContext) -> str:
        sampler, limit_s = context.child("sampler", context.builds), 3 * context.problem.timeout_s
        sampler.call("use", context.ask_reference("own_inputs"))
        sampler.decides = False
        try:
            given = (context.job.source, context.init_args, options_of(context.problem))
            sampler.call("try_out", 0, *given, at_least_s=limit_s)
            return str(sampler.call("profile", 0, probe_of(context.sandbox), at_least_s=limit_s))
        except ChildError as error:
            raise RejectedError(str(error)) from None


class _Scorecard(Compile):
    def run(self, context: VerificationContext) -> str:
        told = super().run(context)
        return scorecard.report() if (scorecard := context.findings["scorecard"]) else told


class _ResourceReport(Compile):
    def applies(self, context: VerificationContext) -> bool:
        return True  # The report is wanted on the hardware too.

    def run(self, context: VerificationContext) -> str:
        told = super().run(context)
        return "\n".join(map(_usage, context.findings["resources"])) or told


def _usage(launch: Resources) -> str:
    figures = [
        launch.grid and f"grid {' x '.join(map(str, launch.grid))}",
        launch.threads and f"{launch.threads} threads a block",
        launch.registers and f"{launch.registers} registers a thread",
        launch.spilled_bytes is not None and f"{launch.spilled_bytes} bytes a thread spilled",
        launch.shared_bytes is not None and f"{show_bytes(launch.shared_bytes)} of shared memory",
    ]
    return f"{launch.label}: {', '.join(figure for figure in figures if isinstance(figure, str))}"
