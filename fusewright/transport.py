"""Finds a running stack, and calls its HTTP API."""

import argparse
import contextlib
import http.client
import json
import re
import socket
import urllib.error
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, quote, urlencode, urlsplit

from pydantic_core import to_jsonable_python

from agent_runtime.contracts.envelope import Failure
from agent_runtime.errors import InputError, NotFoundError, UndecidedError
from agent_runtime.process import home, read_secret
from fusewright.keeping import keep_if_won
from orchestrator.api.intake import check_size
from orchestrator.api.operations.base import KEY, TENANT, WAIT, File, Operation
from orchestrator.api.operations.runs import get_run
from orchestrator.settings import DEFAULT_PORT, TOKEN, ClientSettings


def signpost() -> Path:
    """While `fusewright up` runs, this file holds its link, so that other commands need no options."""
    return home() / "stack-link"


def add_url(parser: argparse.ArgumentParser) -> None:
    about = "the stack's address, or its login link (default: FUSEWRIGHT_URL, else the local one)"
    parser.add_argument("--url", help=about)


def named_stack(url: str | None) -> str | None:
    with contextlib.suppress(OSError):
        return str(url or ClientSettings.read().url or signpost().read_text())
    return None


@dataclass(frozen=True)
class Stack:
    url: str
    token: str = field(repr=False)

    @classmethod
    def find(cls, link: str | None = None, token: str | None = None) -> "Stack":
        url, in_link = _split(named_stack(link) or f"127.0.0.1:{DEFAULT_PORT}")
        token = token or in_link or read_secret(TOKEN)
        with contextlib.suppress(OSError):
            local_url, local_token = _split(signpost().read_text())
            token = token or (local_token if local_url == url.replace("//localhost", "//127.0.0.1") else None)
        if not ((token := (token or "").strip()).isascii() and token.isprintable()):
            raise InputError("the token holds a character that no token has; was it pasted whole?")
        return cls(url, token)

    def is_listening(self) -> bool:
        parts = urlsplit(self.url)
        with contextlib.suppress(OSError), socket.create_connection((parts.hostname, parts.port or 80), 2):
            return True
        return False

    def call(self, operation: Operation[Any], arguments: Mapping[str, Any] | None = None) -> Any:
        """Calls the operation over HTTP, and returns its answer as plain data. The command line, the client and the MCP
        server all get their results here, so this is where a kernel that the stack has won is kept."""
        answer = self._answer(operation, arguments)
        keep_if_won(answer, lambda run_id: self._answer(get_run, {"run_id": run_id}))
        return answer

    def _answer(self, operation: Operation[Any], arguments: Mapping[str, Any] | None) -> Any:
        query, body = operation.split(arguments or {})
        if TENANT in operation.parameters and TENANT not in query and (tenant := ClientSettings.read().tenant):
            query[TENANT] = tenant
        text = json.dumps(body, ensure_ascii=False, default=to_jsonable_python)
        check_size(data := b"" if body is None else text.encode(errors="replace"))
        places = {name: str(query.pop(name)) for name in re.findall(r"{(\w+)}", operation.path)}
        if odd := [text for text in places.values() if "/" in text or not text.strip(".")]:
            raise NotFoundError(f"nothing is named {odd[0][:100]!r}")
        escaped = {name: quote(text, safe="", errors="replace") for name, text in places.items()}
        address = self.url + operation.path.format(**escaped)
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}
        headers |= {"Idempotency-Key": quote(str(query.pop(KEY)), safe=".:@+=")} if KEY in query else {}
        is_local = urlsplit(self.url).hostname in ("127.0.0.1", "localhost", "::1")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if is_local else None))
        try:
            request = urllib.request.Request(
                f"{address}?{urlencode(query, errors='replace')}", data or None, headers, method=operation.method
            )
            with opener.open(request, timeout=90 if WAIT in operation.parameters else 30) as response:
                if operation.returns is File:
                    return {"name": places["name"], "text": response.read().decode()}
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
