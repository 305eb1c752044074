"""An agent is a card, a rules policy that needs no LLM, and handlers for the tasks that do need one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic

from agent_runtime.contracts.card import Card
from agent_runtime.contracts.envelope import Envelope, Failure
from agent_runtime.contracts.tasks import Answer
from agent_runtime.core.cards import built_in_card
from agent_runtime.core.context import Context
from agent_runtime.core.dependencies import Dependencies
from agent_runtime.core.replies import BadReplyError
from agent_runtime.core.tool import Gives, Takes, Toolbox
from agent_runtime.errors import BudgetError, FusewrightError, InputError
from agent_runtime.llm.settings import LlmSettings
from agent_runtime.telemetry.genai import agent_span, note_reply


@dataclass(frozen=True)
class Handler(Generic[Takes, Gives]):
    """Answers one payload type."""

    name: str
    takes: type[Takes]
    gives: type[Gives]
    work: Callable[[Context, Takes], Gives]

    @property
    def consults(self) -> bool:
        return issubclass(self.gives, Answer)

    def do(self, context: Context) -> Gives:
        """Runs the handler. A bad reply or a spent budget is a result, so the search goes on and a resume keeps it."""
        try:
            return self.work(context, context.message.read(self.takes))
        except (BadReplyError, BudgetError) as error:
            if not self.consults:
                raise
            return self.gives.model_validate({"fault": str(error), "out_of_budget": isinstance(error, BudgetError)})


@dataclass(frozen=True)
class Agent(Generic[Takes, Gives]):
    name: str
    accepts: str
    takes: type[Takes]
    gives: type[Gives]
    rules: Callable[[Context, Takes], Gives]
    handlers: tuple[Handler[Any, Any], ...] = ()
    given_card: Card | None = None
    """If this is None, the card is the file of the agent's name in `prompts/agents`."""

    @property
    def payload_types(self) -> tuple[str, ...]:
        """Returns what may be sent to it on the bus. A run starts with a plan, so the planner also takes whole runs."""
        own = ("plan", "optimize") if self.accepts == "plan" else (self.accepts,)
        return tuple(dict.fromkeys((*own, "chat", "cancel")))

    @property
    def main(self) -> Handler[Takes, Gives]:
        return Handler(self.accepts, self.takes, self.gives, self.rules)

    @cached_property
    def card(self) -> Card:
        return self.given_card or built_in_card(self.name)

    def introduction(self, name: str, has_llm: bool) -> str:
        if self.accepts == "chat":
            return f"I am {name}, a {self.name}. {self.card.description} I accept `chat` and `cancel`."
        fields = ", ".join(self.takes.model_json_schema()["required"])
        return (
            f"I am {name}, a {self.name}. {self.card.description} "
            f"{'Ask me something.' if has_llm else 'I have no model, so I cannot converse.'} "
            f"I accept {', '.join(f'`{kind}`' for kind in self.payload_types)}; `{self.accepts}` needs {fields}."
        )

    def answer(
        self,
        message: Envelope,
        toolbox: Toolbox,
        emit: Callable[[Envelope], None],
        llms: LlmSettings | None = None,
        heartbeat: Callable[[], None] = lambda: None,
        dependencies: Dependencies | None = None,
    ) -> Envelope:
        """Returns a `result` or an `error` envelope. Events on the way go to `emit`."""
        with agent_span(self.name, message, llms) as scope:
            given = dependencies or Dependencies()
            reply = self._handled(Context(self.card, message, toolbox, emit, llms, heartbeat, given, scope=scope))
            note_reply(scope, message, reply)
        return reply

    def _handled(self, context: Context) -> Envelope:
        message = context.message
        try:
            if not (handler := next((d for d in (self.main, *self.handlers) if d.name == message.payload_type), None)):
                raise InputError(f"{self.name} accepts `{self.accepts}`, not `{message.payload_type}`")
            return message.reply("result", handler.do(context))
        except FusewrightError as error:
            return message.reply("error", Failure.of(error))
