"""Tools that keep notes and look them up."""

from typing import Annotated

from pydantic import Field

from agent_runtime.contracts.card import Scope
from agent_runtime.core import memory
from agent_runtime.core.context import Context
from agent_runtime.tools.functions import tool_of


def remember(context: Context, text: str, scope: Scope = "agent") -> str:
    """Keeps a note that makes sense by itself.

    Args:
        scope: `session` for this conversation, `agent` for all of yours, `team` for your teammates' too.
    """
    memory.remember(context, text, scope)
    return "remembered"


def recall(
    context: Context, query: str = "", scope: Scope | None = None, limit: Annotated[int, Field(ge=1, le=50)] = 5
) -> list[dict[str, str]]:
    """The notes that best match the words of the query, or with none the newest."""
    found = memory.recall(context, query, [scope] if scope else context.card.memory, limit)
    return [note.model_dump(exclude={"at"}) for note in found]


TOOLS = (tool_of(remember, repeatable=True), tool_of(recall, effect="read"))
