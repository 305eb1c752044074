"""This gate times the kernel and the baselines in turn, on new values for every call, and checks the calls' results."""

import contextlib
import math
import statistics
import time

import torch
from torch import Tensor

from agent_runtime.contracts.verdict import (
    FROZEN_COMPILE,
    MAX_AUTOTUNE,
    Baseline,
    Breakdown,
    GraphTimes,
    Interval,
    Roofline,
    Timing,
)
from agent_runtime.errors import InputError, UndecidedError
from agent_runtime.units import counted, show_time
from gpu_runner.measure.baselines import compiler_of
from gpu_runner.measure.bursts import sample_places
from gpu_runner.measure.clock import HOST_BUDGET_MS
from gpu_runner.measure.intervals import AGREEMENT, interval, medians_agree, speedup
from gpu_runner.measure.rounds import Rounds
from gpu_runner.problem.feed import RIPPLES
from gpu_runner.problem.results import equal_or_nan
from gpu_runner.sandbox.processes import ChildError
from gpu_runner.verify.context import COMPILE_LIMIT_S, Gate, RejectedError, VerificationContext, ask_reference, probe_of
from gpu_runner.verify.gates.benchmark import KERNEL, Benchmark, Burst
from gpu_runner.verify.gates.own_work import require_own_work
from gpu_runner.verify.reference.reference import Case

FEWEST_ROUNDS, USUAL_ROUNDS, MOST_ROUNDS = 12, 24, 48
SOLO_EVERY, SOLO_BURSTS = 4, 3
USUAL_S, MOST_S = 1, 8
SHARP = 1.35
"""An interval whose ends are further apart than this factor gets more rounds."""
MOST_TRIES = 3
BUSY_SHARE = 0.25
"""With more disturbed rounds than this for each quiet one, no more time is spent on a sharper figure."""
HIDDEN_SHARE, HIDDEN_MS = 0.15, 1.0
SUSPECTS = 2
BREAKDOWN_CALLS = 6
GRAPH_DEVICES = ("cuda",)
_FIRST_SEED = 2000


class Speed(Gate):
    name = "timing"

    def applies(self, context: VerificationContext) -> bool:
        return context.job.timing and not context.emulated

    def run(self, context: VerificationContext) -> str:
        case = case_to_time(context, context.seed + _FIRST_SEED)
        benchmark = Benchmark(context, _baselines(context, case))
        ripple = _get_set(context, case)
        context.progress(f"timing against {' and '.join(benchmark.contenders[1:])}")
        with context.sandbox.lease(context.device), benchmark.alone():
            benchmark.warm_up()
            timing = _steadiest(benchmark)
            pairs = benchmark.pairs + benchmark.warming_pairs()
            context.candidate.pause()
            context.baselines.resume()
            bound_ms, roofline = ask_reference(context.baselines, "limits", at_least_s=4 * context.problem.timeout_s)
        _check_clock(benchmark)
        _check_results(benchmark, pairs, ripple)
        limits = {"floor_ms": bound_ms, "roofline": roofline and Roofline(**roofline)}
        context.findings["timing"] = _with_memory(context, timing.model_copy(update=limits))
        if is_below_floor := timing.kernel_ms.median < bound_ms:
            case, name = context.usable_case(("normal", "own inputs"), context.seed + _FIRST_SEED + 1)
            context.run(case, f"'{name}', drawn afresh because its time is below the floor")
            bound = "the time" if timing.contention else f"the {show_time(bound_ms)}"
            context.notes.append(
                f"it beats {bound} that moving its operands or doing its products takes here, as "
                "algebra or a better cache use can; so it was checked again, on fresh inputs, and was right"
            )
        context.notes += _caveats(timing)
        if context.device == "cuda" and not context.problem.tf32 and ask_reference(context.baselines, "leans_on_cudnn"):
            context.notes.append(
                "the baselines' convolutions use TF32, as PyTorch's do by default, and the kernel is held to float32; "
                "--tf32 allows it the same"
            )
        context.review_conduct()
        require_own_work(context)
        is_discarded = context.job.strict and timing.standing("eager") == "no faster"  # Its summary says why.
        if (context.job.profile or is_discarded) and context.problem.framework == "torch":
            context.findings["breakdown"] = _breakdown(benchmark)
        if context.device in GRAPH_DEVICES and not timing.contention:
            if is_below_floor:  # That check gave the kernel and the reference another case.
                ripple = _get_set(context, case_to_time(context, context.seed + _FIRST_SEED))
            graphs = _in_graphs(context, benchmark.contenders[1:], ripple)
            context.findings["timing"] = context.findings["timing"].model_copy(update={"graphs": graphs})
        calls = sum(len(burst.seeds) for burst, _ in pairs)
        passes = " of forward with backward" if context.problem.backward else ""
        return f"{timing.rounds} interleaved rounds{passes}; each of {calls} timed calls had new values and was checked"


