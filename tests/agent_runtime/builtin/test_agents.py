"""What holds for every agent, and the rules of `dispatch`."""

import pytest

from agent_runtime.analysis.agents.analysts import SPECIALISTS
from agent_runtime.builtin import AGENTS, TEAM, workbench
from agent_runtime.contracts.card import Card
from agent_runtime.contracts.envelope import Envelope
from agent_runtime.contracts.problem import Machine, Problem
from agent_runtime.contracts.verdict import Baseline, Interval, Timing, Verdict
from agent_runtime.core.cards import read_card
from agent_runtime.core.context import Context
from agent_runtime.core.dispatch import dispatch
from agent_runtime.core.findings import classify
from agent_runtime.core.skills import READ_SKILL
from agent_runtime.core.tool import Tool, runner_tools
from agent_runtime.errors import FusewrightError, InputError

ECHO = Tool("echo", "write", Problem, Problem)
each_agent = pytest.mark.parametrize("agent", TEAM, ids=list(AGENTS))


def message(payload_type="chat", payload=None):
    return Envelope(trace_id="t", sender="user", recipient="agent", payload_type=payload_type, payload=payload or {})


@each_agent
def test_its_card_names_only_what_exists(agent, runner):
    card = agent.card
    assert card.name == agent.name
    assert card.role and agent.accepts in card.capabilities
    specialists = (one.tool.name for one in SPECIALISTS)
    assert set(card.tools) <= {*runner_tools(runner), READ_SKILL.name, workbench.GROUP, *specialists}
    assert set(card.delegates) <= set(AGENTS)


@each_agent
def test_a_bad_request_gets_an_error_in_the_same_trace(agent):
    for request, cause in (
        (message("dance"), f"accepts `{agent.accepts}`"),
        (message(agent.accepts), "Field required"),
    ):
        reply = agent.answer(request, {}, lambda _: None)
        assert (reply.payload_type, reply.trace_id, reply.parent_id) == ("error", "t", request.id)
        assert cause in reply.payload["message"]


@pytest.mark.parametrize(
    ("card", "allowed", "refusal"),
    [
        ({"scopes": ["write"]}, 0, "does not list"),
        ({"tools": ["echo"]}, 0, "lacks the `write` scope"),
        ({"tools": ["echo"], "scopes": ["write"], "limits": {"tool_calls": 2}}, 2, "limit of 2"),
    ],
)
def test_dispatch_enforces_the_card_and_traces_every_call(card, allowed, refusal):
    called, events = [], []
    toolbox = {"echo": lambda given: called.append(given) or given}
    context = Context(Card(name="a", description="", role="", **card), message(), toolbox, events.append)
    with pytest.raises(FusewrightError, match=refusal):
        for _ in range(5):
            dispatch(context, ECHO, Problem(source=""))
    assert len(called) == allowed
    assert [event.payload["error"] is None for event in events] == [True] * allowed + [False]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Only a role.", "front matter"),
        ("---\nname: [\n---\n", "not YAML"),
        ("---\nname: a\ndescription: b\ntool: []\n---", "tool: Extra"),
    ],
)
def test_a_broken_card_names_its_fault(tmp_path, text, cause):
    (tmp_path / "a.md").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_card(tmp_path / "a.md")


@pytest.mark.parametrize(
    ("eager_low", "compiled_low", "finding"),
    [(1.1, 1.1, "faster"), (1.1, 0.99, "faster than eager only"), (0.99, 1.1, "correct")],
)
def test_faster_means_the_whole_interval(eager_low, compiled_low, finding):
    time = Interval(median=1, low=1, high=1)
    lows = {"eager": eager_low, "torch.compile": compiled_low}
    baselines = {
        name: Baseline(time_ms=time, speedup=Interval(median=1.5, low=low, high=2)) for name, low in lows.items()
    }
    verdict = Verdict(
        accepted=True,
        gates=(),
        timing=Timing(kernel_ms=time, baselines=baselines, rounds=9),
        evidence="measured",
        isolation="",
        seed=0,
        machine=Machine(device="cpu", name="", target="", threads=1, toolchain={}),
        problem_sha256="",
        kernel_sha256="",
    )
    assert classify(verdict)[0] == finding
