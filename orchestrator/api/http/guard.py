"""Checks each request before its body is read: Host, Origin, the token, its size and the rate."""

import hmac
import ipaddress
import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from agent_runtime.contracts.messages import MAX_MESSAGE_BYTES

HEALTH = "/healthz"
USUAL_HOSTS = ("localhost", "orchestrator")


def refusal(status: int, kind: str, message: str, headers: dict[str, str] | None = None) -> JSONResponse:
    error = {"kind": kind, "message": message.encode(errors="replace").decode()}
    return JSONResponse({"error": error}, status, headers)


@dataclass
class Guard:
    app: ASGIApp
    token: str
    open_paths: Collection[str] = ()
    hosts: Collection[str] = ()
    """Names that it may be reached by, besides the usual ones and any address."""
    requests_per_minute: Callable[[], int] = lambda: 6000

    def __post_init__(self) -> None:
        self._window, self._count = -math.inf, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refused = self._check(scope["path"], Headers(scope=scope)) if scope["type"] == "http" else None
        await (refused or self.app)(scope, receive, send)

    def _check(self, path: str, headers: Headers) -> JSONResponse | None:
        if path == HEALTH:
            return None
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if not self._is_ours(host):
            advice = f"this server does not answer to {host[:100]!r}; add it to FUSEWRIGHT_HOSTS"
            return refusal(403, "InputError", advice)
        own_origins = (f"http://{host}", f"https://{host}", *(f"https://{name}" for name in self.hosts))
        if origin is not None and origin.lower() not in own_origins:
            return refusal(403, "InputError", f"requests from a page at {origin[:100]!r} are refused")
        if path in self.open_paths:
            return None
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), self.token.encode()):
            advice = "the token is missing or wrong; use the login link, or set FUSEWRIGHT_TOKEN"
            return refusal(401, "InputError", advice, {"WWW-Authenticate": "Bearer"})
        if "transfer-encoding" in headers:
            return refusal(411, "InputError", "a request's body needs a Content-Length")
        if int(headers.get("content-length", 0)) > MAX_MESSAGE_BYTES:
            return refusal(413, "TooLargeError", f"the limit on a request is {MAX_MESSAGE_BYTES:,} bytes")
        return self._over_the_rate()

    def _is_ours(self, host: str) -> bool:
        """A page that rebinds its own name to this machine still sends that name, so an address is always safe."""
        try:
            name = (urlsplit(f"//{host}").hostname or "").rstrip(".")
            return name in (*USUAL_HOSTS, *self.hosts) or bool(ipaddress.ip_address(name))
        except ValueError:
            return False

    def _over_the_rate(self) -> JSONResponse | None:
        if (now := time.monotonic()) >= self._window + 60:
            self._window, self._count = now, 0
        self._count += 1
        if self._count <= (most := self.requests_per_minute()):
            return None
        wait_s = math.ceil(self._window + 60 - now)
        advice = f"over the limit of {most} requests a minute; wait {wait_s} s"
        return refusal(429, "BusyError", advice, {"Retry-After": str(wait_s)})
