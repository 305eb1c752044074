"""Web search, through the SearXNG or Brave endpoint that a card names."""

import html
import json
import re
from typing import Annotated
from urllib.parse import urlencode, urlsplit

from pydantic import Field

from agent_runtime.contracts.card import Http
from agent_runtime.core.context import Context
from agent_runtime.errors import ToolError
from agent_runtime.process import needed_secret
from agent_runtime.tools.functions import tool_of
from agent_runtime.tools.sets.http import request

BRAVE = "https://api.search.brave.com/res/v1/web/search"
_HINTS = {("searxng", 403): "; add `json` to search.formats in its settings.yml"}


def web_search(
    context: Context,
    query: Annotated[str, Field(min_length=1, max_length=400)],
    count: Annotated[int, Field(ge=1, le=20)] = 5,
) -> list[dict[str, str]]:
    """Searches the web, and returns each result's `title`, `url` and `snippet`."""
    settings = context.card.search
    assert settings, "an agent with this tool and no engine is refused when it is defined"
    is_brave, headers = settings.engine == "brave", {"accept": "application/json"}
    if is_brave:
        url = f"{settings.url or BRAVE}?{urlencode({'q': query, 'count': count})}"
        headers["x-subscription-token"] = needed_secret(settings.key_variable)
    else:
        base = str(settings.url).rstrip("/").removesuffix("/search")
        url = f"{base}/search?{urlencode({'q': query, 'format': 'json'})}"
    # The card chose this host, so it may be a private one.
    rules = Http(private=(urlsplit(url).netloc,), timeout_s=context.card.http.timeout_s, max_size=5_000_000)
    answer = request(context, rules, "GET", url, headers)
    if (status := answer["status"]) != 200:
        raise ToolError(f"{settings.engine} answered with status {status}{_HINTS.get((settings.engine, status), '')}")
    try:
        found = json.loads(answer["text"])
        hits = (found.get("web") or {}).get("results", []) if is_brave else found["results"]
        snippet = "description" if is_brave else "content"
        return [
            {"title": _bare(h.get("title")), "url": h["url"], "snippet": _bare(h.get(snippet))} for h in hits[:count]
        ]
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ToolError(f"the answer is not {settings.engine}'s JSON: {answer['text'][:100]!r}") from None


def _bare(text: str | None) -> str:
    """Removes the HTML with which Brave marks the words that matched."""
    return html.unescape(re.sub("</?strong>", "", text or ""))


TOOLS = (tool_of(web_search, effect="external", repeatable=True),)
