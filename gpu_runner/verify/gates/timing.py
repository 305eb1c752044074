"""Times the kernel and the baselines in turn, on new values for every call, and checks what the calls returned."""

import contextlib
import math
import statistics
import time

import torch
from torch import Tensor

from agent_runtime.contracts.verdict import FROZEN_COMPILE, MAX_AUTOTUNE, Baseline, Interval, Roofline, Timing
from agent_runtime.errors import UndecidedError
from agent_runtime.units import counted, show_time
from gpu_runner.measure.baselines import compiler_of
from gpu_runner.measure.intervals import interval, speedup
from gpu_runner.measure.rounds import Rounds
from gpu_runner.problem.feed import RIPPLES
from gpu_runner.problem.results import equal_or_nan
from gpu_runner.sandbox.processes import ChildError
from gpu_runner.verify.context import COMPILE_LIMIT_S, Bench, RejectedError, ask_reference, probe_of
from gpu_runner.verify.gates.benchmark import KERNEL, Burst, Race
from gpu_runner.verify.gates.own_work import require_own_work
from gpu_runner.verify.gates.samples import check_sample
from gpu_runner.verify.reference.reference import Case

FEWEST_ROUNDS, USUAL_ROUNDS, MOST_ROUNDS = 12, 24, 48
SOLO_EVERY, SOLO_BURSTS = 4, 3
USUAL_S, MOST_S = 1, 8
SHARP = 1.35
"""An interval whose ends are further apart than this factor gets more rounds."""
AGREEMENT, MOST_TRIES = 0.15, 3
BUSY_SHARE = 0.25
"""With more disturbed rounds than this for each quiet one, no more time is spent on a sharper figure."""
HIDDEN_SHARE, HIDDEN_MS = 0.15, 1.0
SUSPECTS = 2
_FIRST_SEED = 2000


class Speed:
    name = "timing"

    def applies(self, bench: Bench) -> bool:
        return bench.job.timing and not bench.emulated

    def run(self, bench: Bench) -> str:
        case, _ = bench.usable_case(("random parameters", "own inputs", "normal"), bench.seed + _FIRST_SEED)
        race = Race(bench, _baselines(bench, case))
        ripple = _get_set(bench, case)
        bench.progress(f"timing against {' and '.join(race.contenders[1:])}")
        with bench.sandbox.lease(bench.device), race.alone():
            race.warm_up()
            timing = _steadiest(race)
            pairs = race.pairs + race.warming_pairs()
            bench.candidate.pause()
            bench.baselines.resume()
            floor_ms, roofline = ask_reference(bench.baselines, "limits", at_least_s=4 * bench.problem.timeout_s)
        _check_clock(race)
        _check_results(race, pairs, ripple)
        limits = {"floor_ms": floor_ms, "roofline": roofline and Roofline(**roofline)}
        bench.findings["timing"] = _with_memory(bench, timing.model_copy(update=limits))
        if timing.kernel_ms.median < floor_ms:
            case, name = bench.usable_case(("normal", "own inputs"), bench.seed + _FIRST_SEED + 1)
            bench.run(case, f"'{name}', drawn afresh because its time is below the floor")
            floor = "the time" if timing.contention else f"the {show_time(floor_ms)}"
            bench.notes.append(
                f"it beats {floor} that moving its operands or doing its products takes here, as "
                "algebra or a better cache use can; so it was checked again, on fresh inputs, and was right"
            )
        bench.notes += _caveats(timing)
        bench.gather()
        bench.require_good_conduct()
        require_own_work(bench)
        calls = sum(len(burst.seeds) for burst, _ in pairs)
        return f"{timing.rounds} interleaved rounds; each of {calls} timed calls had new values and was checked"


