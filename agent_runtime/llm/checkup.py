"""Tries a provider with one tiny call, made as the agents make theirs, and says what to do if it fails."""

import contextlib
import tempfile
from pathlib import Path

from agent_runtime.contracts.conversation import LlmUse, Message, Request
from agent_runtime.contracts.search import Cost
from agent_runtime.errors import ProviderError
from agent_runtime.llm.fallback import ProviderFallback
from agent_runtime.llm.providers.failures import CallError
from agent_runtime.llm.providers.provider import timeout
from agent_runtime.llm.settings import VENDORS, LlmSettings, Provider
from agent_runtime.llm.truncation import ADVICE

PROBE = Request(step="doctor", system="Answer in one word.", messages=(Message(role="user", text="Say OK."),))
PROBE_TOKENS, PROBE_S = 64, 120
LEAST_CONTEXT = 32_000
"""A search's first prompts and their replies need about this many tokens."""


def check_provider(settings: LlmSettings, name: str) -> str:
    """Returns what answered and what that cost. Raises `FusewrightError` with the cause of a failure."""
    provider, uses = settings.providers[name], list[LlmUse]()
    if lack := provider.lack(name):
        raise ProviderError(f"not called, since it needs {lack}")
    if provider.protocol == "relay":
        return _check_folder(Path(provider.folder or "").expanduser())
    small = provider.model_copy(
        update={"max_output_tokens": PROBE_TOKENS, "timeout_s": min(provider.timeout_s, PROBE_S)}
    )
    fallback = ProviderFallback(settings.model_copy(update={"providers": settings.providers | {name: small}}))
    fallback.report = uses.append
    try:
        reply = fallback.ask_once(name, PROBE)
    except CallError as error:
        raise ProviderError(fallback.redacted(f"{str(error).rstrip('.')}. {_advice(name, provider, error)}")) from None
    if reply.stop == "refusal":
        raise ProviderError(reply.why_final)
    if (context := _ollamas_context(name, provider, reply.model)) and context < LEAST_CONTEXT:
        raise ProviderError(f"{reply.model} answered, but its context of {context:,} tokens is too small. {ADVICE}")
    return f"{reply.model} answered in {uses[-1].duration_s:.1f} s ({Cost.of(uses)})"


def _advice(name: str, provider: Provider, error: CallError) -> str:
    key = provider.key_variable
    url = provider.url or VENDORS["anthropic" if provider.protocol == "messages" else "openai"]
    if error.kind == "bad key":
        return f"Check {key}" if key else f"Name the key's variable in `providers.{name}.key_variable`"
    if error.kind == "forbidden":
        return "Check that this account, project and region may use the model"
    if error.kind == "spent quota":
        return "Check the account's credit and its spending limits"
    if error.is_busy:
        return "The provider is busy, so try again later"
    if error.is_transient:
        return f"Check that {url} is the right address, and can be reached"
    return f"Check the address, {url}, and the model, {provider.llm_for(PROBE.level) or 'which the server chose'}"


def _check_folder(folder: Path) -> str:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ProviderError(f"cannot write in {folder}: {error.strerror}") from None
    return f"{folder} can be written to (not called, since a person answers there)"


def _ollamas_context(name: str, provider: Provider, llm: str) -> int | None:
    """A tiny call cannot show a small context, but Ollama lists that of each loaded LLM. Other servers answer 404."""
    import httpx2

    if not (provider.url and provider.is_self_hosted(name)):
        return None
    with contextlib.suppress(httpx2.HTTPError, ValueError, LookupError, TypeError):
        listed = httpx2.get(f"{provider.url.rstrip('/').removesuffix('/v1')}/api/ps", timeout=timeout(10)).json()
        return next((int(m["context_length"]) for m in listed["models"] if m["name"] in (llm, f"{llm}:latest")), None)
    return None
