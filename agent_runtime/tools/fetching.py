"""Makes one HTTP request under a card's rules, which every redirect must meet again."""

import asyncio
import contextlib
import socket
import urllib.request
import zlib
from collections.abc import Mapping
from typing import Any

import httpx2

from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.card import Http
from agent_runtime.errors import ToolError
from agent_runtime.process import needed_secret
from agent_runtime.tools.addresses import check_addresses, check_host, is_listed
from agent_runtime.version import VERSION

MOST_REDIRECTS = 5
_OURS = ("host", "content-length", "transfer-encoding", "connection", "accept-encoding", "proxy-authorization")


class Fetched(Contract):
    url: str
    status: int
    content_type: str
    truncated: bool
    text: str


async def fetched(rules: Http, method: str, address: str, headers: Mapping[str, str], body: bytes | None) -> Fetched:
    try:
        async with asyncio.timeout(rules.timeout_s):
            url = httpx2.URL(address.strip())
            headers = {name.lower(): value for name, value in headers.items() if name.lower() not in _OURS}
            for _ in range(MOST_REDIRECTS + 1):
                if isinstance(found := await _exchanged(rules, method, url, headers, body), Fetched):
                    return found
                status, moved = found
                if status not in (307, 308):
                    method, body = "GET", None
                if (moved.scheme, moved.netloc) != (url.scheme, url.netloc):  # Any of the others may be a secret.
                    headers = {name: value for name, value in headers.items() if name in ("accept", "content-type")}
                url = moved
            raise ToolError(f"there were more than {MOST_REDIRECTS} redirects")
    except TimeoutError:
        raise ToolError(f"there was no complete answer within {rules.timeout_s:g} s") from None
    except (httpx2.HTTPError, httpx2.InvalidURL, zlib.error) as error:
        raise ToolError(f"the request failed: {str(error) or type(error).__name__}") from None


async def _exchanged(
    rules: Http, method: str, url: httpx2.URL, given: Mapping[str, str], body: bytes | None
) -> Fetched | tuple[int, httpx2.URL]:
    if url.scheme not in ("http", "https") or not url.host or url.userinfo:
        raise ToolError("a URL starts with http:// or https://, and holds no password")
    host, port = url.raw_host.decode().rstrip("."), url.port or (443 if url.scheme == "https" else 80)
    check_host(rules, host, port)
    proxy = None if urllib.request.proxy_bypass(host) else urllib.request.getproxies().get(url.scheme)
    addresses = await _resolved(host, port, may_fail=bool(proxy))
    check_addresses(rules, host, port, addresses)
    headers = {"user-agent": f"fusewright/{VERSION}", **given, "accept-encoding": "gzip", "host": url.netloc.decode()}
    if variable := next((name for entry, name in rules.tokens.items() if is_listed(host, port, [entry])), None):
        if url.scheme != "https" and not is_listed(host, port, rules.private):
            raise ToolError(f"the token for {host} is sent over https only")
        headers["authorization"] = f"Bearer {needed_secret(variable)}"
    # Connecting by name would look it up again, and might then get an address that was never checked.
    targets = [url] if proxy else [url.copy_with(host=address) for address in addresses]
    options: dict[str, Any] = {
        "headers": headers,
        "content": body,
        "extensions": {} if proxy else {"sni_hostname": host},
    }
    async with httpx2.AsyncClient(transport=httpx2.AsyncHTTPTransport(proxy=proxy), timeout=None) as client:
        for target in targets[:-1]:
            with contextlib.suppress(httpx2.ConnectError):
                return await _read(rules, url, client.stream(method, target, **options))
        return await _read(rules, url, client.stream(method, targets[-1], **options))


async def _resolved(host: str, port: int, may_fail: bool) -> list[str]:
    """Behind a proxy there may be no way to look a name up, and then the proxy's own rules are what holds."""
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        if may_fail:
            return []
        raise ToolError(f"{host[:200]} cannot be found: {error}") from None
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


async def _read(
    rules: Http, url: httpx2.URL, opening: contextlib.AbstractAsyncContextManager[httpx2.Response]
) -> Fetched | tuple[int, httpx2.URL]:
    async with opening as response:
        if response.has_redirect_location:
            return response.status_code, url.join(response.headers["location"])
        is_packed = response.headers.get("content-encoding", "").lower() == "gzip"
        data, unpacking = bytearray(), zlib.decompressobj(wbits=31)
        async for chunk in response.aiter_raw():
            data += unpacking.decompress(chunk, rules.max_size + 1 - len(data)) if is_packed else chunk
            if len(data) > rules.max_size:
                break
    return Fetched(
        url=str(url),
        status=response.status_code,
        content_type=response.headers.get("content-type", ""),
        truncated=len(data) > rules.max_size,
        text=data[: rules.max_size].decode(response.encoding or "utf-8", "replace"),
    )
