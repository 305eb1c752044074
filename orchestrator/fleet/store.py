"""The wanted state of the fleet and the reconciler's notes on each replica, in Redis."""

from dataclasses import dataclass

from agent_runtime.bus import keys
from agent_runtime.bus.journal import Journal
from agent_runtime.bus.presence import Presence
from agent_runtime.bus.producer import Producer
from agent_runtime.bus.roster import Roster
from agent_runtime.contracts.base import Contract
from agent_runtime.errors import InputError, NotFoundError
from agent_runtime.text import one_line
from orchestrator.fleet.spec import Deployment, Fleet, Replicas, Scaling, check_types, first_clash

DEPLOYMENTS = keys.DEPLOYMENTS
APPLIED, STOPPED, RESTARTS, SCALED, NOTES, FAULT, SETTINGS_FAULTS = map(
    keys.fleet, ("applied", "stopped", "restarts", "scaled", "replicas", "fault", "faults-in-settings")
)


class Notes(Contract):
    """What the reconciler remembers about one replica. Times are seconds since the epoch."""

    present: bool = False
    launched: float = 0
    first_beat: float | None = None
    revision: str = ""
    restarts: int = 0
    quick_deaths: int = 0
    """How many times in a row it has died soon after starting."""
    not_before: float = 0
    draining_since: float | None = None
    last_error: str | None = None


@dataclass(frozen=True)
class Wanted:
    name: str
    deployment: Deployment
    stopped: bool
    generation: int
    """How often a restart has been asked for."""


