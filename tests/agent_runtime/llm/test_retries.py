"""What is tried again, after how long, and what never is. The waits are on a fake clock."""

import email.utils
import time

import pytest

from agent_runtime.contracts.conversation import Budget, Refusal
from agent_runtime.errors import BudgetError, CancelledError, ProviderError
from tests.agent_runtime.llm.test_fallback import ASK, each_provider, providers_of
from tests.support.model_server import PROVIDERS, Fail, Say

pytestmark = pytest.mark.needs("anthropic", "openai", "genai_prices")
OVERLOADED = Fail(529, {"type": "overloaded_error", "message": "Overloaded"})


def limited(retry_after="", **headers):
    return Fail(429, {"type": "rate_limit_error", "message": "Slow down"}, retry_after, headers)


@pytest.mark.parametrize("providers", [("anthropic",), ("openai", "local")])
@pytest.mark.parametrize("form", ["seconds", "milliseconds", "date"])
def test_the_wait_that_a_provider_asks_for_is_kept(models, providers, form):
    def answer(_):
        date = email.utils.formatdate(time.time() + 45, usegmt=True)
        asked = {"seconds": limited("45"), "milliseconds": limited("1", **{"retry-after-ms": "45000"})}
        return Say("Yes.") if len(models.seen) > 1 else asked.get(form, limited(date))

    models.answer, started = answer, models.clock.monotonic()
    assert providers_of(*providers)[0].complete(ASK).provider == providers[0]
    assert models.clock.monotonic() - started >= 44 and models.clock.slept_s < 46


def test_a_long_wait_is_kept_only_within_the_time_budget_and_can_be_cancelled(models):
    models.script += [limited("600"), Say("Yes."), limited("600"), limited("600")]
    assert providers_of("anthropic", budget=Budget(seconds=1800))[0].complete(ASK).text == "Yes."
    slept_s = models.clock.slept_s
    with pytest.raises(ProviderError, match=r"Slow down \(waiting \d+ s to try again would pass the time limit"):
        providers_of("anthropic", budget=Budget(seconds=300))[0].complete(ASK)
    assert models.clock.slept_s == slept_s > 500

    def heartbeat(_):
        if models.clock.slept_s > slept_s:
            raise CancelledError

    fallback = providers_of("anthropic")[0]
    fallback.on_text = heartbeat
    with pytest.raises(CancelledError):
        fallback.complete(ASK)
    assert models.clock.slept_s < slept_s + 1


def test_an_overloaded_provider_is_waited_for_minutes_and_then_given_up(models):
    models.answer = lambda _: OVERLOADED if models.clock.slept_s < 90 else Say("Yes.")
    assert providers_of("anthropic")[0].complete(ASK).text == "Yes."
    models.answer = lambda _: OVERLOADED
    with pytest.raises(ProviderError, match=r"Overloaded \(tried 10 times\)"):
        providers_of("anthropic")[0].complete(ASK)


def test_a_busy_provider_is_gone_back_to_when_the_rest_of_the_ladder_fails(models):
    models.script += [*[OVERLOADED] * 3, *[Fail(500, "broken")] * 3, Say("Yes.")]
    assert providers_of("anthropic", "local")[0].complete(ASK).provider == "anthropic"


def test_a_providers_word_on_retrying_is_obeyed(models):
    models.script += [Fail(400, "odd", headers={"x-should-retry": "true"}), limited(**{"x-should-retry": "false"})]
    with pytest.raises(ProviderError, match="rate limit"):
        providers_of("anthropic")[0].complete(ASK)
    assert len(models.seen) == 2


def test_a_stream_that_breaks_is_charged_for_its_unseen_thinking_and_tried_only_three_times(models):
    def answer(_):
        models.clock.sleep(100)
        return Say(reasoning="Hm, hm.", breaks="error")

    models.answer = answer
    fallback, uses, _ = providers_of("anthropic")
    with pytest.raises(ProviderError, match="tried 3 times"):
        fallback.complete(ASK)
    assert [use.usage.output_tokens >= 20_000 for use in uses] == [True] * 3


