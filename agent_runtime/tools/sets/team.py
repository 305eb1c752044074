"""Tools that find teammates and delegate to them."""

from typing import Any

from agent_runtime.contracts.asking import Ask, Result
from agent_runtime.core.context import Context
from agent_runtime.core.delegation import answered, reachable, routed, sent, team_of
from agent_runtime.errors import InputError, NotFoundError
from agent_runtime.tools.functions import tool_of


def discover_agent(context: Context, task: str = "", capability: str | None = None) -> list[dict[str, Any]]:
    """The teammates that suit a task or have a capability, the best first. With neither, all of them."""
    profiles = reachable(context)
    if not (task.strip() or capability):
        return [profile.model_dump() for profile in profiles]
    return [profile.model_dump() | {"score": score} for score, profile in routed(profiles, task, capability)]


def send_agent_message(context: Context, agent: str, message: str, data: Any = None) -> dict[str, Any]:
    """Asks a teammate, who sees nothing of your conversation, and waits for the answer."""
    card = context.card
    if not card.may_delegate_to(agent):
        raise InputError(f"{card.name} may not delegate to {agent[:100]}: its card's `delegates` does not list it")
    if agent not in (names := [profile.name for profile in team_of(context).profiles()]):
        raise NotFoundError(f"the team has no agent {agent[:100]}; it has {', '.join(names)}")
    asked = Ask(message=message, data=data, session=context.message.read(Ask).session)
    reply = answered(sent(context, agent, "chat", asked))
    return reply.read(Result).model_copy(update={"agent": agent, "duration_s": reply.duration_s or 0}).model_dump()


TOOLS = (tool_of(discover_agent, effect="read"), tool_of(send_agent_message, repeatable=True))
