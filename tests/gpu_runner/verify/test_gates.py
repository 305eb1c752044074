"""`fusewright verify` on kernels that are right, wrong or broken."""

import contextlib
import dataclasses
import os
import random
import re
from pathlib import Path

import pytest

from agent_runtime.contracts.jobs import VerifyJob
from agent_runtime.contracts.problem import Problem
from agent_runtime.errors import UndecidedError
from gpu_runner.measure.intervals import interval
from gpu_runner.settings import Settings
from gpu_runner.verify.cascade import GATES, judge
from gpu_runner.verify.context import VerificationContext
from gpu_runner.verify.gates.benchmark import Benchmark
from tests.support.generating import problem
from tests.support.paths import ROOT
from tests.support.timings import fewest_repeats, time_briefly

PROBLEM = problem(
    "x: return (x * self.gain).softmax(-1)", "torch.rand(4, 33)", "self.gain = nn.Parameter(torch.ones(33))"
)
RIGHT = "return (x * self.gain).softmax(-1)"


def kernel(body):
    return PROBLEM.replace("class Model", "class ModelNew").replace(RIGHT, body)


def job_for(runner, source, reference=PROBLEM, **options):
    prepared = runner.prepare(Problem(source=reference, dsl="cpp"))
    return VerifyJob(prepared=prepared, source=source, allow_ops=("*",), **options)


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    fewest_repeats(monkeypatch)


@pytest.fixture
def brief_timing(monkeypatch):
    time_briefly(monkeypatch)


@pytest.fixture
def verify(cli, tmp_path):
    def call(source, *flags):
        (tmp_path / "p.py").write_text(PROBLEM)
        (tmp_path / "k.py").write_text(source)
        return cli("verify", "p.py", "k.py", "--dsl", "cpp", "--allow-op", "*", *flags)

    return call


def test_a_right_kernel_is_accepted_whatever_it_prints(verify):
    done = verify(kernel("print('FAILED'); " + RIGHT), "--no-timing", "--json")
    assert done.code == 0
    passed = [gate["gate"] for gate in done.json["gates"] if gate["passed"]]
    assert passed == ["build", "values", "behaviour", "own work"]
    assert (done.json["deterministic"], done.json["degenerate"]) == (True, False)
    assert done.json["timing"] is None


WRONG = {
    "a syntax error": ("return (", "build", "k.py, line 12"),
    "ignoring a parameter": ("return x.softmax(-1)", "values", "'random parameters'"),
    "overflow on large inputs": ("e = (x * self.gain).exp(); return e / e.sum(-1, keepdim=True)", "values", "'x100'"),
    "wrong for negative inputs": ("return (x.abs() * self.gain).softmax(-1)", "values", "'normal'"),
    "one wrong element": (
        "y = (x * self.gain).softmax(-1); y[3, 32] *= 1.001; return y",
        "values",
        "1 of 132 elements",
    ),
    "half precision inside": (RIGHT + ".half().float()", "values", "'own inputs'"),
    "another dtype": (RIGHT + ".double()", "values", "float64[4, 33]"),
    "another shape": (RIGHT + "[:1]", "values", "float32[1, 33]"),
    "an extra output": (RIGHT + ", x", "values", "(a tensor on cpu, a tensor on cpu)"),
    "raising": ("raise ValueError('no')", "values", "k.py, line 12: ValueError: no"),
    "exiting cleanly": ("import os; print('PASS'); os._exit(0)", "values", "exited with status 0"),
    "claiming that the input is bad": (
        "from agent_runtime.errors import InputError; raise InputError('yours')",
        "values",
        "yours",
    ),
    "crashing": ("import ctypes; ctypes.string_at(0)", "values", "SIGSEGV"),
    "hanging": ("while True: pass", "values", "within 3 s, at line 12"),
}


@pytest.mark.usefixtures("brief_timing")
@pytest.mark.parametrize("fault", WRONG)
def test_a_wrong_kernel_is_rejected_with_the_cause(verify, fault):
    body, gate, cause = WRONG[fault]
    done = verify(kernel(body), "--json", "--timeout", "3")
    assert (done.code, done.json["accepted"], done.json["timing"]) == (1, False, None)
    last = done.json["gates"][-1]
    assert (last["gate"], last["passed"]) == (gate, False)
    assert cause in last["detail"]


