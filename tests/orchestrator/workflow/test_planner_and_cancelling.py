"""What a cancelled run keeps, and what the planner remembers of a description."""

import threading

import pytest

from agent_runtime.contracts.problem import sha256
from agent_runtime.core.loop.readiness import ready_llms
from tests.integration.test_optimize import SLOW_IN_EAGER
from tests.support.model_server import Say
from tests.support.searching import RUNNING_MAX, block, remember_jobs, skip_timing, team, tune_one_schedule
from tests.support.servers import eventually

pytestmark = pytest.mark.needs("anthropic", "autogen_agentchat", "jinja2")


@pytest.fixture
def staffed(api, models, runner, monkeypatch):
    remember_jobs(runner, monkeypatch)
    skip_timing(runner, monkeypatch)
    tune_one_schedule(runner, monkeypatch)
    api.staff(ready_llms({"ladder": "anthropic", "model": "m"}))
    return api.client


def test_a_cancelled_search_keeps_the_generators_kernel(staffed, models, cli, tmp_path):
    over = threading.Event()
    prompts = team(models, propose=[lambda _: over.wait(120) and Say("STOP: Too late.")])
    run = staffed.optimize(SLOW_IN_EAGER, dsl="cpp")
    try:
        eventually(lambda: prompts["propose"], 200)
        staffed.cancel(run.id)
        view = staffed.view_run(run.id)
    finally:
        over.set()
    assert (view.summary.state, view.receipt.author, view.attempts[0].is_kept) == ("cancelled", "generator", True)
    assert sha256(staffed.download(run.id, "kernel.py").text) == view.receipt.kernel_sha256
    fetched = cli("fetch", run.id, "--out", tmp_path / "o")
    assert (fetched.code, sha256((tmp_path / "o/kernel.py").read_text())) == (1, view.receipt.kernel_sha256)


def test_an_answer_reaches_the_planner_with_its_own_description_only(staffed, models):
    def say(words, sender, **more):
        sent = staffed.send_message("planner", payload={"message": words, **more}, sender=sender)
        staffed.wait(sent)
        return [word for word in ("cummax", "softmax", "layernorm") if word in prompts["describe"][-1]]

    prompts = team(models, describe=[*[Say("In float32?")] * 3, block(RUNNING_MAX)])
    assert say("cummax", "ada") == ["cummax"]
    assert say("softmax", "bob") == ["softmax"]
    assert say("layernorm", "ada", session="other") == ["layernorm"]
    assert say("yes", "ada") == ["cummax"]
    assert say("no", "bob", session="other") == ["layernorm"]
    assert say("softmax", "ada") == ["softmax"]
