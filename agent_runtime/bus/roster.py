"""The custom agents on the bus: the reconciler publishes their folder, and each replica reports how loading went."""

from agent_runtime.bundle import Bundle, Listing
from agent_runtime.bus import keys
from agent_runtime.bus.connection import Connection
from agent_runtime.bus.journal import Journal
from agent_runtime.contracts.asking import Profile

LISTING, DIGEST, BUNDLES = map(keys.fleet, ("agents", "agents-digest", "agents-bundles"))
"""Agents cannot write these keys, so none can change what another runs."""
PROFILES, GOOD, FAULTS = map(keys.own, ("profiles", "good", "faults"))


class Roster:
    def __init__(self, connection: Connection) -> None:
        self.redis, self.journal = connection.redis, Journal(connection)

    def publish(self, listing: Listing, bundle: Bundle | None) -> None:
        """Publishes the folder. If there is no bundle, the last one stays in force."""
        with self.redis.pipeline() as batch:
            batch.set(LISTING, listing.model_dump_json())
            if bundle:
                good = self.redis.hgetall(GOOD)
                in_use = {bundle.digest, self.digest(), *(good.get(name) for name in listing.files)}
                for digest in set(self.redis.hkeys(BUNDLES)) - in_use:
                    batch.hdel(BUNDLES, digest)
                batch.hset(BUNDLES, bundle.digest, bundle.model_dump_json()).set(DIGEST, bundle.digest)
            batch.execute()

    def listing(self) -> Listing:
        return Listing.model_validate_json(self.redis.get(LISTING) or "{}")

    def names(self) -> list[str]:
        return sorted(self.listing().files)

    def digest(self) -> str | None:
        return self.redis.get(DIGEST) or None

    def bundle(self, digest: str) -> Bundle | None:
        stored = self.redis.hget(BUNDLES, digest)
        return Bundle.model_validate_json(stored) if stored else None

    def announce(self, profile: Profile, digest: str) -> None:
        batch = self.redis.pipeline().hset(PROFILES, profile.name, profile.model_dump_json())
        batch.hset(GOOD, profile.name, digest).execute()

    def profiles(self) -> dict[str, Profile]:
        stored = self.redis.hgetall(PROFILES)
        return {name: Profile.model_validate_json(stored[name]) for name in self.names() if name in stored}

    def last_good(self, name: str) -> str | None:
        return self.redis.hget(GOOD, name) or None

    def report(self, name: str, fault: str) -> None:
        if (self.redis.hget(FAULTS, name) or "") != fault:
            self.redis.hset(FAULTS, name, fault)
            self.journal.event("fleet", name, fault or "its file is mended")

    def faults(self) -> list[str]:
        listing, reported = self.listing(), self.redis.hgetall(FAULTS)
        loaded = [reported.get(name) for name, file in listing.files.items() if file not in listing.faults]
        return list(dict.fromkeys(filter(None, [*listing.faults.values(), *loaded])))

    def attempt(self, replica: str, digest: str, change: int) -> int:
        """Counts the loads that began and never ended, which reveals a file that kills its process."""
        key = keys.own(f"loading:{replica}:{digest}")
        return int(self.redis.pipeline().incrby(key, change).expire(key, 3600).execute()[0])
