"""Caps and effort, against a server that counts thinking in the cap; and contexts that are too small."""

import pytest

from agent_runtime.contracts.conversation import Budget, Message, Request
from agent_runtime.errors import BudgetError, ContextOverflowError, ProviderError
from tests.agent_runtime.llm.test_fallback import ASK, each_provider, providers_of
from tests.support.model_server import Fail, Say, cap_of, effort_of

pytestmark = pytest.mark.needs("anthropic", "openai", "genai_prices")
hosted = pytest.mark.parametrize("provider", ["anthropic", "openai"])
SHORT = ASK.model_copy(update={"max_output_tokens": 2000, "level": "fast"})
SENTENCE = "Each row is summed in blocks, and the sums are then added. "


def sent(models):
    return [(cap_of(body), effort_of(body)) for body in models.seen]


def prompt_of(sentences):
    return Request(step="s", system="Be brief.", messages=(Message(role="user", text=SENTENCE * sentences),))


@each_provider
def test_every_level_has_its_effort_and_room_to_think_before_a_short_text(models, provider):
    models.answer = lambda _: Say("Yes.", thinks=25_000)
    fallback, uses, _ = providers_of(provider)
    for level in ("complex", "standard", "fast"):
        assert fallback.complete(SHORT.model_copy(update={"level": level})).text == "Yes."
    efforts = [None] * 3 if provider == "local" else ["high", "medium", "low"]
    assert [effort for _, effort in sent(models)] == efforts
    assert [(use.max_output_tokens, use.effort) for use in uses] == sent(models)
    assert all(body["stream"] for body in models.seen)


@each_provider
def test_settings_raise_or_lower_the_cap_and_choose_the_effort(models, provider):
    models.answer = lambda _: Say("Yes.")
    for cap, effort in ((100_000, "xhigh"), (500, {"standard": "high"})):
        flags = {f"providers.{provider}.max_output_tokens": cap, f"providers.{provider}.effort": effort}
        providers_of(provider, **flags)[0].complete(ASK)
    assert sent(models) == [(100_000, "xhigh"), (500, "high")]


@hosted
def test_a_small_budget_lowers_the_effort_and_a_smaller_one_makes_no_call(models, provider):
    models.answer = lambda _: Say("Yes.")
    hard = ASK.model_copy(update={"level": "complex"})
    for tokens in (30_000, 15_000, 7000):
        providers_of(provider, budget=Budget(tokens=tokens + hard.estimated_tokens))[0].complete(hard)
    with pytest.raises(BudgetError, match="needs room for 6,000 tokens"):
        providers_of(provider, budget=Budget(tokens=5000))[0].complete(hard)
    assert sent(models) == [(30_000, "high"), (15_000, "medium"), (7000, "low")]


@hosted
def test_a_reply_lost_to_thinking_is_asked_again_with_less_effort_which_the_conversation_keeps(models, provider):
    models.answer = lambda _: Say("Yes.", thinks={"medium": 500_000, "low": 60_000})
    fallback, uses, _ = providers_of(provider)
    assert [fallback.complete(ASK).text, fallback.complete(ASK).text] == ["Yes.", "Yes."]
    assert sent(models) == [(48_000, "medium"), (112_000, "low"), (112_000, "low")]
    assert [(use.stop, use.usage.output_tokens) for use in uses[:2]] == [("length", 48_000), ("done", 60_009)]


@each_provider
def test_a_reply_lost_to_thinking_is_never_asked_again_in_the_same_way(models, provider):
    models.answer = lambda _: Say("Yes.", thinks=500_000)
    reply = providers_of(provider, **{f"providers.{provider}.max_output_tokens": 9000})[0].complete(SHORT)
    assert (len(models.seen), reply.stop) == (1, "length")
    assert f"providers.{provider}.max_output_tokens" in reply.why_final
    with pytest.raises(BudgetError):  # What is left after one try would pay for no more room than it had.
        providers_of(provider, budget=Budget(tokens=65_000))[0].complete(SHORT)
    assert len(models.seen) == 2
    assert "on thinking" in providers_of(provider)[0].complete(SHORT).why_final
    (first, _), (second, _) = sent(models)[2:]
    assert second > 2 * first


