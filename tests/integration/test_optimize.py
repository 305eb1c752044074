"""The main job from end to end. Close races are for the benchmarks, so eager is slower by far here."""

import hashlib
import json
import os
import pickle
import runpy
import signal
import subprocess
import sys
from xml.etree import ElementTree

import psutil
import pytest
import torch

import fusewright
from tests.support.generating import problem
from tests.support.timings import script_timing, time_briefly, timing

CHAIN = "x: return functools.reduce(lambda y, k: y * 0.5 + k, range(30), x)"
SLOW_IN_EAGER = "import functools\n" + problem(CHAIN, "torch.randn(4, 33)")


def outputs(folder):
    return runpy.run_path(str(folder / "kernel.py")), json.loads((folder / "receipt.json").read_text())


@pytest.mark.parametrize("dsl", ["cpp", pytest.param("triton", marks=pytest.mark.gpu)])
def test_a_problem_becomes_a_kernel_and_a_receipt_that_describes_it(cli, tmp_path, dsl):
    (tmp_path / "p.py").write_text(SLOW_IN_EAGER)
    done = cli("optimize", "p.py", "--out", "a/b", "--airgap", "--dsl", dsl, "--json")
    kernel, receipt = outputs(tmp_path / "a/b")
    assert (done.code, done.json) == (0, receipt)
    assert (receipt["outcome"], receipt["evidence"], receipt["left_to_pytorch"]) == ("kernel", "measured", [])
    for field, file in (("problem_sha256", "p.py"), ("kernel_sha256", "a/b/kernel.py")):
        assert receipt[field] == hashlib.sha256((tmp_path / file).read_bytes()).hexdigest()
    assert [(gate["gate"], gate["passed"]) for gate in receipt["gates"]] == [
        ("build", True),
        ("values", True),
        ("behaviour", True),
        ("own work", True),
        ("timing", True),
    ]
    assert set(receipt["timing"]["baselines"]) == {"eager", "torch.compile"}
    for baseline in receipt["timing"]["baselines"].values():
        assert 0 < baseline["speedup"]["low"] <= baseline["speedup"]["median"] <= baseline["speedup"]["high"]
    x = torch.randn(7, 33, device=receipt["machine"]["device"])
    torch.testing.assert_close(kernel["ModelNew"]()(x), kernel["Model"]()(x))
    assert cli("verify", "p.py", "a/b/kernel.py", "--dsl", dsl, "--no-timing").code == 0


def test_a_lone_gemm_is_unchanged_and_an_edited_kernel_is_kept(cli, tmp_path):
    (tmp_path / "p.py").write_text(problem("a, b: return a @ b", "torch.randn(8, 9), torch.randn(9, 7)"))
    assert cli("optimize", "p.py", "--out", "o").code == 0
    kernel, receipt = outputs(tmp_path / "o")
    assert (receipt["outcome"], receipt["timing"]) == ("unchanged", None)
    assert kernel["ModelNew"].forward is kernel["Model"].forward
    cli("optimize", "p.py", "--out", "o", "--eval")
    assert sorted(file.name for file in (tmp_path / "o").iterdir()) == ["kernel.py", "receipt.json", "report.html"]
    (tmp_path / "o/report.html").write_text("mine too")
    (tmp_path / "o/kernel.py").write_text("# mine")
    assert "kept" in cli("optimize", "p.py", "--out", "o").err
    assert [file.read_text() for file in (tmp_path / "o").glob("kernel_*.py")] == ["# mine"]
    (report,) = (tmp_path / "o").glob("report_*.html")
    assert "No kernel is worth writing" in report.read_text() and (tmp_path / "o/report.html").read_text() == "mine too"


def test_paths_need_not_be_valid_unicode(cli, tmp_path):
    name = os.fsdecode(b"caf\xe9")
    (tmp_path / f"{name}.py").write_text(problem("a: return a @ a", "torch.randn(8, 8)"))
    assert cli("optimize", f"{name}.py", "--out", name).code == 0
    (tmp_path / name / "kernel.py").unlink()
    assert cli("resume", name).code == 0
    assert outputs(tmp_path / name)[1]["problem"] == "caf\ufffd.py"


