"""The one door between an agent and its tools: permission, limits and the trace."""

import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from agent_runtime.cards import Card
from agent_runtime.contracts.envelope import Envelope, ToolUse
from agent_runtime.errors import FusewrightError
from agent_runtime.tools import Gives, Takes, Tool, Toolbox

if TYPE_CHECKING:
    from agent_runtime.llm.settings import ModelSettings


@dataclass
class Context:
    """One agent at work on one message."""

    card: Card
    message: Envelope
    toolbox: Toolbox
    emit: Callable[[Envelope], None]
    models: "ModelSettings | None" = None
    pulse: Callable[[], None] = lambda: None
    """Called while waiting for a model. It can end the work by raising."""
    calls: int = 0


def dispatch(context: Context, tool: Tool[Takes, Gives], arguments: Takes) -> Gives:
    started = time.monotonic()

    def record(error: str | None) -> None:
        use = ToolUse(tool=tool.name, duration_s=round(time.monotonic() - started, 3), error=error)
        context.emit(context.message.reply("tool", use))

    try:
        _permit(context, tool)
        context.calls += 1
        result = tool.gives.model_validate(context.toolbox[tool.name](tool.takes.model_validate(arguments)))
    except FusewrightError as error:
        record(str(error))
        raise
    except Exception as error:
        record(traceback.format_exc())
        cause = f"{type(error).__name__}: {str(error)[:300]}"
        raise FusewrightError(
            f"`{tool.name}` hit a fault in Fusewright itself ({cause}); the trace has more"
        ) from error
    record(None)
    return result


def _permit(context: Context, tool: Tool[Takes, Gives]) -> None:
    card = context.card
    if tool.name not in card.tools:
        raise FusewrightError(f"{card.name} may not call `{tool.name}`: its card does not list that tool")
    if tool.effect not in card.scopes:
        raise FusewrightError(f"{card.name} may not call `{tool.name}`: its card lacks the `{tool.effect}` scope")
    if tool.name not in context.toolbox:
        raise FusewrightError(f"{card.name} cannot call `{tool.name}`: nothing here provides it")
    if context.calls >= card.limits.tool_calls:
        raise FusewrightError(f"{card.name} reached its limit of {card.limits.tool_calls} tool calls for one message")
