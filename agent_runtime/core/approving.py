"""Holds a tool call until a person, or a callback in their place, allows it."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from agent_runtime.contracts.asking import Approval
from agent_runtime.contracts.card import Card
from agent_runtime.core.context import Context
from agent_runtime.core.dependencies import Approver, HeartbeatCallback
from agent_runtime.core.journal import once
from agent_runtime.core.replies import clipped
from agent_runtime.core.tool import Takes, Tool
from agent_runtime.core.waiting import called
from agent_runtime.errors import DeniedError, FusewrightError

_REFUSALS = {"denied": "was denied", "expired": "got no answer in time, which is a no"}


def may_ask(card: Card, tool: Tool[Any, Any]) -> bool:
    """Returns whether any call of the tool needs approval."""
    return _ruling(card, tool, tool.effect == "external" or bool(tool.deletes))


def must_ask(card: Card, tool: Tool[Takes, Any], arguments: Takes) -> bool:
    """Returns whether this call needs approval."""
    return _ruling(card, tool, tool.effect == "external" or bool(tool.deletes and tool.deletes(arguments)))


def _ruling(card: Card, tool: Tool[Any, Any], by_default: bool) -> bool:
    """What a card says of a tool overrides what it says of the tool's set."""
    if tool.needs_approval:
        return True
    for name in (tool.name, tool.group):
        if name in (*card.approve, *card.waive):
            return name in card.approve
    return tool.needs_approval is None and by_default


def approved(context: Context, tool: Tool[Takes, Any], arguments: Takes) -> Takes:
    """Waits for approval, and returns the arguments that were allowed. Raises `DeniedError`."""
    if not (approver := context.dependencies.approver):
        waiver = "" if tool.needs_approval or tool.is_among(context.card.approve) else ", or list it under `waive`"
        raise DeniedError(f"`{tool.name}` needs approval, and there is nobody to ask; pass an `approver`{waiver}")

    def request() -> str:
        pinned, detail = tool.preview(context, arguments) if tool.preview else (arguments, "")
        task = clipped(str(context.message.payload.get("message", "")), 300)
        return Approval(
            id=context.node.replace("tool", "approval", 1),
            agent=context.card.name,
            tool=tool.name,
            arguments=pinned.model_dump(mode="json", by_alias=True),
            reason="\n".join(filter(None, [task and f"It was asked: {task}", detail])),
            deadline=time.time() + context.card.limits.approval_s,
            message=context.message.id,
        ).model_dump_json()

    asked = Approval.model_validate_json(once(context, f"{context.node}.approval", request))
    context.note("approval", asked, asked.id)
    with context.progress.clock.paused():
        state = once(
            context, f"{context.node}.decision", lambda: approver(asked.model_copy(deep=True), context.heartbeat)
        )
    context.under(asked.id).note("decision", asked.model_copy(update={"state": state}), f"{asked.id}.decision")
    if state != "approved":
        raise DeniedError(f"`{tool.name}` was not run: the request for approval {_REFUSALS[state]}")
    return tool.takes.model_validate(asked.arguments) if tool.preview else arguments


class _OverdueError(FusewrightError):
    pass


def by_callback(callback: Callable[[Approval], Any], loop: asyncio.AbstractEventLoop | None) -> Approver:
    """Makes an approver of a callback. Only `True` is a yes, so returning the "no" that someone typed denies."""

    def approver(approval: Approval, heartbeat: HeartbeatCallback) -> str:
        def waiting() -> None:
            heartbeat()
            if time.time() > approval.deadline:
                raise _OverdueError

        try:
            waiting()
            return "approved" if called(lambda: callback(approval), waiting, loop) is True else "denied"
        except _OverdueError:
            return "expired"
        except (Exception, SystemExit) as error:
            heartbeat()
            raise DeniedError(f"`{approval.tool}` was not run: its approver failed with {error!r}") from error

    return approver