@pytest.mark.stack
def test_bench_counts_failures_and_names_what_is_partial(cli, runner, monkeypatch, tmp_path):
    script_timing(runner, monkeypatch, lambda _: timing(9, compiled=4))
    (tmp_path / "suite").mkdir()
    (tmp_path / "suite/broken.py").write_text("def (")
    (tmp_path / "suite/special.py").write_text(SLOW_IN_EAGER.replace("(30), x)", "(30), torch.special.i0e(x))"))
    done = cli("bench", "suite", "--json")
    broken, special = done.json["problems"]
    assert (done.code, broken["outcome"], special["outcome"]) == (1, "failed", "partial")
    assert (done.json["total"], done.json["verified"], done.json["failed"]) == (2, 1, 1)
    assert done.json["geomean_speedup"] == pytest.approx(2)
    (left,) = outputs(tmp_path / "out/bench/special")[1]["left_to_pytorch"]
    assert (left["op"], left["line"]) == ("aten.special_i0e.default", 13)
    assert done.json["correct"] == 0.5 and list(done.json["scores"]) == ["eager", "torch.compile", "the faster"]
    assert done.json["scores"]["eager"] == pytest.approx({"fast_1": 0.5, "geomean": 3, "median": 5})
    assert "fast_1 is 50%" in "".join(ElementTree.parse(tmp_path / "out/bench/fast_p.svg").getroot().itertext())

    (tmp_path / "suite/broken.py").write_text(problem("x: return x @ x", "torch.rand(3, 3)"))
    mended, kept = cli("bench", "suite", "--json", "--resume").json["problems"]
    assert (mended["outcome"], kept) == ("unchanged", special)
    (edited,) = tmp_path.glob("**/special*/kernel.py")
    edited.write_text("raise SystemExit")
    assert cli("bench", "suite", "--json", "--resume").json["problems"][1] != special
    (tmp_path / "suite/special.py").write_text("def (")
    assert cli("bench", "suite", "--json", "--resume").json["problems"][1]["outcome"] == "failed"


@pytest.mark.stack
def test_ctrl_c_loses_nothing_and_resume_repeats_no_finished_step(cli, tmp_path):
    (tmp_path / "p.py").write_text(SLOW_IN_EAGER)
    command = [sys.executable, "-m", "fusewright", "optimize", "p.py", "--out", "o"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        next(line for line in process.stderr if "values gate" in line)
        assert "still going" in cli("resume").err
        started = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        farewell = process.stderr.read()
    (folder,) = (tmp_path / "home/runs").iterdir()
    assert process.returncode == 130
    assert f"fusewright resume {folder.name}" in farewell and "Traceback" not in farewell
    assert started and not psutil.wait_procs(started, timeout=30)[1]
    assert not (tmp_path / "o").exists()

    (tmp_path / "p.py").unlink()
    with (folder / "trace.jsonl").open("a") as trace:
        trace.write('{"cut off by a crash')
    assert cli("resume").code == 0
    assert outputs(tmp_path / "o")[1]["outcome"] == "kernel"
    trace = map(json.loads, (folder / "trace.jsonl").read_text().splitlines())
    asked = [envelope["recipient"] for envelope in trace if envelope["sender"] == "orchestrator"]
    assert asked == ["planner", "designer", "kernel-gen", "verifier", "verifier", "user"]


@pytest.mark.stack
def test_doctor_builds_a_kernel_and_notices_a_missing_compiler(cli, monkeypatch):
    healthy = cli("doctor", "--json")
    assert (healthy.code, healthy.json["ready"]) == (0, True)
    monkeypatch.setenv("CXX", "false")
    (check,) = (check for check in cli("doctor", "--json").json["checks"] if check["name"] == "cpp")
    assert not check["ok"] and "cannot build C++17" in check["detail"]


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.rand(33))

    def forward(self, x, steps):
        for k in range(steps):
            x = x * self.gain + k
        return {"y": x}


def test_a_live_module_gets_a_drop_in_that_shares_its_parameters(cli, monkeypatch):
    time_briefly(monkeypatch)
    block, x = Block(), torch.randn(4, 33)
    fast, receipt = fusewright.optimize(block, (x, 20))
    assert receipt.outcome == "kernel"
    assert isinstance(fast, Block) and fast.gain is block.gain
    with torch.no_grad():
        block.gain.mul_(-0.5)
        torch.testing.assert_close(fast(x[:3], steps=20), block(x[:3], 20))
        assert pickle.loads(pickle.dumps(fast))(x, 20)["y"].equal(fast(x, 20)["y"])
    assert not block.eval().training and not fast.training
    monkeypatch.delenv("FUSEWRIGHT_STRICT")
    with pytest.warns(RuntimeWarning):
        fast(x, 2)["y"].sum().backward()
    assert block.gain.grad is not None


@pytest.mark.sweep
def test_a_live_module_trains_under_backward(cli, monkeypatch):
    time_briefly(monkeypatch)
    block, x = Block(), torch.randn(4, 33)
    with pytest.raises(fusewright.InputError, match="--backward and --freeze"):
        fusewright.optimize(block, (x, 12), backward=True, freeze=True)
    fast, receipt = fusewright.optimize(block, (x, 12), backward=True)
    assert receipt.outcome == "kernel" and receipt.backward
    with torch.enable_grad():
        found, wanted = (torch.autograd.grad(each(x, 12)["y"].sum(), block.gain) for each in (fast, block))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


def test_the_api_returns_the_module_itself_when_unchanged_and_raises_on_bad_input(cli):
    linear = torch.nn.Linear(4, 4, bias=False)
    assert fusewright.optimize(linear, torch.randn(2, 4)).module is linear
    with pytest.raises(fusewright.InputError, match="example inputs"):
        fusewright.optimize(linear, torch.randn(2, 5))
    with pytest.raises(fusewright.UndecidedError, match=r"module\.eval\(\)"):
        fusewright.optimize(torch.nn.Dropout(), torch.randn(2, 5))
