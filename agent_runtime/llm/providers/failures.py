"""Classifies why a provider did not answer, which decides whether to retry, move on or stop."""

import contextlib
import email.utils
import math
import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from agent_runtime.contracts.conversation import Refusal

Kind = Literal[
    "rate limit",
    "outage",
    "cut off",
    "bad key",
    "forbidden",
    "spent quota",
    "refusal",
    "context overflow",
    "context too small",
    "no tools",
    "bad request",
    "no reply",
]
Part = Literal["cap", "effort", "stream", "thinking"]
_TRANSIENT: tuple[Kind, ...] = ("rate limit", "outage", "cut off")
_POLICY_CODE = re.compile(r"_policy$|policy_violation|^invalid_prompt$|^content_filter$|^moderation_blocked$")
_POLICY_WORDS = re.compile(r"content (filtering|management) policy|usage polic(y|ies)|our safety system", re.I)
_QUOTA = re.compile(
    r"insufficient_quota|billing_(error|hard_limit|not_active)|credit[_ ]balance|(usage|spend)[_ ]limit", re.I
)
_OVERFLOW = re.compile(
    r"context[_ ](length|size|window|limit)|prompt is too long|request_too_large|maximum context"
    r"|request too large for",  # This is OpenAI's 429 for one request that is over a whole minute's limit.
    re.I,
)
_NO_TOOLS = re.compile(r"not support tools|tools? (param|choice) requires|tool_choice.*requires|enable-auto-tool", re.I)
_CAP = re.compile(
    r"max(imum)?[_ ]?(new|output|completion)?[_ ]?tokens|(output|completion) tokens|in the (completion|output)", re.I
)
_TOO_HIGH = re.compile(r"too (large|high)|exceed|greater than(?! or equal)|less than|at most|above|range|<=| > ", re.I)
_MOST_TOKENS = re.compile(
    r"> (\d+), which is the maximum|supports at most (\d+)|less than or equal to `?(\d+)|<= (\d+)|range.*\[1, (\d+)\]"
)
_REJECTED: dict[Part, re.Pattern[str]] = {
    "thinking": re.compile(r"signature.*thinking|thinking.*(signature|cannot be modified)|encrypted[_ ]content", re.I),
    "effort": re.compile(r"effort|output_config|support thinking|parameter: 'reasoning", re.I),
    "stream": re.compile(r"verified to stream|tools with stream|'param': 'stream'", re.I),
}
_STATUS_IN_A_STREAM = {
    "authentication_error": 401,
    "permission_error": 403,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "invalid_request_error": 400,
    "data_residency_mismatch": 400,
    "not_found_error": 404,
    "overloaded_error": 529,
    "server_is_overloaded": 503,
}


@dataclass(eq=False)
class CallError(Exception):
    kind: Kind
    detail: str
    retry_after_s: float | None = None
    should_retry: bool | None = None
    """What the provider's `x-should-retry` header says."""
    is_busy: bool = False
    refusal: Refusal | None = None
    rejects: Part | None = None
    """The part of the request that this LLM does not accept."""
    most_tokens: int | None = None
    """The highest cap that it accepts, if it says."""

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}"

    @property
    def is_transient(self) -> bool:
        return self.kind in _TRANSIENT


def failure_of(status: int | None, body: Any, headers: Mapping[str, str] | None = None) -> CallError:
    """An error inside a stream has no status of its own, so its type stands for one."""
    error = body.get("error", body) if isinstance(body, dict) else body
    fields = error if isinstance(error, dict) else {"message": error}
    detail, headers = " ".join(str(fields.get("message", fields)).split()), headers or {}
    codes = [str(fields[key]) for key in ("code", "type") if fields.get(key)]
    if status is None or status == 200:
        status = next((_STATUS_IN_A_STREAM[code] for code in codes if code in _STATUS_IN_A_STREAM), 500)
    if refusal := _refusal(status, codes, detail, fields.get("misalignment")):
        return CallError("refusal", str(refusal), refusal=refusal)
    kind, should_retry = _kind(status, str(body)), {"true": True, "false": False}.get(headers.get("x-should-retry", ""))
    if should_retry and kind == "bad request":
        kind = "outage"
    failure = CallError(
        kind, detail, _retry_after_s(headers), should_retry, is_busy=status in (429, 502, 503, 504, 529)
    )
    is_too_high = kind == "context overflow" or (kind == "bad request" and _TOO_HIGH.search(detail))
    if is_too_high and _CAP.search(f"{detail} {fields.get('param')}"):
        stated, failure.rejects = _MOST_TOKENS.search(detail), "cap"
        failure.most_tokens = int(stated[stated.lastindex or 0]) if stated and kind == "bad request" else None
    elif kind == "bad request":
        failure.rejects = next((part for part, words in _REJECTED.items() if words.search(str(body))), None)
    return failure


def _refusal(status: int, codes: list[str], detail: str, misalignment: Any) -> Refusal | None:
    category = next(filter(_POLICY_CODE.search, codes), "")
    if not category and not (status in (400, 403) and _POLICY_WORDS.search(detail)):
        return None
    more = misalignment if isinstance(misalignment, dict) else {}
    return Refusal(
        category=": ".join(filter(None, (category, more.get("error_type")))),
        explanation=" ".join(filter(None, (detail, more.get("detailed_explanation")))),
    )


def _kind(status: int, text: str) -> Kind:
    """A spent quota comes as 429, 400 or 402, by provider."""
    if status == 402 or _QUOTA.search(text):
        return "spent quota"
    if status == 401:
        return "bad key"
    if status == 413 or _OVERFLOW.search(text):
        return "context overflow"
    if status == 403:
        return "forbidden"
    if status == 429 or "rate_limit" in text:
        return "rate limit"
    if _NO_TOOLS.search(text):
        return "no tools"
    return "outage" if status in (408, 409) or status >= 500 else "bad request"


def _retry_after_s(headers: Mapping[str, str]) -> float | None:
    """Reads the wait in the three forms that the SDKs do: milliseconds, seconds and a date."""
    for header, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with contextlib.suppress(ValueError):
            if 0 < (wait_s := float(headers.get(header, "")) / per_second) < math.inf:
                return wait_s
    with contextlib.suppress(ValueError, OverflowError):
        if date := email.utils.parsedate_tz(headers.get("retry-after", "")):
            return max(email.utils.mktime_tz(date) - time.time(), 0) or None
    return None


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
