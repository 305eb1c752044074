"""Sizes each pool to the work in its backlog: up at once, and down only when the need has stayed lower."""

import math
from collections.abc import Mapping

from agent_runtime.bus import keys
from orchestrator.fleet.spec import Deployment
from orchestrator.fleet.store import FleetStore, Wanted

CALM_S = 30


def pool_backlog(store: FleetStore, pool: str) -> int:
    jobs = [offer.address for offer in store.presence.offers()] if pool == keys.RUNNER else []
    return sum(map(store.producer.backlog, [pool, *jobs]))


class Autoscaler:
    def __init__(self, store: FleetStore) -> None:
        self.store = store
        self._last_needed: dict[str, float] = {}

    def adjust(self, wanted: Mapping[str, Wanted], now: float) -> None:
        for deployment in self.store.deployments().values():
            if deployment.replicas.min < deployment.replicas.max:
                current = sum(w.deployment.name == deployment.name for w in wanted.values())
                needed = self._needed(deployment, wanted)
                if needed >= current:
                    self._last_needed[deployment.name] = now
                if needed > current or now > self._last_needed.setdefault(deployment.name, now) + CALM_S:
                    self.store.autoscale(deployment.name, needed)

    def _needed(self, deployment: Deployment, wanted: Mapping[str, Wanted]) -> int:
        each = 1 if deployment.type == keys.RUNNER else deployment.concurrency
        backlog = pool_backlog(self.store, deployment.type)
        work = backlog - self._only_waiting(deployment.type, wanted)
        # Jobs are only queued for a runner that has made an offer, and a wait ends only if a replica is watching it.
        least = max(deployment.replicas.min, 1 if backlog or deployment.type == keys.RUNNER else 0)
        return min(max(math.ceil(work / each), least), deployment.replicas.max)

    def _only_waiting(self, pool: str, wanted: Mapping[str, Wanted]) -> int:
        """Counts the messages that wait for a runner, a teammate or a person, which more replicas would not help."""
        alone = {name for name, want in wanted.items() if not want.deployment.team}
        replicas = [name for name, kind in self.store.addresses().items() if kind == pool and name not in alone]
        beats = self.store.presence.heartbeats(replicas).values()
        parked: int = self.store.redis.hlen(f"{keys.box(pool)}#parked")
        return parked + sum(sum(beat.waiting_for.values()) for beat in beats)
