"""The real SDKs against a loopback server: good replies, bad ones, provider fallback, budgets and recordings."""

import json
import threading
import time
from pathlib import Path

import pytest

from agent_runtime.contracts.conversation import Budget, Message, Request, ToolSpec, Usage
from agent_runtime.errors import BudgetError, ContextOverflowError, InputError, ProviderError
from agent_runtime.llm.fallback import ProviderFallback
from agent_runtime.llm.meter import Meter
from agent_runtime.llm.settings import load_settings
from tests.support.model_server import CACHED, FRESH, PROVIDERS, WRITTEN, Fail, Say

pytestmark = pytest.mark.needs("anthropic", "openai")
ASK = Request(step="0.planner", system="Be brief.", messages=(Message(role="user", text="Hello"),))
each_provider = pytest.mark.parametrize("provider", PROVIDERS)


def providers_of(*providers, budget=None, **flags):
    uses, pieces, settings = [], [], load_settings({"ladder": providers or None, **flags})
    fallback = ProviderFallback(settings, Meter(budget), uses.append, pieces.append)
    return fallback, uses, pieces


@each_provider
@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_reads_the_same_in_every_protocol(models, provider, stream):
    models.script += [Say("The answer.", "Thinking.", (("add", '{"a": 1}'), ("add", '{"a": 2}')))]
    fallback, uses, pieces = providers_of(provider, stream=stream)
    reply = fallback.complete(ASK)
    assert (reply.text, reply.reasoning, reply.stop, reply.provider) == ("The answer.", "Thinking.", "done", provider)
    assert [(call.name, json.loads(call.arguments)["a"]) for call in reply.tool_calls] == [("add", 1), ("add", 2)]
    assert [use.usage for use in uses] == [Usage(input_tokens=FRESH, cache_read_tokens=CACHED, output_tokens=WRITTEN)]
    assert "".join(pieces) == "The answer." * stream


@each_provider
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stop", ["length", "refusal"])
def test_a_reply_that_stopped_short_says_why(models, provider, stream, stop):
    models.script += [Say("I", stop=stop)]
    assert providers_of(provider, stream=stream)[0].complete(ASK).stop == stop


@each_provider
@pytest.mark.parametrize(
    ("bad", "kind"),
    [
        (Say("Half of", breaks="early"), "cut off"),
        (Say("Half of", breaks="abruptly"), "cut off"),
        (Say("Half of", breaks="error"), "outage"),
        (Fail(429, {"message": "Slow down"}, "0.01"), "rate limit"),
        (Fail(500, "<html>Oops</html>"), "outage"),
        (Fail(529, {"type": "overloaded_error"}), "outage"),
    ],
)
def test_a_passing_failure_is_never_an_answer_and_is_tried_again(models, provider, bad, kind):
    models.script += [bad, Say("Whole.")]
    fallback, uses, _ = providers_of(provider, stream=True)
    assert fallback.complete(ASK).text == "Whole."
    assert [use.error and use.error.partition(":")[0] for use in uses] == [kind, None]
    assert (uses[0].usage.total_tokens > 0) == isinstance(bad, Say)


@each_provider
@pytest.mark.parametrize("bad", [Fail(200, "<html>Log in</html>"), Fail(200, "{}"), Say("Half", breaks="abruptly")])
def test_what_is_not_a_reply_is_a_failure(models, provider, bad):
    models.script += [bad] * 3
    with pytest.raises(ProviderError, match=provider):
        providers_of(provider)[0].complete(ASK)
    assert models.script == []


def test_the_ladder_moves_on_after_outages_and_long_rate_limits(models):
    models.script += [*[Fail(503, "down")] * 3, Fail(429, {"message": "Wait"}, "3600"), Say("Here.")]
    fallback, uses, _ = providers_of()
    assert (fallback.complete(ASK).model, [use.provider for use in uses]) == (
        "served",
        ["anthropic"] * 2 + list(PROVIDERS),
    )
    assert "secret" not in json.dumps(models.seen[-1])


@pytest.mark.parametrize(
    ("bad", "said", "error"),
    [
        (Fail(401, {"message": "Wrong: first-secret, second-secret, sk-ab**yz"}), "bad key", ProviderError),
        (Fail(429, {"code": "insufficient_quota", "message": "Check your plan"}), "spent quota", ProviderError),
        (Fail(400, {"message": "Your credit balance is too low"}), "spent quota", ProviderError),
        (Fail(404, {"message": "No such model"}), "No such model", ProviderError),
        (Fail(400, {"message": "prompt is too long: 9 > 8"}), "overflow", ContextOverflowError),
        (Fail(400, {"code": "context_length_exceeded"}), "overflow", ContextOverflowError),
        (Fail(400, {"type": "exceed_context_size_error"}), "overflow", ContextOverflowError),
    ],
)
@pytest.mark.parametrize("providers", [PROVIDERS, PROVIDERS[1:]], ids=PROVIDERS[:2])
def test_a_lasting_failure_stops_the_ladder_and_shows_no_key(models, providers, bad, said, error):
    models.script += [bad]
    fallback, uses, _ = providers_of(*providers)
    with pytest.raises(error, match=said) as raised:
        fallback.complete(ASK)
    shown = str(raised.value) + uses[0].model_dump_json()
    assert (len(models.seen), "secret" in shown, "sk-" in shown) == (1, False, False)


