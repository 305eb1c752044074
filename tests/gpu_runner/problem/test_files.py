"""Problem files as people really save them, and the ways they go wrong."""

import argparse
import codecs

import pytest

from agent_runtime.contracts.jobs import TuneJob
from agent_runtime.contracts.schedule import Schedule
from fusewright.cli.dispatching import parser
from fusewright.cli.options import read_problem
from gpu_runner.service.tuning import render_candidates
from tests.support.generating import problem

CLEAN = """import torch

rows = 4
width = 2 * rows + 1


class Model(torch.nn.Module):
    def forward(self, x):
        return (x * 2).relu()


def get_inputs():
    return [torch.randn(rows, width)]


def get_init_inputs():
    return []
"""
NOTE = "# Größe: café\n"
SAVED = {
    "BOM": codecs.BOM_UTF8 + CLEAN.encode(),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "tabs": CLEAN.replace("    ", "\t").encode(),
    "non-ASCII comments": (NOTE + "# 归一化\n" + CLEAN).encode(),
    "an encoding line": ("# -*- coding: latin-1 -*-\n" + NOTE + CLEAN).encode("latin-1"),
    "a future import": ('"""Doc."""\nfrom __future__ import annotations\n' + CLEAN).encode(),
    "no get_init_inputs": CLEAN[: CLEAN.index("def get_init")].rstrip().encode(),
    "a tuple of inputs": CLEAN.replace("[torch.randn(rows, width)]", "(torch.randn(rows, width),)").encode(),
    "device=cuda": CLEAN.replace("width)]", 'width, device="cuda")]').encode(),
    ".cuda()": CLEAN.replace("width)]", "width).cuda()]").encode(),
    "a main block": (CLEAN + 'if __name__ == "__main__":\n    raise SystemExit("ran")\n').encode(),
}


def inspect(runner, file, *flags):
    args: argparse.Namespace = parser().parse_args(["optimize", str(file), "--dsl", "cpp", *flags])
    return runner.inspect(read_problem(file, args))


@pytest.mark.parametrize("how", SAVED)
def test_a_file_as_people_save_it_works_like_a_clean_one(runner, tmp_path, how):
    file = tmp_path / "my [first] op, é.py"
    file.write_bytes(SAVED[how])
    found = inspect(runner, file)
    assert found.prepared.input_shapes == ("float32[4, 9]",)
    (candidate,) = render_candidates(TuneJob(prepared=found.prepared, graph=found.graph, schedules=[Schedule()]))
    for text in (candidate.source, found.reference):
        kernel = {"__name__": "__main__"}
        exec(compile(text.encode(), "kernel.py", "exec"), kernel)
        (x,) = kernel["get_inputs"]()
        assert kernel["ModelNew"]()(x).equal((x * 2).relu())


@pytest.mark.parametrize(
    "saved",
    [CLEAN.encode("utf-16"), (NOTE + CLEAN).encode("cp1252"), (CLEAN + NOTE).encode("cp1252"), b"# coding: hex\n"],
    ids=["UTF-16", "cp1252 at the top", "cp1252 further down", "no text encoding"],
)
def test_a_file_in_another_encoding_is_refused_with_the_way_to_save_it(cli, tmp_path, saved):
    (tmp_path / "p.py").write_bytes(saved)
    done = cli("optimize", "p.py")
    assert (done.code, "p.py is not UTF-8" in done.err, "save it as UTF-8" in done.err) == (2, True, True)


def test_set_overrides_a_size_and_those_derived_from_it(runner, tmp_path):
    (tmp_path / "p.py").write_text(CLEAN)
    prepared = inspect(runner, tmp_path / "p.py", "--set", "rows=10").prepared
    assert (prepared.input_shapes, prepared.sizes) == (("float32[10, 21]",), {"rows": "10"})


def test_a_huge_problem_is_refused_and_fit_shrinks_it(cli, runner, tmp_path):
    (tmp_path / "p.py").write_text(CLEAN.replace("rows = 4", "rows = 1_000_000"))
    refused = cli("optimize", "p.py")
    assert refused.code == 3
    assert "too large" in refused.err and "--fit" in refused.err
    prepared = inspect(runner, tmp_path / "p.py", "--fit", "1MB").prepared
    rows, width = eval(prepared.input_shapes[0].removeprefix("float32"))
    assert 50_000 < rows * width * 4 <= 1_000_000
    assert prepared.sizes["rows"] == str(rows)


