"""Routing, delegation and its limits, and the kernel agents as tools, in process."""

import asyncio
import json
import threading
from types import SimpleNamespace

import pytest

from agent_runtime.bus.producer import Producer
from agent_runtime.contracts.envelope import Envelope
from agent_runtime.contracts.problem import sha256
from agent_runtime.core.dependencies import Dependencies
from agent_runtime.custom.definition import runnable
from agent_runtime.service.dependencies import BusTeam
from fusewright import Agent, BudgetError, FusewrightError, InputError, Registry, Result
from fusewright.local_team import _local
from orchestrator.fleet.spec import Fleet
from orchestrator.fleet.store import FleetStore
from tests.integration.test_optimize import SLOW_IN_EAGER
from tests.support.generating import problem
from tests.support.model_server import Say
from tests.support.own_agents import caller, script
from tests.support.paths import ROOT
from tests.support.searching import skip_timing

pytestmark = pytest.mark.needs("autogen_agentchat")


def passing_to(name):
    return lambda context, message: context.delegate(name, message)


def test_routing_weighs_capabilities_then_description_then_confidence():
    team = Registry()
    for name, description, capabilities, confidence in (
        ("poet", "Writes about reviews.", [], 1),
        ("timid", "Reads patches.", ["code review"], 0.2),
        ("sure", "Reads patches.", ["code review"], 0.9),
        ("docs", "Proofreads the manual.", ["翻訳"], 0.5),
    ):
        team.create(name, description, capabilities=capabilities, confidence=confidence, handler=lambda *_, n=name: n)
    lead = team.create(
        "lead", delegates="anyone", handler=lambda context, text: context.ask(text, capability=context.data)
    )
    asked = ("Reviewing this code, please", "Is the manual right?", "これを翻訳して")
    assert [lead.run(text).message for text in asked] == ["sure", "docs", "docs"]
    assert lead.run("The manual", data="Code reviews").message == "sure"
    with pytest.raises(InputError, match="no agent that lead may ask suits"):
        lead.run("Bake bread")
    found = team.register(caller(delegates=["poet", "timid"]).agent).run("discover_agent", data={"task": "code review"})
    assert [profile["name"] for profile in found.data] == ["timid", "poet"]


@pytest.mark.parametrize(
    ("first", "cause"),
    [
        ({"delegates": ["b"]}, "a cycle: a > b > c > a"),
        ({"delegates": ["b"], "limits": {"depth": 1}}, "a limits delegation to a depth of 1: a > b > c"),
        ({"delegates": ["c"]}, "may not delegate to b"),
        ({}, "delegates: a has none"),
    ],
)
def test_cycles_depth_and_strangers_are_refused(first, cause):
    team = Registry()
    team.create("a", handler=passing_to("b"), **first)
    team.create("b", delegates=["c"], handler=passing_to("c"))
    team.create("c", delegates=["a"], handler=passing_to("a"))
    with pytest.raises(FusewrightError, match=cause):
        team["a"].run("Go.")


def test_on_the_bus_a_team_is_the_fleets(bus):
    teams = {
        "a": {"deployments": [{"type": "designer"}, {"type": "runner"}]},
        "b": {"deployments": [{"type": "verifier"}]},
    }
    FleetStore(Producer(bus.connect("reconciler"))).apply(Fleet(teams=teams, agents={"solo": {"type": "planner"}}))
    dependencies = Dependencies("a", BusTeam(SimpleNamespace(producer=Producer(bus.connect("agent"))), "a"))
    agent = runnable(caller(tools=["team"]).agent)

    def called(name, **data):
        message = Envelope(
            trace_id="t", sender="me", recipient="caller", payload_type="chat", payload={"message": name, "data": data}
        )
        return agent.answer(message, {}, lambda _: None, dependencies=dependencies).payload

    assert [profile["name"] for profile in called("discover_agent")["data"]] == ["designer"]
    assert (
        "the team has no agent verifier" in called("send_agent_message", agent="verifier", message="Hello")["message"]
    )


