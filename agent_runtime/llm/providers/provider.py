"""The interface of a provider's client, and the function that makes the client for a protocol."""

import importlib
from collections.abc import Callable
from typing import Any, Protocol

from agent_runtime.contracts.conversation import Reply, Request
from agent_runtime.errors import needing
from agent_runtime.llm.settings import Provider

OnText = Callable[[str], None]
"""Takes each piece of a streamed answer. It can end the call by raising."""
CONNECT_S = 5.0
_CLIENTS = {"messages": "Messages", "responses": "Responses", "chat": "Chat", "relay": "Relay"}


class Client(Protocol):
    def default_llm(self) -> str: ...

    def complete(self, request: Request, llm: str, timeout_s: float, on_text: OnText) -> Reply:
        """Makes one try. Raises `CallError`, also for a reply that did not reach its end."""


def timeout(seconds: float) -> Any:
    """Keeps the SDKs' short wait for a connection, which a bare number would replace too."""
    import httpx2

    return httpx2.Timeout(seconds, connect=min(CONNECT_S, seconds))


def connect(name: str, provider: Provider) -> Client:
    """Makes the provider's client. Its SDK is imported only now, since each takes tens of megabytes."""
    with needing("models"):
        module = importlib.import_module(f"agent_runtime.llm.providers.{provider.protocol}")
    client: Client = getattr(module, _CLIENTS[provider.protocol])(name, provider)
    return client
