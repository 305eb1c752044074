"""The coverage benchmark counts and compares honestly, and a sample of its cases passes."""

import json
import os
import subprocess

import pytest
import torch

from benchmarks.coverage.judging import Case, judge
from fusewright.backend.options import Options
from tests.support.paths import ROOT


class _Mixed(torch.nn.Module):
    def forward(self, x):
        return torch.special.i0e(x.t().unsqueeze(0) + 1) * 2


def _case(use):
    return Case("tests", "mixed", lambda: (_Mixed(), use))


def test_views_are_not_counted_and_what_pytorch_runs_is():
    outcome = judge(_case(lambda forward: forward(torch.randn(1, 5))), Options())
    assert (outcome.fault, outcome.operators, outcome.ours, outcome.left) == ("", 3, 2, {"special_i0e": 1})


def test_a_result_that_differs_fails_whatever_the_back_end_says():
    def use(forward):
        return forward(torch.randn(1, 5)) * (1 if isinstance(forward, _Mixed) else 1.001)

    outcome = judge(_case(use), Options())
    assert "not close" in outcome.fault and outcome.ours == 0


@pytest.mark.toolchains
@pytest.mark.needs("FUSEWRIGHT_PYTHON_TRANSFORMERS")
def test_a_sample_of_architectures_and_modules_gives_eagers_results(tmp_path):
    python = os.path.join(os.environ["FUSEWRIGHT_PYTHON_TRANSFORMERS"], "bin", "python")
    command = [python, "-m", "benchmarks.coverage", "--only", "bert|gpt2|(LayerNorm|Conv1d)/.*", "--out", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    outcomes = [json.loads(line) for line in (tmp_path / "outcomes.jsonl").read_text().splitlines()]
    assert {each["group"] for each in outcomes} == {"text encoders", "decoders", "module_db", "emulated Triton"}
    assert [each["left"] for each in outcomes[:2]] == [{}, {}]
