"""Finds the right teammate, and hands it work on the caller's budget."""

from collections.abc import Sequence

from agent_runtime.contracts.asking import Profile
from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.card import Card
from agent_runtime.contracts.envelope import Envelope
from agent_runtime.core.context import Context
from agent_runtime.core.dependencies import Team
from agent_runtime.core.loop.metering import as_caller
from agent_runtime.core.ranking import scores, terms
from agent_runtime.errors import CancelledError, FusewrightError, NotFoundError, ToolError


def profile_of(card: Card) -> Profile:
    return Profile.model_validate(card.model_dump(include=set(Profile.model_fields)))


def team_of(context: Context) -> Team:
    if not context.dependencies.team:
        raise NotFoundError(f"{context.card.name} has no team here")
    return context.dependencies.team


def reachable(context: Context) -> list[Profile]:
    """Returns the teammates that its card allows, without itself and those who are waiting for it."""
    busy = {context.card.name, *(caller.agent for caller in context.message.callers)}
    return [p for p in team_of(context).profiles() if p.name not in busy and context.card.may_delegate_to(p.name)]


def routed(profiles: Sequence[Profile], task: str, capability: str | None = None) -> list[tuple[float, Profile]]:
    """Ranks the agents that fit. A capability counts twice as much as a description, and confidence scales both."""
    if capability:
        profiles = [p for p in profiles if terms(capability) in map(terms, p.capabilities)]
    wanted, described = set(terms(task)), scores(task, [f"{p.name} {p.description}" for p in profiles])

    def score(profile: Profile, description: float) -> float:
        named = (len(wanted & own) / len(own) for own in map(set, map(terms, profile.capabilities)) if own)
        fit = 2 * (1 if capability else max(named, default=0)) + description / (max(described) or 1)
        return round(fit / 3 * (1 + profile.confidence) / 2, 3)

    scored = [(score(*pair), pair[0]) for pair in zip(profiles, described, strict=True)]
    return sorted((pair for pair in scored if pair[0]), key=lambda pair: (-pair[0], pair[1].name))


def sent(context: Context, agent: str, kind: str, payload: Contract) -> Envelope:
    """Sends a request and returns the reply. Its id comes from the tool call, so a redelivery adds no work."""
    callers = (*context.message.callers, as_caller(context))
    chain = " > ".join([*(caller.agent for caller in callers), agent])
    if any(caller.agent == agent for caller in callers):
        raise FusewrightError(f"refused, since it would be a cycle: {chain}")
    if strict := next((c for k, c in enumerate(callers) if len(callers) - k > c.depth), None):
        raise FusewrightError(f"refused, since {strict.agent} limits delegation to a depth of {strict.depth}: {chain}")
    request = Envelope(
        id=context.node.replace("tool", kind, 1),
        parent_id=context.node,
        trace_id=context.message.trace_id,
        sender=context.card.name,
        recipient=agent,
        payload_type=kind,
        payload=payload.model_dump(mode="json"),
        callers=callers,
    )
    context.emit(_without_bulk(request))
    clock = context.progress.clock
    with clock.paused():
        before_s, reply = clock.spent_s, team_of(context).send(request, context.heartbeat)
    clock.reach(before_s + (reply.duration_s or 0))
    context.emit(_without_bulk(reply))
    return reply


def answered(reply: Envelope) -> Envelope:
    """Raises a delegate's failure as the tool's own. A cancelled delegate does not cancel its caller."""
    if reply.payload_type == "error":
        error = reply.failure()
        raise (ToolError if isinstance(error, CancelledError) else type(error))(f"{reply.sender}: {error}")
    return reply


def _without_bulk(envelope: Envelope) -> Envelope:
    small = {key: value for key, value in envelope.payload.items() if key == "message" or len(str(value)) <= 2000}
    return envelope.model_copy(update={"payload": small})
