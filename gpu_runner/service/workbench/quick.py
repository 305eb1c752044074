"""The short forms of the gates. They use the gates' own cases, tolerance and clock, on fewer inputs and rounds."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from agent_runtime.errors import InputError
from agent_runtime.units import show_time
from gpu_runner.problem.cases import EVERY_SET
from gpu_runner.problem.special import INFINITIES, Placing
from gpu_runner.sandbox.processes import Child
from gpu_runner.service.workbench.warm import Warm
from gpu_runner.toolchains import DSLS
from gpu_runner.verify.context import Gate, RejectedError, VerificationContext, ask_reference, probe_of
from gpu_runner.verify.gates.benchmark import KERNEL, Benchmark
from gpu_runner.verify.gates.special import ruined_gradients
from gpu_runner.verify.gates.timing import case_to_time, ripple_for
from gpu_runner.verify.reference.reference import Case

QUICK_SETS = ("normal", "x100", "whole numbers")
"""Between them these show wrong arithmetic, an overflow and a wrongly broken tie."""
FEWEST_ROUNDS, MOST_ROUNDS, TIMING_MS = 3, 15, 500

_Trial = tuple[str, Case, bool]
"""A label, a case, and whether it has the tolerance of a stress input."""


@dataclass
class WarmBuilds(Gate):
    """This comes before the other gates, and has them build in the problem's lasting cache."""

    warm: Warm
    name = "set-up"

    def run(self, context: VerificationContext) -> str:
        context.builds = self.warm.builds.name
        if not context.emulated:  # There, the compile gate does this.
            lasting = context.sandbox.lasting_folder("probe")
            DSLS[context.job.prepared.dsl].prepare(context.job.source, lasting, context.builds)
        return ""


@dataclass
class QuickValues(Gate):
    warm: Warm
    name = "values"

    def run(self, context: VerificationContext) -> str:
        # A case with dropout holds the masks of one kernel, and an emulated one is of a form that the kernel chose.
        is_reusable = not (context.has_dropout or context.emulated)
        trials = self.warm.kept("checks", lambda: _trials(context)) if is_reusable else _trials(context)
        labels, used = list[str](), 0.0
        for label, case, stress in trials:
            used = max(used, context.run(case, label, stress))
            if not labels:
                fenced = "fenced and poisoned memory"
                context.check_fenced(context.ask_candidate(fenced, "guarded", "end"), case, fenced, stress)
            labels.append(label)
        context.review_conduct()
        return f"right on {'; '.join(labels)}, using at most {used:.0%} of the tolerance"


def _trials(context: VerificationContext) -> Iterator[_Trial]:
    wanted: list[tuple[str, str, dict[int, int]]] = [(name, f"'{name}'", {}) for name in QUICK_SETS]
    if context.job.other_batches and not context.is_reduced:
        leading = min(context.job.other_batches, key=lambda sizes: sum(sizes.values()))
        wanted.append(("normal", f"batch size {', '.join(map(str, dict.fromkeys(leading.values())))}", leading))
    is_any_usable = False
    for k, (name, label, leading) in enumerate(wanted):
        if not isinstance(case := context.ask_reference("case", name, context.seed + k, leading), str):
            is_any_usable = True
            yield label, case, EVERY_SET[name].stress
    if not is_any_usable:
        yield "'own inputs'", context.usable_case(("own inputs",), context.seed)[0], False
    seen = {INFINITIES}
    for placing in (Placing(*given) for given in context.ask_reference("special_placings", context.seed)):
        if placing.name in seen:
            continue
        if isinstance(case := context.ask_reference("special_case", placing, context.seed), str):
            continue
        seen.add(placing.name)
        ruined_gradients(case, placing)
        yield f"'{placing.name}' in input {', '.join(map(str, placing.targets))}", case, True


@dataclass
class QuickTiming(Gate):
    warm: Warm
    rival: str | None
    """The source of a kernel to time it beside. Without one, that is eager."""
    times_ms: tuple[float, float] | None = None
    rival_fault: str | None = None
    name = "timing"

    def run(self, context: VerificationContext) -> str:
        ((given, ripple),) = self.warm.kept("timing", lambda: [_inputs_to_time(context)])
        try:
            return self._timed(context, given, ripple)
        except InputError as error:  # This is how a failure on eager's side arrives.
            if self.rival is None:
                raise
            self.rival_fault = str(error).removeprefix("the reference failed: ")
            raise RejectedError(self.rival_fault) from None

    def _timed(self, context: VerificationContext, given: list[object], ripple: float) -> str:
        context.baselines = self._other_side(context)
        context.ask_candidate("the inputs used for timing", "get_set", *given, ripple, probe_of(context.sandbox))
        ask_reference(context.baselines, "get_set", *given, ripple, probe_of(context.sandbox))
        benchmark = Benchmark(context, ["eager"])
        with context.sandbox.lease(context.device), benchmark.alone():
            benchmark.warm_up()
            round_ms = sum(burst.wall_ms for burst in benchmark.pairs[-1])
            rounds = [benchmark.round() for _ in range(min(max(int(TIMING_MS / round_ms), FEWEST_ROUNDS), MOST_ROUNDS))]
        quiet = [bursts for bursts in rounds if not any(burst.disturbance for burst in bursts.values())]
        own, other = ([bursts[name].time_ms for bursts in quiet or rounds] for name in (KERNEL, "eager"))
        own_ms, other_ms = self.times_ms = statistics.median(own), statistics.median(other)
        ratios = [theirs / ours for ours, theirs in zip(own, other, strict=True)]
        return (
            f"{show_time(own_ms)} against {show_time(other_ms)}, or {other_ms / own_ms:.2f} times the speed "
            f"({min(ratios):.2f} to {max(ratios):.2f} in {len(own)} rounds{'' if quiet else ' on a busy machine'})"
        )

    def _other_side(self, context: VerificationContext) -> Child:
        """A kernel's process answers a benchmark as the baselines' does, so a rival can take eager's place."""
        if self.rival is None:
            child = context.child("baselines")
            ask_reference(child, "load", context.problem.model_dump_json())
            return child
        job, candidate = context.job, context.candidate
        context.job = job.model_copy(update={"source": self.rival})
        try:
            context.load_candidate()
            return context.candidate
        except RejectedError as error:
            raise InputError(str(error)) from None
        finally:
            context.job, context.candidate = job, candidate


def _inputs_to_time(context: VerificationContext) -> tuple[list[object], float]:
    case = case_to_time(context, context.seed)
    return [case["inputs"], case["state"], case["updated"]], ripple_for(context, context.seed)
