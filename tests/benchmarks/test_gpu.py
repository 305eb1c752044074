"""`make test-gpu`'s slices and its table, with shell commands for steps. test_bare_machine.py runs real ones."""

import json
import zipfile

import pytest

from agent_runtime.contracts.receipt import Attempt, Receipt
from agent_runtime.contracts.schedule import Schedule
from agent_runtime.contracts.verdict import GateResult, GraphTimes
from agent_runtime.errors import InputError
from benchmarks.gpu import driver, report, steps, wheels
from benchmarks.gpu.results import Folder, Result, Results, Rival
from benchmarks.gpu.slices import STDOUT, Stage, Step
from tests.support.paths import STORED
from tests.support.timings import BUSY, around, timing

NINE = [f"problems/{file.stem}" for file in sorted(steps.PROBLEMS.glob("*.py"))]


def by_status(folder, status):
    return Result(state="failed" if status else "passed", detail=(folder / "said").read_text().strip())


@pytest.fixture
def sliced(tmp_path, monkeypatch):
    """Runs a slice of shell scripts, and returns its exit code, its results and the order of the steps' starts."""
    monkeypatch.setattr(driver, "_digest_of_the_code", lambda: "first")

    def run(*stages, length_s=600, limit_s=600, lanes=1, only=(), again=False):
        def step(name, script):
            return Step(name, ["sh", "-c", f"cd {{}}; echo {name} >>{tmp_path}/starts; {script}"], by_status)

        (tmp_path / "starts").write_text("")
        plan = [Stage(lambda own=own: [step(*pair) for pair in own.items()], lanes, 0, limit_s) for own in stages]
        monkeypatch.setattr(steps.Plan, "stages", lambda _: plan)
        code = driver.run(folder := Folder(tmp_path / "out"), length_s, only, again, is_rehearsal=True)
        return code, folder.load(True).steps, (tmp_path / "starts").read_text().split()

    return run


def test_a_failure_a_crash_and_a_hang_each_cost_only_their_own_step(sliced, tmp_path):
    stage = {
        "fails": "echo wrong >said; echo the cause >&2; exit 1",
        "crashes": "kill -SEGV $$",
        "hangs": "echo checking values >&2; sleep 600",
        "passes": f"grep -c failed {tmp_path}/out/results.json >said",
    }
    code, results, starts = sliced(stage, limit_s=2)
    assert (code, starts) == (1, list(stage))
    assert [result.detail for result in results.values()] == [
        "wrong",
        "its process was killed by SIGSEGV, and left no result",
        "it did not end within 2 s",
        "3",
    ]
    assert all(words in (tmp_path / "out/results.md").read_text() for words in ("the cause", "checking values"))
    assert "fails/stderr.txt" in zipfile.ZipFile(tmp_path / "out/details.zip").namelist()


def test_a_rerun_goes_on_where_the_slice_ended_and_retries_failures_once_the_code_changes(
    sliced, tmp_path, monkeypatch
):
    monkeypatch.setattr("benchmarks.gpu.slices.LONGEST_SHARE", 10)
    first = {"a": "touch said", "b": "touch said; exit 1"}
    second = {"c": f"touch said; test -e {tmp_path}/go || sleep 600", "d": "touch said"}
    assert sliced(first, second, only=["a", "b"])[::2] == (1, ["a", "b"])
    code, results, starts = sliced(first, second, only=["c", "d"], length_s=1)
    assert (code, results["c"].state, starts) == (3, "cut", ["c"])
    (tmp_path / "go").touch()
    assert sliced(first, second)[::2] == (1, ["c", "d"])
    monkeypatch.setattr(driver, "_digest_of_the_code", lambda: "second")
    assert sliced(first | {"b": "touch said"}, second)[::2] == (0, ["b"])
    assert "changed since 3 of these" in (tmp_path / "out/results.md").read_text()
    assert sliced(first, second, only=["d"], again=True)[::2] == (0, ["d"])


def test_the_tests_are_collected_again_once_the_code_changes(sliced, monkeypatch):
    stages = {steps.COLLECTION: "touch said"}, {"tests/a": "touch said"}
    assert sliced(*stages, only=["tests/"])[2] == [steps.COLLECTION, "tests/a"]
    monkeypatch.setattr(driver, "_digest_of_the_code", lambda: "second")
    assert sliced(*stages, only=["tests/"])[2] == [steps.COLLECTION]


