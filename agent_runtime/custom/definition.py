"""Defines a custom agent. It becomes the same kind of `Agent` as the built-in four, and its handler is for `chat`."""

import inspect
import logging
import os
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar, overload

from agent_runtime.builtin import check_own_name
from agent_runtime.contracts.asking import Approval, Ask, Result
from agent_runtime.contracts.card import Card
from agent_runtime.contracts.conversation import Level
from agent_runtime.core import memory
from agent_runtime.core.agent import Agent
from agent_runtime.core.approving import by_callback, may_ask
from agent_runtime.core.cards import card_of, read_card
from agent_runtime.core.context import Context
from agent_runtime.core.loop.metering import left_s, spent
from agent_runtime.core.tool import Tool
from agent_runtime.core.waiting import called
from agent_runtime.custom.callback import LlmCallback
from agent_runtime.custom.handling import HandlerContext
from agent_runtime.custom.prompting import answer_with_tools, worded
from agent_runtime.custom.toolkit import Toolkit, toolkit_of
from agent_runtime.errors import BudgetError, CancelledError, FusewrightError, InputError, LeaseLost
from agent_runtime.tools.functions import as_json, tool_of

Function = TypeVar("Function", bound=Callable[..., Any])
UserHandler = Callable[[HandlerContext, str], Any]
MOST_SOURCES = 50
log = logging.getLogger(__name__)


class Definition:
    def __init__(
        self,
        name: str,
        description: str = "",
        *,
        role: str = "",
        tools: Sequence[str | Callable[..., Any]] = (),
        model: Level | LlmCallback = "standard",
        handler: UserHandler | None = None,
        approver: Callable[[Approval], Any] | None = None,
        **fields: Any,
    ) -> None:
        """`fields` are a card's. `tools` holds functions, and the names of built-in tools and sets."""
        file = fields.pop("file", None) or _calling_file()
        listed = [tools] if isinstance(tools, str) or callable(tools) else tools
        names = ", ".join(given for given in listed if isinstance(given, str))
        if isinstance(skills := fields.get("skills"), os.PathLike | list | tuple):
            fields["skills"] = [str(skills)] if isinstance(skills, os.PathLike) else list(map(str, skills))
        if isinstance(fields.get("workspace"), os.PathLike):
            fields["workspace"] = str(fields["workspace"])
        said = {"name": name, "description": description, "role": role, "tools": names}
        self._declared = card_of(said | ({} if callable(model) else {"model": model}) | fields, file)
        check_own_name(self._declared)
        self._folder = Path(file).absolute().parent if Path(file).is_file() else Path.cwd()
        self._llm, self._approver = model if callable(model) else None, approver
        self._functions: dict[str, Tool[Any, Any]] = {}
        self._handler: UserHandler | None = None
        self._toolkit: Toolkit | None = None
        for function in (given for given in listed if not isinstance(given, str)):
            self.add_tool(function)
        if handler:
            self.handler(handler)

    @classmethod
    def from_card(cls, path: str | os.PathLike[str], **changes: Any) -> Self:
        """A relative path is looked for beside the calling file first. `changes` are as for the constructor."""
        beside = Path(_calling_file()).parent / path
        fields = read_card(beside if beside.is_file() else Path(path)).model_dump(exclude_unset=True)
        fields |= changes | {"tools": [*fields.get("tools", ()), *changes.get("tools", ())]}
        return cls(**fields)

    @property
    def name(self) -> str:
        return self._declared.name

    @property
    def card(self) -> Card:
        """Returns the card with its tools and scopes resolved. Raises `InputError` if it names something unknown."""
        return self._ready().card

    @overload
    def add_tool(self, function: Function, **options: Any) -> Function: ...
    @overload
    def add_tool(self, function: None = None, **options: Any) -> Callable[[Function], Function]: ...
    def add_tool(self, function: Callable[..., Any] | None = None, **options: Any) -> Any:
        """`options` are those of `tool`. It returns the function, so it can be a decorator."""
        if unknown := sorted(options.keys() - {"name", "description", "effect", "approval", "repeatable"}):
            raise InputError(f"add_tool has no option `{unknown[0]}`")
        if function is None:
            return partial(self.add_tool, **options)
        made = tool_of(function, **options)
        self._functions[made.name] = made
        self.close()
        return function

    def handler(self, function: Function) -> Function:
        """Has `async def function(context, message)` answer, in place of the tool loop."""
        try:
            inspect.signature(function).bind(None, None)
        except TypeError:
            raise InputError(f"{self._declared.file}: handler: it must take a context and a message") from None
        if inspect.isasyncgenfunction(function) or inspect.isgeneratorfunction(function):
            raise InputError(
                f"{self._declared.file}: handler: it must return its answer; `context.emit` tells of progress"
            )
        self._handler = function
        return function

    def close(self) -> None:
        """Ends its MCP connections. They are opened again if it is used again."""
        toolkit, self._toolkit = self._toolkit, None
        if toolkit:
            toolkit.close()

    def _ready(self) -> Toolkit:
        self._toolkit = self._toolkit or toolkit_of(self._declared, self._folder, self._functions, self._llm)
        return self._toolkit

    def _work(self, toolkit: Toolkit, given: Context, asked: Ask) -> Result:
        ended: BaseException | None = None

        def stop() -> BaseException | None:
            return ended or (BudgetError(f"{self.name}'s time is spent") if left_s(given) <= 0 else None)

        dependencies = given.dependencies
        if self._approver and not dependencies.approver_prevails:
            dependencies = replace(dependencies, approver=by_callback(self._approver, dependencies.loop))
        context = replace(given, toolkit=toolkit, dependencies=dependencies).unless(stop)
        try:
            result = self._answered(toolkit, context, asked)
        except LeaseLost as error:  # Its delegates and approvals must outlive it, for whoever takes over.
            ended = error
            raise
        finally:
            ended = ended or CancelledError("the message has ended")
        memory.transcribe(context, worded(asked), result.message)
        return _with_evidence(context, result)

    def _answered(self, toolkit: Toolkit, context: Context, asked: Ask) -> Result:
        if not (handler := self._handler):
            if not (prompt := worded(asked)).strip():
                raise InputError("the message is empty")
            tools = list(toolkit.tools(context).values())
            return answer_with_tools(context, prompt, tools, context.card.limits.turns)
        try:
            facade = HandlerContext(context)
            given = called(lambda: handler(facade, asked.message), context.heartbeat, context.dependencies.loop)
            facade._check_awaited()
            if isinstance(given, Result):
                return given.model_copy(update={"data": as_json(given.data)})
            return Result(message=as_json(given)) if isinstance(given, str) else Result(data=as_json(given))
        except FusewrightError:
            raise
        except (Exception, SystemExit) as error:
            log.info("the handler of %s failed", self.name, exc_info=True)
            raise FusewrightError(f"the handler of {self.name} failed: {described(error, self._folder)}") from error


