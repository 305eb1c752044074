"""Finds an LLM's price: the user's own, or else that in the list that is installed with genai-prices."""

import contextlib
from collections.abc import Callable
from typing import Any

from agent_runtime.contracts.conversation import Usage
from agent_runtime.errors import needing
from agent_runtime.llm.settings import VENDORS, LlmSettings, Provider

Pricing = Callable[[Usage], float]
"""Gives one call's cost in dollars."""
_SAMPLE = Usage(input_tokens=1000, output_tokens=1000)


def free(usage: Usage) -> float:
    return 0


def pricing_of(settings: LlmSettings, name: str, llm: str) -> Pricing | None:
    """Returns None if the LLM has no known price at the provider of that name."""
    if llm in settings.prices:
        return settings.prices[llm].of
    if not (provider := settings.providers.get(name)):  # A recording may come from someone else's provider.
        return _look_up(llm, provider_id="litellm") if llm else None
    return free if provider.protocol == "relay" else _listed(name, provider, llm)


def unpriced_llms(settings: LlmSettings) -> list[str]:
    """Lists the LLMs with no price. A server that chooses its own counts as one, since finding out takes a call."""
    found = []
    for name in () if settings.replay else settings.ladder:
        provider = settings.providers[name]
        found += [llm for llm in provider.models.values() if not pricing_of(settings, name, llm)]
        if not provider.models and provider.protocol != "relay":
            found.append(f"the model of {name}")
    return list(dict.fromkeys(found))


def _listed(name: str, provider: Provider, llm: str) -> Pricing | None:
    """The provider is found by its name or URL. A gateway is taken to charge what the LLM's maker does."""
    if name in VENDORS and (pricing := _look_up(llm, provider_id=name)):
        return pricing
    if provider.url and (pricing := _look_up(llm, provider_api_url=provider.url)):
        return pricing
    if provider.key_variable:
        return _look_up(llm, provider_id="litellm")  # This id reads both `model` and `maker/model`.
    # A server with no key is the user's own. Open weights cost nothing there, but a closed LLM is being proxied.
    if "gpt-oss" in llm.lower():
        return None
    return next(filter(None, (_look_up(llm.rpartition("/")[2], provider_id=vendor) for vendor in VENDORS)), None)


def _look_up(llm: str, **where: Any) -> Pricing | None:
    """The library connects to nothing unless its `UpdatePrices` is started, which Fusewright never does."""
    with needing("models"):
        import genai_prices

    def cost(usage: Usage) -> float:
        counts = (usage.input_tokens, usage.cache_read_tokens, usage.cache_write_tokens, usage.output_tokens)
        fresh, read, written, output = (max(count, 0) for count in counts)
        tokens = genai_prices.Usage(
            input_tokens=fresh + read + written,
            cache_read_tokens=read,
            cache_write_tokens=written,
            output_tokens=output,
        )
        return float(genai_prices.calc_price(tokens, llm, **where).total_price)

    with contextlib.suppress(LookupError):
        if cost(_SAMPLE):  # Some LLMs are listed with no price.
            return cost
    return None