@pytest.mark.parametrize(
    ("said", "text", "reasoning"),
    [
        ("<think>Hm.</think>\n\nYes.", "Yes.", "Hm."),
        ("Hm.\n</think>Yes.", "Yes.", "Hm."),
        ("<think>Hm, and", "", "Hm, and"),
        ("```\ntag = '</think>'\n```", "```\ntag = '</think>'\n```", ""),
    ],
)
def test_thoughts_in_the_text_are_kept_apart(models, said, text, reasoning):
    models.script += [Say(said)]
    reply = providers_of("local")[0].complete(ASK)
    assert (reply.text, reply.reasoning) == (text, reasoning)


def test_a_budget_limits_each_answer_and_refuses_the_call_that_it_cannot_pay_for(models):
    models.script += [Say("One."), Say("Two.")]
    prices = {"prices": {"claude-sonnet-5-6": {"input": 1000, "cache_write": 1000, "cache_read": 100, "output": 2000}}}
    fallback, uses, _ = providers_of("anthropic", budget=Budget(usd=12.2), **prices)
    fallback.complete(ASK), fallback.complete(ASK)
    with pytest.raises(BudgetError, match="money"):
        fallback.complete(ASK)
    assert uses[0].cost_usd == pytest.approx((1000 * FRESH + 100 * CACHED + 2000 * WRITTEN) / 1e6)
    assert 6100 > models.seen[0]["max_tokens"] > models.seen[1]["max_tokens"]
    for budget, said in ((Budget(tokens=100), "token"), (Budget(seconds=0), "time"), (Budget(usd=0.001), "money")):
        with pytest.raises(BudgetError, match=said):
            providers_of("openai", budget=budget)[0].complete(ASK)
    assert len(models.seen) == 2


def test_a_recording_is_replayed_by_step_with_no_provider(models, monkeypatch):
    models.script += [Say("Kept.", "Why.")]
    reply = providers_of("openai", record="calls")[0].complete(ASK)
    monkeypatch.delenv("OPENAI_API_KEY")
    fallback, uses, _ = providers_of("openai", replay="calls")
    assert fallback.complete(ASK.model_copy(update={"system": "Reworded."})) == reply
    assert (len(models.seen), uses[0].cost_usd) == (1, 0)
    with pytest.raises(ProviderError, match="no reply for step other"):
        fallback.complete(ASK.model_copy(update={"step": "other"}))


def test_the_relay_waits_for_a_reply_to_this_very_request(models, monkeypatch):
    monkeypatch.setattr("agent_runtime.llm.providers.relay.SETTLE_S", 0.05)
    request = ASK.model_copy(update={"tools": (ToolSpec(name="add", description="Adds.", parameters={}),)})
    asked, answer = Path("box/0.planner.request.md"), Path("box/0.planner.reply.md")
    answer.parent.mkdir()
    answer.write_text("Left from another run.")

    def person():
        while not asked.exists():
            time.sleep(0.01)
        answer.write_text('Sure.\r\n```tool add\r\n{"a": 1}\r\n```\r\n', encoding="utf-8-sig")

    threading.Thread(target=person, daemon=True).start()
    fallback = providers_of("relay", **{"providers.relay.folder": "box", "providers.relay.timeout_s": 30})[0]
    for reply in (fallback.complete(request), fallback.complete(request)):
        assert (reply.text, [(c.name, c.arguments) for c in reply.tool_calls]) == ("Sure.", [("add", '{"a": 1}')])
    assert all(part in asked.read_text() for part in ("Be brief.", "Hello", "`add`: Adds."))
    answer.write_text("Sure.", encoding="utf-16")
    with pytest.raises(InputError, match="is not UTF-8"):
        fallback.complete(request)
    with pytest.raises(ProviderError, match="nobody wrote"):
        providers_of("relay", **{"providers.relay.folder": "box", "providers.relay.timeout_s": 0.1})[0].complete(ASK)


def test_flags_beat_the_environment_which_beats_the_project_and_then_the_user(models, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "fusewright").mkdir()
    assert (load_settings().stream, load_settings().ladder) == (True, PROVIDERS)
    monkeypatch.delenv("FUSEWRIGHT_LADDER")
    Path("fusewright/config.toml").write_text("[models]\nstream = false\nladder = ['local']")
    assert not load_settings().stream
    Path("fusewright.toml").write_text("[models]\r\nstream = true", encoding="utf-8-sig")
    assert (load_settings().stream, load_settings().ladder) == (True, ("local",))
    monkeypatch.setenv("FUSEWRIGHT_STREAM", "0")
    assert (load_settings().stream, load_settings({"stream": True}).stream) == (False, True)
    models.script += [Say("Yes.")]
    ProviderFallback(load_settings({"stream": True})).complete(ASK.model_copy(update={"stream": False}))
    assert "stream" not in models.seen[0]