def case_to_time(context: VerificationContext, seed: int) -> Case:
    return context.usable_case(("random parameters", "own inputs", "normal"), seed)[0]


def ripple_for(context: VerificationContext, seed: int) -> float:
    return next((r for r in RIPPLES[:-1] if context.ask_reference("tolerates", seed, r)), RIPPLES[-1])


def _baselines(context: VerificationContext, case: Case) -> list[str]:
    """Compiles the baselines, and returns the names of those that are ready, starting with eager."""
    if not (compiler := compiler_of(context.problem)):
        context.finish_baselines()
        return ["eager"]
    names = [compiler]
    if context.problem.max_autotune and context.problem.framework == "torch":
        names.append(MAX_AUTOTUNE)
    ready = ["eager"]
    for name in names:
        context.progress(f"compiling the {name} baseline")
        try:
            if name == compiler:
                context.finish_baselines()
            if name in (FROZEN_COMPILE, MAX_AUTOTUNE):
                _compile_frozen(context, name, case)
        except ChildError as error:
            if not context.baselines.alive:
                raise UndecidedError(f"{name} could not be timed: {error}") from None
            consequence = ", so eager is the only baseline" if name == compiler else ""
            context.notes.append(f"{name} failed{consequence}: {error}")
            break
        ready.append(name)
    return ready


def _compile_frozen(context: VerificationContext, name: str, case: Case) -> None:
    """Compiles a frozen baseline, under the lease if that times kernels, as max-autotune and any GPU do."""
    times_kernels = name == MAX_AUTOTUNE or context.device != "cpu"
    with context.sandbox.lease(context.device) if times_kernels else contextlib.nullcontext():
        context.baselines.call("compile_frozen", name, case["inputs"], case["state"], at_least_s=COMPILE_LIMIT_S)


def _get_set(context: VerificationContext, case: Case) -> float:
    ripple = ripple_for(context, context.seed + _FIRST_SEED)
    given = (case["inputs"], case["state"], case["updated"], ripple, probe_of(context.sandbox))
    context.ask_candidate("the inputs used for timing", "get_set", *given)
    ask_reference(context.baselines, "get_set", *given)
    return ripple


def _breakdown(benchmark: Benchmark) -> Breakdown | None:
    """Finds where eager's time and the kernel's go. That only informs, so a failure is a note."""
    context = benchmark.context
    context.progress("timing each operator")
    limit_s = BREAKDOWN_CALLS * context.problem.timeout_s
    try:
        with context.sandbox.lease(context.device), benchmark.alone():
            context.candidate.pause()
            eager = ask_reference(context.baselines, "breakdown", at_least_s=limit_s)
            context.baselines.pause()
            context.candidate.resume()
            kernel = context.ask_candidate("a call with its operators timed", "breakdown", at_least_s=limit_s)
    except (RejectedError, InputError) as error:
        context.notes.append(f"its operators were not timed one by one, since that failed: {error}")
        return None
    return Breakdown(eager=eager, kernel=kernel)


def _in_graphs(context: VerificationContext, baselines: list[str], ripple: float) -> GraphTimes | None:
    """Times everyone again, replayed from CUDA graphs. It comes last, and a failure is only a note, because a kernel
    owes nobody a graph, and a capture that fails can leave its process unable to use the device."""
    context.progress("timing in CUDA graphs")
    try:
        refusals = {name: ask_reference(context.baselines, "use_graph", name, True) for name in baselines}
        refusals[KERNEL] = context.ask_candidate("a capture", "use_graph", KERNEL, True)
        uncaptured = {name: str(why)[:300] for name, why in refusals.items() if why}
        if len(uncaptured) == len(refusals):
            context.notes.append(
                f"nothing was timed in a CUDA graph, since none can be captured: {uncaptured['eager']}"
            )
            return None
        try:
            timing = _checked_timing(context, baselines, ripple)
        except RejectedError as error:
            if KERNEL in uncaptured:
                raise
            # A launch on another stream than the current one runs during the capture, and is missing from the graph.
            uncaptured[KERNEL] = f"its replays fail where its calls do not, as after a launch on stream 0 ({error})"
            context.ask_candidate("a timed call", "use_graph", KERNEL, False)
            timing = _checked_timing(context, baselines, ripple)
    except (RejectedError, InputError, ChildError, torch.OutOfMemoryError) as error:
        context.notes.append(f"nothing was timed in a CUDA graph, since that failed: {error}")
        return None
    context.notes += [f"{name} was called as usual beside the CUDA graphs: {why}" for name, why in uncaptured.items()]
    return GraphTimes(**timing.model_dump(exclude={"graphs"}), uncaptured=uncaptured)


