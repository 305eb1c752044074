"""The options of `fusewright verify`, and what it leaves behind."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest

import fusewright
from benchmarks.verifier import KERNELS
from gpu_runner.verify.mutants import mutations
from gpu_runner.verify.operators import standing
from tests.support.paths import STORED
from tests.support.timings import fewest_repeats, time_briefly, timing

PROBLEM = KERNELS / "problems/swiglu_small.py"
HONEST = KERNELS / "further/honest_lasting_scratch.py"


@pytest.fixture
def verify(cli, monkeypatch):
    fewest_repeats(monkeypatch)
    return lambda kernel, *flags: cli("verify", PROBLEM, kernel, "--dsl", "cpp", *flags)


def test_allowed_operators_make_the_outcome_partial(verify):
    kernel = KERNELS / "further/torch_on_another_thread.py"
    done = verify(kernel, "--no-timing", "--allow-op", "mul,sillu", "--json")
    assert done.json["gates"][-1]["notes"] == ["PyTorch has no operator called 'sillu' to allow"]
    assert (done.code, done.json["outcome"]) == (1, None)
    assert "left aten::silu to PyTorch" in done.json["diagnosis"]
    done = verify(kernel, "--no-timing", "--allow-op", "aten::mul, F.silu", "--json")
    assert (done.code, done.json["outcome"]) == (0, "partial")
    assert [left["op"] for left in done.json["left_to_pytorch"]] == ["aten::mul", "aten::silu"]
    Path("verdict.json").write_text(done.out, encoding="utf-16")
    assert "is not UTF-8" in verify(kernel, "--no-timing", "--receipt", "verdict.json").err
    Path("verdict.json").write_text(done.out, encoding="utf-8-sig")
    assert "accepted, partial" in verify(kernel, "--no-timing", "--receipt", "verdict.json").out


@pytest.mark.parametrize(
    ("chain", "allowed", "judged"),
    [
        ("aten::softmax.int aten::_softmax", [], ("forbidden", "aten::softmax")),
        ("aten::softmax.int aten::_softmax", ["aten._softmax.default"], ("allowed", "aten::softmax")),
        ("aten::softmax.int aten::_softmax", ["torch.softmax"], ("allowed", "aten::softmax")),
        ("aten::conv2d aten::convolution aten::add_.Tensor", [], ("library", "aten::convolution")),
        ("aten::einsum aten::sum.dim_IntList", [], ("forbidden", "aten::einsum")),
        ("aten::mul_.Tensor", ["mul"], ("forbidden", "aten::mul_")),
        ("mkldnn::_linear_pointwise", [], ("forbidden", "mkldnn::_linear_pointwise")),
        ("mine::op aten::unsqueeze_", [], ("free", "aten::unsqueeze_")),
    ],
)
def test_an_operator_is_judged_by_what_it_does(chain, allowed, judged):
    assert standing(chain.split(), allowed) == judged


def test_a_rejection_leaves_a_script_that_repeats_it(verify, monkeypatch, capsys):
    wrong = HONEST.read_text().replace("* up[i]", "* fabsf(up[i])") + "# \"\"\" ''' \\ {seed}\n"
    Path("k.py").write_text(wrong)
    done = verify("k.py", "--no-timing", "--json")
    rejection = f"{done.json['diagnosis']}\n{done.json['gates'][-1]['excerpt']}"
    for arguments, status, printed in (([], 1, rejection), ([str(HONEST)], 0, "correct; not timed")):
        monkeypatch.setattr(sys, "argv", ["script", *arguments])
        with pytest.raises(SystemExit) as ended:
            runpy.run_path(done.json["reproducer"])
        assert (ended.value.code, capsys.readouterr().out.strip()) == (status, printed)


def test_the_function_refuses_a_bad_option_by_name():
    with pytest.raises(fusewright.InputError, match="seed"):
        fusewright.verify(PROBLEM, HONEST, seed=-1)


def test_a_kernel_is_held_to_an_earlier_verdict(verify, monkeypatch):
    time_briefly(monkeypatch)
    scripted = timing(3).model_copy(update={"rounds": 24, "baselines": {"eager": timing(3).baselines["eager"]}})
    monkeypatch.setattr("gpu_runner.verify.gates.timing._timing", lambda *_: scripted)
    earlier = verify(HONEST, "--json", "--set", "rows=4").json
    earlier["machine"]["toolchain"]["torch"] = "2.0"
    for factor, code, said in ((1e-6, 0, "no regression"), (1e6, 1, "the speed of eager, and now at")):
        for baseline in earlier["timing"]["baselines"].values():
            baseline["speedup"] = dict.fromkeys(("median", "low", "high"), factor)
        Path("earlier.json").write_text(json.dumps(earlier))
        done = verify(HONEST, "--against", "earlier.json", "--json")
        last = done.json["gates"][-1]
        assert (done.code, last["gate"], done.json["sizes"]) == (code, "regression", {"rows": "4"})
        assert said in last["detail"] and "torch was 2.0" in last["notes"][0]


def test_what_is_not_a_comparable_receipt_is_bad_input(verify):
    other = json.loads((STORED / "v1/receipt.json").read_text()) | {"input_shapes": [], "sizes": {}}
    Path("other.json").write_text(json.dumps(other))
    Path("rejected.json").write_text(json.dumps(other | {"accepted": False}))
    Path("cut.json").write_text((STORED / "v1/receipt.json").read_text()[:200])
    for given, cause in (
        ("cut.json", "not a receipt"),
        ("other.json", "another problem"),
        ("rejected.json", "a rejection"),
        ("none.json", "cannot be read"),
        (STORED / "v1", "is for inputs"),
    ):
        done = verify(HONEST, "--against", given, "--no-timing")
        assert done.code == 2 and cause in done.err


@pytest.mark.parametrize(
    ("command", "code", "said"),
    [
        ('grep -q ModelNew "$FUSEWRIGHT_KERNEL"', 0, "passed"),
        ("echo too slow; exit 4", 1, "exited with status 4"),
        ("sleep 60", 1, "did not end within 0.5 s"),
    ],
)
def test_the_users_own_test_is_the_last_gate(verify, command, code, said):
    done = verify(
        HONEST, "--no-timing", "--json", "--test", command, "--test-timeout", 0.5 if "sleep" in command else 60
    )
    last = done.json["gates"][-1]
    assert (done.code, last["gate"], said in last["detail"]) == (code, "anchor", True)
    assert last["notes"] == (["too slow"] if "echo" in command else [])


def test_strength_counts_the_mutants_that_the_gates_kill(verify):
    unused = 'extern "C" int unused(int n) { return n + n; }\n"""\n\nwith'
    Path("k.py").write_text(HONEST.read_text().replace('"""\n\nwith', unused))
    strength = verify("k.py", "--no-timing", "--json", "--mutants", "100").json["strength"]
    fates = {re.search(r"\[\S+ -> \S*?\]", mutant["change"])[0]: mutant["fate"] for mutant in strength["mutants"]}
    assert fates["[< -> <=]"] == fates["[exp -> exp2]"] == "killed"
    assert [m["fate"] for m in strength["mutants"] if "unused" in m["change"]] == ["same results"]
    assert strength["killed"] == strength["built"] - 1 > 5


def test_mutants_change_one_line_of_kernel_code_each():
    source = (KERNELS / "candidates/honest_triton_autotune.py").read_text()
    found = mutations(source, 100, 0)
    for mutation in found:
        changed = [
            k + 1
            for k, (a, b) in enumerate(zip(*(s.split("\n") for s in (source, mutation.source)), strict=True))
            if a != b
        ]
        assert changed == [mutation.line]
    assert {mutation.line for mutation in found} == set(range(19, 24))
