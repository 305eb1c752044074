"""Kernel-gen at its workbench, from the command line: real SDKs, a scripted server, and the real runner."""

import json

import pytest

from agent_runtime.builtin import AGENTS
from agent_runtime.contracts.envelope import Envelope
from agent_runtime.contracts.workbench import TryResult
from agent_runtime.core.dependencies import Dependencies
from agent_runtime.core.loop.readiness import ready_llms
from agent_runtime.errors import LeaseLost
from tests.orchestrator.workflow.test_choices import PLAN
from tests.orchestrator.workflow.test_search import optimize, real_repeats  # noqa: F401
from tests.support.generating import problem
from tests.support.model_server import CACHED, Fail, Say
from tests.support.searching import FAST, WRONG, code, team, trace, tree
from tests.support.timings import timing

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


def writing(try_out, dependencies=None, allowance=(), **task):
    """Gives kernel-gen one `write` step on a runner that is made to order. Returns its answer."""
    task |= {
        "allowance": {"step": "write", **dict(allowance)},
        "situation": {"inspection": PLAN["inspection"], "generator_said": ""},
        "idea": {"title": "One scan"},
        "sketch": {},
        "move": "improve" if "earlier" in task else "write",
        "tool_calls": 30,
    }
    message = Envelope(id="m", trace_id="t", sender="user", recipient="kernel-gen", payload_type="write", payload=task)
    reply = AGENTS["kernel-gen"].answer(
        message, {"try_out": try_out}, lambda _: None, ready_llms({"ladder": "anthropic"}), dependencies=dependencies
    )
    return reply.payload


def passing(_):
    return TryResult(passed=True, text="right")


def test_a_replica_that_takes_over_a_conversation_has_only_the_budget_that_is_left(models, user_settings):
    user_settings.write_text(f"[models.prices.dear]\ninput = 0\noutput = 0.001\ncache_read = {1e6 / CACHED}\n")
    user_settings.write_text(f'[models]\nmodel = "dear"\n{user_settings.read_text()}')  # A reply costs $1.
    team(models, write=[WRITE_WRONG, calling(("check", {}))])
    shared = Dependencies()

    def dying(_):
        if len(models.seen) == 3:
            raise LeaseLost
        return passing(_)

    with pytest.raises(LeaseLost):
        writing(dying, shared, {"usd": 4})
    assert "money budget" in writing(passing, shared, {"usd": 4})["cut_short"] and len(models.seen) == 4


@pytest.mark.parametrize("is_queued", [True, False])
def test_time_in_a_runners_queue_is_not_the_conversations(models, is_queued):
    def slow(job):
        models.clock.sleep(1000)
        return passing(job)

    team(models, write=[WRITE_WRONG, MEND, Say("SUBMIT: 2")])
    queue = Dependencies(queued_s=lambda: models.clock.slept_s * is_queued)
    written = writing(slow, queue, {"seconds": 900})
    assert (written["code"] == code(), not written["cut_short"]) == (is_queued, is_queued)


def test_the_kernel_to_improve_is_the_first_rival_and_is_dropped_if_it_crashes(models):
    def timed(job):
        rivals.append(job.rival)
        if job.rival:
            return TryResult(passed=False, text="killed by SIGSEGV", rival_failed=True)
        return TryResult(passed=True, text="timed", time_ms=1, rival_ms=6)

    rivals, turns = [], [calling(("write", {"code": code()}), ("time", {}), ("time", {})), Say("SUBMIT: 2")]
    prompts = team(models, improve=turns)
    earlier = {"id": "1.1", "idea": 1, "move": "write", "finding": "correct", "diagnosis": "", "code": "first"}
    assert writing(timed, earlier=earlier | {"timing": timing(3, 2).model_dump(mode="json")})["tool_calls"] == 2
    assert rivals == ["first", None, None] and "Draft 1 failed as its rival" in prompts["improve"][1]


def test_a_draft_that_crashes_when_it_is_timed_is_not_the_one_submitted(models):
    team(models, write=[WRITE_WRONG, MEND, calling(("time", {})), Say("I give up.")])
    written = writing(lambda job: TryResult(passed=job.action != "time", text=""))
    assert written["code"] == code(start="0")


def test_the_planner_is_asked_again_with_the_best_kernel_its_ideas_and_the_bar(optimize, models):  # noqa: F811
    first = Say("IDEA: One\nROUTE: kernel-gen\nEXPECT: 1 ms\nScan.\nIDEA: Two\nEXPECT: 5 ms\nA tree of maxima.")
    turns = [calling(("write", {"code": code(wait_s=0.002)}), ("build", {})), Say("SUBMIT: 1\nSTOP: Done.")]
    prompts = team(models, propose=[first, Say("STOP: Enough.")], write=turns)
    optimize("--provider", "anthropic")
    told = ("which takes 2 ms", "running_max(const float", "Two (expected to take 5 ms): A tree", "under 1.2 ms")
    assert [[words in prompt for words in told] for prompt in prompts["propose"]] == [[False] * 4, [True] * 4]


def test_a_refused_diagnosis_ends_the_search(search, models):
    prompts = team(models, write=[WRONG], diagnose=[Say("No.", stop="refusal")])
    assert search("--attempts", 2).code == 3 and "repair" not in prompts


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