class FleetStore:
    def __init__(self, producer: Producer) -> None:
        self.producer, self.redis, self.roster = producer, producer.redis, Roster(producer.connection)
        self.journal, self.presence = Journal(producer.connection), Presence(producer.connection)

    def deployments(self) -> dict[str, Deployment]:
        stored = self.redis.hgetall(DEPLOYMENTS)
        return {name: Deployment.model_validate_json(stored[name]) for name in sorted(stored)}

    def wanted(self) -> dict[str, Wanted]:
        stopped, restarts, scaled = self.redis.pipeline().smembers(STOPPED).hgetall(RESTARTS).hgetall(SCALED).execute()
        return {
            name: Wanted(name, d, bool({name, d.name} & stopped), int(restarts.get(name, 0)))
            for d in self.deployments().values()
            for name in d.replica_names(min(max(int(scaled.get(d.name, 0)), d.replicas.min), d.replicas.max))
        }

    def stopped(self) -> set[str]:
        """Returns the names of the stopped replicas and deployments."""
        return set(self.redis.smembers(STOPPED))

    def notes(self) -> dict[str, Notes]:
        return {name: Notes.model_validate_json(text) for name, text in self.redis.hgetall(NOTES).items()}

    def note(self, replica: str, notes: Notes) -> None:
        self.redis.hset(NOTES, replica, notes.model_dump_json())

    def forget(self, replica: str) -> None:
        self.redis.pipeline().hdel(NOTES, replica).hdel(RESTARTS, replica).srem(STOPPED, replica).execute()

    def addresses(self) -> dict[str, str]:
        return dict(self.redis.hgetall(keys.ADDRESSES))

    def register(self, deployment: Deployment, replicas: list[str]) -> None:
        if replicas:
            self.redis.hset(keys.ADDRESSES, mapping=dict.fromkeys(replicas, deployment.type))

    def autoscale(self, name: str, count: int) -> None:
        self.redis.hset(SCALED, name, count)

    def fault(self) -> str | None:
        """Returns why the fleet file is not in force, if it is not."""
        return self.redis.get(FAULT) or None

    def faults(self) -> list[str]:
        """Returns the faults of the fleet file, the settings and the agents' files."""
        settings = (self.redis.get(SETTINGS_FAULTS) or "").splitlines()
        return [*filter(None, [self.fault()]), *settings, *self.roster.faults()]

    def set_settings_faults(self, faults: list[str]) -> None:
        self.redis.set(SETTINGS_FAULTS, "\n".join(map(one_line, faults)))

    def set_fault(self, message: str) -> None:
        self.redis.set(FAULT, message)

    def apply(self, fleet: Fleet) -> None:
        """Only entries that changed in the file are touched, so changes made by command outlive a restart."""
        earlier, declared = self.redis.hgetall(APPLIED), fleet.deployments()
        changed = [
            deployment
            for name, deployment in declared.items()
            if name not in earlier or Deployment.model_validate_json(earlier[name]) != deployment
        ]
        by_command = [deployment for name, deployment in self.deployments().items() if name not in earlier]
        if clash := first_clash(changed, by_command):
            raise InputError(f"{clash}; rename one, or delete the one that was made by command")
        self.producer.set_limits(fleet.limits)
        for name in earlier.keys() - declared.keys():
            self._remove(name)
            self.redis.hdel(APPLIED, name)
        for deployment in changed:
            self.put(deployment)
            self.redis.hset(APPLIED, deployment.name, deployment.model_dump_json())

    def create(self, deployment: Deployment) -> None:
        try:
            check_types([deployment], self.roster.names())
        except ValueError as error:
            raise InputError(str(error)) from None
        if clash := first_clash([deployment], self.deployments().values()):
            raise InputError(clash)
        if not self.redis.hsetnx(DEPLOYMENTS, deployment.name, deployment.model_dump_json()):
            raise InputError(f"{deployment.name} exists already; scale it, or delete it first")
        self.put(deployment)

    def scale(self, name: str, replicas: Replicas | Scaling) -> Deployment:
        if len(named := self._named(name)) > 1:
            raise InputError(f"{name} names several deployments; choose from {', '.join(d.name for d in named)}")
        if not (first := named[0]).team:
            raise InputError(f"{name} stands alone, so it has one replica; stop it, or put it in a team")
        if isinstance(replicas, Scaling):
            replicas = replicas.applied_to(first.replicas)
        self.put(scaled := first.model_copy(update={"replicas": replicas}))
        return scaled

    def delete(self, name: str) -> list[str]:
        names = [deployment.name for deployment in self._named(name)]
        for each in names:
            self._remove(each)
        return names

    def stop(self, name: str) -> list[str]:
        replicas = self._replicas(name)
        self.redis.sadd(STOPPED, *([name] if name in replicas else [d.name for d in self._named(name)]))
        return list(replicas)

    def start(self, name: str) -> list[str]:
        replicas = self._replicas(name)
        for deployment in [replicas[name].deployment] if name in replicas else self._named(name):
            if self.redis.sismember(STOPPED, deployment.name) and name in replicas and deployment.team:
                self.redis.sadd(STOPPED, *self._replicas(deployment.name))  # Its siblings stay stopped.
            self.redis.srem(STOPPED, deployment.name, *replicas)
        return list(replicas)

    def restart(self, name: str) -> list[str]:
        for replica in self._replicas(name):
            self.redis.hincrby(RESTARTS, replica)
        return self.start(name)

    def _replicas(self, name: str) -> dict[str, Wanted]:
        wanted = self.wanted()
        if name in wanted:
            return {name: wanted[name]}
        named = self._named(name)
        return {replica: w for replica, w in wanted.items() if w.deployment in named}

    def _named(self, name: str) -> list[Deployment]:
        """Returns the deployment of that name, or else a team's or a pool's deployments."""
        known = self.deployments()
        if name in known:
            return [known[name]]
        if group := [d for d in known.values() if d.team and name in (d.team, d.type)]:
            return group
        raise NotFoundError(f"there is no deployment, team or pool {name}; there are {', '.join(known) or 'none'}")

    def put(self, deployment: Deployment) -> None:
        self.redis.hset(DEPLOYMENTS, deployment.name, deployment.model_dump_json())
        self.register(deployment, deployment.replica_names(deployment.replicas.min))

    def _remove(self, name: str) -> None:
        self.redis.pipeline().hdel(DEPLOYMENTS, name).hdel(SCALED, name).srem(STOPPED, name).execute()