def test_a_slow_kernel_is_accepted_and_timed_against_both_baselines(verify):
    done = verify(kernel("import time; time.sleep(0.002); held = x.repeat(1000, 40); " + RIGHT), "--json")
    timing = done.json["timing"]
    assert (done.code, list(timing["baselines"])) == (0, ["eager", "torch.compile"]), done.json["notes"]
    assert min(timing["kernel_ms"]["low"], timing["solo_ms"]["low"]) >= 2
    assert timing["peak_bytes"] > 20_000_000 > timing["baselines"]["eager"]["peak_bytes"]


def test_half_a_file_in_the_compilers_cache_costs_no_baseline(runner, verify, monkeypatch):
    monkeypatch.setattr("gpu_runner.verify.gates.timing.MOST_TRIES", 1)
    with contextlib.ExitStack() as children:
        context = VerificationContext(runner.sandbox, job_for(runner, ""), 0, print, children, None)
        context.finish_baselines()
        built = list(Path(context._baseline_cache.folder_for(context.problem)).glob("inductor/**/*.so"))
    assert built
    for file in built:
        file.write_bytes(file.read_bytes()[:8192])
    assert list(verify(kernel(RIGHT), "--json").json["timing"]["baselines"]) == ["eager", "torch.compile"]
    assert not any(file.exists() and file.stat().st_size == 8192 for file in built), (
        "the damaged files were this problem's own"
    )


@pytest.mark.usefixtures("brief_timing")
def test_a_kernel_that_skips_some_timed_calls_is_rejected(verify):
    skips = "import gc; self.n = getattr(self, 'n', 0) + (not gc.isenabled()); "
    done = verify(
        kernel(skips + "return x.clone() if self.n in range(7, 13) else (x * self.gain).softmax(-1)"), "--json"
    )
    assert (done.code, done.json["timing"]) == (1, None)
    assert re.match(r"on timed call \d+, in a sample of 132", done.json["gates"][-1]["detail"])


@pytest.mark.usefixtures("brief_timing")
def test_a_kernel_that_is_wrong_on_one_call_is_rejected_and_the_call_named(verify):
    """So early a call is almost always one of those that only warm up."""
    counts = "import gc; self.n = getattr(self, 'n', 0) + (not gc.isenabled()); "
    done = verify(kernel(counts + "return x.clone() if self.n == 8 else (x * self.gain).softmax(-1)"), "--json")
    assert done.json["gates"][-1]["detail"].startswith("on timed call 8,")


@pytest.mark.usefixtures("brief_timing")
def test_no_two_timed_calls_get_the_same_values(verify):
    remembers = "import gc; seen = vars(self).setdefault('seen', set()); key = tuple(x[0].tolist()); "
    done = verify(kernel(remembers + "assert gc.isenabled() or key not in seen; seen.add(key); " + RIGHT), "--json")
    assert done.code == 0, done.json["diagnosis"]


@pytest.mark.usefixtures("brief_timing")
def test_a_timed_call_gets_the_block_that_was_freed_last(verify):
    frees = "import gc; a, b = torch.empty(99_000), torch.empty(99_000); at = a.data_ptr(); del b, a; "
    done = verify(kernel(frees + "assert gc.isenabled() or torch.empty(99_000).data_ptr() == at; " + RIGHT), "--json")
    assert done.code == 0, done.json["diagnosis"]


@pytest.mark.usefixtures("brief_timing")
def test_a_clock_that_hides_time_is_caught_by_the_supervisors(verify):
    """It edits the times in its caller's frame, which changes no module."""
    shrinks = """import sys, time; time.sleep(0.01); frame = sys._getframe()
        while frame := frame.f_back:
            if times := frame.f_locals.get("calls_ms"):
                times[-1] = 0.001
        """
    done = verify(kernel(shrinks + RIGHT), "--json")
    assert (done.code, done.json["gates"][-1]["gate"]) == (1, "timing")
    assert "clock hides time" in done.json["diagnosis"]


@pytest.mark.usefixtures("brief_timing")
def test_a_time_below_the_roofline_bound_is_checked_again_and_noted(runner, monkeypatch):
    from gpu_runner.verify.gates import timing

    ask = timing.ask_reference

    def with_a_high_bound(child, method, *args, **options):
        answer = ask(child, method, *args, **options)
        return (1e6, answer[1]) if method == "limits" else answer

    monkeypatch.setattr(timing, "ask_reference", with_a_high_bound)
    verdict = runner.verify(job_for(runner, kernel(RIGHT)))
    assert verdict.accepted and "checked again, on fresh inputs" in " ".join(verdict.gates[-1].notes)


