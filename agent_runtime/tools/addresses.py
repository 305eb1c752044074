"""Decides where an agent's requests may go. Nothing here connects."""

import ipaddress
from collections.abc import Iterable, Sequence
from urllib.parse import urlsplit

from agent_runtime.contracts.card import Http
from agent_runtime.errors import ToolError

_TRANSLATED, _COMPATIBLE = ipaddress.ip_network("64:ff9b::/96"), ipaddress.ip_network("::/96")
_ALSO_PRIVATE = tuple(map(ipaddress.ip_network, ("192.0.0.0/24", "64:ff9b:1::/48", "fec0::/10", "168.63.129.16/32")))
"""Some Pythons call the first three global. The last is Azure's host agent."""


def host_and_port(entry: str) -> tuple[str, int | None]:
    """An entry is `host`, `*.domain` or `*`, perhaps with a port, perhaps written as a URL. Raises `ValueError`."""
    is_bare_ipv6 = entry.count(":") > 1 and "[" not in entry and "/" not in entry
    parts = urlsplit(entry if "://" in entry else f"//[{entry}]" if is_bare_ipv6 else f"//{entry}")
    if not parts.hostname or parts.path.strip("/"):  # A path would look like a limit, and be none.
        raise ValueError(entry)
    return parts.hostname.rstrip(".").encode("idna").decode(), parts.port


def is_listed(host: str, port: int, entries: Iterable[str]) -> bool:
    return any(
        (name in ("*", host) or (name.startswith("*.") and host.endswith(name[1:]))) and only in (None, port)
        for name, only in map(host_and_port, entries)
    )


def is_public(address: str) -> bool:
    ip = ipaddress.ip_address(address.partition("%")[0])
    if isinstance(ip, ipaddress.IPv6Address):
        inner = ipaddress.IPv4Address(int(ip) & 0xFFFFFFFF) if ip in _TRANSLATED or ip in _COMPATIBLE else None
        if carried := inner or ip.ipv4_mapped or ip.sixtofour or (ip.teredo and ip.teredo[1]):
            return is_public(str(carried))
    return ip.is_global and not ip.is_multicast and not any(ip in network for network in _ALSO_PRIVATE)


def check_host(rules: Http, host: str, port: int) -> None:
    if not is_listed(host, port, (*rules.allow, *rules.private)):
        allowed = ", ".join((*rules.allow, *rules.private)) or "none"
        raise ToolError(f"{host[:200]}:{port} is not among the hosts that the card allows: {allowed}")


def check_addresses(rules: Http, host: str, port: int, addresses: Sequence[str]) -> None:
    """Refuses a host if any of its addresses is private, since any might be the one that is used."""
    if not is_listed(host, port, rules.private) and (bad := [one for one in addresses if not is_public(one)]):
        raise ToolError(f"{host[:200]} has the private address {bad[0]}; a card allows that under http.private")
