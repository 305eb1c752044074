"""The benchmark of every lowered operator: its cases, and how it resumes. No test here looks at a time."""

import itertools
import re

import pytest

from benchmarks.operator_speed import __main__ as command
from benchmarks.operator_speed.cases import CASES
from benchmarks.operator_speed.inputs import LAYOUTS, SIZES, Inputs
from benchmarks.operator_speed.race import Result, race
from gpu_runner.compiler.lowering.ops import LOWERINGS

ONLY_IN_TRAINING = re.compile(
    r".*_(backward(_data)?|gradient|given|statistics|with_taps)|nll_loss_forward|_efficient.*"
)
"""The sweep runs under no_grad. The suites with --backward time these."""


def test_every_operator_that_inference_lowers_has_a_case():
    missing = {name for name in LOWERINGS if not ONLY_IN_TRAINING.fullmatch(name)}
    missing -= {operator for case in CASES.values() for operator in case.operators}
    assert not missing, "add a line for each to benchmarks/operator_speed/cases.py"


def test_each_layout_has_the_same_shape_and_strides_of_its_own():
    for size, rank in itertools.product(SIZES, (2, 3, 4, 5)):
        drawn = [Inputs(layout, size, rank, 1000).data() for layout in LAYOUTS]
        assert len({x.shape for x in drawn}) == 1 and len({x.stride() for x in drawn}) == len(LAYOUTS)


def test_a_run_goes_on_from_its_file_and_fails_on_a_loser(tmp_path, monkeypatch, capsys):
    raced = []

    def stub(name, layout, size, *_):
        raced.append(name)
        times = {"kernel": 20 if name == "neg" else 5, "fusewright": 25, "eager": 10, "inductor": 75}
        return Result(case=name, layout=layout, size=size, shape=(3,), median_us=times)

    monkeypatch.setattr(command, "race", stub)
    monkeypatch.setattr(command, "keep_freed_memory", lambda: None)
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    out = tmp_path / "results.jsonl"
    assert command.main(["--only", "abs", "--out", str(out)]) == 0
    out.write_text(out.read_text() + '\n{"case":"ne')
    assert command.main(["--only", "abs|neg", "--out", str(out)]) == 1
    assert command.main(["--only", "abs|neg", "--again", "losers", "--out", str(out)]) == 1
    assert raced == ["abs", "neg", "neg"]
    assert "1 of 2 cases failed or are below 0.95x" in capsys.readouterr().out


@pytest.mark.sweep
def test_a_case_is_timed_through_each_entry_point():
    result = race("index_put", "sliced", "narrow", with_inductor=False, seconds=0)
    assert set(result.median_us) == {"kernel", "fusewright", "eager"} and not result.left_to_pytorch
