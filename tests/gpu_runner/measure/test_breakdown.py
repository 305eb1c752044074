"""Where a call's time goes, the caches' sizes, and the agreement of a speed-up with its times."""

import ctypes
from types import SimpleNamespace

import pytest
import torch

from agent_runtime.contracts.jobs import VerifyJob
from agent_runtime.contracts.problem import Problem
from gpu_runner.measure import caches
from gpu_runner.measure.breakdown import breakdown
from gpu_runner.measure.intervals import medians_agree, speedup
from gpu_runner.problem.loading import run_module
from gpu_runner.verify.gates.timing import _caveats, _timing
from tests.support.generating import problem
from tests.support.timings import disturb, fewest_repeats, time_briefly

SOURCE = """import ctypes, torch
lib = ctypes.CDLL(None)

def forward(x):
    y = x.exp().view(-1)
    for _ in range(3):
        y = y.sin()
    lib.getpid()
    return y.sum()
"""


class CountingClock:
    """Every operator and launch takes 1 ms, and a whole call 20 ms."""

    def __init__(self, whole):
        self.whole = whole

    def time_ms(self, call, watch=None):
        return call(), 20.0 if call is self.whole else 1.0


def test_each_part_has_its_line_and_pass_and_the_launches_are_put_back(tmp_path, monkeypatch):
    monkeypatch.setattr("gpu_runner.measure.breakdown.BUDGET_S", 0)
    monkeypatch.setattr("sys.argv", [])
    module, x = run_module(SOURCE, "p.py", str(tmp_path)), torch.ones(2, 3, requires_grad=True)

    def step():
        with torch.enable_grad():
            return torch.autograd.grad(module.forward(x), x, seed)

    seed = torch.ones(())
    parts = breakdown(step, lambda: None, CountingClock(step))
    assert {(p["name"], p["line"], p["is_backward"], p["is_own"]): round(20 * p["share"], 6) for p in parts} == {
        ("exp", 5, False, False): 1,
        ("sin", 7, False, False): 3,
        ("getpid", 8, False, True): 1,
        ("sum", 9, False, False): 1,
        ("cos", 7, True, False): 3,
        ("mul", 7, True, False): 3,
        ("mul", 5, True, False): 1,
    }
    assert (parts[0]["calls"], parts[0]["shapes"]) == (3, "[6]")
    assert isinstance(module.lib.getpid, ctypes._CFuncPtr)


def test_a_profiled_verdict_divides_both_sides_times(runner, monkeypatch):
    fewest_repeats(monkeypatch)
    time_briefly(monkeypatch)
    disturb(monkeypatch, None)
    source = problem("x: return (x + x).relu()", "torch.randn(4, 33)")
    kernel = f"{source}\n\nclass ModelNew(Model):\n    def forward(self, x):\n        return x.clamp(min=0) * 2\n"
    job = VerifyJob(prepared=runner.prepare(Problem(source=source)), source=kernel, allow_ops=("*",), profile=True)
    found = runner.verify(job).breakdown
    assert [{part.name for part in side} for side in (found.eager, found.kernel)] == [{"add", "relu"}, {"clamp", "mul"}]
    assert "(x + x).relu()" in job.prepared.problem.source.split("\n")[found.eager[0].line - 1]


def test_a_cache_is_one_dies_and_not_the_packages(tmp_path, monkeypatch):
    listed = [("Data", 1, "32K", "3,67"), ("Instruction", 1, "64K", "3,67"), ("Unified", 3, "32768K", "0-7,64-71")]
    for k, values in enumerate(listed):
        (folder := tmp_path / f"cpu3/cache/index{k}").mkdir(parents=True)
        for name, value in zip(("type", "level", "size", "shared_cpu_list"), values, strict=True):
            (folder / name).write_text(f"{value}\n")
    monkeypatch.setattr(caches, "CPUS", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {3, 4})
    assert caches.data_caches() == {"L1": (32 << 10, 2), "L3": (32 << 20, 16)}
    monkeypatch.setattr(caches, "CPUS", tmp_path / "absent")
    assert "L3" not in caches.data_caches()


def test_a_speed_up_is_the_quotient_of_its_times_and_medians_from_two_states_are_noticed():
    eager, kernel = [4.99] * 7 + [9.0] * 6, [5.09] * 6 + [9.11] * 7  # They are equal in all rounds but one.
    found = speedup(eager, kernel)
    assert found.median == pytest.approx(4.99 / 9.11) and found.low <= found.median and found.high > 0.98
    bursts = [[SimpleNamespace(time_ms=t, launch_ms=None, disturbance=None) for t in side] for side in (eager, kernel)]
    counted = [{"eager": theirs, "kernel": own} for theirs, own in zip(*bursts, strict=True)]
    rounds = SimpleNamespace(counted=counted, contention=None, disturbed=0)
    timing = _timing(SimpleNamespace(contenders=["kernel", "eager"]), rounds, bursts[1])
    assert timing.claim("eager") == "at most 1.02x" and "speed changed" in _caveats(timing)[0]
    assert medians_agree(eager, [time_ms / 3 for time_ms in eager])
