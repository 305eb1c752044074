"""Timings made to order, so that what a test expects does not depend on the machine's load."""

import contextlib

from agent_runtime.contracts.verdict import Baseline, Interval, Timing
from gpu_runner.measure.contention import Monitor, Stretch
from gpu_runner.sandbox.processes import Child

BUSY = "other jobs were using the processor in 30 of 30 rounds"


def around(median, spread=1.02):
    return Interval(median=median, low=median / spread, high=median * spread)


def timing(speedup, kernel_ms=1.0, wobble=1.0, contention=None, compiled=None):
    """`speedup` is over eager, as a median or with its interval's ends. `compiled` is the same unless it is given."""

    def baseline(given):
        ends = dict(zip(("median", "low", "high"), given, strict=True)) if isinstance(given, tuple) else None
        ratio = Interval(**ends) if ends else around(given)
        return Baseline(time_ms=around(kernel_ms * ratio.median), speedup=ratio)

    return Timing(
        kernel_ms=around(kernel_ms),
        solo_ms=around(kernel_ms * wobble),
        baselines={"eager": baseline(speedup), "torch.compile": baseline(compiled or speedup)},
        rounds=12,
        steady=wobble == 1 and not contention,
        contention=contention,
        disturbed_rounds=30 if contention else 0,
        floor_ms=kernel_ms / 2,
    )


def with_memory(measured):
    """Adds what a timing under `backward` has."""
    more = {"peak_bytes": 8_000_000, "saved_bytes": 2000}
    baselines = {name: baseline.model_copy(update=more) for name, baseline in measured.baselines.items()}
    return measured.model_copy(update={"peak_bytes": 1_500_000, "saved_bytes": 0, "baselines": baselines})


def script_timing(runner, monkeypatch, timing_of):
    """Every other gate is real. `timing_of` is given the kernel's text."""
    verify = runner.verify

    def scripted(job, **options):
        verdict = verify(job.model_copy(update={"timing": False}), **options)
        return (
            verdict.model_copy(update={"timing": timing_of(job.source)}) if job.timing and verdict.accepted else verdict
        )

    monkeypatch.setattr(runner, "verify", scripted)


def fewest_repeats(monkeypatch):
    """The behaviour gate makes its least number of calls of each kind, and does not go on to fill its time."""
    for budget in ("REPEAT_BUDGET_S", "BACK_TO_BACK_BUDGET_S", "TWO_THREADS_BUDGET_S"):
        monkeypatch.setattr(f"gpu_runner.verify.gates.calls.{budget}", 0)


def time_briefly(monkeypatch):
    """The timing gate and all its checks run, but against eager alone, once, and for its least number of rounds."""
    start = Child.start

    def without_compiling(child, method, *args, **options):
        if (method, args) == ("compile", ()):
            return start(child, "use_headers", None)
        return start(child, method, *args, **options)

    monkeypatch.setattr(Child, "start", without_compiling)
    monkeypatch.setattr("gpu_runner.measure.baseline_cache.BaselineCache.headers_for", lambda *_: None)
    monkeypatch.setattr("gpu_runner.verify.gates.timing.compiler_of", lambda problem: None)
    for name, least in (("MOST_TRIES", 1), ("USUAL_ROUNDS", 0), ("MOST_ROUNDS", 0)):
        monkeypatch.setattr(f"gpu_runner.verify.gates.timing.{name}", least)
    monkeypatch.setattr("gpu_runner.measure.rounds.REPEATING_S", 0)


def disturb(monkeypatch, cause):
    """Every timed stretch in this process is found to have this disturbance, or with None to have none."""
    monkeypatch.setattr(Monitor, "watching", lambda *_: contextlib.nullcontext(Stretch(cause)))
    monkeypatch.setattr("gpu_runner.measure.rounds.REPEATING_S", 0)
