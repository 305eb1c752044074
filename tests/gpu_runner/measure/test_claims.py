"""A timing claims the bound that holds, and one that decides nothing loses no kernel."""

import json
import shlex
import types

import pytest

from agent_runtime.contracts.receipt import Receipt
from agent_runtime.contracts.steps import Review
from agent_runtime.contracts.verdict import Earlier, Verdict
from agent_runtime.core.findings import classify
from fusewright.suite.totals import Entry, Suite
from gpu_runner.measure.contention import OTHER_JOBS
from gpu_runner.verify.context import RejectedError
from gpu_runner.verify.gates.regression import Regression
from orchestrator.workflow.comparing import compared
from orchestrator.workflow.judging import Proven
from tests.support.generating import problem
from tests.support.paths import STORED
from tests.support.timings import BUSY, disturb, fewest_repeats, script_timing, time_briefly, timing

RECEIPT = Receipt.model_validate_json((STORED / "v1/receipt.json").read_text())
PROBLEM = problem("x: return (x * 2 + 1).relu()", "torch.randn(4, 33)")
WIDE = (2.54, 0.82, 16.88)


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    fewest_repeats(monkeypatch)
    time_briefly(monkeypatch)


def verdict(measured):
    return Verdict.model_validate(RECEIPT.model_dump() | {"accepted": True, "timing": measured})


CLAIMS = {
    "a steady gain": (timing(3), "faster", "3.00x (2.94 to 3.06)", 3),
    "a large gain that wobbles": (timing(70, wobble=1.23), "faster", "at least 55x", 55.8),
    "the same, faster alone": (timing(70, wobble=1 / 1.23), "faster", "at least 55x", 55.8),
    "a gain within its wobble": (timing(1.2, wobble=1.3), "correct", "decided nothing", 1),
    "a wide interval": (timing(WIDE), "correct", "decided nothing", 1),
    "a busy machine": (timing(228, contention=BUSY), "correct", BUSY, 1),
    "a loss on a busy machine": (timing(0.5, contention=BUSY), "correct", BUSY, 1),
    "a tie": (timing(1.01), "no faster", "1.01x", 1.01),
    "a loss that wobbles": (timing(0.5, wobble=1.3), "no faster", "at most 0.67x", 0.5),
    "a loss to the compiler": (timing(3, compiled=0.9), "faster than eager only", "no faster than torch.compile", 0.9),
    "an open race with it": (timing(3, compiled=(1, 0.5, 2)), "faster than eager only", "did not decide", 1),
}


@pytest.mark.parametrize(("measured", "finding", "said", "counted"), CLAIMS.values(), ids=CLAIMS)
def test_the_diagnosis_and_a_suites_totals_claim_what_holds(measured, finding, said, counted):
    found, diagnosis = classify(verdict(measured))
    assert (found, said in diagnosis) == (finding, True), diagnosis
    suite = Suite.of([Entry.of("p", RECEIPT.model_copy(update={"timing": measured}), 1)], None)
    assert (suite.geomean_speedup, suite.faster) == (pytest.approx(counted, abs=0.01), finding == "faster")
    assert not any(figure in f"{diagnosis}{suite.table()}" for figure in ("228", "2.54x", "70.00x"))


@pytest.mark.parametrize(
    ("challenger", "holder", "standing"),
    [
        (timing(4, 1), timing(2, 2), "faster"),
        (timing(2, 2), timing(4, 1), "no faster"),
        (timing(2.02, 1.98), timing(2, 2), "no faster"),
        (timing(4, 1), timing(2, 2, contention=BUSY), "inconclusive"),
        (timing(2, 2, contention=BUSY), timing(4, 1), "inconclusive"),
        (timing(4, 1, wobble=1.3), timing(2, 2), "faster"),
        (timing(2.4, 1, wobble=1.3), timing(2, 1.2), "inconclusive"),
    ],
)
def test_one_kernel_beats_another_only_by_times_that_hold(challenger, holder, standing):
    proven = (Proven("", Review(verdict=verdict(t), finding="faster", diagnosis="")) for t in (challenger, holder))
    assert compared(*proven) == standing


def against(earlier, now):
    job = types.SimpleNamespace(against=Earlier.model_validate(verdict(earlier).model_dump()), prepared=RECEIPT)
    return Regression().run(types.SimpleNamespace(job=job, notes=[], findings={"timing": now, "outcome": "kernel"}))


def test_a_regression_is_judged_by_the_bounds_that_hold():
    assert "not compared" in against(timing(228, contention=BUSY), timing(36))
    assert "not compared" in against(timing(36), timing(2, contention=BUSY))
    assert "shown or ruled out" in against(timing(3), timing(WIDE))
    assert "no regression: " in against(timing(70), timing(55, wobble=1.3))
    with pytest.raises(RejectedError, match="at least 55x"):
        against(timing(70, wobble=1.23), timing(10, wobble=1.3))


def test_a_busy_machine_keeps_the_kernel_claims_nothing_and_gives_a_command_that_works(cli, tmp_path, monkeypatch):
    disturb(monkeypatch, OTHER_JOBS)
    (tmp_path / "my op.py").write_text(PROBLEM)
    done = cli("optimize", "my op.py", "--out", "o", "--airgap", "--dsl", "cpp")
    receipt = json.loads((tmp_path / "o/receipt.json").read_text())
    assert (done.code, receipt["outcome"], receipt["timing"]["steady"]) == (0, "kernel", False)
    assert OTHER_JOBS in receipt["summary"] and "kernel's speed-up" not in done.out
    assert not (tmp_path / "home/memory").exists()
    _, *words = shlex.split(receipt["notes"][-1].partition(": ")[2])
    again = cli(*words, "--json")
    assert (again.code, again.json["time_again"]) == (0, shlex.join(["fusewright", *words, "--json"]))


def test_resuming_a_suite_times_again_what_was_not_decided(cli, runner, tmp_path, monkeypatch):
    timings = iter([timing(WIDE), timing(4)])
    script_timing(runner, monkeypatch, lambda _: next(timings))
    (tmp_path / "suite").mkdir()
    (tmp_path / "suite/p.py").write_text(PROBLEM)
    words = ("bench", "suite", "--airgap", "--dsl", "cpp")
    assert f"fusewright {' '.join(words)} --resume" in cli(*words).out
    assert [cli(*words, "--resume", "--json").json["faster"] for _ in range(2)] == [1, 1]
