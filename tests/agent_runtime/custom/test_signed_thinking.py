"""Own agents against a server that accepts signed thinking only under the prompt that produced it."""

import itertools
import json

import pytest

from agent_runtime.errors import LeaseLost, RefusalError
from fusewright import Agent, Registry, tool
from tests.support.model_server import Fail, Say

pytestmark = pytest.mark.needs("anthropic", "openai", "autogen_agentchat", "jinja2", "genai_prices")


def calling(name, **arguments):
    return Say(reasoning="Hm.", calls=((name, json.dumps(arguments)),))


@tool(effect="read")
def look() -> str:
    """Looks."""
    return "A row."


def prompt(body):
    return [body.get("system") or body["instructions"], body["tools"], *(body.get("messages") or body["input"])]


@pytest.mark.parametrize("scopes", [["read"], ["read", "write"]])
def test_a_restart_sends_the_prompt_that_the_thinking_was_signed_under(bus, models, scopes):
    looks = itertools.count()

    def agent(version, **more):
        def peek() -> int:
            if (count := next(looks)) == 1:
                raise LeaseLost
            return count

        peek.__doc__ = f"Peeks, version {version}."
        tools, registry = [tool(effect="read")(peek)], Registry(redis_url=bus.urls["agent"])
        return registry.create("a", role=f"Version {version}.", tools=tools, **{"scopes": scopes} | more)

    models.script += [calling("peek"), calling("peek"), Say("Done."), Say("Noted.")]
    with pytest.raises(LeaseLost):
        agent(1).run("Go.", id="m", session="s")

    async def note(context, message):
        await context.remember("Go gently.")
        return "Kept."

    agent(1, handler=note, scopes=["read", "write"]).run("Meanwhile.", session="s")
    assert agent(2).run("Go.", id="m", session="s").message == "Done."
    _, before, after = map(prompt, models.seen)
    assert (after[: len(before)], json.dumps(after).count("signed-")) == (before, 2)
    agent(2).run("Go.")
    assert "Go gently." in json.dumps(models.seen[-1]["system"])


def test_thinking_is_left_out_once_dropped_history_has_made_it_invalid(models):
    models.script += [calling("look"), Fail(400, {"message": "prompt is too long"}), calling("look"), Say("Done.")]
    history = [{"role": role, "content": "Earlier."} for role in ("user", "assistant")]
    assert Agent("a", tools=[look]).run("Go.", history=history).message == "Done."
    assert [json.dumps(body).count("signed-") for body in models.seen] == [0, 1, 1, 0, 1]


@pytest.mark.parametrize("provider", ["anthropic", "openai"])
def test_a_long_conversation_only_grows_so_that_each_turn_reads_the_last_from_the_cache(models, monkeypatch, provider):
    monkeypatch.setenv("FUSEWRIGHT_LADDER", provider)
    models.script += [*[calling("look")] * 14, Say("Done.")]
    assert Agent("a", tools=[look], limits={"turns": 15}).run("Go.").message == "Done."
    for before, after in itertools.pairwise(map(prompt, models.seen)):
        assert after[: len(before)] == before
    keys = ("cache_control", "output_config") if provider == "anthropic" else ("prompt_cache_key", "reasoning")
    assert (len(models.seen), len({json.dumps([body[key] for key in keys]) for body in models.seen})) == (15, 1)


def test_a_refusal_reaches_the_caller_with_its_category_and_without_the_partial_text(models):
    models.answer = lambda _: Say("First,", stop="refusal", refusal={"category": "bio", "explanation": "Not this."})
    result = Agent("a").run("Go.")
    assert (result.outcome, result.message) == ("refusal", "The model refused: Not this. (category: bio)")
    with pytest.raises(RefusalError, match="category: bio"):
        Agent("a", handler=lambda context, message: context.complete(message)).run("Go.")
    assert len(models.seen) == 2
