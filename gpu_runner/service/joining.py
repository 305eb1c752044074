"""Names a runner that joins a stack from another machine."""

import contextlib
import ipaddress
import platform
import re
import time
from urllib.parse import urlsplit

from agent_runtime.bus import keys
from agent_runtime.bus.connection import Connection
from agent_runtime.bus.presence import HEARTBEAT_TTL_S, Presence
from agent_runtime.errors import InputError
from gpu_runner.settings import visible_devices


def claim_name(connection: Connection, given: str | None) -> str:
    """Returns the `given` name, which must be free, or else the host's, with a number if it is taken."""
    if given is not None and not re.fullmatch(r"[\w.-]{1,63}", given, re.ASCII):
        raise InputError(f"{given[:70]!r} is not a name: use up to 63 letters, digits, dots, - and _")
    own = "-".join(filter(None, [platform.node().partition(".")[0], visible_devices()]))
    name = keys.REMOTE + (given or re.sub(r"[^\w.-]", "-", own, flags=re.ASCII)[:60]).removeprefix(keys.REMOTE)
    presence, deadline = Presence(connection), time.monotonic() + HEARTBEAT_TTL_S + 1
    while presence.heartbeats([name]) and time.monotonic() < deadline:  # It may be our own, from before a crash.
        time.sleep(0.2)
    if given and presence.heartbeats([name]):
        raise InputError(f"a runner named {name} is already there; choose another --name")
    candidates = [name, *(f"{name}-{k}" for k in range(2, 10_000))]
    return next(free for free in candidates if not presence.heartbeats([free]))


def is_in_the_clear(url: str) -> bool:
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme != "redis" or parts.hostname == "localhost":
            return False
        return not ipaddress.ip_address(parts.hostname or "").is_loopback
    return url.startswith("redis:")