def test_a_delegate_spends_its_callers_budget():
    async def lead(context, message):
        return [(await context.delegate("middle", f"Task {k}")).message for k in range(context.data)]

    team, model, events = Registry(), script("Done."), []
    team.create("worker", model=model)
    team.create("middle", delegates=["worker"], handler=passing_to("worker"))
    team.create("lead", delegates=["middle"], handler=lead, limits={"tokens": 2100})
    assert team["lead"].run(data=2, on_event=events.append).tokens == 2000
    ids = {event.id for event in events}
    assert all(event.parent_id in ids for event in events[1:])
    with pytest.raises(BudgetError, match="middle: worker: the token budget"):
        team["lead"].run(data=3)
    assert len(model.seen) == 4


def test_a_built_in_agent_is_a_delegate_like_any_other(models):
    models.script += [Say("By registers.")]
    result = Agent("lead", delegates=["designer"], handler=passing_to("designer")).run("How do you tile?")
    assert (result.message, result.tokens) == ("By registers.", 109)


def test_a_broadcast_takes_the_first_success_and_cancels_the_rest():
    began, stopped = threading.Event(), threading.Event()

    async def slow(context, message):
        try:
            began.set()
            await asyncio.sleep(60)
        finally:
            stopped.set()

    team = Registry()
    team.create("slow", handler=slow)
    team.create("broken", handler=lambda *_: 1 / 0)
    team.create("partial", handler=lambda *_: Result(outcome="length"))
    team.create("good", handler=lambda *_: began.wait(30) and "Here.")
    lead = team.create(
        "lead", delegates="anyone", handler=lambda context, text: context.broadcast(text, agents=context.data)
    )
    assert (lead.run("Go.").message, stopped.wait(30)) == ("Here.", True)
    with pytest.raises(FusewrightError, match=r"no agent succeeded: broken: .*ZeroDivisionError.*; partial: length"):
        lead.run("Go.", data=["broken", "partial"])


@pytest.fixture
def local_runner(runner, monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEWRIGHT_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(_local(), "_runner", runner)
    skip_timing(runner, monkeypatch)


def test_the_example_drives_the_designer_and_kernel_gen(local_runner, tmp_path):
    def model(messages, tools):
        last = json.loads(messages[-1]["content"]) if messages[-1]["role"] == "tool" else {}
        steps = {
            "plan": ("design_kernel", {}),
            "design": ("generate_kernel", {"schedules": [0]}),
            "kernel": ("verify_kernel", {}),
        }
        if isinstance(last, list):
            return "Saved."
        name, arguments = "plan_kernel", {"problem": messages[1]["content"], "dsl": "cpp"}
        if key := next((key for key in steps if key in last), None):
            name, arguments = steps[key][0], steps[key][1] | {key: last[key]}
        elif last:
            name, arguments = "save_kernel", {"id": last["verified"], "folder": "k"}
        return {"content": f"Next, {name}.", "tool_calls": [{"name": name, "arguments": arguments}]}

    card, events = ROOT / "examples/agents/tuner.md", []
    result = Agent.from_card(card, model=model, workspace=tmp_path / "w").run(SLOW_IN_EAGER, on_event=events.append)
    asked = [event.recipient for event in events if event.sender == "tuner" and event.recipient != "user"]
    assert (result.message, asked) == ("Saved.", ["planner", "designer", "kernel-gen", "verifier"])
    verdict = json.loads((tmp_path / "w/k/verdict.json").read_text())
    assert (verdict["accepted"], verdict["kernel_sha256"]) == (True, sha256((tmp_path / "w/k/kernel.py").read_text()))
    assert "Next, design_kernel." in result.evidence.reasoning


def test_only_a_verified_kernel_can_be_saved(local_runner, tmp_path):
    call = caller(tools=["kernels", "prepare"], workspace=tmp_path / "w")
    nothing = problem("x: return x @ x", "torch.rand(2, 2)")
    wrong = "import torch\nclass ModelNew(torch.nn.Module):\n def forward(self, x): return torch.zeros(2, 2)"
    judged, run = call("verify_kernel", kernel=wrong, problem=nothing), call("optimize_kernel", problem=nothing)
    assert (judged["verified"], judged["finding"], run["outcome"]) == (None, "rejected", "unchanged")
    assert call("prepare", source=nothing)["input_shapes"] == ["float32[2, 2]"]
    for given, cause in ((run["run"], "no verified kernel"), ("../runs", "neither a finished run")):
        with pytest.raises(FusewrightError, match=cause):
            call("save_kernel", id=given, folder="k")
    assert not (tmp_path / "w/k").exists()
