"""Operations on the fleet. They change what is wanted, and the reconciler then makes it so."""

from typing import Annotated, Literal

from pydantic import Field, ValidationError

from agent_runtime.bus import keys
from agent_runtime.bus.journal import Event, Journal, LogLine
from agent_runtime.bus.producer import Producer
from agent_runtime.contracts.base import Contract, Declared, explain
from agent_runtime.errors import InputError, NotFoundError
from orchestrator.api.operations.base import Limit, Offset, Page, operation
from orchestrator.fleet.spec import CountOrRange, Deployment, Scaling
from orchestrator.fleet.status import DeploymentStatus, ReplicaStatus, Status, fleet_status
from orchestrator.fleet.store import FleetStore


class Affected(Contract):
    names: list[str]


class Changes(Declared):
    """Changes to a deployment. What is left out stays as it is."""

    replicas: Annotated[Scaling, CountOrRange] | None = None
    limits: dict[Literal["memory", "cpus", "gpus", "pids"], str | float | None] | None = Field(
        default=None, description="`memory`, `cpus`, `gpus` or `pids`; null removes one."
    )
    concurrency: int | None = Field(default=None, ge=1, le=32)


def _noted(producer: Producer, doing: str, names: list[str]) -> Affected:
    Journal(producer.connection).event("fleet", ", ".join(names[:5]) + (" and others" if names[5:] else ""), doing)
    return Affected(names=names)


@operation("GET", "/status", "read")
def status(producer: Producer) -> Status:
    """Whether the stack is healthy and why not, with every deployment and replica."""
    return fleet_status(FleetStore(producer))


@operation("GET", "/agents", "read")
def list_agents(producer: Producer, offset: Offset = 0, limit: Limit = 1000) -> Page[ReplicaStatus]:
    """The replicas, with state, heartbeat, restarts, response times and cost."""
    return Page[ReplicaStatus].of(list(fleet_status(FleetStore(producer)).agents), offset, limit)


@operation("GET", "/agents/{name}/logs", "read")
def agent_logs(producer: Producer, name: str, offset: Offset = 0, limit: Limit = 200) -> Page[LogLine]:
    """A replica's recent log, newest first, with the reconciler's notes on it."""
    lines = Journal(producer.connection).log(name)
    if not lines and not producer.redis.hexists(keys.ADDRESSES, name):
        raise NotFoundError(f"there is no replica {name[:200]}")
    return Page[LogLine].of(lines, offset, limit)


@operation("POST", "/agents/{name}/start", "write")
def start_agent(producer: Producer, name: str) -> Affected:
    """Start a stopped replica, deployment, team or pool."""
    return _noted(producer, "asked to start", FleetStore(producer).start(name))


@operation("POST", "/agents/{name}/stop", "write")
def stop_agent(producer: Producer, name: str) -> Affected:
    """Stop a replica, deployment, team or pool once its work is done. Its mail waits."""
    return _noted(producer, "asked to stop", FleetStore(producer).stop(name))


@operation("POST", "/agents/{name}/restart", "write")
def restart_agent(producer: Producer, name: str) -> Affected:
    """Replace a replica, or those of a deployment, team or pool one at a time."""
    return _noted(producer, "asked to restart", FleetStore(producer).restart(name))


@operation("GET", "/deployments", "read")
def list_deployments(producer: Producer, offset: Offset = 0, limit: Limit = 1000) -> Page[DeploymentStatus]:
    """The deployments, with desired and ready replicas and their backlog."""
    return Page[DeploymentStatus].of(list(fleet_status(FleetStore(producer)).deployments), offset, limit)


@operation("POST", "/deployments", "write", 201)
def create_deployment(producer: Producer, body: Deployment) -> Deployment:
    """Add a deployment to a `team`, or a standalone agent with a `name`."""
    FleetStore(producer).create(body)
    _noted(producer, "created", [body.name])
    return body


@operation("PATCH", "/deployments/{name}", "write")
def edit_deployment(producer: Producer, name: str, body: Changes) -> Deployment:
    """Change a deployment's replicas, limits or concurrency. Its replicas are rolled one at a time."""
    store = FleetStore(producer)
    if not (found := store.deployments().get(name)):
        raise NotFoundError(f"there is no deployment {name[:200]}")
    try:
        merged = {
            "limits": found.limits.model_dump() | (body.limits or {}),
            "replicas": body.replicas.applied_to(found.replicas) if body.replicas else found.replicas,
        }
        changed = Deployment.model_validate(found.model_dump() | body.model_dump(exclude_none=True) | merged)
    except ValidationError as error:
        raise InputError(explain(error)) from None
    store.put(changed)
    _noted(producer, "edited", [name])
    return changed


@operation("POST", "/deployments/{name}/scale", "write")
def scale_deployment(producer: Producer, name: str, body: Scaling) -> Deployment:
    """Set a deployment's replicas. Between `min` and `max` it follows its pool's backlog."""
    scaled = FleetStore(producer).scale(name, body)
    bounds = dict.fromkeys((scaled.replicas.min, scaled.replicas.max))
    _noted(producer, f"scaled to {'-'.join(map(str, bounds))}", [scaled.name])
    return scaled


@operation("DELETE", "/deployments/{name}", "write")
def delete_deployment(producer: Producer, name: str) -> Affected:
    """Remove a deployment, or those of a team or pool. Their mail goes to the pool."""
    return _noted(producer, "deleted", FleetStore(producer).delete(name))


@operation("GET", "/events", "read")
def list_events(producer: Producer, offset: Offset = 0, limit: Limit = 50) -> Page[Event]:
    """What has happened lately to runs, replicas and approvals, newest first."""
    events, total = Journal(producer.connection).newest(offset, limit)
    return Page[Event](items=events, total=total)