def asking_tools(definition: Definition) -> list[str]:
    """Returns the tools and the MCP servers whose calls may wait for approval."""
    card, tools = definition.card, definition._ready().local_tools
    remote = [name for name in (*card.mcp, *card.approve) if name not in card.waive and name.startswith((*card.mcp,))]
    return [*(name for name, tool in tools.items() if may_ask(card, tool)), *dict.fromkeys(remote)]


def runnable(definition: Definition) -> Agent[Ask, Result]:
    toolkit = definition._ready()
    return Agent(definition.name, "chat", Ask, Result, partial(definition._work, toolkit), given_card=toolkit.card)


def described(error: BaseException, folder: Path) -> str:
    """Describes an error, with the last line of the user's own code that it came through."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if Path(f.filename).is_relative_to(folder)]
    own = [frame for frame in frames if "site-packages" not in frame.filename and not _is_ours(frame.filename)]
    place = "".join(f"{frame.filename}, line {frame.lineno}: " for frame in own[-1:])
    return str(as_json(f"{place}{type(error).__name__}: {error}"[:1000]))


def _with_evidence(context: Context, result: Result) -> Result:
    given, (tokens, usd) = result.evidence, spent(context, context.message.id)
    declared = context.card.confidence if result.outcome == "done" else 0
    evidence = {
        "sources": given.sources or tuple(dict.fromkeys(context.progress.sources))[:MOST_SOURCES],
        "confidence": declared if given.confidence is None else given.confidence,
    }
    totals = {"duration_s": round(context.progress.clock.spent_s, 3), "tokens": tokens, "usd": usd}
    return result.model_copy(
        update={"evidence": given.model_copy(update=evidence), "agent": context.card.name} | totals
    )


def _is_ours(file: str) -> bool:
    root = re.escape(str(Path(__file__).parents[2]))
    return bool(re.match(rf"{root}/(agent_runtime|fusewright)/", file))


def _calling_file() -> str:
    frames = traceback.walk_stack(sys._getframe())
    return next((name for frame, _ in frames if not _is_ours(name := frame.f_code.co_filename)), "<unknown>")
