"""Kernel-gen at its workbench, from the command line: real SDKs, a scripted server, and the real runner."""

import json

import pytest

from agent_runtime.contracts.workbench import TryResult
from tests.orchestrator.workflow.test_search import optimize, real_repeats  # noqa: F401
from tests.support.generating import problem
from tests.support.model_server import Fail, Say
from tests.support.searching import FAST, code, team, trace, tree

pytestmark = pytest.mark.needs("anthropic", "openai", "autogen_agentchat", "jinja2")


def calling(*calls):
    return Say(calls=tuple((name, json.dumps(arguments)) for name, arguments in calls))


WRITE_WRONG = calling(("write", {"code": code(start="0")}), ("check", {}))
MEND = calling(("edit", {"old": "best = 0", "new": "best = -inf"}), ("check", {}))
SPOIL = calling(("edit", {"old": "best = -inf", "new": "best = 0"}), ("check", {}))


@pytest.fixture
def search(optimize):  # noqa: F811
    return lambda *flags, **more: optimize("--provider", "anthropic", "--attempts", 1, *flags, **more)


def test_a_mistake_is_found_and_mended_within_one_attempt(search, models, tmp_path):
    prompts = team(models, write=[WRITE_WRONG, MEND, SPOIL, Say("SUBMIT: 2\nSTOP: At the floor.")])
    receipt = search().json
    assert (tree(receipt), receipt["author"]) == ([("1.1", "write", None, True)], "model")
    assert receipt["search"]["attempts"][0]["code"] == code()
    assert "Draft 1: It failed (values)" in prompts["write"][1] and "Draft 2: right on" in prompts["write"][2]
    events = [e["payload"] for e in trace(tmp_path / "home") if e["sender"] == "kernel-gen"]
    assert [e["tool"] for e in events if "tool" in e][:3] == ["write", "try_out", "check"]


def test_the_gates_decide_whatever_the_workbench_said(search, models):
    team(models, write=[calling(("write", {"code": code(start="0")}), ("build", {})), Say("SUBMIT: 1")])
    done = search()
    assert done.code == 1 and "failed the values gate" in done.err


@pytest.mark.parametrize(
    "ending", [calling(("show", {})), Fail(400, {"message": "prompt is too long"}), Say("SUBMIT: 9")], ids=str
)
def test_a_conversation_that_is_cut_short_submits_its_last_right_draft(search, models, ending):
    team(models, write=[WRITE_WRONG, MEND, SPOIL, ending])
    receipt = search("--max-tool-calls", 4).json
    assert (receipt["author"], receipt["search"]["attempts"][0]["code"]) == ("model", code())
    assert any("attempt 1.1 was cut short" in note for note in receipt["notes"])


def test_drafts_are_ranked_by_their_paired_times_though_the_machine_drifts(search, models, runner, monkeypatch):
    times_ms, rivals, try_out = iter([(1, 6), (1.5, 3), (0.9, 0.8)]), [], runner.try_out

    def drifting(job):
        if job.action != "time":
            return try_out(job)
        rivals.append(job.rival)
        own_ms, rival_ms = next(times_ms)
        return TryResult(passed=True, text="timed", time_ms=own_ms, rival_ms=rival_ms)

    monkeypatch.setattr(runner, "try_out", drifting)
    drafts = [code(wait_s=0.002), code(), code(wait_s=0.001)]
    turns = [calling(("write", {"code": draft}), ("check", {}), ("time", {})) for draft in drafts]
    prompts = team(models, write=[*turns, Say("I give up.")])
    assert search().json["search"]["attempts"][0]["code"] == drafts[1]
    assert rivals == [None, *drafts[:2]] and "Draft 3 beside draft 2: timed" in prompts["write"][3]


def test_bad_calls_are_explained_and_the_budget_holds(search, models):
    turns = [
        calling(("check", {}), ("write", {"code": code()}), ("restore", {"draft": 2})),
        calling(("edit", {"old": "best", "new": "top"}), ("edit", {"old": "worst"}), ("build", {}), ("build", {})),
        Say("SUBMIT: draft 1"),
    ]
    prompts = team(models, write=turns)
    assert search("--max-tool-calls", 1).json["author"] == "model"
    told = ("no draft yet", "no draft 2", "is at lines 7, 10", "is not there", "0 calls to the runner", "used up")
    assert [words for words in told if words not in prompts["write"][-1]] == []


def test_with_no_tool_calls_it_is_told_that_it_cannot_run_the_code(search, models):
    prompts = team(models, write=[FAST])
    assert search("--max-tool-calls", 0).json["author"] == "model"
    assert "You cannot run the code" in prompts["write"][0] and '"assembly"' not in prompts["write"][0]


def test_it_can_start_from_the_generators_kernel_under_another_schedule(search, models, runner, monkeypatch):
    drafted, draft = [], runner.draft
    monkeypatch.setattr(runner, "draft", lambda job: drafted.append(job.schedule.tile) or draft(job))
    turns = [
        calling(("start_from_generator", {"schedule": {"tile": 3}}), ("start_from_generator", {"schedule": {"a": 1}})),
        calling(("start_from_generator", {"schedule": {"tile": 64}}), ("check", {})),
        Say("STOP: No better."),
    ]
    prompts = team(models, write=turns)
    receipt = search(source=problem("x: return (x * 2).exp()", "torch.randn(8, 100)")).json
    assert (receipt["author"], receipt["search"]["attempts"], drafted) == ("generator", [], [64])
    told = ("a power of two", "has no `a`", "class ModelNew(Model)", "Draft 1: right on")
    assert [words for words in told if words not in prompts["write"][2]] == []