def test_a_text_that_runs_on_is_left_for_the_caller_to_correct(models):
    models.script += [Say("and so on " * 9000, stop="length", written=27_000)]
    reply = providers_of("anthropic")[0].complete(SHORT)
    assert (reply.stop, reply.why_final) == ("length", "")


@hosted
def test_an_older_models_limits_are_learned_once_and_for_nothing(models, provider):
    models.most_tokens, models.takes_effort, models.answer = 32_000, False, lambda _: Say("Yes.")
    fallback, uses, _ = providers_of(provider)
    fallback.complete(ASK), fallback.complete(ASK)
    assert sent(models) == [(48_000, "medium"), (32_000, "medium"), (32_000, None), (32_000, None)]
    assert [use.cost_usd for use in uses[:2]] == [0, 0]
    with pytest.raises(ProviderError, match="no effort parameter"):
        providers_of(provider, **{f"providers.{provider}.effort": "high"})[0].complete(ASK)


@pytest.mark.parametrize(
    ("status", "message", "cap"),
    [
        (400, "max_tokens is too large: 48000. This model supports at most 16384 completion tokens", 16_384),
        (400, "Invalid max_tokens value, the valid range of max_tokens is [1, 8192]", 8192),
        (400, "'max_tokens' is too large: 48000. This model's maximum context length is 32768 tokens", 24_000),
        (400, "The maximum tokens you requested exceeds the model limit", 24_000),
        (400, "max_tokens=48000 cannot be greater than max_model_len", 24_000),
        (429, "Request too large for m: Limit 30000. The input or output tokens must be reduced", 24_000),
    ],
)
def test_a_cap_that_a_server_rejects_is_lowered(models, status, message, cap):
    models.script += [Fail(status, {"message": message}), Say("Yes.")]
    assert (providers_of("local")[0].complete(ASK).text, cap_of(models.seen[1])) == ("Yes.", cap)


def test_a_prompt_that_fits_under_no_cap_is_an_overflow(models):
    models.answer = lambda _: Fail(400, {"message": "maximum context length is 8 tokens (9 in the completion)"})
    with pytest.raises(ContextOverflowError, match="OLLAMA_CONTEXT_LENGTH"):
        providers_of("local")[0].complete(ASK)
    assert [cap for cap, _ in sent(models)] == [48_000, 24_000, 12_000, 6000, 3000, 1500, 750, 375]


def test_earlier_thinking_counts_in_the_next_prompts_cost(models):
    models.script += [Say("One.", "Hm.", thinks=20_000)]
    said = providers_of("anthropic")[0].complete(ASK).message()
    going_on = ASK.model_copy(update={"messages": (*ASK.messages, said, *ASK.messages)})
    with pytest.raises(BudgetError):
        providers_of("anthropic", budget=Budget(tokens=20_000))[0].complete(going_on)


@pytest.mark.parametrize(
    ("sentences", "say", "told"),
    [
        (300, Say("Nonsense."), "read only 2,050 tokens"),
        (3000, Say("Nonsense."), "read only 2,050 tokens"),
        (200, Say("Yes.", thinks=3000), "context of 4,096 tokens was full"),
    ],
)
def test_a_context_that_cut_the_call_is_an_error_that_says_what_to_set(models, sentences, say, told):
    models.context, models.answer = 4096, lambda _: say
    fallback, uses, _ = providers_of("local", "anthropic")
    with pytest.raises(ProviderError, match=f"{told}.*OLLAMA_CONTEXT_LENGTH"):
        fallback.complete(prompt_of(sentences))
    assert [use.usage.total_tokens > 2000 for use in uses] == [True]
    models.context = 64_000
    assert fallback.complete(prompt_of(sentences)).stop == "done"


def test_dropped_turns_are_noticed_unless_the_check_is_off(models):
    first = prompt_of(400)
    second = first.model_copy(update={"messages": (*first.messages, Message(role="user", text="Go on."))})
    models.script += [Say("One.", fresh=6000), Say("Two.", fresh=5600)] * 2
    fallback = providers_of("local")[0]
    fallback.complete(first)
    with pytest.raises(ProviderError, match="read less of it"):
        fallback.complete(second)
    fallback = providers_of("local", **{"providers.local.check_truncation": False})[0]
    assert [fallback.complete(request).text for request in (first, second)] == ["One.", "Two."]
