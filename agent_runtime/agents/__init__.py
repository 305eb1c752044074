"""The built-in team, in the order of a run."""

from typing import Any

from agent_runtime.agent import Agent
from agent_runtime.agents.designer import DESIGNER
from agent_runtime.agents.kernel_gen import KERNEL_GEN
from agent_runtime.agents.planner import PLANNER
from agent_runtime.agents.verifier import VERIFIER
from agent_runtime.bus.keys import RUNNER

TEAM: tuple[Agent[Any, Any], ...] = (PLANNER, DESIGNER, KERNEL_GEN, VERIFIER)
AGENTS = {agent.name: agent for agent in TEAM}
POOLS = (*AGENTS, RUNNER)