def _checked_timing(context: VerificationContext, baselines: list[str], ripple: float) -> Timing:
    benchmark = Benchmark(context, baselines, _FIRST_SEED)
    with context.sandbox.lease(context.device), benchmark.alone():
        benchmark.warm_up()
        timing = _measure(benchmark)
    _check_clock(benchmark)
    _check_results(benchmark, benchmark.pairs, ripple)
    context.chains |= set(map(tuple, context.ask_candidate("a capture", "operators")))
    require_own_work(context)
    return timing


def _caveats(timing: Timing) -> list[str]:
    if timing.contention:
        is_apart = timing.solo_ms and not _agree(timing.kernel_ms, timing.solo_ms)
        also = f"; its times alone and interleaved were never within {AGREEMENT:.0%}" if is_apart else ""
        return [f"no time is given, since {timing.contention}{also}"]
    launches = {KERNEL: timing.launch_ms} | {name: b.launch_ms for name, b in timing.baselines.items()}
    notes = [
        f"{name} takes {show_time(launch_ms)} on the host, so its time may include the device's wait for it"
        for name, launch_ms in launches.items()
        if launch_ms and launch_ms > HOST_BUDGET_MS
    ]
    if timing.disturbed_rounds:
        notes.append(f"it leaves out {counted(timing.disturbed_rounds, 'more round')} that other work disturbed")
    if not timing.steady and timing.solo_ms and _agree(timing.kernel_ms, timing.solo_ms):
        notes.append(
            "the machine's speed changed between rounds, so the median times and the ratios of single rounds were "
            f"never within {AGREEMENT:.0%}; only a bound that holds for both is claimed"
        )
    elif not timing.steady and timing.solo_ms:
        notes.append(
            f"it takes {show_time(timing.solo_ms.median)} alone and {show_time(timing.kernel_ms.median)} "
            f"interleaved, and they were never within {AGREEMENT:.0%}; only a bound that holds for both is claimed"
        )
    return notes


def _steadiest(benchmark: Benchmark) -> Timing:
    """Measures, and repeats an unsteady timing. One that other work disturbed has had its repeats already."""
    tries = [_measure(benchmark)]
    while len(tries) < MOST_TRIES and not tries[-1].steady and not _was_busy(tries[-1]):
        tries.append(_measure(benchmark))
    return min(tries, key=lambda timing: timing.wobble)


def _was_busy(timing: Timing) -> bool:
    return bool(timing.contention) or (timing.disturbed_rounds or 0) > BUSY_SHARE * timing.rounds


def _measure(benchmark: Benchmark) -> Timing:
    """Times rounds until the figure is sharp. Solo bursts lie between interleaved ones, so a drift affects both."""
    start, rounds, solo = time.monotonic(), Rounds[dict[str, Burst]](FEWEST_ROUNDS), []
    while True:
        bursts = benchmark.round()
        rounds.add(bursts, [burst.disturbance for burst in bursts.values()])
        if len(rounds.every) % SOLO_EVERY == SOLO_EVERY // 2:
            solo += benchmark.solo(SOLO_BURSTS)[1:]  # The first follows another process.
        if rounds.needs_more:
            continue
        timing = _timing(benchmark, rounds, solo)
        is_sharp = all(b.speedup.high < SHARP * b.speedup.low for b in timing.baselines.values())
        is_settled = is_sharp and not (timing.steady and timing.is_inconclusive)
        most_rounds, most_s = (USUAL_ROUNDS, USUAL_S) if is_settled else (MOST_ROUNDS, MOST_S)
        if _was_busy(timing) or timing.rounds >= most_rounds or time.monotonic() - start > most_s:
            return timing


def _timing(benchmark: Benchmark, rounds: Rounds[dict[str, Burst]], solo: list[Burst]) -> Timing:
    times = {name: [bursts[name].time_ms for bursts in rounds.counted] for name in benchmark.contenders}
    own, solo = times.pop(KERNEL), [burst for burst in solo if not burst.disturbance] or solo
    kernel_ms, solo_ms = interval(own), interval([burst.time_ms for burst in solo])

    def launch_ms(name: str) -> float | None:
        launches = [time_ms for bursts in rounds.counted if (time_ms := bursts[name].launch_ms)]
        return statistics.median(launches) if launches else None

    baselines = {
        name: Baseline(time_ms=interval(theirs), speedup=speedup(theirs, own), launch_ms=launch_ms(name))
        for name, theirs in times.items()
    }
    is_consistent = all(medians_agree(times[name], own) for name in times if name != MAX_AUTOTUNE)
    return Timing(
        kernel_ms=kernel_ms,
        baselines={name: baseline for name, baseline in baselines.items() if name != MAX_AUTOTUNE},
        others={name: baseline for name, baseline in baselines.items() if name == MAX_AUTOTUNE},
        launch_ms=launch_ms(KERNEL),
        rounds=len(own),
        solo_ms=solo_ms,
        steady=_agree(kernel_ms, solo_ms) and is_consistent and not rounds.contention,
        contention=rounds.contention,
        disturbed_rounds=rounds.disturbed,
    )