def test_a_step_that_ran_out_of_memory_beside_others_is_tried_once_alone(sliced, tmp_path):
    lacks = "echo CUDA out of memory >said; exit 1"
    crowded = f"touch said; test -e {tmp_path}/tried || {{ touch {tmp_path}/tried; {lacks}; }}"
    code, results, starts = sliced({"crowded": crowded, "too-large": lacks}, {"later": "touch said"}, lanes=2)
    assert (code, starts[2:]) == (1, ["crowded", "too-large", "later"])
    assert [(results[name].state, results[name].retry) for name in starts[2:4]] == [("passed", None), ("failed", None)]


def test_bad_input_is_named(tmp_path):
    (folder := Folder(tmp_path)).save(Results(), "")
    with pytest.raises(InputError, match="holds a GPU's results"):
        folder.load(is_rehearsal=True)
    (tmp_path / "results.json").write_text("{")
    with pytest.raises(InputError, match=r"results\.json is damaged"):
        folder.load(is_rehearsal=False)
    (tmp_path / "ijson-3.6.0-cp27-cp27m-win32.whl").touch()
    with pytest.raises(ValueError, match="does not suit this machine"):
        wheels.unpack(tmp_path, tmp_path / "site")


def test_the_sandbox_is_left_out_only_if_it_alone_fails_the_smoke_test(tmp_path):
    def is_confined(**states):
        results = {f"smoke/{name}": Result(state=state, detail="") for name, state in states.items()}
        (*_, last) = steps.Plan(results, Folder(tmp_path), False).stages()[2].steps()
        return "FUSEWRIGHT_CONFINE" not in last.environment

    assert is_confined(optimize="passed") and is_confined(optimize="failed", unconfined="failed")
    assert not is_confined(optimize="failed", unconfined="passed")


def read(tmp_path, timed, outcome="kernel", gates=()):
    attempt = Attempt(kernel_sha256="", schedule=Schedule(), trials=(), gates=gates, timing=timed)
    receipt = Receipt.model_validate_json((STORED / "v1/receipt.json").read_text())
    changes = {"outcome": outcome, "attempts": (attempt,), "timing": timed if outcome == "kernel" else None}
    (tmp_path / STDOUT).write_text(receipt.model_copy(update=changes).model_dump_json())
    return steps.optimized(tmp_path, 0)


def test_a_run_with_no_fair_figure_is_a_failure(tmp_path):
    alone = timing(9).model_copy(update={"baselines": {"eager": timing(9).baselines["eager"]}})
    gate = GateResult(gate="timing", passed=True, detail="", notes=("torch.compile failed: no Python.h",))
    result = read(tmp_path, alone, gates=(gate,))
    assert (result.state, report.credit(result)) == ("failed", None) and "no Python.h" in result.diagnosis
    assert report.credit(read(tmp_path, timing(9, contention=BUSY))) is None
    (tmp_path / STDOUT).write_text(json.dumps({"error": {"message": "every attempt was rejected"}}))
    assert steps.optimized(tmp_path, 1).detail == "every attempt was rejected"


def test_the_table_holds_the_problems_to_their_aims(tmp_path):
    graphs = GraphTimes(**timing(1.5).model_dump(exclude={"graphs"}), uncaptured={"eager": "it synchronizes"})
    fast = read(tmp_path, timing(8, compiled=2).model_copy(update={"graphs": graphs, "launch_ms": 0.02}))
    found = dict.fromkeys(NINE, fast)
    rival = Rival(time_ms=around(1.1), speedup=around(1.1), error=0.003)
    found["liger/add_rmsnorm"] = Result(state="passed", detail="", rival=rival)

    def told():
        return report.summary(Results(steps=found), NINE, "")

    assert "geometric mean 2.00x, median 2.00x" in told() and "1.3x is met; none below 0.97x is met" in told()
    assert "| 2.00x (1.96 to 2.04) | 1.50x (1.47 to 1.53); not captured: eager | 20" in told()
    assert "error 3e-03 | 1.10x (1.08 to 1.12) |" in told()
    del found[NINE[0]]
    assert "1.3x is undecided; none below 0.97x is undecided" in told()
    # The kernel lost to eager, which is what the user then has, and torch.compile is twice as fast as that.
    found[NINE[0]] = read(tmp_path, timing(0.8, compiled=0.4), "unchanged")
    assert "lowest 0.50x" in told() and "1.3x is met; none below 0.97x is missed" in told()
