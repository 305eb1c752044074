"""Records which replicas are alive, what the runners can serve, and which verdicts they have attested."""

import hashlib
from collections.abc import Sequence

from agent_runtime.bus import keys
from agent_runtime.bus.connection import Connection
from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.messages import Heartbeat, Offer

HEARTBEAT_TTL_S = 5
OFFER_TTL_S = 90
"""An offer lasts longer than a runner takes to be replaced, so that its jobs wait for it."""
KIND_TTL_S = 20
"""After this long with no machine of a kind, others take the jobs that were meant for it."""
REMEMBERED_S = 86_400


class Presence:
    def __init__(self, connection: Connection) -> None:
        self.redis = connection.redis

    def beat(self, replica: str, heartbeat: Heartbeat) -> None:
        with self.redis.pipeline() as batch:
            batch.set(keys.beat(replica), heartbeat.model_dump_json(), ex=HEARTBEAT_TTL_S)
            for offer in heartbeat.offers:
                batch.set(keys.offer(offer.address), offer.model_dump_json(), ex=OFFER_TTL_S)
                batch.set(keys.offer(offer.address, offer.machine.kind), 1, ex=KIND_TTL_S)
                batch.sadd(keys.OFFERS, offer.address)
            if replica.startswith(keys.REMOTE):
                batch.zadd(keys.REMOTE_RUNNERS, {replica: heartbeat.at})
                batch.zremrangebyscore(keys.REMOTE_RUNNERS, 0, heartbeat.at - REMEMBERED_S)
            batch.execute()

    def leave(self, replica: str) -> None:
        self.redis.delete(keys.beat(replica))

    def heartbeats(self, replicas: Sequence[str]) -> dict[str, Heartbeat]:
        stored = self.redis.mget([keys.beat(replica) for replica in replicas]) if replicas else []
        return {name: Heartbeat.model_validate_json(text) for name, text in zip(replicas, stored, strict=True) if text}

    def remote_runners(self) -> dict[str, Heartbeat]:
        return self.heartbeats(sorted(self.redis.zrange(keys.REMOTE_RUNNERS, 0, -1)))

    def offers(self) -> list[Offer]:
        """Returns what the live runners can serve, GPUs first."""
        addresses = sorted(self.redis.smembers(keys.OFFERS))
        stored = self.redis.mget([keys.offer(address) for address in addresses]) if addresses else []
        return sorted(
            (Offer.model_validate_json(text) for text in stored if text), key=lambda o: o.machine.device == "cpu"
        )

    def attest(self, job: Contract, result: Contract, retention_s: int) -> None:
        """Records that a runner gave this result for this job. Only a runner's credentials can do this."""
        self.redis.set(_mark(job, result), 1, ex=retention_s)

    def is_attested(self, job: Contract, result: Contract) -> bool:
        return bool(self.redis.exists(_mark(job, result)))


def _mark(job: Contract, result: Contract) -> str:
    # Without defaults, a field that a later release adds leaves earlier marks valid. A time limit has no
    # bearing on a verdict, and a runner of release 0.1.0 drops it.
    texts = (part.model_dump_json(exclude_defaults=True, exclude={"time_limit_s"}) for part in (job, result))
    return keys.verdict(hashlib.sha256("\n".join(texts).encode()).hexdigest())
