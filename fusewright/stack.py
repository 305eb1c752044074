"""Finds a running stack, and calls its HTTP API."""

import argparse
import contextlib
import http.client
import json
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, quote, urlencode, urlsplit

from agent_runtime.contracts.envelope import Failure
from agent_runtime.contracts.messages import MAX_MESSAGE_BYTES
from agent_runtime.errors import InputError, TooLargeError, UndecidedError
from agent_runtime.process import read_secret
from agent_runtime.units import show_bytes
from orchestrator.settings import DEFAULT_PORT, TOKEN, home, stack_url


def signpost() -> Path:
    """While `fusewright up` runs, this file holds its link, so that other commands need no options."""
    return home() / "stack-link"


def add_url(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--url", help="the stack's address, or its login link (default: FUSEWRIGHT_URL, else the local one)"
    )


def named_stack(args: argparse.Namespace) -> str | None:
    with contextlib.suppress(OSError):
        return str(args.url or stack_url() or signpost().read_text())
    return None


@dataclass(frozen=True)
class Stack:
    url: str
    token: str

    @classmethod
    def find(cls, args: argparse.Namespace) -> "Stack":
        url, in_link = _split(named_stack(args) or f"127.0.0.1:{DEFAULT_PORT}")
        token = in_link or read_secret(TOKEN)
        with contextlib.suppress(OSError):
            local_url, local_token = _split(signpost().read_text())
            token = token or (local_token if local_url == url.replace("//localhost", "//127.0.0.1") else None)
        return cls(url, token or "")

    def call(self, method: str, *path: str, body: Any = None, **query: Any) -> Any:
        data = None if body is None else json.dumps(body, ensure_ascii=False).encode(errors="replace")
        if data and len(data) > MAX_MESSAGE_BYTES:
            raise TooLargeError(
                f"the message is {show_bytes(len(data))}, and the limit is {show_bytes(MAX_MESSAGE_BYTES)}"
            )
        address = "/".join([self.url, "api", *(quote(part, safe="", errors="replace") for part in path)])
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}
        is_local = urlsplit(self.url).hostname in ("127.0.0.1", "localhost", "::1")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if is_local else None))
        try:
            request = urllib.request.Request(f"{address}?{urlencode(query)}", data, headers, method=method)
            with opener.open(request, timeout=query.get("wait_s", 0) + 30) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            with contextlib.suppress(ValueError, KeyError, TypeError):
                raise Failure.model_validate(json.load(error)["error"]).error() from None
            raise InputError(f"{address} answered {error.code} {error.reason}") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise UndecidedError(f"no stack answers at {self.url} ({cause}); start one with `fusewright up`") from None


def _split(link: str) -> tuple[str, str | None]:
    try:
        parts = urlsplit(link.strip() if "://" in link else f"http://{link.strip()}")
    except ValueError as error:
        raise InputError(f"{link!r} is not a URL: {error}") from None
    if parts.scheme not in ("http", "https"):
        raise InputError(f"a stack's address starts with http:// or https://, not {parts.scheme}://")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}", parse_qs(parts.fragment).get("token", [None])[0]