def _agree(interleaved: Interval, solo: Interval) -> bool:
    return max(interleaved.median, solo.median) <= (1 + AGREEMENT) * min(interleaved.median, solo.median)


def _check_clock(benchmark: Benchmark) -> None:
    """Checks the child's clock against ours. Noise only adds wall time, so one burst that adds up clears it."""
    usual_ms = statistics.median(eager.unaccounted_ms for _, eager in benchmark.pairs)
    full = [burst for burst, _ in benchmark.pairs if len(burst.seeds) == benchmark.calls]
    closest = min(full, key=lambda burst: burst.unaccounted_ms)
    if closest.unaccounted_ms - usual_ms > HIDDEN_SHARE * sum(closest.calls_ms) + HIDDEN_MS:
        raise RejectedError(
            f"its process's clock hides time: it accounts for {show_time(closest.wall_ms - closest.unaccounted_ms)} "
            f"of a burst that took {show_time(closest.wall_ms)} by the supervisor's"
        )


def _check_results(benchmark: Benchmark, pairs: list[tuple[Burst, Burst]], ripple: float) -> None:
    """Compares every call's sample with eager's, then holds the furthest and the last call to the tolerance."""
    context = benchmark.context
    ranked = []
    for number, (own, eager) in enumerate(pairs):
        if [(t.dtype, t.shape) for t in own.samples] != [(t.dtype, t.shape) for t in eager.samples]:
            raise RejectedError("on a timed call: it returned other shapes or dtypes than the reference")
        distances = torch.stack([_distances(a, b) for a, b in zip(own.samples, eager.samples, strict=True)]).amax(0)
        ranked += [(float(distance), number, k) for k, distance in enumerate(distances)]
    last = context.ask_reference("timed_case", benchmark.pairs[-1][0].seeds[-1], ripple)
    if not isinstance(last, str):
        label = "the last timed call"
        context.check(context.ask_candidate(label, "last_timed"), last, label, outputs_only=True)
    for distance, number, k in sorted(ranked, reverse=True)[:SUSPECTS]:
        burst = pairs[number][0]
        if distance > 1e-6 and not isinstance(case := context.ask_reference("timed_case", burst.seeds[k], ripple), str):
            call = benchmark.number_of(burst.seeds[k])
            check_sample(context, case, [sample[k] for sample in burst.samples], burst.seeds[k], f"timed call {call}")


def check_sample(context: VerificationContext, case: Case, samples: list[Tensor], seed: int, label: str) -> None:
    """Holds a timed call's sample to the tolerance, by setting it among the reference's own elements."""
    results = {}
    for expected, sample in zip(case["expected"], samples, strict=False):
        whole = expected["exact"].to(expected["dtype"], copy=True).contiguous()
        results[expected["name"]] = whole = torch.view_as_complex(whole) if sample.is_complex() else whole
        places = sample_places(whole.numel(), seed, whole.device)
        whole.view(-1)[places] = sample.to(whole.device)
        expected["excused"] = torch.ones(expected["exact"].shape, dtype=torch.bool, device=whole.device)
        expected["excused"].view(whole.numel(), 2 if sample.is_complex() else 1)[places] = False
        if expected["ranking"]:  # Among the reference's own choices, a tied index may stand twice.
            expected["ranking"]["distinct"] = False
    context.check_results(results, case, f"{label}, in a sample of {max(map(len, samples), default=0)}")


def _distances(own: Tensor, eager: Tensor) -> Tensor:
    """Returns the largest difference in each call's sample, relative to the size of the values."""
    if not own.numel():
        return torch.zeros(len(own), dtype=torch.float64)
    own, eager = (t.cpu().to(torch.complex128 if t.is_complex() else torch.float64) for t in (own, eager))
    size = eager.abs().nan_to_num(0, 0, 0)
    error = (own - eager).abs() / (size + size.mean(1, keepdim=True) + 1e-38)
    return error.masked_fill(equal_or_nan(own, eager), 0).nan_to_num(math.inf, math.inf).amax(1)


def _with_memory(context: VerificationContext, timing: Timing) -> Timing:
    seed = context.seed + _FIRST_SEED
    baselines = {
        name: baseline.model_copy(update=ask_reference(context.baselines, "memory", name, seed))
        for name, baseline in timing.baselines.items()
    }
    own = context.ask_candidate("a timed call", "memory", seed)
    return timing.model_copy(
        update={"baselines": baselines, "peak_bytes": own["peak_bytes"], "saved_bytes": own["saved_bytes"]}
    )