def test_dropout_cannot_be_decided_until_eval(cli, runner, tmp_path):
    (tmp_path / "p.py").write_text(
        problem("x: return self.drop(x).relu()", "torch.randn(4, 9)", "self.drop = nn.Dropout()")
    )
    done = cli("optimize", "p.py")
    assert done.code == 3
    assert "p.py, line 12: cannot be decided" in done.err and "--eval" in done.err
    assert inspect(runner, tmp_path / "p.py", "--eval").partition.regions


BODY = "return (x * 2).relu()"
FAULTS = {
    "a syntax error": (CLEAN.replace(BODY, "return (x * 2"), [], 2, "p.py, line 9: syntax error"),
    "an empty file": ("", [], 2, "no class `Model`"),
    "no Model": (CLEAN.replace("class Model", "class Net"), [], 2, "no class `Model` (it defines Net)"),
    "no get_inputs": (CLEAN.replace("get_inputs", "inputs"), [], 2, "no `get_inputs()`"),
    "a missing import": ("import no_such_package\n" + CLEAN, [], 2, "p.py, line 1: ModuleNotFoundError"),
    "a reference that raises": (CLEAN.replace(BODY, "return x @ x"), [], 2, "p.py, line 9: RuntimeError"),
    "a reference that exits": (CLEAN.replace(BODY, "raise SystemExit(0)"), [], 2, "p.py, line 9: SystemExit"),
    "a reference that hangs": (CLEAN.replace(BODY, "while True: pass"), ["--timeout", "2"], 2, "within 2 s, at line 9"),
    "an unsupported operator": (
        CLEAN.replace(BODY, "return torch.special.i0e(x)"),
        [],
        1,
        "line 9: unsupported operator aten.special_i0e",
    ),
    "a branch on values": (CLEAN.replace(BODY, "return x if x.sum() > 0 else -x"), [], 1, "p.py, line 9"),
    "an unknown size": (CLEAN, ["--set", "height=3"], 2, "no module-level `height`; it sets: rows, width"),
    "a size with no value": (CLEAN, ["--set", "rows"], 2, "NAME=VALUE"),
    "a bad size": (CLEAN, ["--fit", "big"], 2, "not a size"),
    "an unknown DSL": (CLEAN, ["--dsl", "cobol"], 2, "choose from cpp, triton, cuda"),
    "an unknown flag": (CLEAN, ["--fast"], 2, "--fast"),
    "other hardware": (CLEAN, ["--dsl", "cpp", "--target", "sm_90"], 3, "not sm_90"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_gets_one_message_and_keeps_earlier_output(cli, tmp_path, fault):
    source, flags, code, message = FAULTS[fault]
    (tmp_path / "p.py").write_text(source)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/kernel.py").write_text("earlier")
    done = cli("optimize", "p.py", "--out", "out", "--json", *flags)
    assert message in done.json["error"]["message"]
    assert done.code == code
    assert done.err.count("error: " + done.json["error"]["message"].partition("\n")[0]) == 1
    assert "Traceback" not in done.err
    assert {file.name: file.read_text() for file in (tmp_path / "out").iterdir()} == {"kernel.py": "earlier"}


def test_a_missing_compiler_says_what_to_install(cli, tmp_path, monkeypatch):
    (tmp_path / "p.py").write_text(CLEAN)
    monkeypatch.setenv("CXX", "no-such-compiler")
    done = cli("optimize", "p.py", "--dsl", "cpp")
    assert done.code == 3
    assert "no C++ compiler: `no-such-compiler`" in done.err and "apt install g++" in done.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["optimize", "absent.py"], "cannot read absent.py"),
        (["optimize", "kernel.py", "--out", "."], "would overwrite kernel.py"),
        (["optimize", "kernel.py", "--out", "kernel.py/below"], "is not a folder"),
        (["bench", "kernel.py"], "is not a folder"),
        (["resume"], "no interrupted run"),
    ],
)
def test_a_bad_path_is_refused_before_any_work(cli, tmp_path, words, message):
    (tmp_path / "kernel.py").write_text(CLEAN)
    done = cli(*words)
    assert (done.code, message in done.err) == (2, True)
    assert [file.name for file in tmp_path.iterdir()] == ["kernel.py"]