def _baselines(bench: Bench, case: Case) -> list[str]:
    """The names of those that could be compiled, after eager."""
    if not (compiler := compiler_of(bench.problem)):
        bench.finish_baselines()
        return ["eager"]
    names = [compiler]
    if bench.problem.max_autotune and bench.problem.framework == "torch":
        names.append(MAX_AUTOTUNE)
    ready = ["eager"]
    for name in names:
        bench.progress(f"compiling the {name} baseline")
        try:
            if name == compiler:
                bench.finish_baselines()
            if name in (FROZEN_COMPILE, MAX_AUTOTUNE):
                _compile_frozen(bench, name, case)
        except ChildError as error:
            if not bench.baselines.alive:
                raise UndecidedError(f"{name} could not be timed: {error}") from None
            bench.notes.append(f"{name} failed{', so eager is the only baseline' if name == compiler else ''}: {error}")
            break
        ready.append(name)
    return ready


def _compile_frozen(bench: Bench, name: str, case: Case) -> None:
    """Max-autotune chooses among kernels by timing them, and so does a first launch on a GPU."""
    times_kernels = name == MAX_AUTOTUNE or bench.device != "cpu"
    with bench.sandbox.lease(bench.device) if times_kernels else contextlib.nullcontext():
        bench.baselines.call("compile_frozen", name, case["inputs"], case["state"], at_least_s=COMPILE_LIMIT_S)


def _get_set(bench: Bench, case: Case) -> float:
    seed = bench.seed + _FIRST_SEED
    ripple = next((r for r in RIPPLES[:-1] if bench.ask_reference("tolerates", seed, r)), RIPPLES[-1])
    given = (case["inputs"], case["state"], case["updated"], ripple, probe_of(bench.sandbox))
    bench.ask_candidate("the inputs used for timing", "get_set", *given)
    ask_reference(bench.baselines, "get_set", *given)
    return ripple


def _caveats(timing: Timing) -> list[str]:
    if timing.contention:
        is_apart = timing.solo_ms and not _agree(timing.kernel_ms, timing.solo_ms)
        also = f"; its times alone and interleaved were never within {AGREEMENT:.0%}" if is_apart else ""
        return [f"no time is given, since {timing.contention}{also}"]
    notes = []
    if timing.disturbed_rounds:
        notes.append(f"it leaves out {counted(timing.disturbed_rounds, 'more round')} that other work disturbed")
    if not timing.steady and timing.solo_ms:
        notes.append(
            f"it takes {show_time(timing.solo_ms.median)} alone and {show_time(timing.kernel_ms.median)} "
            f"interleaved, and they were never within {AGREEMENT:.0%}; only a bound that holds for both is claimed"
        )
    return notes


def _steadiest(race: Race) -> Timing:
    """An unsteady timing is taken again, unless other work disturbed it: that has had its repeats."""
    tries = [_measure(race)]
    while len(tries) < MOST_TRIES and not tries[-1].steady and not _was_busy(tries[-1]):
        tries.append(_measure(race))
    return min(tries, key=lambda timing: timing.wobble)


def _was_busy(timing: Timing) -> bool:
    return bool(timing.contention) or (timing.disturbed_rounds or 0) > BUSY_SHARE * timing.rounds


def _measure(race: Race) -> Timing:
    """The solo bursts come between interleaved ones, so that a drift affects both alike."""
    start, rounds, solo = time.monotonic(), Rounds[dict[str, Burst]](FEWEST_ROUNDS), []
    while True:
        bursts = race.round()
        rounds.add(bursts, [burst.disturbance for burst in bursts.values()])
        if len(rounds.every) % SOLO_EVERY == SOLO_EVERY // 2:
            solo += race.solo(SOLO_BURSTS)[1:]  # The first follows another process.
        if rounds.needs_more:
            continue
        timing = _timing(race, rounds, solo)
        is_sharp = all(b.speedup.high < SHARP * b.speedup.low for b in timing.baselines.values())
        is_settled = is_sharp and not (timing.steady and timing.is_inconclusive)
        most_rounds, most_s = (USUAL_ROUNDS, USUAL_S) if is_settled else (MOST_ROUNDS, MOST_S)
        if _was_busy(timing) or timing.rounds >= most_rounds or time.monotonic() - start > most_s:
            return timing