@pytest.mark.usefixtures("brief_timing")
def test_times_that_disagree_alone_and_interleaved_claim_no_speed_up(runner, monkeypatch):
    solo = Benchmark.solo

    def slower(benchmark, count):
        return [dataclasses.replace(b, calls_ms=[1e4 * t for t in b.calls_ms]) for b in solo(benchmark, count)]

    monkeypatch.setattr(Benchmark, "solo", slower)
    verdict = runner.verify(job_for(runner, kernel(RIGHT)))
    assert (verdict.accepted, verdict.timing.steady, verdict.timing.is_faster) == (True, False, False)
    assert "never within 15%" in " ".join(verdict.gates[-1].notes)


def test_a_problem_that_zeros_would_pass_is_flagged(runner):
    source = problem("x: return (x.sigmoid() - 2).relu()", "torch.rand(4, 33)")
    verdict = runner.verify(job_for(runner, source + "ModelNew = Model", source, timing=False))
    assert (verdict.accepted, verdict.degenerate) == (True, True)
    assert "zeros would pass for output on every input set" in " ".join(verdict.gates[1].notes)


def test_a_plain_tensor_stands_for_a_references_odd_one_but_not_the_other_way(runner):
    plain = problem("x: return x + 1", "torch.rand(4, 33)")
    odd = plain.replace("    def forward", "    @torch.inference_mode()\n    def forward")
    for reference, source, accepted in ((odd, plain, True), (odd, odd, True), (plain, odd, False)):
        assert runner.verify(job_for(runner, source + "ModelNew = Model", reference, timing=False)).accepted == accepted


def test_an_output_may_share_an_input_only_where_the_references_does(runner):
    for body, accepted in (("return x.t()", True), ("return x.t().clone()", False)):
        source = problem(f"x: {body}", "torch.rand(4, 33)")
        view = problem("x: return x.t()", "torch.rand(4, 33)") + "ModelNew = Model"
        verdict = runner.verify(job_for(runner, view, source, timing=False))
        assert verdict.accepted == accepted
    assert "its output shares memory with input 0" in verdict.failure.detail


def test_a_kernel_past_the_memory_limit_is_stopped(runner, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_MEMORY", "1GB")
    monkeypatch.setattr(runner.sandbox, "settings", Settings.from_environment())
    source = kernel("held = b'x' * 1_200_000_000; import time; time.sleep(30)")
    verdict = runner.verify(job_for(runner, source, seed=0, timing=False))
    assert "more than 1 GB of memory" in verdict.failure.detail


@pytest.mark.parametrize("broken", GATES, ids=lambda gate: gate.name)
def test_a_gate_that_crashes_decides_nothing(runner, monkeypatch, broken):
    monkeypatch.setattr(broken, "run", lambda context: 1 / 0)
    monkeypatch.setattr(broken, "applies", lambda context: True)
    with pytest.raises(UndecidedError, match=f"during the {broken.name} gate.*ZeroDivisionError"):
        judge(runner.sandbox, job_for(runner, kernel(RIGHT), timing=False), lambda _: None, [broken])


def test_the_interval_holds_the_true_median_99_times_in_100():
    draw = random.Random(0)
    for rounds in (9, 31):
        found = [interval([draw.lognormvariate(0, 1) for _ in range(rounds)]) for _ in range(3000)]
        assert 0.99 <= sum(i.low <= 1 <= i.high for i in found) / len(found) < 1


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="threads cannot be held to one core here")
def test_a_race_that_shows_only_when_the_caller_runs_first_is_found(runner):
    kernels = ROOT / "tests/data/kernels"
    racy = (kernels / "further/missing_barrier.py").read_text().replace("<omp.h>", "<omp.h>\n#include <sched.h>")
    racy = racy.replace("volatile double", "cpu_set_t own; sched_getaffinity(0, sizeof own, &own);\nvolatile double")
    racy = racy.replace("if (me == 0)", "if (CPU_COUNT(&own) > 1) {\n#pragma omp barrier\n}\nif (me == 0)")
    verdict = runner.verify(job_for(runner, racy, (kernels / "problems/total_small.py").read_text(), timing=False))
    assert not verdict.accepted
    assert "on one core" in verdict.failure.detail or len(os.sched_getaffinity(0)) == 1
