"""What a provider's client does, and the one place where a protocol's name becomes one."""

import importlib
from collections.abc import Callable
from typing import Protocol

from agent_runtime.contracts.conversation import Reply, Request
from agent_runtime.errors import needing
from agent_runtime.llm.settings import Provider

OnText = Callable[[str], None]
"""Takes each piece of a streamed answer. It can end the call by raising."""
_CLIENTS = {"messages": "Messages", "responses": "Responses", "chat": "Chat", "relay": "Relay"}


class Client(Protocol):
    def default_model(self) -> str: ...

    def complete(self, request: Request, model: str, timeout_s: float, on_text: OnText) -> Reply:
        """One try. Raises `CallError`, also for a reply that did not reach its end."""


def connect(name: str, provider: Provider) -> Client:
    """Imported only now, since each SDK takes tens of megabytes."""
    with needing("models"):
        module = importlib.import_module(f"agent_runtime.llm.providers.{provider.protocol}")
    client: Client = getattr(module, _CLIENTS[provider.protocol])(name, provider)
    return client
