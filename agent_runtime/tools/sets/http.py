"""Tools that send requests to the hosts that a card allows."""

import json as json_text
from collections.abc import Mapping
from typing import Any

from agent_runtime.contracts.card import Http
from agent_runtime.core.context import Context
from agent_runtime.core.waiting import awaited
from agent_runtime.errors import ToolError, needing
from agent_runtime.tools.functions import tool_of


def request(
    context: Context, rules: Http, method: str, url: str, headers: Mapping[str, str], body: bytes | None = None
) -> dict[str, Any]:
    with needing("agents"):
        from agent_runtime.tools.fetching import fetched

    if len(body or b"") > rules.max_size:
        raise ToolError(f"the body is over the limit of {rules.max_size:,} bytes")
    return awaited(fetched(rules, method, url, headers, body), context.heartbeat).model_dump()


def http_get(context: Context, url: str, headers: dict[str, str] | None = None) -> dict[str, Any]:
    """Fetches a URL, and returns its `status` and `text`."""
    return request(context, context.card.http, "GET", url, headers or {})


def http_post(
    context: Context, url: str, json: Any = None, text: str | None = None, headers: dict[str, str] | None = None
) -> dict[str, Any]:
    """Posts `json` or `text` to a URL, and returns the answer's `status` and `text`."""
    if json is not None and text is not None:
        raise ToolError("give `json` or `text`, not both")
    kind, body = (
        ("text/plain; charset=utf-8", text or "") if json is None else ("application/json", json_text.dumps(json))
    )
    return request(context, context.card.http, "POST", url, {"content-type": kind, **(headers or {})}, body.encode())


TOOLS = (tool_of(http_get, effect="external", repeatable=True), tool_of(http_post, effect="external"))
