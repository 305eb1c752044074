"""Several reconcilers may run at once, as during a rollout. The one that holds a lease acts, and the others wait."""

import contextlib
import logging
import math
import platform
import secrets
import time

from agent_runtime.bus import keys
from agent_runtime.bus.connection import BusError, Connection
from agent_runtime.process import show_life

LEASE_MS = 5000
log = logging.getLogger(__name__)


class DeposedError(Exception):
    """Another reconciler holds the lease."""


class Leadership:
    def __init__(self, connection: Connection, lease_ms: int = LEASE_MS) -> None:
        self.connection, self.lease_ms = connection, lease_ms
        self.name = f"{platform.node()}/{secrets.token_hex(4)}"
        self.is_held: bool | None = None
        self._renewed = -math.inf

    def hold(self) -> None:
        """Takes or renews the lease."""
        was_held, asked = self.is_held, time.monotonic()
        self.is_held = bool(self.connection.script("hold", keys.LEADER, self.name, self.lease_ms))
        show_life()
        self._renewed = asked if self.is_held else -math.inf
        if self.is_held != was_held:
            log.info("%s %s", self.name, "leads" if self.is_held else "stands by, while another reconciler leads")
        if not self.is_held:
            raise DeposedError

    def hold_if_due(self) -> None:
        """Call this before every action, so that a reconciler that was paused or cut off finds out first."""
        if time.monotonic() > self._renewed + self.lease_ms / 5000:
            self.hold()

    def resign(self) -> None:
        with contextlib.suppress(BusError):
            self.connection.script("hold", keys.LEADER, self.name, 0)
