"""The built-in team, in the order of a run."""

from typing import Any

from agent_runtime.builtin.designer import DESIGNER
from agent_runtime.builtin.kernel_gen import KERNEL_GEN
from agent_runtime.builtin.planner import PLANNER
from agent_runtime.builtin.verifier import VERIFIER
from agent_runtime.bus.keys import ORCHESTRATOR, RECONCILER, RUNNER
from agent_runtime.contracts.card import ANYONE, Card
from agent_runtime.core.agent import Agent
from agent_runtime.errors import InputError

TEAM: tuple[Agent[Any, Any], ...] = (PLANNER, DESIGNER, KERNEL_GEN, VERIFIER)
AGENTS = {agent.name: agent for agent in TEAM}
POOLS = (*AGENTS, RUNNER)


def check_own_name(card: Card) -> None:
    """Refuses a custom agent's name if it is already an address on the bus."""
    name = card.name.lower().replace("_", "-")
    if name in (*POOLS, ORCHESTRATOR, RECONCILER, ANYONE):
        raise InputError(f"{card.file}: name: {card.name} is kept for a part of Fusewright; choose another")
