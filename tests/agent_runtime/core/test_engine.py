"""The tool loop, through each real SDK."""

import json

import pytest

from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.card import Card
from agent_runtime.contracts.conversation import Message, Request
from agent_runtime.contracts.envelope import Envelope
from agent_runtime.core.context import Context
from agent_runtime.core.tool import Tool
from agent_runtime.errors import CancelledError, ProviderError
from agent_runtime.llm.fallback import ProviderFallback
from agent_runtime.llm.settings import load_settings
from tests.support.model_server import PROVIDERS, Fail, Say

pytestmark = pytest.mark.needs("anthropic", "openai", "autogen_agentchat")


class Number(Contract):
    value: int


DOUBLE, ERASE = Tool("double", "read", Number, Number, "Doubles."), Tool("erase", "write", Number, Number)
ONCE = Say(reasoning="Hm.", calls=(("double", '{"value": 21}'),))


def talk(*providers, double=lambda n: Number(value=2 * n.value), most_turns=8, **flags):
    from agent_runtime.core.loop.engine import converse

    card, events = Card(name="a", description="", role="", tools=("double", "erase")), []
    message = Envelope(trace_id="t", sender="user", recipient="a", payload_type="chat", payload={})
    context = Context(card, message, {"double": double, "erase": double}, events.append)
    opening = Request(step="s", system="Count.", messages=(Message(role="user", text="Twice 21?"),))
    fallback = ProviderFallback(load_settings({"ladder": providers, **flags}))
    return converse(context, fallback, opening, (DOUBLE, ERASE), most_turns), events


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("stream", [False, True])
def test_a_tools_result_goes_back_with_the_signed_reasoning(models, provider, stream):
    models.script += [ONCE, Say("42.")]
    done, events = talk(provider, stream=stream)
    assert (done.ending, done.last.text, [event.payload["tool"] for event in events]) == ("done", "42.", ["double"])
    assert [message.role for message in done.messages] == ["user", "assistant", "tool", "assistant"]
    second = json.dumps(models.seen[1])
    assert ('{\\"value\\":42}' in second, second.count("call0"), "signed" in second) == (True, 2, provider != "local")
    assert {"anthropic": "cache_control", "openai": "prompt_cache_key", "local": "tools"}[provider] in models.seen[1]


def test_a_conversation_carries_on_with_another_provider(models):
    models.script += [ONCE, *[Fail(500, "down")] * 3, Say("42.")]
    assert talk("anthropic", "openai")[0].last.provider == "openai"
    assert [item.get("type") for item in models.seen[-1]["input"]] == [None, "function_call", "function_call_output"]


def test_bad_calls_are_explained_to_the_model_and_none_is_made(models):
    calls = (("double", '{"value": '), ("double", '{"value": "x"}'), ("double", "[1]"), ("halve", "{}"))
    models.script += [Say(calls=(*calls, ("erase", '{"value": 1}'))), Say("Sorry.")]
    done, _ = talk("local", double=lambda _: pytest.fail("called"))
    results = [message for message in done.messages if message.role == "tool"]
    for result, cause in zip(results, ("Expecting", "integer", "bad arg", "not found", "`write` scope"), strict=True):
        assert result.is_error and cause in result.text
    assert models.seen[1]["messages"][2]["tool_calls"][0]["function"]["arguments"] == "{}"


def test_the_turn_limit_and_a_reply_cut_short_are_endings_of_their_own(models):
    models.script += [ONCE, ONCE, Say(calls=ONCE.calls, stop="length")]
    done, events = talk("anthropic", most_turns=2)
    assert (done.ending, done.messages[-1].role, len(events)) == ("turn limit", "tool", 2)
    done, events = talk("anthropic")
    assert (done.ending, done.messages[-1].tool_calls, events) == ("length", (), [])


@pytest.mark.parametrize("error", [CancelledError, KeyboardInterrupt])
def test_a_cancelled_tool_ends_the_loop(models, error):
    def double(_):
        raise error("stop")

    models.script += [ONCE]
    with pytest.raises(error):
        talk("openai", double=double)
    assert len(models.seen) == 1


def test_a_providers_failure_is_raised(models):
    models.script += [ONCE, Fail(401, {"message": "No"})]
    with pytest.raises(ProviderError, match="bad key"):
        talk("openai")
