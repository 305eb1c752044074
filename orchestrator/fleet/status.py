"""The fleet's health, put together from what is wanted, the reconciler's notes and the heartbeats."""

import time
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Literal

from pydantic import Field

from agent_runtime.builtin import POOLS
from agent_runtime.bus import keys
from agent_runtime.bus.approvals import Approvals
from agent_runtime.bus.journal import Spending
from agent_runtime.bus.room import shortages
from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.messages import Heartbeat, Offer, Work
from agent_runtime.text import one_line
from agent_runtime.units import counted
from orchestrator.fleet.autoscale import pool_backlog
from orchestrator.fleet.spec import Deployment
from orchestrator.fleet.store import FleetStore, Notes, Wanted

IDLE_S = 30
State = Literal["created", "running", "idle", "waiting", "stopped", "error"]
UP = ("running", "idle", "waiting")


class ReplicaStatus(Contract):
    id: str
    type: str
    team: str | None
    deployment: str | None
    """It is None for a remote runner, and for a replica that drains after being scaled away or deleted."""
    state: State
    activity: Literal["executing", "waiting", "offline"]
    draining: bool
    heartbeat_age_s: float | None
    handled: int
    restarts: int
    last_error: str | None
    retry_in_s: float | None
    offers: tuple[Offer, ...]
    work: Work = Work()
    remote: bool = False
    """Whether it is a runner that joined by itself, and belongs to no deployment."""
    release: str = ""
    waiting_for: dict[str, int] = Field(default_factory=dict)
    """How many of its messages wait for a runner, an approval or each other agent."""


class DeploymentStatus(Contract):
    spec: Deployment
    desired: int
    ready: int
    backlog: int
    """The messages in its pool's mailbox, or in a standalone agent's own."""


class Status(Contract):
    healthy: bool
    faults: tuple[str, ...]
    """Why it is not healthy."""
    deployments: tuple[DeploymentStatus, ...]
    agents: tuple[ReplicaStatus, ...]
    runs_in_progress: int
    dead_letters: int
    approvals_pending: int = 0
    spending: dict[str, Spending] = Field(default_factory=dict)
    """What each pool has spent on LLMs since the stack was first started."""
    own_agents: tuple[str, ...] = ()
    leader: str | None = None
    """The reconciler that acts."""


def fleet_status(store: FleetStore) -> Status:
    wanted, notes, addresses = store.wanted(), store.notes(), store.addresses()
    names = [*wanted, *sorted(name for name in notes if name not in wanted and notes[name].present)]
    beats = store.presence.heartbeats([*names, keys.RECONCILER])
    agents = [_replica(n, addresses.get(n, ""), wanted.get(n), notes.get(n, Notes()), beats.get(n)) for n in names]
    remote = store.presence.remote_runners()
    agents += [_replica(name, keys.RUNNER, None, Notes(), beat) for name, beat in remote.items()]
    specs, own = store.deployments(), store.roster.names()
    kinds = dict.fromkeys((*POOLS, *own, *(d.type for d in specs.values())))
    pools = {pool: pool_backlog(store, pool) for pool in kinds}
    alone = store.producer.backlogs([name for name, d in specs.items() if not d.team])
    desired = Counter(w.deployment.name for w in wanted.values() if not w.stopped)
    ready = Counter(a.deployment for a in agents if a.state in UP and not a.draining)
    deployments = [
        DeploymentStatus(spec=d, desired=desired[name], ready=ready[name], backlog=alone.get(name, pools[d.type]))
        for name, d in specs.items()
    ]
    faults = shortages(store.redis)
    faults += [_shortfall(d, agents) for d in deployments if d.ready < d.desired]
    stopped = store.stopped()
    # A range that starts at zero serves its pool too, since a message brings a replica up.
    active = [
        d.spec
        for d in deployments
        if d.desired or (d.spec.name not in stopped and d.spec.replicas.min == 0 < d.spec.replicas.max)
    ]
    # Jobs go to any runner, in a team or not. A standalone agent takes only its own mail.
    served = {d.type for d in active if d.team or d.type == keys.RUNNER} | ({keys.RUNNER} if remote else set())
    for pool, waiting in pools.items():
        if pool not in served and waiting:
            faults.append(f"the {pool} pool has {counted(waiting, 'message')} waiting and no replica to serve it")
        elif pool not in served and pool in _needed_pools(specs.values()):
            faults.append(_absence(pool, specs.values()))
    if keys.RECONCILER not in beats:
        faults.append("the reconciler has no heartbeat")
    faults += store.faults()
    return Status(
        healthy=not faults,
        faults=tuple(map(one_line, faults)),
        deployments=tuple(deployments),
        agents=tuple(agents),
        runs_in_progress=store.producer.backlog(keys.ORCHESTRATOR),
        dead_letters=store.redis.hlen(keys.DEAD),
        approvals_pending=Approvals(store.producer).count(),
        spending=store.journal.spending(),
        own_agents=tuple(own),
        leader=store.redis.get(keys.LEADER),
    )


