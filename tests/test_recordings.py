"""Two model-written recordings, replayed by step through today's prompts, parser and gates."""

import pytest
from searching import skip_timing

from benchmarks.models import PROBLEMS, RECORDINGS

pytestmark = pytest.mark.needs("autogen_agentchat", "jinja2")


@pytest.mark.parametrize("problem", PROBLEMS[:2], ids=lambda path: path.stem)
def test_a_recorded_model_writes_what_the_generator_cannot(cli, runner, monkeypatch, problem):
    if runner.machine("cpp").target not in ("avx2", "avx512"):
        pytest.skip("the recorded kernels use AVX2")
    skip_timing(runner, monkeypatch)
    done = cli("optimize", problem, "--dsl", "cpp", "--replay", RECORDINGS, "--attempts", 1, "--json")
    assert (done.code, done.json["outcome"], done.json["author"], done.json["cost"]["usd"]) == (0, "kernel", "model", 0)
