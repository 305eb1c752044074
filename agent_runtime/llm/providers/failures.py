"""Classifies why a provider did not answer, which decides whether to retry, move on or stop."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal

Kind = Literal[
    "rate limit",
    "outage",
    "cut off",
    "bad key",
    "spent quota",
    "context overflow",
    "no tools",
    "bad request",
    "no reply",
]
TRANSIENT: tuple[Kind, ...] = ("rate limit", "outage", "cut off")
_QUOTA = re.compile(r"insufficient_quota|billing_(error|hard_limit|not_active)|credit balance|usage limits?\b", re.I)
_OVERFLOW = re.compile(r"context[_ ](length|size|window)|prompt is too long|request_too_large|maximum context", re.I)
_NO_TOOLS = re.compile(r"not support tools|tools? (param|choice) requires|tool_choice.*requires|enable-auto-tool", re.I)


class CallError(Exception):
    def __init__(self, kind: Kind, detail: str, retry_after_s: float | None = None) -> None:
        super().__init__(f"{kind}: {detail}")
        self.kind, self.retry_after_s = kind, retry_after_s


def failure_of(status: int | None, body: Any, headers: Mapping[str, str] | None = None) -> CallError:
    """An error inside a stream has no status of its own. A spent quota comes as 429, 400 or 402, by provider."""
    error = body.get("error", body) if isinstance(body, dict) else body
    detail, text = str(error.get("message", error) if isinstance(error, dict) else error), str(body)
    kind: Kind = "outage" if status in (None, 200, 408, 409) or (status or 0) >= 500 else "bad request"
    if status == 402 or _QUOTA.search(text):
        kind = "spent quota"
    elif status in (401, 403):
        kind = "bad key"
    elif status == 429 or "rate_limit" in text:
        kind = "rate limit"
    elif status == 413 or _OVERFLOW.search(text):
        kind = "context overflow"
    elif _NO_TOOLS.search(text):
        kind = "no tools"
    wait = (headers or {}).get("retry-after", "")
    return CallError(kind, " ".join(detail.split()), float(wait) if re.fullmatch(r"\d+(\.\d+)?", wait) else None)


@contextlib.contextmanager
def translated(sdk: Any) -> Iterator[None]:
    """Turns an SDK's errors into `CallError`. Both SDKs name theirs alike, and neither checks what a server sends."""
    import httpx2

    try:
        yield
    except sdk.APIStatusError as error:
        raise failure_of(error.status_code, error.body or error.message, error.response.headers) from None
    except sdk.APIConnectionError as error:
        was_sent = isinstance(error.__cause__, httpx2.RemoteProtocolError | httpx2.ReadError | httpx2.ReadTimeout)
        raise CallError(
            "cut off" if was_sent else "outage", f"{error.message} {error.__cause__ or ''}".strip()
        ) from None
    except sdk.APIError as error:
        raise failure_of(None, error.body or error.message) from None
    except (ValueError, TypeError, LookupError, AttributeError, AssertionError, RuntimeError) as error:
        raise CallError("outage", f"the reply does not follow the protocol: {type(error).__name__}: {error}") from None
