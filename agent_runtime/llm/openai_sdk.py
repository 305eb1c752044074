"""What OpenAI's two protocols share."""

from typing import Any

import openai

from agent_runtime.contracts.conversation import Usage
from agent_runtime.llm.failures import translated
from agent_runtime.llm.settings import Provider


class OpenAiClient:
    def __init__(self, name: str, provider: Provider) -> None:
        """Given no key, the SDK would send OPENAI_API_KEY to whatever server this is."""
        key = provider.key()
        self.name = name
        self.sdk = openai.OpenAI(
            api_key=key.get_secret_value() if key else "none", base_url=provider.url, max_retries=0
        )

    def default_model(self) -> str:
        with translated(openai):
            return self.sdk.models.list(timeout=30).data[0].id


def usage_of(input_tokens: int, details: Any, output_tokens: int) -> Usage:
    """Here `input_tokens` includes the cached ones."""
    read, written = (getattr(details, name, 0) or 0 for name in ("cached_tokens", "cache_write_tokens"))
    return Usage(
        input_tokens=max(input_tokens - read - written, 0),
        cache_read_tokens=read,
        cache_write_tokens=written,
        output_tokens=output_tokens,
    )
