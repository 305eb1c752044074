"""`make bench-emulated` says where our kernels lose to Inductor's, and then fails."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from agent_runtime.contracts.problem import Problem
from benchmarks.emulated import inductor
from benchmarks.emulated.scorecard import Row
from gpu_runner.measure.traffic.counts import Launch, Needs, Traffic
from gpu_runner.measure.traffic.footprint import Bytes
from tests.support.generating import problem

LAUNCH = Launch("kernel", True, {"x": Bytes(600, 300, 900)}, {"out": Bytes(300, 300, 300)}, load_widths={16: 900})
EVEN = Traffic((LAUNCH,), spilled_bytes=0, largest_scratch=99)


@pytest.mark.parametrize(
    ("change", "losses"),
    [
        ({}, []),
        ({"launches": (replace(LAUNCH, writes={"out": Bytes(301)}),)}, ["moves 1 bytes more than Inductor"]),
        ({"launches": (LAUNCH, Launch("fill_", False, {}, {}))}, ["makes 2 launches to Inductor's 1"]),
        ({"spilled_bytes": 8}, ["spills 8 bytes a thread"]),
        ({"largest_scratch": 100}, ["stores attention's scores"]),
        ({"launches": (replace(LAUNCH, is_complete=False),)}, ["may move more than was counted"]),
    ],
)
def test_each_kind_of_loss_is_named(change, losses):
    row = Row("p", Needs(least_bytes=600, scores=100), replace(EVEN, **change), EVEN)
    assert [loss.partition(",")[0] for loss in row.losses()] == losses


def test_inductors_count_is_kept_until_the_problem_or_a_version_changes(tmp_path, monkeypatch):
    asked = []

    def counting(given):
        asked.append(given.source)
        return EVEN

    for source, version in [("a", "1"), ("a", "1"), ("b", "1"), ("a", "2")]:
        monkeypatch.setattr("importlib.metadata.version", lambda _, version=version: version)
        assert inductor.cached(Problem(source=source), tmp_path, counting) == EVEN
    assert asked == ["a", "b", "a"]


@pytest.mark.sweep
def test_both_sides_are_counted_and_a_problem_that_is_not_fails_the_run(tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "scale.py").write_text(
        problem("x, w: return (x * w[:, None]).relu()", "torch.randn(500, 1000), torch.randn(500)")
    )
    (tmp_path / "broken.py").write_text("import torch\n")
    files = [str(tmp_path / name) for name in ("scale.py", "broken.py")]
    command = [sys.executable, "-m", "benchmarks.emulated", *files, "--out", str(tmp_path)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 1, done.stderr
    report = (tmp_path / "scorecard.md").read_text()
    assert "/scale | 4 MB | 4 MB / 4 MB | 4 MB / 4 MB | 1 / 1 |" in report
    (loss,) = [line for line in report.splitlines() if line.startswith("- ")]
    assert "broken was not counted" in loss and "no class `Model`" in loss
