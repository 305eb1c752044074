"""A model-written recording, replayed by step through today's prompts, parser and gates."""

import pytest

from agent_runtime.contracts.receipt import Receipt
from benchmarks.models import HERE, RECORDINGS
from tests.support.searching import skip_timing

pytestmark = pytest.mark.needs("autogen_agentchat", "jinja2")


def test_a_recorded_models_kernel_passes_todays_gates(cli, runner, monkeypatch):
    if runner.machine("cpp").target not in ("avx2", "avx512"):
        pytest.skip("the recorded kernel is for x86")
    problem = HERE / "problems/search/row_sort.py"
    skip_timing(runner, monkeypatch)
    done = cli("optimize", problem, "--dsl", "cpp", "--replay", RECORDINGS, "--attempts", 1, "--json")
    assert (done.code, done.json["outcome"], done.json["cost"]["usd"]) == (0, "kernel", 0)
    (attempt,) = Receipt.model_validate(done.json).search.attempts
    assert attempt.is_correct and attempt.gates