def _shortfall(deployment: DeploymentStatus, agents: Sequence[ReplicaStatus]) -> str:
    name = deployment.spec.name
    fault = f"{name} has {deployment.ready} of {deployment.desired} replicas ready"
    for agent in (agent for agent in agents if agent.deployment == name):
        if agent.state == "error":
            return f"{fault}; {agent.id}: {agent.last_error or 'its heartbeat stopped'}"
    return fault


def _needed_pools(deployments: Collection[Deployment]) -> set[str]:
    """Returns the pools without which the rest of the fleet cannot do its work."""
    types = {deployment.type for deployment in deployments}
    if {d.type for d in deployments if d.team} & {"designer", "kernel-gen"}:  # These only take part in runs.
        return set(POOLS)
    has_only_own_agents = types and types.isdisjoint(POOLS)
    return set() if has_only_own_agents else {keys.RUNNER}


def _absence(pool: str, deployments: Collection[Deployment]) -> str:
    idle = [d.name for d in deployments if d.type == pool and (d.team or pool == keys.RUNNER)]
    remedy = f"start or scale up {', '.join(idle)}" if idle else f"add one with `fusewright create {pool} --team TEAM`"
    loss = "no kernel can be built or judged" if pool == keys.RUNNER else "no run can finish"
    return f"no {pool} is running, so {loss}; {remedy}"


def _replica(name: str, kind: str, want: Wanted | None, notes: Notes, beat: Heartbeat | None) -> ReplicaStatus:
    now, state = time.time(), _state(want, notes, beat)
    return ReplicaStatus(
        id=name,
        type=want.deployment.type if want else kind,
        team=want.deployment.team if want else None,
        deployment=want.deployment.name if want else None,
        state=state,
        activity=beat.activity if beat else "offline",
        draining=notes.draining_since is not None,
        heartbeat_age_s=round(max(now - beat.at, 0), 1) if beat else None,
        handled=beat.handled if beat else 0,
        restarts=notes.restarts,
        last_error=notes.last_error,
        retry_in_s=round(notes.not_before - now, 1) if notes.not_before > now else None,
        offers=beat.offers if beat else (),
        work=beat.work if beat else Work(),
        remote=name.startswith(keys.REMOTE),
        release=beat.release if beat else "",
        waiting_for=beat.waiting_for if beat else {},
    )


def _state(want: Wanted | None, notes: Notes, beat: Heartbeat | None) -> State:
    if beat:
        return "waiting" if beat.approvals else "idle" if beat.idle_s >= IDLE_S else "running"
    if not want or want.stopped:
        return "stopped"
    crashed = notes.quick_deaths > 0 or (notes.first_beat is not None if notes.present else notes.not_before > 0)
    return "error" if crashed else "created"
