"""`fusewright verify` on kernels that are right, wrong or broken."""

import random

import pytest
from generating import problem

from agent_runtime.contracts.jobs import VerifyJob
from agent_runtime.contracts.problem import Problem
from gpu_runner.cascade import GATES, judge
from gpu_runner.gates.timing import interval
from gpu_runner.runner import Runner

PROBLEM = problem(
    "x: return (x * self.gain).softmax(-1)", "torch.rand(4, 33)", "self.gain = nn.Parameter(torch.ones(33))"
)
RIGHT = "return (x * self.gain).softmax(-1)"


def kernel(body):
    return PROBLEM.replace("class Model", "class ModelNew").replace(RIGHT, body)


@pytest.fixture
def verify(cli, tmp_path):
    def call(source, *flags):
        (tmp_path / "p.py").write_text(PROBLEM)
        (tmp_path / "k.py").write_text(source)
        return cli("verify", "p.py", "k.py", "--dsl", "cpp", *flags)

    return call


def test_a_right_kernel_is_accepted_whatever_it_prints(verify):
    done = verify(kernel("print('FAILED'); " + RIGHT), "--no-timing", "--json")
    assert done.code == 0
    assert [(gate["gate"], gate["passed"]) for gate in done.json["gates"]] == [("build", True), ("values", True)]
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
    "an extra output": (RIGHT + ", x", "values", "2 output(s)"),
    "raising": ("raise ValueError('no')", "values", "k.py, line 12: ValueError: no"),
    "exiting cleanly": ("import os; print('PASS'); os._exit(0)", "values", "exited with status 0"),
    "crashing": ("import ctypes; ctypes.string_at(0)", "values", "SIGSEGV"),
    "hanging": ("while True: pass", "values", "within 3 s, at line 12"),
}


@pytest.mark.parametrize("fault", WRONG)
def test_a_wrong_kernel_is_rejected_with_the_cause(verify, fault):
    body, gate, cause = WRONG[fault]
    done = verify(kernel(body), "--json", "--timeout", "3")
    assert (done.code, done.json["accepted"], done.json["timing"]) == (1, False, None)
    last = done.json["gates"][-1]
    assert (last["gate"], last["passed"]) == (gate, False)
    assert cause in last["detail"]


def test_a_slow_kernel_is_accepted_and_timed_against_both_baselines(verify):
    done = verify(kernel("import time; time.sleep(0.002); " + RIGHT), "--json")
    assert done.code == 0
    assert list(done.json["timing"]["baselines"]) == ["eager", "torch.compile"]
    assert done.json["timing"]["kernel_ms"]["low"] >= 2


def test_a_kernel_that_stops_working_while_timed_is_rejected(verify):
    body = "self.n = getattr(self, 'n', 0) + 1; return (x * self.gain).softmax(-1) if self.n < 20 else x"
    done = verify(kernel(body), "--json")
    assert (done.code, done.json["timing"]) == (1, None)
    assert "the last timed call" in done.json["gates"][-1]["detail"]


def test_a_kernel_past_the_memory_limit_is_stopped(monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_MEMORY", "1GB")
    with Runner() as limited:
        prepared = limited.prepare(Problem(source=PROBLEM, dsl="cpp"))
        source = kernel("held = b'x' * 1_200_000_000; import time; time.sleep(30)")
        verdict = limited.verify(VerifyJob(prepared=prepared, source=source, seed=0))
    assert "more than 1 GB of memory" in verdict.failure.detail


@pytest.mark.parametrize("broken", GATES, ids=lambda gate: gate.name)
def test_a_gate_that_crashes_fails_the_kernel_and_ends_the_cascade(runner, monkeypatch, broken):
    monkeypatch.setattr(broken, "run", lambda bench: 1 / 0)
    job = VerifyJob(prepared=runner.prepare(Problem(source=PROBLEM, dsl="cpp")), source=kernel(RIGHT), seed=0)
    verdict = judge(runner.sandbox, job, lambda _: None)
    assert not verdict.accepted
    assert (verdict.gates[-1].gate, verdict.gates[-1].passed) == (broken.name, False)


def test_the_interval_holds_the_true_median_99_times_in_100():
    draw = random.Random(0)
    for rounds in (9, 31):
        found = [interval([draw.lognormvariate(0, 1) for _ in range(rounds)]) for _ in range(3000)]
        assert 0.99 <= sum(i.low <= 1 <= i.high for i in found) / len(found) < 1


@pytest.mark.gpu
def test_work_left_on_a_side_stream_is_timed():
    import torch

    from gpu_runner.child.clock import Clock

    side, x, clock = torch.cuda.Stream(), torch.ones(1 << 27, device="cuda"), Clock("cuda")

    def hidden():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.sin_()

    assert clock.round_ms(hidden) > clock.round_ms(x.sin_) / 2