def _timing(race: Race, rounds: Rounds[dict[str, Burst]], solo: list[Burst]) -> Timing:
    times = {name: [bursts[name].time_ms for bursts in rounds.counted] for name in race.contenders}
    own, solo = times.pop(KERNEL), [burst for burst in solo if not burst.disturbance] or solo
    kernel_ms, solo_ms = interval(own), interval([burst.time_ms for burst in solo])
    rivals = {name: Baseline(time_ms=interval(t), speedup=speedup(t, own)) for name, t in times.items()}
    return Timing(
        kernel_ms=kernel_ms,
        baselines={name: rival for name, rival in rivals.items() if name != MAX_AUTOTUNE},
        others={name: rival for name, rival in rivals.items() if name == MAX_AUTOTUNE},
        rounds=len(own),
        solo_ms=solo_ms,
        steady=_agree(kernel_ms, solo_ms) and not rounds.contention,
        contention=rounds.contention,
        disturbed_rounds=rounds.disturbed,
    )


def _agree(interleaved: Interval, solo: Interval) -> bool:
    return max(interleaved.median, solo.median) <= (1 + AGREEMENT) * min(interleaved.median, solo.median)


def _check_clock(race: Race) -> None:
    """Noise only adds to a burst's wall time, so one burst that adds up clears the child's clock."""
    usual_ms = statistics.median(eager.unaccounted_ms for _, eager in race.pairs)
    full = [burst for burst, _ in race.pairs if len(burst.seeds) == race.calls]
    closest = min(full, key=lambda burst: burst.unaccounted_ms)
    if closest.unaccounted_ms - usual_ms > HIDDEN_SHARE * sum(closest.calls_ms) + HIDDEN_MS:
        raise RejectedError(
            f"its process's clock hides time: it accounts for {show_time(closest.wall_ms - closest.unaccounted_ms)} "
            f"of a burst that took {show_time(closest.wall_ms)} by the supervisor's"
        )


def _check_results(race: Race, pairs: list[tuple[Burst, Burst]], ripple: float) -> None:
    """Every call's sample is compared with eager's. The furthest are held to the rule, and the last call in full."""
    bench = race.bench
    ranked = []
    for number, (own, eager) in enumerate(pairs):
        if [(t.dtype, t.shape) for t in own.samples] != [(t.dtype, t.shape) for t in eager.samples]:
            raise RejectedError("on a timed call: it returned other shapes or dtypes than the reference")
        distances = torch.stack([_distances(a, b) for a, b in zip(own.samples, eager.samples, strict=True)]).amax(0)
        ranked += [(float(distance), number, k) for k, distance in enumerate(distances)]
    last = bench.ask_reference("timed_case", race.pairs[-1][0].seeds[-1], ripple)
    if not isinstance(last, str):
        bench.check(
            bench.ask_candidate("the last timed call", "last_timed"), last, "the last timed call", outputs_only=True
        )
    for distance, number, k in sorted(ranked, reverse=True)[:SUSPECTS]:
        burst = pairs[number][0]
        if distance > 1e-6 and not isinstance(case := bench.ask_reference("timed_case", burst.seeds[k], ripple), str):
            call = race.number_of(burst.seeds[k])
            check_sample(bench, case, [sample[k] for sample in burst.samples], burst.seeds[k], f"timed call {call}")


def _distances(own: Tensor, eager: Tensor) -> Tensor:
    """For each call, the largest difference in its sample, relative to the size of the values."""
    if not own.numel():
        return torch.zeros(len(own), dtype=torch.float64)
    own, eager = (t.cpu().to(torch.complex128 if t.is_complex() else torch.float64) for t in (own, eager))
    size = eager.abs().nan_to_num(0, 0, 0)
    error = (own - eager).abs() / (size + size.mean(1, keepdim=True) + 1e-38)
    return error.masked_fill(equal_or_nan(own, eager), 0).nan_to_num(math.inf, math.inf).amax(1)


def _with_memory(bench: Bench, timing: Timing) -> Timing:
    seed = bench.seed + _FIRST_SEED
    baselines = {
        name: baseline.model_copy(update={"peak_bytes": ask_reference(bench.baselines, "peak_bytes", name, seed)})
        for name, baseline in timing.baselines.items()
    }
    own = bench.ask_candidate("a timed call", "peak_bytes", KERNEL, seed)
    return timing.model_copy(update={"baselines": baselines, "peak_bytes": None if own is None else int(own)})
