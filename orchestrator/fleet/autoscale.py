"""Sizes each pool to its backlog: up at once, and down only when the need has stayed lower."""

import math
from collections.abc import Mapping

from agent_runtime.bus import keys
from agent_runtime.bus.presence import Presence
from orchestrator.fleet.spec import Deployment
from orchestrator.fleet.store import FleetStore, Wanted

CALM_S = 30


def pool_backlog(store: FleetStore, pool: str) -> int:
    jobs = [offer.address for offer in Presence(store.post.connection).offers()] if pool == keys.RUNNER else []
    return sum(map(store.post.backlog, [pool, *jobs]))


class Autoscaler:
    def __init__(self, store: FleetStore) -> None:
        self.store = store
        self._last_needed: dict[str, float] = {}

    def adjust(self, wanted: Mapping[str, Wanted], now: float) -> None:
        for deployment in self.store.deployments().values():
            if deployment.replicas.min < deployment.replicas.max:
                current = sum(w.deployment.name == deployment.name for w in wanted.values())
                needed = self._needed(deployment)
                if needed >= current:
                    self._last_needed[deployment.name] = now
                if needed > current or now > self._last_needed.setdefault(deployment.name, now) + CALM_S:
                    self.store.autoscale(deployment.name, needed)

    def _needed(self, deployment: Deployment) -> int:
        each = 1 if deployment.type == keys.RUNNER else deployment.concurrency
        # Jobs are only queued for a runner that has made an offer, so one must stay.
        least = max(deployment.replicas.min, deployment.type == keys.RUNNER)
        return min(max(math.ceil(pool_backlog(self.store, deployment.type) / each), least), deployment.replicas.max)