@each_provider
def test_a_connection_gets_five_seconds_and_a_reply_its_full_time(models, provider, monkeypatch):
    import httpx2

    timeouts, handle = [], httpx2.HTTPTransport.handle_request

    def noted(transport, request):
        timeouts.append(request.extensions["timeout"])
        return handle(transport, request)

    monkeypatch.setattr(httpx2.HTTPTransport, "handle_request", noted)
    models.script += [Say("Yes.")]
    providers_of(provider)[0].complete(ASK)
    assert ({timeout["connect"] for timeout in timeouts}, timeouts[-1]["read"]) == ({5}, 600)


@pytest.mark.parametrize("stream", [False, True])
def test_a_refusal_keeps_its_category_and_explanation(models, stream):
    why = {"category": "frontier_llm", "explanation": "This may speed up AI research."}
    models.script += [Say("Let me", stop="refusal", refusal=why)]
    fallback, uses, _ = providers_of(stream=stream)
    reply = fallback.complete(ASK)
    assert [reply.refusal, *(use.refusal for use in uses)] == [Refusal(**why)] * 2
    assert reply.why_final == "the model refused: This may speed up AI research. (category: frontier_llm)"


@pytest.mark.parametrize(
    ("bad", "category"),
    [
        (Fail(400, {"code": "invalid_prompt", "message": "No."}), "invalid_prompt"),
        (Fail(403, {"code": "cyber_policy", "message": "No."}), "cyber_policy"),
        (Fail(500, {"code": "bio_policy", "message": "No."}, headers={"x-should-retry": "true"}), "bio_policy"),
        (Fail(400, {"message": "No. Blocked by content filtering policy"}), ""),
        (Say("Half", breaks="error", error={"code": "bio_policy", "message": "No."}), "bio_policy"),
    ],
)
@pytest.mark.parametrize("providers", [PROVIDERS, PROVIDERS[1:]], ids=PROVIDERS[:2])
def test_a_policy_error_is_a_refusal_and_is_neither_retried_nor_rerouted(models, providers, bad, category):
    models.answer = lambda _: bad
    reply = providers_of(*providers)[0].complete(ASK)
    assert (len(models.seen), reply.stop, reply.refusal.category) == (1, "refusal", category)
    assert reply.refusal.explanation.startswith("No.")


@pytest.mark.parametrize(
    ("bad", "said"),
    [
        (Fail(403, {"type": "permission_error", "message": "Not in your region"}), "forbidden: Not in your region"),
        (Fail(429, {"message": "Cap", "details": {"error_code": "enforced_spend_limit_reached"}}), "spent quota"),
        (Fail(429, {"code": "project_spend_limit_exceeded", "message": "Cap"}), "spent quota"),
        (Say(breaks="error", error={"code": "data_residency_mismatch", "message": "Elsewhere"}), "bad request"),
    ],
)
def test_what_waiting_cannot_mend_is_named_and_not_tried_again(models, bad, said):
    models.answer = lambda _: bad
    with pytest.raises(ProviderError, match=f"^openai: {said}"):
        providers_of("openai", "local")[0].complete(ASK)
    assert len(models.seen) == 1


def test_a_replay_is_free_and_stops_where_the_recorded_calls_would_pass_the_cap(models):
    models.script += [Say("Kept.", thinks=10_000)]
    recorder, paid, _ = providers_of("openai", record="calls")
    recorder.complete(ASK)
    fallback, uses, _ = providers_of(replay="calls", budget=Budget(usd=2.5 * paid[0].cost_usd))
    fallback.complete(ASK), fallback.complete(ASK)
    with pytest.raises(BudgetError, match="money"):
        fallback.complete(ASK)
    assert [(use.cost_usd, use.recorded_usd) for use in uses] == [(0, paid[0].cost_usd)] * 2
