"""Records what has been done for a message, so that a redelivery reads it back instead of doing it again."""

from collections.abc import Callable
from typing import Any

from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.envelope import Failure, new_id
from agent_runtime.core.context import Context
from agent_runtime.core.tool import Gives, Tool
from agent_runtime.errors import BudgetError, CancelledError, FusewrightError, ToolError


class _Ending(Contract):
    result: dict[str, Any] | None = None
    failure: Failure | None = None


def _table(context: Context) -> str:
    return f"journal:{context.message.id}"


def kept(context: Context, key: str) -> str | None:
    return context.dependencies.journal.get(_table(context), key)


def keep(context: Context, key: str, text: str) -> str:
    """Stores the text unless the key already has one, and returns the text that stands."""
    return context.dependencies.journal.claim(_table(context), key, text)


def once(context: Context, key: str, work: Callable[[], str]) -> str:
    return found if (found := kept(context, key)) is not None else keep(context, key, work())


def has_effects(context: Context) -> bool:
    """Returns whether the agent can change anything. If so, reads are journaled too, as later calls depend on them."""
    return context.card.scopes != ("read",)


def journaled(context: Context, tool: Tool[Any, Gives], work: Callable[[], Gives]) -> Gives:
    """Returns the call's result or failure, from the journal if it has ended before."""
    if not has_effects(context):
        return work()

    def ending() -> str:
        try:
            return _Ending(result=work().model_dump(mode="json")).model_dump_json()
        except (CancelledError, BudgetError):
            raise
        except FusewrightError as error:
            return _Ending(failure=Failure.of(error)).model_dump_json()

    found = _Ending.model_validate_json(once(context, context.node, ending))
    if found.failure:
        raise found.failure.error()
    return tool.gives.model_validate(found.result)


def begin(context: Context, tool: Tool[Any, Any]) -> None:
    """Marks a side effect as begun. It cannot be recorded atomically, so an unfinished one is never retried."""
    attempt = new_id()
    if tool.effect != "read" and not tool.repeatable and keep(context, f"{context.node}.begun", attempt) != attempt:
        raise ToolError(
            f"`{tool.name}` was interrupted by a restart, and may or may not have taken effect; "
            "check before calling it again"
        )
