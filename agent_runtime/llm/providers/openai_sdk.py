"""What the clients for OpenAI's two protocols share."""

from typing import Any

import openai

from agent_runtime.contracts.conversation import Usage
from agent_runtime.llm.providers.failures import translated
from agent_runtime.llm.providers.provider import timeout
from agent_runtime.llm.settings import VENDORS, Provider


class OpenAiClient:
    def __init__(self, name: str, provider: Provider) -> None:
        """Given no key, the SDK would send OPENAI_API_KEY to whatever server this is."""
        key = provider.key()
        self.name = name
        self.sdk = openai.OpenAI(
            api_key=key.get_secret_value() if key else "none", base_url=provider.url or VENDORS["openai"], max_retries=0
        )
        self.sdk.admin_api_key = None
        if not provider.is_vendors_own(name, "openai"):
            # The SDK has no option that keeps OPENAI_CUSTOM_HEADERS, OPENAI_ORG_ID and OPENAI_PROJECT_ID out.
            self.sdk._custom_headers = {}
            self.sdk.organization = self.sdk.project = None

    def default_llm(self) -> str:
        with translated(openai):
            return self.sdk.models.list(timeout=timeout(30)).data[0].id


def usage_of(input_tokens: int, details: Any, output_tokens: int) -> Usage:
    """Converts OpenAI's counts, in which `input_tokens` includes the cached ones."""
    read, written = (getattr(details, name, 0) or 0 for name in ("cached_tokens", "cache_write_tokens"))
    return Usage(
        input_tokens=max(input_tokens - read - written, 0),
        cache_read_tokens=read,
        cache_write_tokens=written,
        output_tokens=output_tokens,
    )
